"""What can be checked of the Triton kernel without a GPU. `test_kernels.py` runs each in a process of its own."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from lightning_mixedprec.optim.kernels import cuda, triton_adamw
from tests.loss import triton_checks as loss_checks
from tests.optim import cases


def interpret():
    kernel = cuda.load("cpu")
    for weights, options in cases.CASES:
        cases.assert_agrees_with_reference(kernel, weights, options)
    cases.assert_moments_are_unbiased(kernel, size=1 << 15)
    cases.assert_skips(kernel)
    loss_checks.interpret()


def _ptx(function, types, constants, warps):
    signature = {name: "constexpr" if name in constants else types.get(name, "fp32") for name in function.arg_names}
    source = ASTSource(function, signature, constants)
    return triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_warps": warps}).asm["ptx"]


def compile_for_hopper():
    loss_checks.compile_with(_ptx)
    types = {"table": "*i64", "reals": "*fp64", "count": "i32", "depth": "i32"}
    types |= dict.fromkeys(("scalars", "grad_scale", "found_inf"), "*fp32")
    for absent in ({}, {"grad_scale": None, "found_inf": None}):
        assert "st.global" in _ptx(triton_adamw.prepare, types, {"SLOTS": 128, **absent}, 4)
    for dtypes in (
        (tl.uint16, tl.uint16, tl.float32, tl.float32, tl.int16),
        (tl.uint16, tl.uint16, tl.uint16, tl.uint16, None),
        (tl.float16, tl.float16, tl.float32, tl.uint16, tl.float32),
    ):
        constants = dict(zip(("WEIGHT", "GRAD", "EXP_AVG", "EXP_AVG_SQ", "MASTER"), dtypes, strict=True))
        ptx = _ptx(triton_adamw.update, types, {**constants, "L2": False, "ALIGNED": True, "BLOCK": cuda.BLOCK}, 8)
        arrays = sum(dtype is not None for dtype in dtypes)
        assert ptx.count("ld.global.v4") >= arrays and ptx.count("st.global.v4") >= arrays - 1, dtypes
