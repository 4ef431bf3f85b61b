import warnings
from functools import partial

import pytest
import torch
from torch import nn

from lightning_mixedprec.optim import MasterAdamW
from lightning_mixedprec.optim.stepping import step_with_factor, takes_factor
from tests.device import DEVICE
from tests.optim.cases import BF16


class ReadsGradients(torch.optim.SGD):
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"][:1]:
            parameter.grad.clamp_(-0.1, 0.1)
        return super().step(closure)


@pytest.mark.parametrize(
    ("make", "inside"),
    [
        (partial(MasterAdamW, eps=0.1), True),
        (partial(MasterAdamW, eps=0.1, adam_w_mode=False, weight_decay=0.5), True),
        (partial(torch.optim.AdamW, eps=0.1, fused=True), True),
        (partial(torch.optim.SGD, momentum=0.9, fused=True), True),
        (partial(torch.optim.AdamW, eps=0.1), False),
        (partial(ReadsGradients, fused=True), False),
    ],
)
def test_a_step_with_a_factor_is_a_step_on_multiplied_gradients(make, inside):
    ours, oracle = ([nn.Parameter(torch.linspace(-1, 1, 20, device=DEVICE)) for _ in range(2)] for _ in range(2))
    optimizer, plain = make(ours, lr=0.1), make(oracle, lr=0.1)
    assert takes_factor(optimizer) == inside
    scheduler, calls = torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0), []
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    for factor in (0.01, 1.0, 0.0, 3.0):
        ours[0].grad = torch.linspace(-2, 5, 20, device=DEVICE)
        oracle[0].grad = ours[0].grad * factor
        assert step_with_factor(optimizer, factor, lambda: 7) == 7
        plain.step()
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            scheduler.step()
        torch.testing.assert_close(ours, oracle)
    assert len(calls) >= 4


def test_master_adamw_leaves_gradients_as_they_are_and_forgets_the_factor_after_an_error():
    weight = nn.Parameter(torch.ones(20, dtype=BF16))
    optimizer, weight.grad = MasterAdamW([weight]), torch.full_like(weight, 3)
    step_with_factor(optimizer, 1 / 7)
    assert (weight.grad == 3).all()
    torch.testing.assert_close(optimizer.state[weight]["exp_avg"], torch.full((20,), 0.3 / 7))
    with pytest.raises(ZeroDivisionError):
        step_with_factor(optimizer, 0.5, lambda: 1 / 0)
    assert optimizer.grad_factor == 1


def test_the_factor_is_not_rounded_to_the_dtype_of_the_gradients():
    weight, grad = nn.Parameter(torch.zeros(1000, dtype=BF16)), torch.linspace(1, 2, 1000).bfloat16()
    weight.grad = grad.clone()
    step_with_factor(torch.optim.SGD([weight], lr=1), 0.1234567)
    assert torch.equal(-weight, (grad.float() * 0.1234567).bfloat16())
