"""What can be checked of the Triton kernel without a GPU. `test_kernels.py` runs each in a process of its own."""

import torch

from lightning_mixedprec.optim.kernels import cuda
from tests import triton_ahead
from tests.loss import triton_checks as loss_checks
from tests.optim import cases


def interpret():
    kernel = cuda.load("cpu")
    for weights, options in cases.CASES:
        cases.assert_agrees_with_reference(kernel, weights, options)
    cases.assert_moments_are_unbiased(kernel, size=1 << 15)
    cases.assert_skips(kernel)
    loss_checks.interpret()


def judge_gpt2s_head():
    kernels, head = triton_ahead.compile_only(90), (torch.bfloat16, 50257, None)
    assert not list(triton_ahead.loss_faults(kernels, *head))
    assert "scalar accesses" in next(triton_ahead.loss_faults(kernels, *head, padded=int))
