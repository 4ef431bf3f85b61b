from functools import partial

import pytest
import torch
from torch import nn

from lightning_mixedprec.optim import MasterAdamW
from lightning_mixedprec.optim.safety import find_rounding_risks, unscales_in_fp32
from tests.optim.cases import BF16, BF16_MOMENTS, FP16, FP32

pytestmark = pytest.mark.cpu_only

WEIGHT, MOMENTS, STALLS = ("weight", "error"), ("moments", "error"), ("moments", "warning")


def optimi(name="AdamW", **settings):
    return lambda params: getattr(pytest.importorskip("optimi"), name)(params, lr=1e-3, **settings)


def torchao(**settings):
    return lambda params: pytest.importorskip("torchao.optim")._AdamW(params, **settings)


def summary(optimizer, **arguments):
    return [(exposure.what, exposure.severity) for exposure in find_rounding_risks(optimizer, **arguments)]


class Subclass(MasterAdamW):
    pass


@pytest.mark.parametrize(
    ("make", "dtype", "expected"),
    [
        (torch.optim.AdamW, FP32, []),
        (torch.optim.AdamW, BF16, [WEIGHT, MOMENTS]),
        (torch.optim.RMSprop, FP16, [WEIGHT, MOMENTS]),
        (torch.optim.SGD, BF16, [WEIGHT]),
        (partial(torch.optim.SGD, momentum=0.9), BF16, [WEIGHT, MOMENTS]),
        (MasterAdamW, BF16, []),
        (Subclass, FP16, []),
        (partial(MasterAdamW, master_weights=False, **BF16_MOMENTS), BF16, []),
        (optimi(), BF16, []),
        (optimi(), FP16, [STALLS]),
        (optimi(betas=(0.9, 0.999)), BF16, [STALLS]),
        (optimi(kahan_sum=False), BF16, [WEIGHT, MOMENTS]),
        (optimi("SGD", momentum=0.9), BF16, []),
        (torchao(), BF16, [WEIGHT, MOMENTS]),
        (torchao(bf16_stochastic_round=True), BF16, [STALLS]),
        (torchao(bf16_stochastic_round=True, betas=(0.9, 0.95)), BF16, []),
        (torchao(bf16_stochastic_round=True), FP16, [WEIGHT, MOMENTS]),
    ],
)
def test_the_settings_predict_what_the_real_state_shows(make, dtype, expected):
    weight, frozen = nn.Parameter(torch.ones(4, dtype=dtype)), nn.Parameter(torch.ones(4, dtype=BF16), False)
    optimizer = make([weight, frozen])
    assert summary(optimizer) == expected
    assert not optimizer.state
    weight.grad = torch.ones_like(weight)
    with torch.compiler.set_stance("force_eager"):
        optimizer.step()
    assert summary(optimizer) == expected
    assert all(found.parameter is weight and found.dtype == dtype for found in find_rounding_risks(optimizer))


@pytest.mark.parametrize("beta2", [0.99, 0.996, 0.997, 0.999])
def test_the_moment_warning_comes_exactly_where_bf16_cannot_decay(beta2):
    every_mantissa = (1 + torch.arange(128) / 128).bfloat16()
    stuck = ((every_mantissa.float() * beta2).bfloat16() == every_mantissa).any().item()
    assert bool(summary(optimi(betas=(0.9, beta2))([nn.Parameter(every_mantissa)]))) == stuck


def defined_in(module):
    kind = type("FusedAdam", (torch.optim.Optimizer,), {"__module__": module})
    weight = nn.Parameter(torch.ones(4, dtype=BF16))
    return weight, type("Mine", (kind,), {})([weight], {"betas": (0.9, 0.999), "master_weights": True})


def test_a_family_is_known_by_its_modules_and_not_by_its_class_name():
    assert summary(defined_in("deepspeed.ops.adam.fused_adam")[1]) == [WEIGHT, MOMENTS]
    assert summary(defined_in("bitsandbytes.optim.adam")[1]) == [WEIGHT]
    assert summary(defined_in("optimizers")[1]) == [("weight", "warning")]


def test_an_unknown_optimizer_is_judged_by_its_state():
    weight, optimizer = defined_in("somewhere")
    assert summary(optimizer, stepped=True) == [WEIGHT]
    optimizer.state[weight]["exp_avg_sq"] = torch.ones(4)
    assert summary(optimizer) == [WEIGHT]
    optimizer.state[weight]["master_copy"] = torch.ones(4, dtype=FP16)
    assert summary(optimizer) == [WEIGHT]
    optimizer.state[weight]["master_copy"] = torch.ones(4)
    assert summary(optimizer) == []
    optimizer.state[weight]["exp_avg_sq"] = torch.ones(4, dtype=BF16)
    assert summary(optimizer) == [STALLS]


def test_only_master_adamw_unscales_in_fp32():
    weights = [nn.Parameter(torch.ones(4, dtype=FP16))]
    makers = (MasterAdamW, torch.optim.AdamW, partial(torch.optim.AdamW, fused=True), optimi())
    assert [unscales_in_fp32(make(weights)) for make in makers] == [True, False, False, False]
