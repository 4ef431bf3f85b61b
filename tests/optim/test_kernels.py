import importlib.util
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_mixedprec.optim import MasterAdamW, kernels
from lightning_mixedprec.optim.kernels import build, cpu, reference
from lightning_mixedprec.optim.masters import master_of, seed_master
from tests.optim import cases
from tests.optim.cases import BF16, CASES, FP16, assert_same_bits, awkward_optimizer, run_kernel, snapshot

pytestmark = pytest.mark.cpu_only

SUPPORTED = cpu.INSTRUCTION_SETS[: cpu.INSTRUCTION_SETS.index(cpu.best_instruction_set()) + 1]
needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")


@pytest.fixture(params=cpu.INSTRUCTION_SETS)
def kernel(request):
    if request.param not in SUPPORTED:
        pytest.skip(f"this processor lacks {request.param}")
    if shutil.which("cc") is None and not list(build.HERE.glob("_adamw_*")):
        pytest.skip("needs a C compiler")
    return cpu.load(request.param)


def test_the_c_kernel_agrees_with_the_reference(kernel):
    for weights, options in CASES:
        cases.assert_agrees_with_reference(kernel, weights, options, largest=70_001)


def test_instruction_sets_and_thread_counts_give_the_same_bits(kernel):
    for weights, options in CASES:
        results = []
        for update, threads in ((cpu.load("portable"), 1), (kernel, 3)):
            optimizer = awkward_optimizer(weights, options, largest=140_001)
            optimizer.param_groups[0]["params"][-1].grad.nan_to_num_(0, 0, 0)
            torch.set_num_threads(threads)
            try:
                run_kernel(update, optimizer)
            finally:
                torch.set_num_threads(1)
            results.append(snapshot(optimizer))
        assert_same_bits(*results)


def test_the_c_kernel_rounds_moments_without_bias(kernel):
    cases.assert_moments_are_unbiased(kernel, size=1 << 16)


def test_the_c_kernel_skips_on_found_inf(kernel):
    cases.assert_skips(kernel)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_the_c_kernel_rounds_every_exponent_and_tie_as_the_reference_does(kernel, dtype):
    lows = torch.tensor([0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xF000, 0xFFFF])
    values = ((torch.arange(-(2**15), 2**15)[:, None] << 16) + lows).int().view(torch.float32)
    values = values[values.isfinite() & (values != 0)]
    weight = nn.Parameter(torch.zeros_like(values, dtype=dtype))
    optimizer = MasterAdamW([weight], lr=0)
    seed_master(optimizer, weight, values)
    visible, weight.grad = weight.detach().clone(), torch.zeros_like(weight)
    run_kernel(kernel, optimizer)
    assert torch.equal(master_of(weight, optimizer.state[weight]), values)
    assert torch.equal(cases.bits(weight), cases.bits(visible))


def test_the_c_kernel_stays_inside_its_tensors(kernel):
    for size in (1, 15, 16, 17, 31, 32, 33, 65):
        buffers = [torch.ones(size + 128, dtype=dtype) for dtype in (BF16, torch.int16, torch.float32, BF16)]
        weight, master, exp_avg, exp_avg_sq = (buffer[64:-64] for buffer in buffers)
        weight = nn.Parameter(weight)
        optimizer = MasterAdamW([weight], lr=0.5, exp_avg_sq_dtype=BF16)
        optimizer.state[weight].update(master_param=master, exp_avg=exp_avg, exp_avg_sq=exp_avg_sq)
        weight.grad = torch.full_like(weight, 100)
        run_kernel(kernel, optimizer)
        for buffer in buffers:
            assert (buffer[64:-64] != 1).all() and (buffer[:64] == 1).all() and (buffer[-64:] == 1).all()


def test_without_a_compiler_it_falls_back_and_says_so_once(monkeypatch, tmp_path):
    monkeypatch.setattr(build, "HERE", tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CC", str(tmp_path / "no-compiler"))
    kernels._load.cache_clear()
    try:
        ours, oracle = (awkward_optimizer("remainder", "defaults") for _ in range(2))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                ours.step()
                run_kernel(reference.update, oracle)
        assert ["Install GCC or Clang" in str(warning.message) for warning in caught] == [True]
        assert_same_bits(snapshot(ours), snapshot(oracle))
        ours.param_groups[0]["fused"] = True
        with pytest.raises(RuntimeError, match="fused=True.*Install GCC or Clang"):
            ours.step()
    finally:
        kernels._load.cache_clear()


def run_triton_check(name, **environment):
    """Triton reads TRITON_INTERPRET as it is imported, so each mode needs a process of its own."""
    code = f"from tests.optim.triton_checks import {name}; {name}()"
    root = Path(__file__).parents[2]
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=root, env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-4000:]


@needs_triton
@pytest.mark.long
def test_the_triton_kernel_agrees_with_the_reference_in_the_interpreter():
    run_triton_check("interpret", TRITON_INTERPRET="1")


@needs_triton
@pytest.mark.long
def test_the_judge_of_machine_code_passes_padded_logits_and_fails_others():
    """CI has it judge every form of both kernels."""
    run_triton_check("judge_gpt2s_head", TRITON_INTERPRET="0")
