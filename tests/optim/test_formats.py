import os

import pytest
import torch

from lightning_mixedprec.optim.formats import join, round_bf16, split
from tests.optim.cases import BF16, FP16, FP32, bits

pytestmark = pytest.mark.cpu_only


def floats(patterns):
    return torch.as_tensor(patterns, dtype=torch.int64).int().view(FP32)


def assert_rebuilds(values):
    values = values[values.isfinite()]
    assert torch.equal(bits(join(*split(values, BF16, torch.int16))), bits(values))


def test_split_and_join_are_exact_for_every_high_half_and_every_low_half():
    every = torch.arange(2**16)
    assert_rebuilds(floats((every[:, None] << 16) + torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])))
    assert_rebuilds(floats((torch.tensor([0, 1, 0x3F80, 0x3FFF, 0x7F7F, 0x8000, 0xFF7F])[:, None] << 16) + every))


@pytest.mark.skipif("EXHAUSTIVE" not in os.environ, reason="takes a minute; set EXHAUSTIVE=1")
def test_split_and_join_are_exact_for_every_finite_value():
    run = torch.arange(2**18, dtype=torch.int32)
    for start in range(-(2**31), 2**31, len(run)):
        if floats(start).isfinite():
            values = (run + start).view(FP32)
            assert torch.equal(bits(join(*split(values, BF16, torch.int16))), bits(values))


def test_the_weight_is_the_nearest_bf16_with_ties_away_from_zero():
    values = torch.randn(100_000, generator=torch.Generator().manual_seed(0))
    values = values[bits(values) & 0xFFFF != 0x8000]
    assert torch.equal(split(values, BF16, torch.int16)[0], values.bfloat16())
    ties = torch.tensor([1 + 2**-8, -1 - 2**-8, 1 + 3 * 2**-8])
    assert split(ties, BF16, torch.int16)[0].tolist() == [1 + 2**-7, -1 - 2**-7, 1 + 2**-6]


def test_a_nan_stays_a_nan_and_an_infinity_an_infinity():
    nans = floats([0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001, 0xFF800001, 0x7FC00000])
    weight, remainder = split(nans, BF16, torch.int16)
    assert weight.isnan().all() and join(weight, remainder).isnan().all() and round_bf16(nans, 0xFFFF).isnan().all()
    infinities = torch.tensor([torch.inf, -torch.inf])
    assert torch.equal(join(*split(infinities, BF16, torch.int16)), infinities)
    assert torch.equal(round_bf16(infinities, 0xFFFF).float(), infinities)


def test_stochastic_rounding_is_unbiased_over_all_noise():
    values = torch.tensor([[1.2345678], [-3.3e-7], [2.0]])
    assert torch.equal(round_bf16(values, torch.arange(2**16)).double().mean(1, keepdim=True), values.double())


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_a_full_master_counts_only_where_the_weight_still_is_its_rounding(dtype):
    master = torch.randn(100_000, generator=torch.Generator().manual_seed(0))
    assert torch.equal(join(master.to(dtype), master), master)
    neighbour = (bits(master.to(dtype)) + 2).view(dtype)
    assert torch.equal(join(neighbour, master), neighbour.float())
