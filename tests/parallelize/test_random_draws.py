"""A compiled block's backward pass uses the numbers that its forward pass drew.

Given its draw, each block's output is proportional to its `gain`. So by Euler's theorem the gain times its gradient is
the loss, and under any other draw it is not.
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.device import DEVICE
from tests.training import Task, batches, loader, sharded_trainer, whole

WIDTH = 16


@torch.library.custom_op("tests::noise", mutates_args=())
def untagged_noise(like: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(like)


untagged_noise.register_fake(torch.empty_like)


def attention(x, h):
    query, value = (part.view(1, -1, 2, WIDTH // 2).transpose(1, 2) for part in (x, h))
    return F.scaled_dot_product_attention(query, query, value, dropout_p=0.5).transpose(1, 2).reshape(h.shape)


DRAWS = {
    "dropout": lambda x, h: F.dropout(h, 0.5),
    "two dropouts": lambda x, h: F.dropout(F.dropout(h, 0.5).relu(), 0.25),
    "channel dropout": lambda x, h: F.dropout1d(h, 0.5),
    "drop path": lambda x, h: h * h.new_empty(len(h), 1).bernoulli_(0.5),
    "bernoulli": lambda x, h: h * torch.bernoulli(x.sigmoid().detach()),
    "normal noise": lambda x, h: h * (1 + torch.randn_like(h)),
    "jitter": lambda x, h: h * torch.empty_like(h).uniform_(0, 2),
    "exponential": lambda x, h: h * torch.empty_like(h).exponential_(),
    "integers": lambda x, h: h * torch.randint(4, h.shape, device=h.device),
    "permutation": lambda x, h: h[torch.randperm(len(h), device=h.device)] * x,
    "multinomial": lambda x, h: h.gather(1, torch.multinomial(x.softmax(1), 1)) * x,
    "gumbel": lambda x, h: h * F.gumbel_softmax(x),
    "rrelu": lambda x, h: F.rrelu(h, 0.0, 1.0, training=True),
    "attention": attention,
    "custom operator": lambda x, h: h * untagged_noise(x.detach()),
    "checkpointed": lambda x, h: checkpoint(lambda h: F.dropout(h.relu(), 0.5), h, use_reentrant=False),
}
# It splits the graph as Inductor does, and generates no code.
QUICK = "aot_eager_decomp_partition"


class Drawing(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.draw, self.linear, self.gain = draw, nn.Linear(WIDTH, WIDTH), nn.Parameter(torch.ones(1, WIDTH))

    def forward(self, x):
        return DRAWS[self.draw](x, self.linear(x) * self.gain)


class SideBySide(Task):
    def __init__(self, draws):
        super().__init__(lambda: nn.ModuleList(Drawing(draw) for draw in draws))
        self.gaps = {}

    def loss(self, x, y, index):
        outputs = torch.stack([block(x) for block in self.model])
        self.losses, self.sizes = outputs.detach().sum((1, 2)), outputs.detach().norm(dim=(1, 2))
        return outputs.sum()

    def on_before_optimizer_step(self, optimizer):
        losses = self.trainer.strategy.reduce(self.losses).cpu()
        for block, loss, size in zip(self.model, losses, self.sizes.cpu(), strict=True):
            gap = float(((whole(block.gain) * whole(block.gain.grad)).sum() - loss).abs() / size)
            self.gaps[block.draw] = max(gap, self.gaps.get(block.draw, 0))


def redrawn(draws, **strategy):
    torch.compiler.reset()
    module = SideBySide(draws)
    trainer = sharded_trainer(strategy={"blocks": Drawing, **strategy}, gradient_clip_val=0.01)
    trainer.fit(module, loader(batches(2, 32, (WIDTH,))))
    assert list(module.gaps) == list(draws)
    return {draw: gap for draw, gap in module.gaps.items() if not gap < 1e-3}


@pytest.mark.parametrize("budget", [0, 0.5, 0.99])
@pytest.mark.core
def test_no_random_operation_is_run_again_under_a_memory_budget(alone, budget):
    options = {"backend": QUICK, "activation_memory_budget": budget}
    assert alone.run(redrawn, list(DRAWS), compile_blocks=options) == [{}]


@pytest.mark.parametrize("others", [{}, {"activation_checkpointing": True}], ids=str)
@pytest.mark.long
def test_the_speed_preset_keeps_its_draws(ranks, others):
    assert ranks(2, redrawn, ["dropout", "normal noise"], preset="speed", **others) == [{}, {}]


@pytest.mark.core
def test_a_budget_works_on_attention_with_grouped_queries(alone):
    class Grouped(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.outer = nn.Linear(8, 64), nn.Linear(32, 8)

        def forward(self, x):
            query, key, value = self.inner(x).unflatten(2, (8, 8)).transpose(1, 2).split([4, 2, 2], 1)
            mixed = F.scaled_dot_product_attention(query, key, value, enable_gqa=True)
            return x + self.outer(mixed.transpose(1, 2).flatten(2))

    class Attending(Task):
        def loss(self, x, y, index):
            return self.model(x).square().mean()

    def trained(compile_blocks):
        module = Attending(lambda: nn.Sequential(Grouped(), Grouped()))
        sharded_trainer("bf16-mixed", {"compile_blocks": compile_blocks}).fit(module, loader(batches(2, 2, (16, 8))))
        assert module.device.type == DEVICE
        return whole(module.model[0].inner.weight)

    found = alone.run(trained, {"backend": QUICK, "activation_memory_budget": 0.3})
    torch.testing.assert_close(found, alone.run(trained, False), atol=1e-3, rtol=0)
