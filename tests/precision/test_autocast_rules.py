"""Losses and embeddings are as exact on CUDA as on a CPU, however they are called."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import cross_entropy

from tests.device import DEVICE
from tests.training import Task, batches, loader, make_trainer, sharded_trainer, whole

pytestmark = pytest.mark.core

LOSSES = {
    "function": lambda logits, labels: F.cross_entropy(logits, labels),
    "imported by name": cross_entropy,
    "module": nn.CrossEntropyLoss(label_smoothing=0.1),
    "operator": lambda logits, labels: torch._C._nn.cross_entropy_loss(logits, labels, None, 1),
    "probabilities": lambda logits, labels: F.cross_entropy(logits, F.one_hot(labels, 4000).to(logits.dtype)),
    "ctc": lambda logits, labels: F.ctc_loss(-logits[:, None].abs(), labels[None, :3] + 1, [16], [3]),
}


@pytest.mark.parametrize("sharded", [True, False])
def test_a_loss_of_16_bit_logits_is_computed_in_fp32(alone, sharded):
    generator = torch.Generator().manual_seed(0)
    values = (3 * torch.randn(16, 4000, generator=generator)).bfloat16()
    labels = torch.randint(3999, (16,), generator=generator)

    class Scoring(Task):
        def loss(self, x, y, index):
            self.found = {name: loss(values.to(DEVICE), labels.to(DEVICE)).item() for name, loss in LOSSES.items()}
            return super().loss(x, y, index)

    def run():
        sharded_trainer("bf16-mixed", {"shard_single_device": sharded}).fit(module := Scoring(), loader(batches(1)))
        return module.found

    expected = {name: loss(values.double(), labels).item() for name, loss in LOSSES.items()}
    assert alone.run(run) == [pytest.approx(expected, rel=2e-6)]


def test_the_rules_end_with_the_run():
    make_trainer("bf16-mixed").fit(Task(), loader(batches(1)))
    for name in ("aten::cross_entropy_loss", "aten::embedding"):
        assert not torch._C._dispatch_has_kernel_for_dispatch_key(name, "AutocastCUDA")


class Scaled(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens) * 2


class Table(nn.Module):
    def __init__(self, count, width):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(count, width))

    def forward(self, tokens):
        return F.embedding(tokens, self.weight, padding_idx=1)


@pytest.mark.parametrize("kind", [nn.Embedding, Scaled, Table])
@pytest.mark.parametrize("count", [2048, 4096])
def test_the_gradient_of_a_repeated_token_is_rounded_once(alone, kind, count):
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(3, (2, count // 2), generator=generator)
    pull = (1 + torch.randn(2, count // 2, 8, generator=generator)).bfloat16().float()

    class Embedding(Task):
        def loss(self, x, y, index):
            return (self.model(tokens.to(x.device)) * pull.to(x.device)).sum()

        def on_before_optimizer_step(self, optimizer):
            self.gradient = whole(self.model.weight.grad)

    def run():
        sharded_trainer("bf16-mixed").fit(module := Embedding(lambda: kind(5, 8)), loader(batches(1)))
        return module.gradient

    (exact := Embedding(lambda: kind(5, 8)).double()).loss(pull, None, 0).backward()
    torch.testing.assert_close(alone.run(run)[0].double(), exact.model.weight.grad, rtol=2**-8, atol=0)
