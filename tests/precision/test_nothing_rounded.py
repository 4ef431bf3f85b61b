"""By default no update is rounded away, and no frozen weight loses a bit. The oracle is a run in fp32."""

from functools import partial

import pytest
import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_mixedprec import FreezeParameters, MasterAdamW, consolidate, export
from lightning_mixedprec.core.dropped_bits import DroppedBits
from lightning_mixedprec.optim.masters import master_of
from tests.ranks import rank
from tests.training import Net, Task, batches, loader, make_trainer, plain_loop, weights, whole

FROZEN = "model.layers.0.up.weight"
OPTIMIZERS = {
    "AdamW": partial(torch.optim.AdamW, lr=2e-5),
    "Adam": partial(torch.optim.Adam, lr=2e-5, weight_decay=0.01),
    "amsgrad": partial(torch.optim.AdamW, lr=2e-5, amsgrad=True),
    "SGD": partial(torch.optim.SGD, lr=2e-5, momentum=0.9),
    "Adafactor": partial(torch.optim.Adafactor, lr=1e-4),
}


def masters(make, strategy=None, precision="bf16-true", steps=8):
    module, trainer = Task(optimizer=make), make_trainer(precision, strategy, gradient_clip_val=1.0)
    trainer.fit(module, loader(batches(1) * steps))
    state = trainer.optimizers[0].state
    return {name: whole(master_of(p, state.get(p))) for name, p in module.named_parameters()}


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_small_updates_move_bf16_weights_as_far_as_fp32_ones(ranks, name, size):
    start, expected = weights(Task()), plain_loop(lambda: Task(optimizer=OPTIMIZERS[name]), batches(1) * 8, clip=1.0)
    found = ranks(size, masters, OPTIMIZERS[name])[0]
    error, moved = (torch.cat([(side[n] - expected[n]).flatten() for n in start]).norm() for side in (found, start))
    assert error < 0.1 * moved


@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
def test_torchs_adamw_takes_the_steps_of_master_adamw(ranks, precision):
    stock, ours = (
        ranks(2, masters, partial(kind, lr=1e-3), None, precision) for kind in (torch.optim.AdamW, MasterAdamW)
    )
    torch.testing.assert_close(stock, ours, rtol=0, atol=0)


class NewMemory(TorchDispatchMode):
    float_bytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_floating_point() and not op.is_view:
            self.float_bytes += result.nbytes
        return result


@pytest.mark.cpu_only
def test_torchs_adamw_holds_14_bytes_a_parameter_and_makes_no_copy_in_its_step():
    class Measured(Task):
        def optimizer_step(self, epoch, index, optimizer, closure):
            super().optimizer_step(epoch, index, optimizer, closure)
            state = optimizer.optimizer.state if hasattr(optimizer, "optimizer") else optimizer.state
            held = [t for p in self.parameters() for t in (p, p.grad, *state[p].values()) if t.ndim]
            self.bytes = sum(t.nbytes for t in held) / sum(p.numel() for p in self.parameters())
            with NewMemory() as self.made:
                self.trainer.optimizers[0].step()

    module = Measured(optimizer=OPTIMIZERS["AdamW"])
    make_trainer("bf16-true").fit(module, loader(batches(2)))
    assert module.bytes == 14 and module.made.float_bytes < 8 * 16 * 4  # less than one weight in fp32


@seed(0)
@settings(max_examples=60, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(-(2**15), 2**15 - 1), st.sampled_from([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF]))))
def test_dropped_bits_give_back_every_fp32_value(halves):
    exact = torch.tensor([(high << 16) + low for high, low in halves], dtype=torch.int32).view(torch.float32)
    exact = exact[~exact.isnan()]
    for storage in (torch.bfloat16, torch.float16):
        bits = DroppedBits(torch.float32, storage)
        assert torch.equal(bits.added_to(bits.keep(exact)).view(torch.int32), exact.view(torch.int32))


def frozen_run(make=Task, strategy=None, **options):
    module = make()
    trainer = make_trainer("bf16-mixed", strategy, callbacks=[FreezeParameters(freeze_modules="model.layers.0")])
    trainer.fit(module, loader(batches(3)), **options)
    assert module.get_parameter(FROZEN).dtype == torch.bfloat16
    return module, trainer


@pytest.mark.parametrize("form", ["sharded", "full"])
def test_a_lowered_weight_is_saved_resumed_exported_and_unsharded_exactly(ranks, tmp_path, form):
    def run():
        frozen_run(strategy={"checkpoint_format": form})[1].save_checkpoint(tmp_path / "a.ckpt")
        module, trainer = frozen_run(lambda: Task(seed=5), ckpt_path=tmp_path / "a.ckpt")
        read = [whole(module.get_parameter(FROZEN)), module.get_parameter(FROZEN).float().full_tensor().cpu()]
        trainer.strategy.unshard_model()
        return [*read, module.get_parameter(FROZEN).detach()]

    found = ranks(2, run)[0]
    found.append(torch.load(consolidate(tmp_path / "a.ckpt", tmp_path / "one.ckpt"))["state_dict"][FROZEN])
    found.append(
        load_file(f"{export(tmp_path / 'a.ckpt', tmp_path / 'out', progress=False)}/model.safetensors")[FROZEN]
    )
    torch.testing.assert_close(found, [weights(Task())[FROZEN]] * 5, rtol=0, atol=0)


EDITS = {
    "in place": lambda w: w.mul_(0.9999),
    "assigned": lambda w: setattr(w, "data", 0.9999 * w.data),
    "a view": lambda w: w[3].add_(1e-5),
    "many at once": lambda w: torch._foreach_mul_([w.data], 0.9999),
    "there and back": lambda w: w.copy_(w.detach().clone()),
}


@pytest.mark.parametrize(
    ("edit", "where"), [*((edit, "hook") for edit in EDITS), ("in place", "forward"), ("assigned", "forward")]
)
def test_an_edit_of_a_lowered_weight_starts_from_its_exact_values(ranks, edit, where):
    class Editing(Task):
        def __init__(self):
            super().__init__()
            if where == "forward":
                self.model.layers[0].up.register_forward_pre_hook(self.edit)

        def edit(self, layer, inputs):
            EDITS[edit](layer.weight)

        def on_train_batch_end(self, *unused):
            if where == "hook":
                EDITS[edit](self.get_parameter(FROZEN))

    expected = weights(Task())[FROZEN]
    for _ in range(3):
        EDITS[edit](expected)
    torch.testing.assert_close(ranks(2, lambda: weights(frozen_run(Editing)[0])[FROZEN])[0], expected, rtol=0, atol=0)


@pytest.mark.parametrize("when", ["in the run", "in the step", "between runs"])
def test_a_thawed_weight_trains_from_its_exact_values(ranks, when):
    class Thawing(Task):
        def __init__(self):
            super().__init__(Net, partial(torch.optim.SGD, lr=1e-6))

        def on_train_batch_start(self, batch, index):
            if when == "in the run" and index == 1:
                self.get_parameter(FROZEN).requires_grad_(True)

        def loss(self, x, y, index):
            if when == "in the step" and index == 1:
                self.get_parameter(FROZEN).requires_grad_(True)
            return super().loss(x, y, index)

    def run():
        module, trainer = frozen_run(Thawing)
        if when == "between runs":
            module.get_parameter(FROZEN).requires_grad_(True)
            (trainer := make_trainer("bf16-mixed")).fit(module, loader(batches(2)))
        trainer.strategy.unshard_model()
        return module.get_parameter(FROZEN).detach() if rank() == 0 else None

    change = (ranks(2, run)[0] - weights(Task())[FROZEN]).abs().max()
    assert 0 < change < 1e-5  # rounding to bf16 changes it by up to 1e-3
