"""Work that an ordinary step must not do. No time is judged here."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_mixedprec.fsdp import schedule
from tests.training import WIDTH, Net, Task, batches, fit, loader, make_trainer

pytestmark = pytest.mark.core
SHARDED = {"shard_single_device": True}


def test_the_search_for_schedule_stays_on_the_residual_stream(ranks):
    def run():
        visited, stock = [], schedule.earliest_first

        def noting(loss):
            for found in stock(loss):
                visited.append(found[1].name())
                yield found

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(schedule, "earliest_first", noting)
            fit(lambda: Task(lambda: Net(depth=6)), batches(1), strategy=SHARDED)
        return visited

    (visited,) = ranks(1, run)
    assert visited.count("AddBackward0") == 6
    assert not any("Gelu" in name or "Norm" in name for name in visited)


def test_one_rank_casts_a_weight_as_it_copies_it(ranks):
    class Casts(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten._to_copy.default and args[0].shape == (2 * WIDTH * WIDTH,):
                self.steps.append(self.module.global_step)
            return func(*args, **(kwargs or {}))

    def run():
        mode = Casts()
        mode.module, mode.steps = Task(), []
        trainer = make_trainer(precision="bf16-mixed", strategy=SHARDED)
        stock = trainer.strategy.training_step

        def watched(*args):
            with mode:
                return stock(*args)

        trainer.strategy.training_step = watched
        trainer.fit(mode.module, loader(batches(2)))
        return mode.steps

    assert set(ranks(1, run)[0]) <= {0}


def test_fsdp2_labels_its_ranges_for_a_profiler_only(ranks):
    def run():
        labels, stock = [], torch.profiler.record_function.__enter__

        def noting(label):
            labels.append(label.name)
            return stock(label)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.profiler.record_function, "__enter__", noting)
            fit(Task, batches(1))
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            fit(Task, batches(1))
        return labels, [event.name for event in profiler.events()]

    for unprofiled, profiled in ranks(2, run):
        for label in ("FSDP::all_gather (model.layers.0)", "FSDP::post_backward_reduce (model.layers.0)"):
            assert label in profiled and label not in unprofiled
