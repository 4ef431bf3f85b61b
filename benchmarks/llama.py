"""A model with Llama's modules and shapes, so that the benchmarks need neither transformers nor a download."""

from dataclasses import dataclass

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn


@dataclass(frozen=True)
class Shape:
    width: int
    hidden: int
    layers: int
    heads: int
    key_heads: int
    vocabulary: int


SHAPES = {
    "tiny": Shape(32, 64, 2, 2, 1, 64),
    "40m": Shape(768, 2048, 6, 12, 4, 2048),
    "350m": Shape(2048, 5632, 6, 16, 8, 16384),
    "1b": Shape(2048, 8192, 16, 32, 8, 32000),
    "70b": Shape(8192, 28672, 80, 64, 8, 128256),
}


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def reset_parameters(self):
        nn.init.ones_(self.weight)

    def forward(self, x):
        return F.rms_norm(x, x.shape[-1:], self.weight.to(x.dtype), 1e-5)


class Layer(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.head_width = shape.width // shape.heads
        keys = shape.key_heads * self.head_width
        self.attention_norm, self.mlp_norm = Norm(shape.width), Norm(shape.width)
        self.q, self.k, self.v = (nn.Linear(shape.width, size, bias=False) for size in (shape.width, keys, keys))
        self.o = nn.Linear(shape.width, shape.width, bias=False)
        self.gate, self.up = (nn.Linear(shape.width, shape.hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(shape.hidden, shape.width, bias=False)

    def forward(self, x, cos, sin):
        normed = self.attention_norm(x)
        q, k, v = (f(normed).unflatten(-1, (-1, self.head_width)).transpose(1, 2) for f in (self.q, self.k, self.v))
        q, k = rotated(q, cos, sin), rotated(k, cos, sin)
        k, v = (part.repeat_interleave(q.shape[1] // part.shape[1], 1) for part in (k, v))
        x = x + self.o(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def rotated(x, cos, sin):
    (first, second), cos, sin = x.chunk(2, -1), cos.to(x.dtype), sin.to(x.dtype)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Llama(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.head_width = shape.width // shape.heads
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.layers = nn.ModuleList(Layer(shape) for _ in range(shape.layers))
        self.norm, self.head = Norm(shape.width), nn.Linear(shape.width, shape.vocabulary, bias=False)

    def forward(self, tokens):
        """The loss of predicting each next token."""
        x = self.embedding(tokens[:, :-1])
        rates = 10000 ** -(torch.arange(0, self.head_width, 2, device=x.device) / self.head_width)
        angles = torch.arange(x.shape[1], device=x.device)[:, None] * rates
        cos, sin = angles.cos(), angles.sin()
        for layer in self.layers:
            x = layer(x, cos, sin)
        return F.cross_entropy(self.head(self.norm(x)).float().flatten(0, 1), tokens[:, 1:].flatten())


class Pretraining(L.LightningModule):
    def __init__(self, model, make_optimizer):
        super().__init__()
        self.model, self.make_optimizer = model, make_optimizer

    def training_step(self, tokens, index):
        return self.model(tokens)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def quiet_trainer(**options):
    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary", "use_distributed_sampler")
    return L.Trainer(**{**dict.fromkeys(off, False), "max_epochs": 1, **options})
