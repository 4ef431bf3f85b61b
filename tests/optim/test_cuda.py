from functools import partial

import pytest
import torch
from torch import nn

from lightning_mixedprec.optim import MasterAdamW, transformer_engine_adam
from lightning_mixedprec.optim.kernels import cuda
from tests.device import needs_engine
from tests.optim import cases
from tests.optim.runs import assert_close, fit, oracle

pytestmark = pytest.mark.gpu_only


@pytest.mark.parametrize(("weights", "options"), cases.CASES)
def test_the_triton_kernel_agrees_with_the_reference(weights, options):
    cases.assert_agrees_with_reference(cuda.load(), weights, options, "cuda", largest=1_000_003)


def test_the_triton_kernel_rounds_moments_without_bias():
    cases.assert_moments_are_unbiased(cuda.load(), "cuda")


def test_the_triton_kernel_skips_on_found_inf():
    cases.assert_skips(cuda.load(), "cuda")


def test_a_step_never_waits_for_the_device():
    weight = nn.Parameter(torch.zeros(10_000, dtype=torch.bfloat16, device="cuda"))
    optimizer, weight.grad = MasterAdamW([weight], fused=True), torch.ones_like(weight)
    optimizer.grad_scale, optimizer.found_inf = torch.ones((), device="cuda"), torch.zeros((), device="cuda")
    optimizer.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.state[weight]["step"] == 2


@pytest.mark.parametrize("precision", ["bf16-true", "16-true", "bf16-mixed"])
def test_masters_follow_a_plain_loop(precision):
    assert_close(fit(partial(MasterAdamW, fused=True), precision), oracle())


@needs_engine
@pytest.mark.parametrize("remainders", [True, False])
def test_transformer_engine_trains_and_resumes(tmp_path, remainders):
    run = partial(fit, partial(transformer_engine_adam, store_param_remainders=remainders), "bf16-true")
    run(3, save=tmp_path / "3.ckpt")
    assert_close(run(load=tmp_path / "3.ckpt"), oracle(torch.bfloat16), atol=1e-6)
