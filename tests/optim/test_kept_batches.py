"""Whatever happens between two steps, an optimizer that keeps its batches equals one that makes them anew."""

import copy
import gc
import weakref
from unittest.mock import patch

import pytest
import torch
from torch import nn

from lightning_mixedprec.optim import MasterAdamW, kept_batches
from tests.device import DEVICE
from tests.optim.cases import BF16, assert_same_bits, snapshot
from tests.training import Task, batches, fit


def move_weight(optimizer, weight):
    weight.data = weight.data.clone()


def transpose_weight_in_memory(optimizer, weight):
    weight.data = weight.data.t()


def move_state(optimizer, weight):
    for name, value in optimizer.state[weight].items():
        optimizer.state[weight][name] = value.clone()


def move_state_through_data(optimizer, weight):
    optimizer.state[weight]["exp_avg"].data = optimizer.state[weight]["exp_avg"].clone()


def count_in_python(optimizer, weight):
    optimizer.state[weight]["step"] = 7


def widen_gradient(optimizer, weight):
    weight.grad_dtype = None
    weight.grad = weight.grad.float()


EDITS = [
    move_weight,
    transpose_weight_in_memory,
    move_state,
    move_state_through_data,
    count_in_python,
    widen_gradient,
    lambda optimizer, weight: optimizer.state.clear(),
    lambda optimizer, weight: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())),
    lambda optimizer, weight: optimizer.param_groups[0].update(exp_avg_dtype=torch.float32),
    lambda optimizer, weight: optimizer.param_groups[0].update(fused=False),
    lambda optimizer, weight: optimizer.param_groups[0]["params"].reverse(),
    lambda optimizer, weight: optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]}),
    lambda optimizer, weight: setattr(weight, "grad", None),
    lambda optimizer, weight: setattr(weight, "grad", weight.grad.t()),
]


def train(edit, keep):
    torch.manual_seed(0)
    parameters = [nn.Parameter(torch.randn(8, 8, device=DEVICE, dtype=BF16)) for _ in range(2)]
    optimizer, old = MasterAdamW(parameters, lr=0.1, exp_avg_dtype=BF16), []
    for step in range(5):
        # Held, so that nothing new can have an old address.
        old += [(p.data, p.grad, [torch.as_tensor(t).data for t in optimizer.state[p].values()]) for p in parameters]
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        if step == 2:
            edit(optimizer, parameters[0])
        if not keep:
            vars(optimizer).pop("_kept", None)
        optimizer.step()
    return snapshot(optimizer)


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_between_steps_is_seen(edit):
    assert_same_bits(train(edit, keep=True), train(edit, keep=False))


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.core
def test_a_run_makes_its_batches_once(ranks, size):
    def run():
        with patch.object(kept_batches, "batches_of", wraps=kept_batches.batches_of) as batches_of:
            fit(lambda: Task(optimizer=MasterAdamW), batches(3), precision="bf16-true")
        return batches_of.call_count

    assert ranks(size, run) == [1] * size


def test_no_gradient_or_state_is_kept_alive():
    weight = nn.Parameter(torch.ones(8, device=DEVICE, dtype=BF16))
    optimizer, weight.grad = MasterAdamW([weight]), torch.ones_like(weight)
    optimizer.step()
    references = [weakref.ref(tensor) for tensor in (weight.grad, *optimizer.state[weight].values())]
    optimizer.zero_grad()
    optimizer.state.clear()
    gc.collect()
    assert [reference() for reference in references] == [None] * 5
