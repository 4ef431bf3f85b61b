"""A parameter stays the one that the user made. The oracle is Lightning's own strategy on one device."""

import os

import pytest
import torch
from torch import nn

from lightning_mixedprec import make_plan
from tests.device import DEVICE
from tests.training import WIDTH, Task, assert_close, batches, loader, make_trainer, weights, whole


class Helper:
    def __init__(self, parameters):
        self.parameters = list(parameters)


class Slotted:
    __slots__ = ("parameter",)


class HeldAnywhere(Task):
    def __init__(self):
        super().__init__()
        head, bias = self.model.head.weight, self.model.stem.bias
        self.helper, self.is_head = Helper(self.parameters()), lambda parameter: parameter is head
        self.named = Helper(self.model.layers[0].named_parameters())
        self.undecayed, self.rates = frozenset({bias}), {bias: 0.5}
        self.out_of_reach = Slotted()
        self.out_of_reach.parameter = self.model.layers[1].up.weight

    def configure_optimizers(self):
        def group(parameter):
            first = any(parameter is other for _, other in self.named.parameters)
            rate = 0.2 if self.is_head(parameter) else self.rates.get(parameter, 0.3 if first else 0.1)
            return {"params": [parameter], "lr": rate, "weight_decay": 0 if parameter in self.undecayed else 0.1}

        return torch.optim.SGD(map(group, self.parameters()))

    def on_before_optimizer_step(self, optimizer):
        nn.utils.clip_grad_norm_(self.helper.parameters, 0.5)
        self.out_of_reach.parameter.grad.mul_(3)
        with torch.no_grad():
            self.out_of_reach.parameter[3] = 0.25


class OwnOptimizer(Task):
    def __init__(self):
        super().__init__()
        self.to(DEVICE)
        self.helper = Helper([torch.optim.Adagrad(self.parameters(), lr=0.05, initial_accumulator_value=0.1)])

    def configure_optimizers(self):
        return self.helper.parameters[0]


class Fast(nn.Parameter):
    rate = 0.3

    def scaled(self):
        return self * self.gain


class ScaledLinear(nn.Linear):
    def forward(self, x):
        assert isinstance(self.weight, Fast)
        self.weight.calls += 1
        return nn.functional.linear(x, self.weight.scaled(), self.bias)


class Subclassed(Task):
    def __init__(self):
        super().__init__()
        layer = self.model.layers[0].up = ScaledLinear(WIDTH, 2 * WIDTH)
        layer.weight = Fast(layer.weight.data)
        layer.weight.gain, layer.weight.calls = 2.0, 0

    def on_train_batch_start(self, *args):
        weight = self.model.layers[0].up.weight
        weight.gain = 2.0 / (1 + weight.calls)

    def configure_optimizers(self):
        return torch.optim.SGD(
            {"params": [p], "lr": p.rate if isinstance(p, Fast) else 0.01} for p in self.parameters()
        )


class SharedMemory(Task):
    def __init__(self):
        super().__init__()
        self.to(DEVICE)
        first, second = self.model.layers
        second.down.weight = nn.Parameter(first.up.weight.data.t())
        second.up.bias.data = first.up.bias.data
        self.register_buffer("corner", self.model.stem.weight.data[:2, :2])

    def loss(self, x, y, index):
        return super().loss(x + self.corner.sum(), y, index)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, foreach=False)


class Averaged(Task):
    """Each of the ways in which libraries write a moving average."""

    def __init__(self):
        super().__init__()
        self.model.gain = nn.Parameter(torch.ones(()))
        self.shadows = [[p.detach().clone().to(DEVICE) for p in self.parameters()] for _ in range(4)]

    @torch.no_grad()
    def on_train_batch_end(self, *args):
        parameters, (subtracted, interpolated, rebound, at_once) = list(self.parameters()), self.shadows
        for index, parameter in enumerate(parameters):
            subtracted[index].sub_(0.5 * (subtracted[index] - parameter))
            interpolated[index].lerp_(parameter.data, 0.3)
            rebound[index] = 0.9 * rebound[index] + 0.1 * parameter
        torch._foreach_sub_(at_once, torch._foreach_sub(at_once, parameters), alpha=0.2)

    @torch.no_grad()
    def on_train_end(self):
        torch._foreach_copy_(list(self.parameters()), [sum(shadows) / 4 for shadows in zip(*self.shadows, strict=True)])


class DiffusersAverage(Task):
    def __init__(self):
        from diffusers.training_utils import EMAModel

        super().__init__()
        self.average = EMAModel(self.parameters(), decay=0.5)
        self.average.to(DEVICE)

    def on_train_batch_end(self, *args):
        self.average.step(self.parameters())

    def on_train_end(self):
        self.average.copy_to(self.parameters())


class ClippedByLargest(Task):
    """The head has one row, so one rank's shard of it is empty."""

    def on_before_optimizer_step(self, optimizer):
        nn.utils.clip_grad_norm_(self.parameters(), 0.1, norm_type=torch.inf)
        gradient = self.model.head.weight.grad
        gradient.div_(gradient.abs().max().item() + (gradient.abs() + 1).min().item())


@pytest.mark.parametrize(
    "kind", [HeldAnywhere, OwnOptimizer, Subclassed, SharedMemory, Averaged, DiffusersAverage, ClippedByLargest]
)
@pytest.mark.core
def test_a_module_trains_as_on_one_device(ranks, kind):
    if kind is DiffusersAverage and not os.environ.get("EXHAUSTIVE"):
        pytest.skip("diffusers is slow to import")

    def run(strategy=None):
        make_trainer(strategy=strategy).fit(module := kind(), loader(batches(3)))
        return weights(module)

    assert_close(ranks(2, run), run("auto"))


def test_only_weights_with_elements_in_common_stay_whole():
    model, fused = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(4))), torch.randn(4, 14)
    for layer, start in zip(model, (0, 4, 8, 10), strict=True):
        layer.weight = nn.Parameter(fused[:, start : start + 4])
    model.append(nn.utils.spectral_norm(nn.Linear(4, 4)))
    assert [row.name for row in make_plan(model, ranks=2).parameters if row.group is None] == ["2.weight", "3.weight"]


def test_a_reference_follows_its_parameter_into_shards_and_back(ranks):
    def run():
        module = Subclassed()
        layer = module.model.layers[0].up
        weight, start = layer.weight, whole(layer.weight)
        (trainer := make_trainer()).fit(module, loader(batches(1)))
        module.float()
        trained, shard = whole(layer.weight), layer.weight
        assert isinstance(shard, Fast) and shard.gain == 2.0 and not isinstance(layer.bias, Fast)
        assert torch.equal(whole(weight), trained) and not torch.equal(start, trained)
        trainer.strategy.unshard_model()
        weight.data.mul_(2)
        shard.gain = 3.0
        assert type(layer.weight) is Fast and layer.weight.gain == 3.0
        assert torch.equal(layer.weight, 2 * trained) and torch.equal(shard + 0, 2 * trained)

    ranks(2, run)


def assign(model):
    model.layers[0].up.weight = nn.Parameter(torch.full((2 * WIDTH, WIDTH), 0.1))
    model.head.bias = None


def tie(model):
    model.layers[1].up.weight = model.layers[0].up.weight


def resize(model):
    block = model.layers[0]
    block.up.weight.data, block.up.bias.data = whole(block.up.weight)[:5], whole(block.up.bias)[:5]
    block.down.weight = nn.Parameter(whole(block.down.weight)[:, :5].clone())


@pytest.mark.parametrize("change", [assign, tie, resize])
@pytest.mark.core
def test_the_next_run_uses_a_parameter_that_was_changed_after_a_fit(ranks, change):
    class CallsItself(Task):
        def forward(self, x):
            return self.model(x)

        def loss(self, x, y, index):
            return nn.functional.mse_loss(self(x), y)

    def run(strategy=None):
        make_trainer(strategy=strategy).fit(module := CallsItself(), loader(batches(1)))
        change(module.model)
        make_trainer(strategy=strategy).fit(module, loader(batches(2)))
        return weights(module)

    assert_close(ranks(2, run), run("auto"))


def test_resizing_during_a_run_is_refused(ranks):
    class Growing(Task):
        def on_train_start(self):
            with pytest.raises(RuntimeError, match="model.stem.bias was resized during a run.*between two runs"):
                self.model.stem.bias.data = torch.zeros(3)

    ranks(2, lambda: make_trainer().fit(Growing(), loader(batches(1))))
