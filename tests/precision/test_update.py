"""The update is launched before the host reads anything, and a skip decided on the device leaves no trace."""

import warnings
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_mixedprec import GradientMonitor, MasterAdamW, MasterWeightGuard
from lightning_mixedprec.optim.kernels.batch import Batch
from tests.ranks import rank
from tests.training import (
    Logged,
    Task,
    adamw,
    assert_close,
    batches,
    fit,
    loader,
    make_trainer,
    plain_loop,
    poisoned,
    weights,
)

SIZES = pytest.mark.parametrize("size", [1, 2])
FUSED = {
    "AdamW": partial(adamw, fused=True, eps=1e-2),
    "SGD": partial(torch.optim.SGD, lr=0.05, momentum=0.9, fused=True),
    "MasterAdamW": partial(MasterAdamW, lr=1e-2, eps=1e-2),
}


class Events(TorchDispatchMode):
    """Lists the updates, the reads by the host and the all-reduces."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        name = func.__name__
        for prefix, event in (("_fused_", "update"), ("_local_scalar", "read"), ("allreduce", "all-reduce")):
            if name.startswith(prefix):
                self.seen.append(event)
        return func(*args, **(kwargs or {}))

    def noting(self, owner, name, event):
        original = getattr(owner, name)

        def noted(target, *args):
            # Polls read integers.
            if not isinstance(target, Tensor) or target.is_floating_point():
                self.seen.append(event)
            return original(target, *args)

        return patch.object(owner, name, noted)


def events_of_steps(module, count=3, **options):
    """For each step, what happened from the start of its forward pass to the end of its update."""
    callbacks = [MasterWeightGuard(), GradientMonitor(), *options.pop("callbacks", ())]
    trainer, steps = make_trainer(callbacks=callbacks, **{"gradient_clip_val": 0.1, **options}), []
    optimizer_step = trainer.strategy.optimizer_step

    def watched(*args, **kwargs):
        with Events() as events, events.noting(Tensor, "tolist", "read"), events.noting(Batch, "finish", "update"):
            result = optimizer_step(*args, **kwargs)
        steps.append(events.seen)
        return result

    trainer.strategy.optimizer_step = watched
    trainer.fit(module, loader(batches(count)))
    return steps


@SIZES
@pytest.mark.parametrize(
    ("name", "precision"), [("AdamW", "bf16-mixed"), ("SGD", "16-mixed"), ("MasterAdamW", "bf16-true")]
)
@pytest.mark.core
def test_from_the_second_step_the_update_comes_before_the_only_read(ranks, size, name, precision):
    class Scheduled(Task):
        def configure_optimizers(self):
            optimizer = FUSED[name](self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]

    def run():
        return events_of_steps(Scheduled(), precision=precision, plugin={"init_scale": 8})

    for first, *later in ranks(size, run):
        assert first.index("read") < first.index("update")
        assert later == [["all-reduce"] * (size > 1) + ["update", "read"]] * 2


class Tempered(Task):
    """Its scalar is not sharded, and only rank 0 uses `sometimes`, in even steps."""

    def __init__(self, optimizer):
        super().__init__(optimizer=optimizer)
        self.temperature, self.sometimes = nn.Parameter(torch.ones(())), nn.Linear(8, 8)

    def loss(self, x, y, index):
        if index % 2 == 0 and getattr(self, "share", rank()) == 0:
            x = self.sometimes(x)
        return F.mse_loss(self.model(x) * self.temperature, y)


@SIZES
@pytest.mark.parametrize("name", FUSED)
def test_skips_and_unused_parameters_match_a_plain_loop(ranks, size, name):
    make = partial(Tempered, FUSED[name])
    data = poisoned(batches(7), 0, 1, 4)
    results = ranks(size, fit, make, data, gradient_clip_val=0.5)
    assert_close(results, plain_loop(make, data, size=size, clip=0.5))


@pytest.mark.parametrize("name", FUSED)
def test_a_step_hook_sees_only_applied_steps_and_changes_no_bit(name):
    calls, data = [], poisoned(batches(5), 2)

    def hooked(parameters):
        optimizer = FUSED[name](parameters)
        optimizer.register_step_post_hook(lambda *_: calls.append(1))
        return optimizer

    options = {"precision": "16-mixed", "plugin": {"init_scale": 8}, "gradient_clip_val": 0.1}
    read_first = fit(partial(Task, optimizer=hooked), data, **options)
    assert len(calls) == 4
    assert_close([fit(partial(Task, optimizer=FUSED[name]), data, **options)], read_first, 0)


def test_ranks_that_diverged_change_no_weight(ranks):
    class Swapping(Task):
        def loss(self, x, y, index):
            order = -1 if index == 3 and rank() == 1 else 1
            x = self.model.stem(x)
            for layer in self.model.layers[::order]:
                x = layer(x)
            return F.mse_loss(self.model.head(x), y)

        def on_train_batch_start(self, batch, index):
            self.before = [p.to_local().clone() for p in self.parameters()]

    def run():
        module = Swapping(optimizer=FUSED["AdamW"])
        as_on_nccl = patch("lightning_mixedprec.distributed.collective_check._POLLED_BACKENDS", ())
        with as_on_nccl, pytest.raises(RuntimeError, match="layers"):
            make_trainer().fit(module, loader(batches(5)))
        pairs = zip(module.parameters(), module.before, strict=True)
        return all(torch.equal(parameter.to_local().cpu(), before.cpu()) for parameter, before in pairs)

    assert ranks(2, run) == [True, True]


class Huge(Task):
    def loss(self, x, y, index):
        return super().loss(x, y, index) * 1e22


class HugeAndHooked(Huge):
    def on_before_optimizer_step(self, optimizer):
        pass


@SIZES
@pytest.mark.parametrize("make", [Huge, HugeAndHooked])
def test_large_finite_gradients_are_clipped(ranks, size, make):
    def run():
        module, logged = make(optimizer=FUSED["SGD"]), Logged()
        make_trainer(gradient_clip_val=0.01, callbacks=[GradientMonitor(), logged]).fit(module, loader(batches(3)))
        return weights(module), logged.column("grad_norm")

    norms = []
    expected = plain_loop(partial(Task, optimizer=FUSED["SGD"]), batches(3), clip=0.01, norms=norms)
    results = ranks(size, run)
    assert_close([result for result, _ in results], expected)
    assert results[0][1] == pytest.approx([norm * 1e22 for norm in norms], rel=1e-4)


def warnings_of(module, data, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        make_trainer(**options).fit(module, loader(data))
    return [str(warning.message) for warning in caught if "skipped" in str(warning.message)]


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_a_run_that_skips_every_step_says_so_with_no_callback(precision):
    *during, last = warnings_of(Task(), poisoned(batches(12), *range(12)), precision=precision)
    assert 1 <= len(during) <= 2 and "not finite" in during[0]
    assert "LEARNED NOTHING: all 12" in last


def test_one_skip_warns_unless_an_fp16_scale_is_settling():
    (warning,) = warnings_of(Task(), poisoned(batches(3), 1))
    assert warning.startswith("Step 1 changed no weight")
    assert warnings_of(Task(), poisoned(batches(3), 1), precision="16-mixed", plugin={"init_scale": 8}) == []
    assert "gradient_clip_val" in warnings_of(Huge(), batches(1))[0]


@SIZES
@pytest.mark.parametrize("clipping", ["none", "trainer", "own"])
def test_the_logged_norm_follows_a_hooks_edits_and_precedes_clipping(ranks, size, clipping):
    class Halving(Task):
        def on_before_optimizer_step(self, optimizer):
            for parameter in self.parameters():
                parameter.grad.mul_(0.5)

    class Clipping(Halving):
        def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
            nn.utils.clip_grad_norm_(self.parameters(), 0.01)

    def run():
        logged, limit = Logged(), 0.01 if clipping == "trainer" else None
        trainer = make_trainer(gradient_clip_val=limit, callbacks=[GradientMonitor(), logged])
        trainer.fit(Clipping() if clipping == "own" else Halving(), loader(batches(1)))
        return logged.column("grad_norm")

    norms = []
    plain_loop(Task, batches(1), norms=norms)
    assert ranks(size, run)[0] == pytest.approx([norms[0] / 2], rel=1e-5)
