from functools import partial

import pytest
import torch

from lightning_mixedprec import MasterAdamW
from tests.optim.cases import BF16_MOMENTS
from tests.optim.runs import assert_close, fit, oracle

A, B = (MasterAdamW, "bf16-true"), (torch.optim.AdamW, "bf16-mixed")
FULL_MASTERS = (partial(MasterAdamW, store_param_remainders=False), "bf16-true")
TEN_BYTES = (partial(MasterAdamW, **BF16_MOMENTS), "bf16-true")
EIGHT_BYTES = (partial(MasterAdamW, master_weights=False, **BF16_MOMENTS), "bf16-true")


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("precision", ["bf16-true", "16-true", "bf16-mixed", "16-mixed"])
def test_masters_start_in_fp32_and_follow_a_plain_loop_through_clipping_and_a_skip(ranks, size, precision):
    for masters in ranks(size, fit, MasterAdamW, precision):
        assert_close(masters, oracle())


@pytest.mark.parametrize("size", [1, 2])
def test_torchs_fused_adamw_takes_the_clip_factor(ranks, size):
    assert_close(ranks(size, fit, partial(torch.optim.AdamW, fused=True), "bf16-mixed")[0], oracle())


@pytest.mark.parametrize("checkpoint_format", ["full", "sharded"])
@pytest.mark.parametrize("pattern", [A, TEN_BYTES, EIGHT_BYTES], ids=["14-bytes", "10-bytes", "8-bytes"])
def test_resumes_across_world_sizes_are_the_unbroken_run(ranks, tmp_path, pattern, checkpoint_format):
    load = None
    for size, steps in ((2, 3), (1, 4), (2, 6)):
        save = tmp_path / f"{steps}.ckpt"
        masters, load = ranks(size, fit, *pattern, steps, load, save, checkpoint_format=checkpoint_format)[-1], save
    torch.testing.assert_close(masters, fit(*pattern), rtol=0, atol=0)


@pytest.mark.parametrize("checkpoint_format", ["full", "sharded"])
def test_resumes_between_patterns_keep_the_master(ranks, tmp_path, checkpoint_format):
    load = None
    for size, steps, pattern in ((1, 2, A), (2, 3, B), (2, 4, FULL_MASTERS), (2, 5, A), (1, 6, B)):
        save = tmp_path / f"{steps}.ckpt"
        masters, load = ranks(size, fit, *pattern, steps, load, save, checkpoint_format=checkpoint_format)[-1], save
    assert_close(masters, oracle())
