"""What happens under a release of torch or Lightning that is not as we know it."""

import warnings
from contextlib import contextmanager
from importlib import metadata

import pytest
import torch
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.loops import _EvaluationLoop, _TrainingEpochLoop
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

from lightning_mixedprec.compat import versions
from tests.checkpoint.runs import refusal
from tests.training import Task, assert_close, batches, fit, loader, make_trainer, weights

pytestmark = pytest.mark.core


@contextmanager
def renamed(owner, name):
    member = vars(owner)[name]
    delattr(owner, name)
    try:
        yield
    finally:
        setattr(owner, name, member)


@pytest.mark.parametrize(
    ("owner", "name", "library"),
    [
        (FSDPParamGroup, "_init_mp_dtypes", "torch"),
        (FSDPParamGroup, "post_backward", "torch"),
        (FSDPParam, "all_gather_inputs", "torch"),
        (_TrainingEpochLoop, "_broadcast_sigterm_tensor", "lightning"),
        (_EvaluationLoop, "_store_dataloader_outputs", "lightning"),
        (WeightAveraging, "_swap_models", "lightning"),
    ],
)
def test_set_up_stops_when_an_overridden_internal_is_gone(ranks, owner, name, library):
    def run():
        with renamed(owner, name):
            return refusal(fit, Task, batches(1))

    for error in ranks(2, run):
        assert f"{owner.__name__}.{name}" in error and f'pip install "{library}==' in error


def reduce_in_bf16(group):
    group._reduce_dtype = torch.bfloat16


def gather_in_fp16(group):
    for param in group.fsdp_params:
        param.param_dtype = torch.float16


@pytest.mark.parametrize(
    ("drift", "message"),
    [
        (reduce_in_bf16, "reduce model.layers.1 in bf16, but the plan says fp32"),
        (gather_in_fp16, "gathered model.layers.1.norm.weight in fp16, but the plan says bf16"),
    ],
)
def test_the_first_step_stops_when_fsdp2_leaves_the_plan(ranks, drift, message):
    class Drifting(Task):
        def on_train_start(self):
            drift(self.model.layers[1]._get_fsdp_state()._fsdp_param_group)

    def run():
        module = Drifting()
        return refusal(make_trainer("bf16-mixed").fit, module, loader(batches(1))), weights(module)

    for error, after in ranks(2, run):
        assert message in error
        assert_close([after], weights(Task()), 0)


def test_a_torch_above_the_newest_tested_one_brings_one_warning(monkeypatch):
    def warnings_of_two_runs(newest):
        monkeypatch.setitem(versions.NEWEST_TESTED, "torch", newest)
        versions.warn_if_untested.cache_clear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fit(Task, batches(1))
            fit(Task, batches(1))
        return sum("is newer than" in str(warning.message) for warning in caught)

    assert warnings_of_two_runs("2.10") == 1
    assert warnings_of_two_runs(".".join(metadata.version("torch").split(".")[:2])) == 0
