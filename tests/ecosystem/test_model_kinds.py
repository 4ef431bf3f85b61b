"""Modules of many kinds, written as their papers' code is, under DDP and under our strategy."""

import copy

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.device import DEVICE
from tests.ranks import rank
from tests.training import Block, Net, Task, assert_close, assert_same_training, batches, fit, sgd, weights


def noise(shape, index):
    return torch.randn(shape, generator=torch.Generator().manual_seed(10 * index + rank())).to(DEVICE)


class Diffusion(Task):
    class Stage(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.convolution, self.time = nn.GroupNorm(1, 2), nn.Conv1d(2, 2, 3, padding=1), nn.Linear(8, 4)

        def forward(self, x, time):
            angles = time[:, None] * 10 ** -torch.arange(4.0, device=x.device)
            scale, shift = self.time(torch.cat([angles.sin(), angles.cos()], 1)).unsqueeze(-1).chunk(2, 1)
            return self.convolution(F.silu(self.norm(x) * (1 + scale) + shift))

    def __init__(self):
        super().__init__(lambda: nn.ModuleList(self.Stage() for _ in range(3)))
        self.register_buffer("alphas", torch.linspace(0.9999, 0.98, 1000).cumprod(0))

    def loss(self, x, y, index):
        x, time = x.view(-1, 2, 4), 999 - 7 * torch.arange(len(x), device=x.device) - index
        target, alpha = noise(x.shape, index), self.alphas[time].view(-1, 1, 1)
        skip = self.model[0](alpha.sqrt() * x + (1 - alpha).sqrt() * target, time.float())
        return F.mse_loss(self.model[2](self.model[1](skip, time.float()) + skip, time.float()), target)


class Contrastive(Task):
    def __init__(self):
        super().__init__()
        self.other, self.logit_scale = nn.Sequential(Block(), Block()), nn.Parameter(torch.tensor(1.0))
        del self.model.head

    def loss(self, x, y, index):
        with torch.no_grad():
            self.logit_scale.clamp_(max=0.9)
        first, second = (
            self.all_gather(F.normalize(features), sync_grads=True).flatten(0, 1)
            for features in (self.model.body(x), self.other(x.flip(1)))
        )
        return F.cross_entropy(self.logit_scale.exp() * first @ second.T, torch.arange(len(first), device=x.device))


class SelfDistillation(Task):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.model).requires_grad_(False)
        self.register_buffer("center", torch.zeros(1, 1))

    def loss(self, x, y, index):
        with torch.no_grad():
            for teacher, student in zip(self.teacher.parameters(), self.model.parameters(), strict=True):
                teacher.data = teacher.data * 0.9 + student.data * 0.1
            target = self.teacher(x + 0.5 * noise(x.shape, index))
            self.center = self.center * 0.9 + target.float().mean(0, keepdim=True) * 0.1
        return F.mse_loss(self.model(x), target - self.center + y)


class Recurrent(Task):
    def __init__(self):
        super().__init__(lambda: nn.Linear(8, 1))
        self.rnn, self.lstm = nn.GRU(2, 4, 2, batch_first=True), nn.LSTM(4, 8, batch_first=True)
        self.cells = nn.ModuleList([nn.GRUCell(8, 8), nn.GRUCell(8, 8)])

    def loss(self, x, y, index):
        states, hidden = self.lstm(self.rnn(x.view(-1, 4, 2))[0])[0], x.new_zeros(len(x), 8)
        for state in states.unbind(1):
            for cell in self.cells:
                hidden = cell(state, hidden)
        return F.mse_loss(self.model(hidden), y)


class Graph(Task):
    class Convolution(nn.Module):
        def __init__(self):
            super().__init__()
            self.message, self.weight = nn.Linear(8, 8), nn.Parameter(torch.eye(8))

        def forward(self, nodes, edges):
            messages = self.message(nodes[edges[0]])
            return (
                nodes @ self.weight + torch.zeros_like(messages[: len(nodes)]).index_add(0, edges[1], messages)
            ).tanh()

    def __init__(self):
        super().__init__(lambda: nn.ModuleList([self.Convolution(), self.Convolution()]))
        self.kinds = nn.Embedding(4, 8)

    def loss(self, x, y, index):
        edges = torch.tensor([[0, 1, 2, 3, 0, 2], [1, 2, 3, 0, 2, 1]], device=x.device)[:, : 5 + rank()]
        nodes = x + self.kinds(torch.arange(4, device=x.device))
        for layer in self.model:
            nodes = layer(nodes, edges)
        return F.mse_loss(nodes.sum(1, keepdim=True), y)


class Attention(Task):
    def __init__(self):
        super().__init__(lambda: nn.Transformer(8, 2, 2, 2, 16, dropout=0.0, activation="gelu", batch_first=True))

    def loss(self, x, y, index):
        source = x.view(2, -1, 8)
        return F.mse_loss(self.model(source, source.flip(1))[..., 0].flatten(), y.flatten())


class ActorCritic(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.actor, self.critic, self.log_std = nn.Sequential(Block(), Block()), Net(), nn.Parameter(torch.zeros(8))
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        self.automatic_optimization = False

    def act(self, state, index):
        return self.actor(state).tanh() + self.log_std.exp() * 0.3 * noise(state.shape, index)

    def training_step(self, batch, index):
        (state, reward), (for_actor, for_critic) = batch, self.optimizers()
        with torch.no_grad():
            goal = reward + 0.5 * self.target(self.act(state, index))
        for optimizer, loss in (
            (for_critic, lambda: F.mse_loss(self.critic(state), goal)),
            (for_actor, lambda: -self.critic(self.act(state, index)).float().mean()),
        ):
            value = loss()
            optimizer.zero_grad()
            self.manual_backward(value)
            self.clip_gradients(optimizer, 1.0)
            optimizer.step()
        for target, live in zip(self.target.parameters(), self.critic.parameters(), strict=True):
            target.data.copy_(0.1 * live.data + 0.9 * target.data)

    def configure_optimizers(self):
        return sgd([self.log_std, *self.actor.parameters()]), sgd(self.critic.parameters())


class GradientPenaltyGan(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.generator, self.critic = nn.Sequential(Block(), Block()), Net()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        real, (for_generator, for_critic) = batch[0], self.optimizers()
        with self.toggled_optimizer(for_critic):
            fake = self.generator(noise(real.shape, index))
            between = (0.5 * real + 0.5 * fake).detach().requires_grad_()
            (slope,) = torch.autograd.grad(self.critic(between).sum(), between, create_graph=True)
            gap = self.critic(fake).float().mean() - self.critic(real).float().mean()
            self.manual_backward(gap + (slope.norm(dim=1) - 1).square().mean())
            for_critic.step()
            for_critic.zero_grad()
        with self.toggled_optimizer(for_generator):
            self.manual_backward(-self.critic(self.generator(noise(real.shape, index))).float().mean())
            for_generator.step()
            for_generator.zero_grad()

    def configure_optimizers(self):
        return sgd(self.generator.parameters()), sgd(self.critic.parameters())


KINDS = [Diffusion, Contrastive, SelfDistillation, Recurrent, Graph, Attention, ActorCritic, GradientPenaltyGan]


@pytest.mark.parametrize("kind", KINDS)
def test_the_result_is_ddps(ranks, kind):
    data = batches(3)
    expected = ranks(2, fit, kind, data, strategy="ddp_find_unused_parameters_true")[0]
    assert_close(ranks(2, fit, kind, data), expected)
    for precision in ("bf16-mixed", "16-mixed"):
        results = ranks(2, fit, kind, data, precision=precision, plugin={"init_scale": 256})
        assert_same_training(results, expected, weights(kind()), 0.2)
