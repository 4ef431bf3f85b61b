"""A model whose activations outweigh it, and torch's profiler as the oracle of a CPU's peak."""

import ctypes
import gc
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.data import DataLoader

from tests.ranks import rank
from tests.training import Task, adamw, make_trainer, weights

WIDE, DEPTH = 32, 6
MARK = 211  # the bytes of an allocation that shows where a batch begins


class Layer(nn.Module):
    def __init__(self, hidden=4 * WIDE):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(WIDE), nn.Linear(WIDE, WIDE)
        self.mlp = nn.Sequential(nn.Linear(WIDE, hidden), nn.GELU(), nn.Linear(hidden, WIDE))

    def forward(self, x):
        x = x + self.mix(x.roll(1, 1)).tanh()
        return x + self.mlp(self.norm(x))


class Tower(nn.Module):
    def __init__(self, hidden=(4 * WIDE,) * DEPTH):
        super().__init__()
        self.stem, self.layers, self.head = nn.Linear(4, WIDE), nn.ModuleList(map(Layer, hidden)), nn.Linear(WIDE, 1)

    def forward(self, x):
        x = self.stem(x)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


class Sequences(Task):
    def __init__(self, build=Tower, optimizer=lambda parameters: adamw(parameters, eps=1e-3)):
        super().__init__(build, optimizer)

    def loss(self, x, y, index):
        return F.mse_loss(self.model(x), y)


def sequences(lengths):
    """Global batches of two rows."""
    generator = torch.Generator().manual_seed(0)
    return [(x := torch.randn(2, length, 4, generator=generator), x.sum(-1, keepdim=True)) for length in lengths]


def dealt(data, size):
    return DataLoader([tuple(column[rank() :: size].clone() for column in batch) for batch in data], batch_size=None)


class Choices(L.Callback):
    def __init__(self):
        self.found = []

    def on_train_batch_start(self, *args):
        torch.empty(MARK, dtype=torch.uint8, device="cpu")

    def on_train_batch_end(self, trainer, *args):
        self.found.append(trainer.strategy.memory_choice)


def train(data, make=Sequences, size=1, callbacks=(), precision="32-true", accumulate_grad_batches=1, **strategy):
    """The weights, and the choice for each batch."""
    module, choices = make(), Choices()
    options = {"accumulate_grad_batches": accumulate_grad_batches, "use_distributed_sampler": False}
    trainer = make_trainer(precision, strategy, callbacks=[choices, *callbacks], **options)
    trainer.fit(module, data if isinstance(data, DataLoader) else dealt(data, size))
    return weights(module), choices.found


def with_peaks(data, size=1, **options):
    """Also the allocator's peak in each batch. The data is made before, and so does not count."""
    data = dealt(data, size)
    gc.collect()  # or it would see the end of an earlier run
    # Without this flag the allocator's count misses the buffers that gloo's threads free.
    library = ctypes.CDLL(next(Path(torch.__file__).with_name("lib").glob("libc10.*")))
    counts_all = ctypes.c_bool.in_dll(library, "FLAGS_caffe2_report_cpu_memory_usage")
    counts_all.value = True
    try:
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
            torch.autograd._enable_record_function(False)  # operators would take most of the time
            result, choices = train(data, **options)
    finally:
        counts_all.value = False
        torch.autograd._enable_record_function(True)
    events = record.profiler.kineto_results.experimental_event_tree()
    fields = [e.extra_fields for e in sorted(events, key=lambda e: e.start_time_ns) if e.name == "[memory]"]
    line = [each.total_allocated - fields[0].total_allocated + fields[0].alloc_size for each in fields]
    starts = [at for at, each in enumerate(fields) if each.alloc_size == MARK]
    assert len(starts) == len(choices)
    return result, choices, [max(line[start:end]) for start, end in zip(starts, [*starts[1:], None], strict=True)]
