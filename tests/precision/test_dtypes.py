"""Dtypes as seen from inside a step."""

import logging

import pytest
import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32, nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_mixedprec import MasterAdamW
from tests.device import DEVICE
from tests.training import Block, Net, Task, adamw, batches, device_of, fit, loader, make_trainer

pytestmark = pytest.mark.core

SIZES = pytest.mark.parametrize("size", [1, 2])


class Operations(TorchDispatchMode):
    """The floating-point dtypes that each kind of operation was given."""

    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        for kind in ("mm", "reduce_scatter", "alltoall", "allgather_base", "all_gather_single"):
            if kind in str(func):
                tensors = [leaf for leaf in tree_leaves(args) if torch.is_tensor(leaf) and leaf.is_floating_point()]
                self.seen.setdefault("gather" if "gather" in kind else kind, set()).update(t.dtype for t in tensors)
        return func(*args, **(kwargs or {}))


def observe(precision, strategy=None, optimizer=adamw, build=Net):
    module, operations = Task(build, optimizer), Operations()
    # The second step, because a process's first also tries torch's autocast out, with a bf16 matmul of its own.
    module.on_train_batch_start = lambda _, index: operations.__enter__() and None if index else None
    module.on_train_batch_end = lambda _, __, index: operations.__exit__(None, None, None) if index else None
    trainer = make_trainer(precision, strategy, {"init_scale": 8} if precision == "16-true" else None)
    trainer.precision_plugin.dynamic_scale.value = 8.0
    trainer.fit(module, loader(batches(2)))
    moments = {state["exp_avg"].dtype for state in trainer.optimizers[0].state.values()}
    return {**operations.seen, "storage": {p.dtype for p in module.parameters()}, "moments": moments}


@SIZES
@pytest.mark.parametrize(
    ("precision", "strategy", "storage", "compute", "reduce"),
    [
        ("32-true", {}, float32, float32, float32),
        ("bf16-mixed", {}, float32, bfloat16, float32),
        ("16-mixed", {}, float32, float16, float32),
        ("bf16-true", {}, bfloat16, bfloat16, float32),
        ("16-true", {}, float16, float16, float32),
        ("bf16-mixed", {"storage_dtype": " BF16"}, bfloat16, bfloat16, float32),
        ("32-true", {"storage_dtype": "bfloat16"}, bfloat16, float32, float32),
        ("bf16-true", {"storage_dtype": "torch.float32"}, float32, bfloat16, float32),
        ("32-true", {"mp_policy": MixedPrecisionPolicy(bfloat16)}, float32, bfloat16, float32),
        ("bf16-mixed", {"mp_policy": {"reduce_dtype": "bf16"}}, float32, bfloat16, bfloat16),
        ("bf16-mixed", {"activation_checkpointing": True}, float32, bfloat16, float32),
    ],
    ids=str,
)
def test_storage_compute_and_reduce(ranks, size, precision, strategy, storage, compute, reduce):
    seen = ranks(size, observe, precision, strategy, adamw if storage == float32 else MasterAdamW)[0]
    reduction = {"alltoall": {compute}} if DEVICE == "cpu" else {"reduce_scatter": {reduce}}
    collectives = {"gather": {compute}, **reduction} if size > 1 else {}
    assert seen == {"mm": {compute}, "storage": {storage}, "moments": {float32}, **collectives}


@SIZES
def test_a_bf16_model_is_raised_unless_storage_is_auto(ranks, size):
    def build():
        return Net().bfloat16()

    assert ranks(size, observe, "bf16-mixed", build=build)[0]["storage"] == {float32}
    assert ranks(size, observe, "bf16-mixed", {"storage_dtype": "Auto"}, MasterAdamW, build)[0]["storage"] == {bfloat16}


def test_the_summary_and_the_raise_are_one_line_each(caplog):
    with caplog.at_level(logging.INFO, "lightning.pytorch.utilities.rank_zero"):
        fit(lambda: Task(lambda: nn.Linear(8, 1).bfloat16()), batches(1), precision="bf16-mixed")
    assert sum("Raised 2 trainable parameters from bf16 to fp32" in line for line in caplog.messages) == 1
    assert sum("9 fp32 parameters, 9 trainable; 36 bytes of weights per rank" in line for line in caplog.messages) == 1


def test_autocast_dtype_overrides_the_compute_dtype_on_one_device(ranks):
    assert observe("bf16-mixed", {"autocast_dtype": "fp16"})["mm"] == {float16}
    assert observe("bf16-mixed", {"autocast_dtype": "fp32"})["mm"] == {float32}
    assert "on one device only" in ranks.errors(2, observe, "bf16-mixed", {"autocast_dtype": "fp16"})[0]


def test_a_policy_against_another_16_bit_precision_is_an_error():
    with pytest.raises(ValueError, match="mp_policy computes in fp16"):
        observe("bf16-mixed", {"mp_policy": {"param_dtype": "fp16"}})


@SIZES
def test_a_direct_call_computes_in_16_bits(ranks, size):
    def run():
        module = Task()
        make_trainer("bf16-mixed").fit(module, loader(batches(1)))
        x = torch.ones(2, 8, device=device_of(module))
        return module.model(x).dtype, module.model.head(x).dtype, torch.is_autocast_enabled(x.device.type)

    assert ranks(size, run)[0] == (bfloat16, bfloat16, False)


POLICY = {"mp_policy": MixedPrecisionPolicy(bfloat16, float32, bfloat16, cast_forward_inputs=True)}


@SIZES
@pytest.mark.parametrize(("precision", "strategy"), [("bf16-mixed", {}), ("bf16-true", {}), ("32-true", POLICY)])
def test_targets_side_inputs_and_the_loss_are_never_rounded(ranks, size, precision, strategy):
    class Conditioned(Block):
        def forward(self, x, time, table):
            self.seen = x.dtype, time, table
            return super().forward(x)

    class Regression(Task):
        def __init__(self):
            super().__init__(lambda: nn.ModuleList([Conditioned(), Conditioned()]), MasterAdamW)

        def forward(self, x, y):
            self.targets = y
            for block in self.model:
                x = block(x, y.flatten(), table=y.cos().expand(-1, 8))
            self.output = x.detach()
            return F.mse_loss(x[:, :1] + x.new_tensor([1000.0], dtype=float32), y)

        def training_step(self, batch, index):
            return self(*batch)

        def on_train_batch_end(self, outputs, batch, index):
            self.reported, self.batch = outputs["loss"], batch

    def run():
        module, data = Regression(), loader([(x, y + 1000) for x, y in batches(1)])
        make_trainer(precision, strategy).fit(module, data)
        x, y = (column.to(DEVICE) for column in next(iter(data)))
        main, time, table = module.model[0].seen
        got = [module.batch[0], module.batch[1], module.targets, time, table, module.reported]
        loss = F.mse_loss(module.output[:, :1].float() + 1000, y)
        torch.testing.assert_close(got, [x, y, y, y.flatten(), y.cos().expand(-1, 8), loss], rtol=0, atol=0)
        return main

    assert ranks(size, run)[0] == (bfloat16 if strategy and size > 1 else float32)


@SIZES
def test_output_dtype_acts_on_sharded_blocks_only(ranks, size):
    def run():
        module, seen = Task(), []
        module.model.head.register_forward_pre_hook(lambda _, args: seen.append(args[0].dtype))
        make_trainer("bf16-mixed", {"mp_policy": {"output_dtype": "fp32"}}).fit(module, loader(batches(1)))
        return seen

    assert ranks(size, run)[0] == [float32 if size > 1 else bfloat16]


def test_bare_vectors_and_constant_tables_are_not_rounded(ranks):
    class Scheduled(Task):
        def __init__(self):
            super().__init__()
            self.alphas = nn.Parameter(torch.full((2, 2), 0.9999), requires_grad=False)
            self.model.layers[0].offset = nn.Parameter(torch.full((2,), 1000.25))
            self.model.layers[0].register_forward_pre_hook(lambda block, _: self.seen.append(block.offset[0].item()))
            self.seen = []

        def loss(self, x, y, index):
            self.seen.append((1 - self.alphas)[0, 0].item())
            return super().loss(x, y, index)

    def run():
        make_trainer("bf16-mixed").fit(module := Scheduled(), loader(batches(1)))
        return module.seen

    assert ranks(2, run)[0] == [pytest.approx(1e-4, rel=1e-3), 1000.25]


def test_the_gradient_of_a_repeated_token_is_summed_in_fp32(ranks):
    class Tokens(Task):
        def loss(self, x, y, index):
            return self.model(torch.tensor([0, 1] * 4096, device=x.device)).float().sum() / 4096

    def make():
        return Tokens(lambda: nn.Embedding(4, 2, padding_idx=0), lambda parameters: torch.optim.SGD(parameters, lr=1))

    moved = make().model.weight - ranks(2, fit, make, batches(1), precision="bf16-mixed")[0]["model.weight"]
    torch.testing.assert_close(moved[:, 0], torch.tensor([0.0, 1.0, 0.0, 0.0]))
