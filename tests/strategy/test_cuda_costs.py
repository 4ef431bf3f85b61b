"""What a step takes of a GPU besides time: memory, launches, waits and the GIL."""

import gc
import json
import os
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
from torch import nn

import simulated_gpu
from tests.training import Task, batches, loader, sharded_trainer

pytestmark = pytest.mark.gpu_only

ROOT = Path(__file__).parents[2]


def wide():
    return nn.Sequential(
        nn.Linear(8, 1024), *(nn.Sequential(nn.Linear(1024, 1024)) for _ in range(12)), nn.Linear(1024, 1)
    )


@pytest.mark.simulated_only
@pytest.mark.core
def test_the_races_counts_on_a_small_model(tmp_path):
    """transformers itself waits once in each forward pass, to look for packed sequences."""
    entries = ["small:hand", "small:ours", "small:ours+master", "small:single+speed+master"]
    command = [sys.executable, "benchmarks/step.py", "--race", *entries, f"--json={tmp_path / 'race.json'}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    hand, ours, master, speed = map(json.loads((tmp_path / "race.json").read_text()).get, entries)
    assert [entrant["waits"] for entrant in (hand, ours, master, speed)] == [3, 2, 2, 2]
    assert ours["launches"] <= hand["launches"] + 45 and master["launches"] <= ours["launches"]
    assert speed["launches"] < 0.25 * hand["launches"]
    assert ours["peak"] < 1.01 * hand["peak"] and ours["reserved"] < 1.02 * hand["reserved"]
    assert speed["peak"] < 0.75 * hand["peak"] and speed["reserved"] < 0.75 * hand["reserved"]


class AtStep(L.Callback):
    def __init__(self, read):
        self.read, self.readings = read, []

    def on_train_batch_end(self, *unused):
        self.readings.append(self.read())


@pytest.mark.core
def test_resident_copies_and_the_norm_leave_nothing_in_a_side_streams_pool(pool):
    def bytes_by_stream():
        main, segments = torch.cuda.current_stream().cuda_stream, torch.cuda.memory_snapshot()
        return sum(segment["allocated_size"] for segment in segments if segment["stream"] != main)

    class Watching(Task):
        def on_before_backward(self, loss):
            self.elsewhere = max(getattr(self, "elsewhere", 0), bytes_by_stream())

    def run():
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        before, module = bytes_by_stream(), Watching(wide)
        sharded_trainer(strategy={"reshard_after_forward": False}).fit(module, loader(batches(2)))
        return module.elsewhere - before

    one_block = 4 * 1024 * 1024
    assert max(pool.run(run)) < 3 * one_block


@pytest.mark.simulated_only
def test_a_background_save_gives_its_pinned_memory_back(pool, tmp_path):
    def run():
        saving = L.pytorch.callbacks.ModelCheckpoint(tmp_path, every_n_train_steps=1)
        pinned = AtStep(lambda: simulated_gpu.counts().pinned_bytes)
        options = {"callbacks": [saving, pinned], "enable_checkpointing": True}
        sharded_trainer(strategy={"async_save": True}, **options).fit(Task(wide), loader(batches(2)))
        return max(pinned.readings), simulated_gpu.counts().pinned_bytes

    for during, after in pool.run(run):
        assert during > 40e6 and after < 1e6


@pytest.mark.simulated_only
@pytest.mark.core
def test_no_launch_of_a_compiled_block_keeps_the_watchdog_from_running(ranks):
    def run():
        torch.compiler.reset()
        counts = AtStep(simulated_gpu.counts)
        sharded_trainer(strategy={"preset": "speed"}, callbacks=[counts]).fit(Task(), loader(batches(3)))
        return counts.readings[2].launches_with_gil - counts.readings[1].launches_with_gil

    assert ranks(2, run) == [0, 0]


WITHOUT_COMPILER = """
import torch, torch.nn.functional as F
from lightning_mixedprec import linear_cross_entropy

hidden, weight = (torch.randn(size, 8, device="cuda", requires_grad=True) for size in (6, 50))
labels = torch.arange(6, device="cuda")
losses = linear_cross_entropy(hidden, weight, labels), F.cross_entropy(hidden @ weight.T, labels)
torch.testing.assert_close(*([loss, *torch.autograd.grad(loss, (hidden, weight))] for loss in losses))
"""


def test_the_fused_loss_works_where_triton_has_no_c_compiler(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "CC"}
    environment |= {"PATH": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_COMPILER], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0 and "Install `triton` and a C compiler" in done.stderr, done.stderr
