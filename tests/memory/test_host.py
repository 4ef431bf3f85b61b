"""The layouts that need a host beside the device. On a CPU a download is taken to leave it, as in `plan`."""

from functools import partial

import lightning as L
import pytest
import torch

from lightning_mixedprec.memory.limits import Limit
from tests.device import CUDA
from tests.memory.runs import DEPTH, WIDE, Sequences, Tower, sequences, train
from tests.training import assert_close, plain_loop

pytestmark = pytest.mark.core
DATA = sequences([64] * 5)


def in_layout(number, size, folder):
    """Its number is counted from the smallest."""

    class Forcing(L.Callback):
        def on_train_start(self, trainer, module):
            budget = trainer.strategy._budgeted.budget
            budget._wanted = lambda *unused: len(budget.layouts) - number

        def on_train_batch_end(self, trainer, module, output, batch, index):
            if index == 2:  # within a window, where the state may be on the host
                trainer.save_checkpoint(folder / "saved")

    with pytest.MonkeyPatch.context() as patch:
        if not CUDA:
            patch.setattr(Limit, "on", lambda *unused: Limit(10**9, False, True))
        return train(DATA, Sequences, size, [Forcing()], accumulate_grad_batches=2, memory_budget="2GB")


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(("number", "offloaded", "parked"), [(1, DEPTH, True), (5, DEPTH - 3, False)])
def test_each_trains_as_a_plain_loop(ranks, tmp_path, size, number, offloaded, parked):
    results, choices = zip(*ranks(size, in_layout, number, size, tmp_path), strict=True)
    assert (choices[0][-1].offloaded, choices[0][-1].optimizer_on_host) == (offloaded, parked)
    assert_close(results, plain_loop(Sequences, DATA, size=size, accumulate=2), 1e-4)


@pytest.mark.cpu_only
def test_the_host_takes_more_as_the_budget_falls(alone):
    make, data = partial(Sequences, partial(Tower, (8 * WIDE,) * DEPTH)), sequences([512] * 4)

    def run(budget):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Limit, "on", lambda *unused: Limit(budget, False, True))
            offloads = []
            noting = L.pytorch.callbacks.LambdaCallback(
                on_train_end=lambda t, _: offloads.append(t.strategy.cpu_offload)
            )
            return *train(data, make, callbacks=[noting], memory_budget=budget), *offloads

    expected, found = plain_loop(make, data), []
    for budget in (3_600_000, 3_150_000, 2_300_000, 1_700_000):
        ((result, choices, cpu_offload),) = alone.run(run, budget)
        assert_close([result], expected, 1e-4)
        found.append((choices[-1].offloaded > 0, choices[-1].optimizer_on_host, cpu_offload))
    assert found == [(False, False, False), (True, False, False), (True, True, False), (True, False, True)]


@pytest.mark.gpu_only
def test_a_gpu_is_held_to_the_budget_and_left_as_it_was():
    class Hoarding(Sequences):
        def on_train_batch_end(self, output, batch, index):
            self.most = torch.cuda.max_memory_reserved()

        def loss(self, x, y, index):
            if index == 3:
                torch.empty(2**30, dtype=torch.uint8, device=x.device)
            return super().loss(x, y, index)

    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    budget = torch.cuda.memory_reserved() + 2**29
    with pytest.raises(torch.OutOfMemoryError, match="needs more than the memory_budget"):
        train(DATA, Hoarding, memory_budget=budget)
    assert 0 < torch.cuda.max_memory_reserved() <= budget
    assert torch.cuda.get_per_process_memory_fraction() == 1 and not torch._C._cuda_isHistoryEnabled()


@pytest.mark.gpu_only
def test_a_gpu_runs_forecast_is_its_peak():
    class Peak(L.Callback):
        def on_train_batch_start(self, *args):
            torch.cuda.reset_peak_memory_stats()

        def on_train_batch_end(self, *args):
            self.found = torch.cuda.max_memory_allocated()

    choices = train(sequences([4096] * 4), callbacks=[peak := Peak()], memory_budget=0.5)[1]
    assert choices[-1].recomputed == 0 and choices[-1].forecast == pytest.approx(peak.found, rel=0.02)
