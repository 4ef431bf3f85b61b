"""Recurrent layers and cells compute in the dtype of the plan, which cuDNN's autocast rule would not."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from lightning_mixedprec import MasterAdamW
from tests.training import WIDTH, Task, assert_same_training, batches, fit, plain_loop, weights


class Projected(nn.GRU):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        states, last = super().forward(x)
        return self.out(states), last


class Recurrent(nn.Module):
    def __init__(self, expected=None):
        super().__init__()
        layers = {"lstm": nn.LSTM(WIDTH, WIDTH), "plain": nn.RNN(WIDTH, WIDTH), "own": Projected()}
        cells = {"lstm_cell": nn.LSTMCell(WIDTH, WIDTH), "gru_cell": nn.GRUCell(WIDTH, WIDTH)}
        self.core, self.head, self.expected = nn.ModuleDict(layers | cells), nn.Linear(WIDTH, 1), expected

    def forward(self, x):
        core, state = self.core, torch.zeros_like(x)
        layers = [
            core.lstm(x[None], (state[None], state[None]))[0][0],
            core.plain(pack_sequence(list(x[:, None])))[0].data,
            *(output[0] for output in core.own(x[None])),
        ]
        cells = [core.lstm_cell(x)[0], core.gru_cell(x, state)]
        if self.expected:
            assert {output.dtype for output in layers} == {self.expected}
            assert {output.dtype for output in cells} <= {self.expected, torch.float32}
        return self.head(sum(output.float() for output in layers + cells))


def by_module(state):
    owners = {name.rpartition(".")[0] for name in state}
    return {o: torch.cat([v.float().flatten() for k, v in state.items() if k.startswith(f"{o}.")]) for o in owners}


def optimizer(parameters):
    return MasterAdamW(parameters, lr=0.3, eps=1.0)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    ("precision", "strategy", "dtype"),
    [
        ("bf16-mixed", {}, torch.bfloat16),
        ("bf16-true", {}, torch.bfloat16),
        ("16-mixed", {}, torch.float16),
        ("bf16-true", {"keep_fp32": "model.core.*"}, torch.float32),
        ("32-true", {"parts": {"model.core.*": "bf16"}}, torch.float32),
    ],
)
def test_recurrent_modules_train_in_the_planned_dtype(ranks, size, precision, strategy, dtype):
    def make(expected=None):
        return Task(lambda: Recurrent(expected), optimizer)

    data, plugin = batches(2), {"init_scale": 64} if precision == "16-mixed" else None
    results = ranks(size, fit, lambda: make(dtype), data, precision=precision, strategy=strategy, plugin=plugin)
    expected, start = by_module(plain_loop(make, data)), by_module(weights(make()))
    assert_same_training([by_module(result) for result in results], expected, start, share=0.25)
