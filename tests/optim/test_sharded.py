"""MasterAdamW on DTensors, against itself on whole tensors."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from lightning_mixedprec.core.dtensors import laid_out_as
from lightning_mixedprec.optim import MasterAdamW
from lightning_mixedprec.optim.masters import keeps_master, load_state, master_of, seed_master
from lightning_mixedprec.optim.stepping import step_with_factor
from tests.device import DEVICE
from tests.optim.cases import BF16, BF16_MOMENTS, FP32, WEIGHTS, assert_same_bits
from tests.ranks import rank, world
from tests.training import whole

# Uneven shards, an empty one, and a plain tensor among them.
SHAPES = [(7, 9), (1, 40), (64,), (5,)]


def values(seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for shape in SHAPES]


def spread(tensors, dtype, placement):
    tensors = [tensor.to(DEVICE, dtype, copy=True) for tensor in tensors]
    if world() > 1:
        mesh = init_device_mesh(DEVICE, (world(),))
        tensors[:-1] = [distribute_tensor(tensor, mesh, [placement], src_data_rank=None) for tensor in tensors[:-1]]
    return [nn.Parameter(tensor) for tensor in tensors]


def train(weights, steps, saved=None, placement=None, **settings):
    """Returns whole tensors: the weights, the optimizer's state dict and the masters."""
    dtype, layout = WEIGHTS[weights]
    parameters = spread(saved[0] if saved else values(0), dtype, placement or Shard(0))
    optimizer = MasterAdamW(parameters, lr=0.01, **layout, **BF16_MOMENTS, **settings)
    if saved:
        load_state(optimizer, saved[1], dict(enumerate(saved[0])))
    for parameter, value in zip(parameters, values(0), strict=True):
        if not saved and keeps_master(optimizer, parameter):
            seed_master(optimizer, parameter, laid_out_as(parameter, value))
    for step in steps:
        for parameter, grad in zip(parameters, values(step), strict=True):
            parameter.grad = laid_out_as(parameter, grad.bfloat16().to(dtype))
        step_with_factor(optimizer, 0.3)
    packed = optimizer.state_dict()
    packed["state"] = {i: {name: whole(value) for name, value in entry.items()} for i, entry in packed["state"].items()}
    masters = [whole(master_of(parameter, optimizer.state[parameter])) for parameter in parameters]
    return [whole(parameter) for parameter in parameters], packed, masters


def flat(result):
    weights, packed, masters = result
    state = {(index, name): value for index, entry in packed["state"].items() for name, value in entry.items()}
    return state | dict(enumerate(weights + masters))


@pytest.mark.parametrize("fused", [None, False], ids=["kernel", "reference"])
@pytest.mark.parametrize("weights", WEIGHTS)
def test_shards_and_replicas_give_the_bits_of_whole_tensors(ranks, weights, fused):
    expected = flat(train(weights, range(1, 5), fused=fused))
    for placement in (Shard(0), Replicate()):
        for result in ranks(2, train, weights, range(1, 5), placement=placement, fused=fused):
            assert_same_bits(flat(result), expected)


def test_a_chain_of_resumes_across_world_sizes_and_patterns_is_the_unbroken_run(ranks):
    saved = None
    for step, (size, weights) in enumerate([(1, "remainder"), (2, "fp32"), (2, "bf16-master"), (1, "remainder")], 1):
        saved = ranks(size, train, weights, [step], saved)[-1]
    assert_same_bits(flat(saved), flat(train("remainder", range(1, 5))))


def load_state_that_fits_on_one_rank_only():
    (weight, *_), moments = spread(values(0), BF16, Shard(0)), torch.ones(7, 9)
    moments[-1] = 0.1
    optimizer = MasterAdamW([weight], **BF16_MOMENTS)
    saved = {**optimizer.state_dict(), "state": {0: {"exp_avg": moments}}}
    with pytest.raises(ValueError, match="would lose bits") as caught:
        load_state(optimizer, saved, {})
    return str(caught.value)


def test_every_rank_refuses_a_load_that_would_lose_bits_on_one(ranks):
    first, second = ranks(2, load_state_that_fits_on_one_rank_only)
    assert first == second


def first_moment_from_partial_gradients():
    weight = spread(values(0), FP32, Replicate())[2]
    weight.grad = DTensor.from_local(torch.full((64,), 1.0 + rank(), device=DEVICE), weight.device_mesh, [Partial()])
    optimizer = MasterAdamW([weight])
    optimizer.step()
    return optimizer.state[weight]["exp_avg"].to_local().cpu()


def test_partial_gradients_are_summed_first(ranks):
    torch.testing.assert_close(ranks(2, first_moment_from_partial_gradients), [torch.full((64,), 0.3)] * 2)
