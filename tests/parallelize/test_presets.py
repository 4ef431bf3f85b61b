"""Presets, and blocks as CUDA graphs."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.strategies import DDPStrategy

from lightning_mixedprec import FSDP2Strategy, MasterAdamW
from lightning_mixedprec.errors import SetupError
from lightning_mixedprec.optim.masters import master_of
from tests.device import CUDA
from tests.loss.models import LanguageTask, texts
from tests.training import (
    WIDTH,
    Block,
    Net,
    Task,
    assert_close,
    assert_same_training,
    batches,
    fit,
    loader,
    make_trainer,
    plain_loop,
    weights,
    whole,
)

GRAPHS = {"mode": "reduce-overhead"}


def without_code_generation():
    """Inductor takes a minute on a CPU. Returns dynamo's counters."""
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    if not CUDA:
        torch.compiler.set_stance(force_backend="aot_eager")
    return counters


@pytest.mark.parametrize("preset", ["speed", "memory"])
def test_a_preset_trains_as_ddp_does_with_one_graph_and_no_break(ranks, preset):
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}

    def run():
        counters, module = without_code_generation(), LanguageTask()
        trainer = make_trainer(strategy={"preset": preset}, **options)
        try:
            trainer.fit(module, loader(texts(4)))
        finally:
            torch.compiler.set_stance("default")
        graphs = counters["stats"]["unique_graphs"], dict(counters["graph_break"])
        return weights(module), graphs, trainer.strategy.plan.summary()

    def under_ddp():
        strategy = DDPStrategy(process_group_backend=torch.distributed.get_backend())
        return fit(LanguageTask, texts(4), strategy=strategy, **options)

    results = ranks(2, run)
    assert_close([trained for trained, *_ in results], ranks(2, under_ddp)[0], 1e-4)
    _, graphs, summary = results[0]
    assert graphs == ((1, {}) if preset == "speed" else (0, {}))
    assert "fused_loss=True" in summary and "in pieces" in summary
    assert ("compile_blocks=" if preset == "speed" else "activation_checkpointing=True") in summary


def chosen_by(trainer, module):
    trainer.fit(module, loader(texts(1)))
    return trainer.strategy.plan.preset


def test_a_preset_leaves_what_the_user_set_even_to_its_default():
    strategy = {"preset": " Memory", "activation_checkpointing": False}
    assert chosen_by(make_trainer(strategy=strategy), LanguageTask()) == 'preset="memory" chose fused_loss=True.'
    with pytest.raises(SetupError, match="speed, memory"):
        FSDP2Strategy(preset="fast")


def test_so_it_does_with_no_prefetching(ranks):
    def run():
        strategy = {"preset": "speed", "prefetch": 0, "compile_blocks": False, "blocks": [Block]}
        trainer = make_trainer(strategy={"shard_single_device": True, **strategy})
        trainer.fit(module := Task(), loader(batches(1)))
        return trainer.strategy.plan.preset, module.model.layers[0]._get_fsdp_state()._states_to_forward_prefetch

    assert ranks(1, run)[0] == ("preset=\"speed\" chose reshard_after_forward='auto'.", [])


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore:LightningCLI's args")
def test_so_it_does_through_lightning_cli_and_its_saved_config(tmp_path):
    def parsed(*args):
        return LightningCLI(Bare, args=list(args), run=False, seed_everything_default=False)

    strategy = ["--trainer.strategy=lightning_mixedprec.FSDP2Strategy", "--trainer.strategy.preset=speed"]
    first = parsed(*strategy, "--trainer.strategy.compile_blocks=false", "--trainer.logger=false")
    assert "prefetch" not in parsed(*strategy, "--trainer.strategy.prefetch=0").trainer.strategy.preset.unset
    (tmp_path / "config.yaml").write_text(first.parser.dump(first.config))
    for cli in (first, parsed(f"--config={tmp_path / 'config.yaml'}")):
        left = {"activation_checkpointing", "fused_loss", "prefetch", "reshard_after_forward"}
        assert cli.trainer.strategy.preset.unset == left


class Bare(Task):
    def __init__(self):
        super().__init__()


def test_a_subclass_shows_its_own_signature():
    class Mine(FSDP2Strategy):
        def __init__(self, size=1):
            super().__init__()

    assert list(inspect.signature(Mine).parameters) == ["size"]


def test_a_model_with_no_blocks_and_no_head_gets_nothing():
    trainer = make_trainer(strategy={"preset": "speed"})
    trainer.fit(Task(lambda: torch.nn.Linear(WIDTH, 1)), loader(batches(1)))
    assert trainer.strategy.plan.preset == 'preset="speed" chose nothing.'


class Keeping(Task):
    """Keeps a block's output from every step, beside a copy."""

    def __init__(self, **options):
        super().__init__(lambda: Net(depth=3), **options)
        self.kept = []

    def loss(self, x, y, index):
        hidden = self.model.body(x)
        self.kept.append((hidden.detach(), hidden.detach().clone()))
        return F.mse_loss(self.model.head(hidden), y) + self.model(x.flip(0)).square().mean()


class Replaying:
    """A back end that, as CUDA graphs do, overwrites in each step what it returned in the step before."""

    def __init__(self):
        self.returned, self.static = [], []

    def __call__(self, graph, inputs, mode=None):
        from torch._dynamo.backends.common import aot_autograd
        from torch._functorch.aot_autograd import make_boxed_func

        def compiler(part, _):
            def run(*args):
                outputs = [value.clone() if isinstance(value, torch.Tensor) else value for value in part(*args)]
                self.returned += [value.untyped_storage() for value in outputs if isinstance(value, torch.Tensor)]
                return outputs

            return make_boxed_func(run if mode else part)

        self.static.append(mode is not None)
        return aot_autograd(fw_compiler=compiler)(graph, inputs)

    def next_step(self):
        while self.returned:
            self.returned.pop().fill_(255)


@pytest.fixture
def replaying(monkeypatch):
    torch.compiler.reset()
    backend = Replaying()
    monkeypatch.setattr(torch.compiler, "cudagraph_mark_step_begin", backend.next_step)
    return backend


@pytest.mark.cpu_only
def test_graphs_overwrite_neither_accumulated_gradients_nor_kept_outputs(replaying):
    module, strategy = Keeping(), {"compile_blocks": {**GRAPHS, "backend": replaying}}
    make_trainer(strategy=strategy, accumulate_grad_batches=3).fit(module, loader(batches(6)))
    assert replaying.static == [True] and replaying.returned
    assert_close([weights(module)], plain_loop(Keeping, batches(6), accumulate=3))
    assert len(module.kept) == 6 and all(torch.equal(kept, copy) for kept, copy in module.kept)


@pytest.mark.cpu_only
def test_changing_lengths_compile_a_few_times_and_only_one_that_recurs_gets_graphs(replaying):
    data = [batches(1, size)[0] for size in (*range(2, 14), *[20] * 9)]
    module, strategy = Task(), {"compile_blocks": {**GRAPHS, "backend": replaying}}
    make_trainer(strategy=strategy).fit(module, torch.utils.data.DataLoader(data, batch_size=None))
    assert replaying.static == [True, False, False, True]
    assert_close([weights(module)], plain_loop(Task, data))


@pytest.mark.gpu_only
@pytest.mark.parametrize(("precision", "accumulate"), [("32-true", 1), ("32-true", 3), ("bf16-true", 3)])
def test_speed_replays_real_graphs_with_accumulation_validation_and_kept_outputs(precision, accumulate):
    from torch._inductor.cudagraph_trees import get_manager

    def make():
        return Keeping(optimizer=lambda p: MasterAdamW(p, eps=1.0, lr=0.05))

    torch.compiler.reset()
    data, module = batches(12), make()
    trainer = make_trainer(precision, {"preset": "speed"}, accumulate_grad_batches=accumulate, val_check_interval=6)
    trainer.fit(module, loader(data), loader(data[:1]))
    assert "reduce-overhead" in trainer.strategy.plan.preset and list(get_manager(0).get_roots())
    expected = plain_loop(make, data, accumulate=accumulate)
    state = trainer.optimizers[0].state  # a bf16 weight near 1 is too coarse to show so small a move
    masters = {name: whole(master_of(weight, state[weight])) for name, weight in module.named_parameters()}
    assert_same_training([masters], expected, weights(make()), 1e-3 if precision == "32-true" else 0.25)
    assert len(module.kept) == 14 and all(torch.equal(kept, copy) for kept, copy in module.kept)
