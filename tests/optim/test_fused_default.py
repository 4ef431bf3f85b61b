"""Torch's optimizers take their fused kernels where the user has chosen nothing, and give their own results."""

from functools import partial

import pytest
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, AdamW
from torch.utils._python_dispatch import TorchDispatchMode

from tests.training import Task, assert_close, batches, fit, loader, make_trainer, plain_loop, poisoned, weights

pytestmark = pytest.mark.core


class Kernels(TorchDispatchMode):
    fused = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.fused += func.__name__.startswith("_fused_")
        return func(*args, **(kwargs or {}))


def with_hook(parameters):
    (optimizer := AdamW(parameters)).register_step_pre_hook(lambda *unused: None)
    return optimizer


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    ("optimizer", "fused"),
    [
        (AdamW, True),
        (partial(Adam, amsgrad=True, weight_decay=0.1), True),
        (partial(SGD, lr=0.05, momentum=0.9, dampening=0.5), True),
        (partial(SGD, lr=0.05), True),
        (partial(AdamW, foreach=True), False),
        (partial(AdamW, foreach=False), False),
        (partial(AdamW, fused=False), False),
        (with_hook, False),
    ],
)
def test_the_result_is_the_optimizers_own_and_its_settings_stay(ranks, size, optimizer, fused):
    make, data = partial(Task, optimizer=optimizer), poisoned(batches(5), 0, 3)

    def run():
        trainer = make_trainer(gradient_clip_val=0.5)
        with Kernels() as kernels:
            trainer.fit(module := make(), loader(data))
        assert not trainer.optimizers[0].state_dict()["param_groups"][0]["fused"]
        assert bool(kernels.fused) == fused
        return weights(module)

    assert_close(ranks(size, run), plain_loop(make, data, size=size, clip=0.5))


class Unusual(Task):
    """A sparse gradient, and a weight that is not contiguous."""

    def __init__(self, sparse):
        super().__init__(lambda: nn.Embedding(8, 8, sparse=sparse), partial(SGD, lr=0.1) if sparse else AdamW)
        if not sparse:
            self.model.weight.data = self.model.weight.data.T

    def loss(self, x, y, index):
        return F.mse_loss(self.model(x.argmax(1)), x)


@pytest.mark.parametrize(
    "sparse", [False, pytest.param(True, marks=pytest.mark.not_simulated("it has no sparse tensors"))]
)
def test_tensors_that_the_kernel_cannot_read_take_the_usual_way(sparse):
    trainer, module, expected = make_trainer(), Unusual(sparse), Unusual(sparse)
    trainer.fit(module, loader(batches(3)))
    optimizer = expected.configure_optimizers()
    for batch in batches(3):
        optimizer.zero_grad()
        expected.loss(*batch, 0).backward()
        optimizer.step()
    assert_close([weights(module)], weights(expected))


def test_a_graph_with_the_old_weights_still_raises():
    class Stale(Task):
        automatic_optimization = False

        def training_step(self, batch, index):
            first, second = self.loss(*batch, index), self.loss(*batch, index)
            self.manual_backward(first)
            self.optimizers().step()
            self.manual_backward(second)

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        fit(partial(Stale, optimizer=AdamW), batches(1))


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_weight_that_is_listed_twice_steps_as_in_torch():
    make = partial(Task, optimizer=lambda parameters: Adam([*(listed := list(parameters)), listed[0]]))
    assert_close([fit(make, batches(3))], plain_loop(make, batches(3)))
