"""Modules that use, edit and pass around things in ways that FSDP2 alone does not expect."""

import copy
import dataclasses
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor
from torch.func import functional_call

from tests.ranks import rank
from tests.training import Block, Net, Task


def share(module):
    """The rank, or the rank whose share the plain loop is working on."""
    return getattr(module, "share", rank())


def net_of(block, depth=3):
    net = Net(0)
    net.layers.extend(block() for _ in range(depth))
    return net


class Penalties(Task):
    def __init__(self):
        super().__init__()
        self.start = copy.deepcopy(self.model.layers).requires_grad_(False)

    def loss(self, x, y, index):
        decay = sum(weight.square().sum() for weight in self.model.parameters())
        loss = super().loss(x, y, index)
        pairs = zip(self.model.layers.parameters(), self.start.parameters(), strict=True)
        drift = sum((now - then).square().sum() for now, then in pairs)
        up = self.model.layers[1].up.weight
        return loss + 0.01 * decay + drift + 0.01 * (up.T @ up).norm() + 0.01 * (x @ up.detach().t()).mean() * loss


class GradientNorm(Task):
    def loss(self, x, y, index):
        loss = super().loss(x, y, index)
        gradients = torch.autograd.grad(loss, list(self.parameters()), create_graph=True)
        return loss + 0.01 * sum(gradient.square().sum() for gradient in gradients)


class FastWeights(Task):
    def loss(self, x, y, index):
        weights = dict(self.model.named_parameters())
        gradients = torch.autograd.grad(super().loss(x, y, index), list(weights.values()), create_graph=True)
        fast = {name: weights[name] - 0.1 * gradient for name, gradient in zip(weights, gradients, strict=True)}
        return F.mse_loss(functional_call(self.model, fast, (x,)), y)


class Jvp(Task):
    def forward(self, x):
        return self.model(x)

    def loss(self, x, y, index):
        value, tangent = torch.func.jvp(self, (x,), (torch.ones_like(x),))
        return F.mse_loss(value, y) + 0.1 * tangent.square().mean()


class PerSampleGradients(Task):
    def loss(self, x, y, index):
        def one(weights, row):
            return functional_call(self.model, weights, (row[None],)).sum()

        weights = {name: weight.detach() for name, weight in self.model.named_parameters()}
        gradients = torch.func.vmap(torch.func.grad(one), (None, 0))(weights, x)
        sizes = sum(gradient.flatten(1).square().sum(1) for gradient in gradients.values())
        return ((self.model(x) - y).square().squeeze(1) / sizes.sqrt()).mean()


class Leaking(Block):
    def forward(self, x):
        output = super().forward(x)
        self.kept = self.up(output).square().mean()
        return output


class SideExits(Task):
    """One pass is used only through an attribute, and in the other that attribute is made after the output."""

    def __init__(self):
        super().__init__(partial(net_of, Leaking))

    def loss(self, x, y, index):
        self.model(x.flip(1))
        first = self.model.layers[1].kept
        return super().loss(x, y, index) + first + sum(layer.kept for layer in self.model.layers)


class Editing(Block):
    def forward(self, x, losses, skips, shared):
        shared["last"] = super().forward(x + skips.pop()) + 0.5 * shared.get("last", 0)
        losses.append(0.1 * shared["last"].square().mean())
        return shared["last"]


class Containers(Task):
    def __init__(self):
        super().__init__(partial(net_of, Editing))

    def forward(self, x, losses, skips, shared):
        for layer in self.model.layers:
            x = layer(x, losses, skips, shared=shared)
        return x

    def loss(self, x, y, index):
        x = self.model.stem(x)
        losses, skips = [], [x, x.tanh(), x.sin()]
        x = self(x, losses, skips, {})
        assert (len(losses), skips) == (3, [])
        return F.mse_loss(self.model.head(x), y) + sum(losses)


@dataclasses.dataclass
class State:
    hidden: torch.Tensor
    history: list


class Stepping(Block):
    def forward(self, state):
        state.history.append(state.hidden)
        state.hidden = super().forward(state.hidden)


class StateObject(Task):
    def __init__(self):
        super().__init__(partial(net_of, Stepping))

    def loss(self, x, y, index):
        state = State(self.model.stem(x), [])
        for layer in self.model.layers:
            layer(state)
        return F.mse_loss(self.model.head(state.hidden + state.history[1]), y)


class Clamping(Block):
    def forward(self, x):
        self.up.weight.data.clamp_(-0.3, 0.3)
        with torch.no_grad():
            self.down.weight.copy_(F.normalize(self.down.weight.data.clone(), dim=1))
        return super().forward(x)


class EditsInForward(Task):
    def __init__(self):
        super().__init__(partial(net_of, Clamping, 2))


class GatheredByHand(Task):
    def loss(self, x, y, index):
        weight = self.model.layers[0].up.weight
        weight = weight.full_tensor() if isinstance(weight, DTensor) else weight
        return super().loss(x, y, index) + 0.1 * weight.square().sum()


class ComputedThenGathered(Task):
    """Written for shards: it calls `full_tensor()` on whatever it has computed from a block's weights."""

    def loss(self, x, y, index):
        weights = list(self.model.layers.parameters())
        up, scale = self.model.layers[0].up.weight, torch.tensor(0.5, device=x.device)
        norms = [weight.norm() for weight in self.parameters()]
        loss = super().loss(x, y, index)
        with torch.no_grad():
            constant = scale * up.norm()
        values = [
            up.norm(),
            up.float(),
            up.T.abs().max(0).values,
            up.norm().detach(),
            scale * torch.stack([weight.square().sum() for weight in weights]).mean(),
            constant,
            *norms,
        ]
        values = [value.full_tensor() for value in values] if isinstance(up, DTensor) else values
        assert {type(value) for value in values} <= {torch.Tensor, nn.Parameter}
        return loss * (1 + 0.01 * sum(value.mean() for value in values))


class Anchored(Task):
    """Elastic weight consolidation. Its anchors are made outside a step, from the shards."""

    def configure_optimizers(self):
        self.anchors = [(weight.detach().clone(), weight.detach().abs()) for weight in self.parameters()]
        return super().configure_optimizers()

    def loss(self, x, y, index):
        pairs = zip(self.parameters(), self.anchors, strict=True)
        self.drift = sum((importance * (weight - anchor).square()).sum() for weight, (anchor, importance) in pairs)
        return super().loss(x, y, index) * (1 + self.drift)


class MadeLikeAWeight(Task):
    def loss(self, x, y, index):
        torch.manual_seed(index)
        weight = self.model.layers[0].up.weight
        total = weight.new_zeros(())
        total += (x * weight.new_ones(x.shape[1]) @ (weight + torch.randn_like(weight)).T).tanh().mean()
        return super().loss(x, y, index) + total


class Borrowing(Task):
    """A block reads the weights of the one before it, and the loss looks rows up in a block's matrix."""

    def __init__(self):
        super().__init__()
        first, second = self.model.layers
        second.register_forward_hook(lambda block, inputs, output: output + first.down.bias * first.norm.weight)

    def loss(self, x, y, index):
        rows = F.embedding(x.argmax(1), self.model.layers[1].up.weight) + self.model.layers[0].up.weight[:1]
        return super().loss(x + rows, y, index)


USES = [
    GatheredByHand,
    ComputedThenGathered,
    Anchored,
    MadeLikeAWeight,
    Borrowing,
    Penalties,
    GradientNorm,
    FastWeights,
    Jvp,
    PerSampleGradients,
    SideExits,
    Containers,
    StateObject,
]


def by_assignment(teacher, student):
    for average, weight in zip(teacher, student, strict=True):
        average.data = average.data * 0.999 + weight.data * 0.001


@torch.no_grad()
def in_place(teacher, student):
    for average, weight in zip(teacher, student, strict=True):
        average.mul_(0.999).add_(weight, alpha=0.001)


@torch.no_grad()
def all_at_once(teacher, student):
    torch._foreach_lerp_([average.data for average in teacher], [weight.data for weight in student], 0.001)


class Momentum(Task):
    """Each update is too small for bf16, and comes after the student's forward pass."""

    def __init__(self, update):
        super().__init__()
        self.teacher, self.update = Net().requires_grad_(False), update

    def loss(self, x, y, index):
        query = self.model(x)
        self.update(list(self.teacher.parameters()), list(self.model.parameters()))
        return F.mse_loss(query, y + self.teacher(x))


class Uneven(Task):
    """Ranks skip a tower, drop other layers, and roll out for different lengths."""

    def __init__(self):
        super().__init__(partial(Net, 3))
        self.tower = nn.Sequential(Block(), Block())

    def loss(self, x, y, index):
        turn = share(self) + index
        with torch.no_grad():
            for _ in range(turn % 3):
                y = y + 0.1 * self.model(x)
        x = self.model.stem(self.tower(x) if turn % 4 == 2 else x)
        for depth, layer in enumerate(self.model.layers):
            x = x if depth == turn % 3 else layer(x)
        return F.mse_loss(self.model.head(x), y)
