"""Each transformation gives the plain way's result, and with its mend taken out the check alone sees that."""

import itertools
import random
from contextlib import nullcontext
from functools import partial
from types import MethodType

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_mixedprec.core import self_check
from lightning_mixedprec.core.module_state import ModuleState
from lightning_mixedprec.loss import lazy_logits
from lightning_mixedprec.parallelize import fused_loss
from tests.loss.models import VOCABULARY, LanguageTask, texts
from tests.loss.test_fused_loss import train as train_fused
from tests.parallelize.test_presets import GRAPHS, Replaying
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
)

RECOMPUTED, COMPILED = {"activation_checkpointing": True}, {"compile_blocks": {"backend": "aot_eager"}}


class Noisy(Block):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.sources = {"torch": torch.Generator().manual_seed(0), "numpy": np.random.default_rng(0)}
        self.sources["python"] = random.Random(0)

    def forward(self, x):
        source = self.sources[self.kind]
        factor = torch.rand((), generator=source).item() if self.kind == "torch" else source.random()
        return super().forward(x * factor)


class Counting(Block):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("load", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.load += 1
        return super().forward(x / self.calls + self.load / 8)


class Switched(Block):
    strength = 1.0

    def forward(self, x):
        return super().forward(x * self.strength)


class Tracking(Block):
    def __init__(self):
        super().__init__()
        self.level = nn.Parameter(torch.ones(WIDTH), requires_grad=False)
        self.seen, self.steps = np.ones(1), itertools.count(1)

    def forward(self, x):
        self.level.data.mul_(0.9)
        self.seen += 1
        return super().forward(x * self.level.clone() / self.seen.item() * next(self.steps))


class Settings:
    strength = 1.0


class SwitchedGlobally(Block):
    def __init__(self):
        super().__init__()
        self.draw = random.Random(0).random

    def forward(self, x):
        spectrum = torch.fft.rfft(x)
        return super().forward(x * Settings.strength * self.draw() + torch.fft.irfft(spectrum * spectrum.conj()) / 64)


class Stateful(Task):
    def __init__(self, block):
        super().__init__()
        self.model.layers = nn.ModuleList([block(), block()])

    def loss(self, x, y, index):
        for layer in self.model.layers:
            layer.strength = 0.5
        Settings.strength = 0.5
        loss = super().loss(x, y, index)
        Settings.strength = 1.0
        for layer in self.model.layers:
            del layer.strength
        return loss


BLOCKS = {kind: partial(Noisy, kind) for kind in ("torch", "numpy", "python")} | {"count": Counting, "switch": Switched}
BLOCKS |= {"frozen weight": Tracking, "global": SwitchedGlobally}


def stopped(make, data=None, **options):
    """The error, once it is clear that no weight has changed."""
    module, trainer = make(), make_trainer(**options)
    with pytest.raises(self_check.SelfCheckError) as error:
        trainer.fit(module, loader(data or batches(3)))
    assert trainer.global_step == 0
    return str(error.value)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("block", BLOCKS)
def test_a_recomputed_block_sees_what_its_first_run_saw(ranks, size, block):
    make = partial(Stateful, BLOCKS[block])
    assert_close(ranks(size, fit, make, batches(4), strategy=RECOMPUTED), plain_loop(make, batches(4)))


@pytest.mark.parametrize("block", BLOCKS)
def test_without_its_state_put_back_the_check_stops_the_run(monkeypatch, block):
    monkeypatch.setattr(ModuleState, "restored", lambda _: nullcontext())
    error = stopped(partial(Stateful, BLOCKS[block]), strategy=RECOMPUTED)
    assert "model.layers.1" in error and "activation_checkpointing=False" in error


def test_state_that_is_out_of_reach_stops_every_rank(ranks):
    def run():
        factors = iter(range(1, 100))

        class Drawing(Block):
            def forward(self, x):
                return super().forward(x / next(factors))

        return stopped(partial(Stateful, Drawing), strategy=RECOMPUTED)

    assert all("computes something else in its second run" in error for error in ranks(2, run))


class Otherwise(Block):
    def forward(self, x):
        return super().forward(x) * (1.5 if torch.compiler.is_compiling() else 1)


class OtherGradient(Block):
    def forward(self, x):
        y = super().forward(x)
        return y + (y - y.detach()) if torch.compiler.is_compiling() else y


@pytest.mark.parametrize(("size", "block", "found"), [(2, Otherwise, "an output"), (1, OtherGradient, "a gradient")])
def test_a_block_that_compiles_to_something_else_stops_the_run(ranks, size, block, found):
    for error in ranks(size, stopped, partial(Stateful, block), strategy=COMPILED):
        assert f"model.layers.1 gives {found}" in error and "compile_blocks=False" in error


@pytest.mark.cpu_only
def test_a_graph_that_replays_old_values_stops_the_run():
    class Stale(Replaying):
        def __call__(self, graph, inputs, mode=None):
            compiled, first = super().__call__(graph, inputs, mode), []

            def replay(*args):
                first.append([value.detach().clone() for value in args])
                return compiled(*(new - new.detach() + old for new, old in zip(args, first[0], strict=True)))

            return replay if mode else compiled

    torch.compiler.reset()
    assert "gives an output" in stopped(Task, strategy={"compile_blocks": {**GRAPHS, "backend": Stale()}})


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(str(func))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("size", [1, 2])
def test_the_checks_change_no_number_and_are_gone_from_later_steps(ranks, size):
    class Dropping(LanguageTask):
        def loss(self, *batch):
            for layer in self.model.model.layers:
                layer.self_attn.attention_dropout = 0.2
            return super().loss(*batch)

        def on_train_batch_start(self, batch, index):
            self.sketched.append(0)
            if index == 2:
                self.operators.__enter__()

        def on_train_end(self):
            self.operators.__exit__(None, None, None)

    def run(checked):
        module, of = Dropping(), self_check.Sketch.of
        module.operators, module.sketched = Operators(), []

        def counted(tensor):
            module.sketched[-1] += 1
            return of(tensor)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self_check.Sketch, "of", counted)
            if not checked:
                patch.setattr(self_check.FirstBatches, "is_due", lambda *_: False)
            make_trainer("bf16-mixed", {"preset": "memory"}).fit(module, loader(texts(3)))
        return weights(module), torch.rand(4, device=module.device).cpu(), module.operators.names, module.sketched

    for checked, unchecked in zip(ranks(size, run, True), ranks(size, run, False), strict=True):
        torch.testing.assert_close(checked[:2], unchecked[:2], rtol=0, atol=0)
        assert checked[2] == unchecked[2]
        assert [count > 0 for count in checked[3]] == [True, True, False] and not any(unchecked[3])


class ChangedHead(LanguageTask):
    def __init__(self):
        super().__init__("phi")

        def forward(head, hidden):
            return F.linear(3 * hidden.tanh(), head.weight, head.bias) / 2

        self.model.lm_head.forward = MethodType(forward, self.model.lm_head)


class Bart(LanguageTask):
    def __init__(self):
        from transformers import BartConfig, BartForConditionalGeneration

        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
        sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
        config = BartConfig(vocab_size=VOCABULARY, d_model=8, max_position_embeddings=40, dropout=0.0, **sizes)
        Task.__init__(self, lambda: BartForConditionalGeneration(config))
        self.model.final_logits_bias.normal_()


@pytest.mark.parametrize(("size", "make"), [(1, ChangedHead), (2, ChangedHead), (2, Bart)])
def test_the_fused_loss_is_that_of_the_models_own_head(ranks, size, make):
    results = ranks(size, train_fused, make)
    assert_close([trained for trained, *_ in results], plain_loop(make, texts(2)), 1e-4)
    assert results[0][1] < 1 and not results[0][2]


@pytest.mark.parametrize("fault", ["head", "loss"])
def test_a_fused_loss_that_differs_falls_back_with_one_line(monkeypatch, fault):
    if fault == "head":  # as if the head's own forward were left out
        put_off = fused_loss._PuttingOff.__torch_function__

        def bare(mode, func, types, args=(), kwargs=None):
            return args[0] if func is torch.Tensor.tanh else put_off(mode, func, types, args, kwargs)

        monkeypatch.setattr(fused_loss._PuttingOff, "__torch_function__", bare)
    else:
        in_pieces = lazy_logits.loss_in_pieces
        monkeypatch.setattr(lazy_logits, "loss_in_pieces", lambda rows, *rest: in_pieces(1.5 * rows, *rest))
    trained, _, said = train_fused(ChangedHead)
    assert_close([trained], plain_loop(ChangedHead, texts(2)), 1e-4)
    assert len(said) == 1 and "runs unfused" in said[0]


class Times(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        times = (900 + 10 * x.float()).to(self.project.weight.dtype)
        return self.project(times.sin())


def timed():
    net = Net()
    net.stem = Times()
    return net


def test_a_cast_to_a_working_copys_dtype_names_the_module_to_protect(ranks):
    make = partial(Task, timed)
    for error in ranks(2, stopped, make, precision="bf16-mixed"):
        assert 'keep_fp32="model.stem"' in error
    results = ranks(2, fit, make, batches(3), precision="bf16-mixed", strategy={"keep_fp32": "model.stem"})
    assert_same_training(results, plain_loop(make, batches(3)), weights(make()))


@pytest.mark.parametrize(
    "form",
    [
        lambda x, weight: x + torch.arange(2000, 2008, dtype=weight.dtype, device=x.device).sin(),
        lambda x, weight: (x.float().sigmoid().to(weight.dtype) * 1000).sin(),
        lambda x, weight: weight.new_empty(x.shape).copy_(900 + x.float()).cos(),
    ],
    ids=["made in it", "scaled later", "copied"],
)
def test_other_ways_into_a_working_copys_dtype_are_seen_too(alone, form):
    def make():
        module = Task(timed)
        module.model.stem.forward = MethodType(
            lambda self, x: self.project(form(x, self.project.weight)), module.model.stem
        )
        return module

    (error,) = alone.run(stopped, make, precision="bf16-mixed", strategy={"shard_single_device": True})
    assert "casts values to a weight's dtype" in error
