"""A block's second run sees the generator and the autocast state of its first, however it is called."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.training import WIDTH, Block, Net, Task, batches, fit

CALLS = {
    "keyword": lambda layer, x: layer(given=x),
    "nested": lambda layer, x: layer(given={"states": [x]}),
    "object": lambda layer, x: layer(SimpleNamespace(states=x)),
    "on the host": lambda layer, x: layer(x.cpu()),
    "no tensor": lambda layer, x: x + layer(len(x)),
}


class Dropping(Block):
    def forward(self, given):
        x = given["states"][0] if isinstance(given, dict) else getattr(given, "states", given)
        x = (torch.linspace(0, 1, WIDTH).repeat(x, 1) if isinstance(x, int) else x).to(self.up.weight.device)
        return x + self.down(F.dropout(self.up(self.norm(x)), 0.5))


class Calling(Net):
    def __init__(self, call):
        super().__init__()
        self.layers, self.call = nn.ModuleList(Dropping() for _ in range(2)), call

    def body(self, x):
        x = self.stem(x)
        for layer in self.layers:
            x = CALLS[self.call](layer, x)
        return x


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("call", CALLS)
def test_recomputing_changes_no_weight(ranks, size, call):
    def run(on):
        options = {"precision": "bf16-mixed", "strategy": {"activation_checkpointing": on}}
        return fit(lambda: Task(lambda: Calling(call)), batches(2), **options)

    torch.testing.assert_close(ranks(size, run, True), ranks(size, run, False), rtol=0, atol=1e-6)
