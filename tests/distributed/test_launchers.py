"""Real launchers over loopback: several nodes, and jobs in which one rank fails."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import lightning as L
import psutil
import pytest
import torch
from lightning.pytorch.utilities.exceptions import SIGTERMException

from tests.device import shares_a_card
from tests.distributed.launched import STEPS
from tests.ranks import free_port
from tests.training import Task, assert_close, batches, loader, make_trainer, plain_loop

ROOT = Path(__file__).parents[2]
SCRIPT = ["-m", "tests.distributed.launched"]
# Far below the 30 minutes that a collective would wait.
PROMPTLY = 60


def torchrun(port, node=0, nodes=1):
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    return ["-m", "torch.distributed.run", *address, f"--nnodes={nodes}", f"--node-rank={node}", "--nproc-per-node=2"]


@pytest.fixture
def launch(tmp_path):
    """Runs commands side by side, each with its own environment. Returns their exit codes and all that they printed."""
    started = []

    def run(*commands, program=sys.executable):
        log = tmp_path / "log"
        with log.open("a") as stream:
            for arguments, variables in commands:
                environment = {**os.environ, "OMP_NUM_THREADS": "1", **variables}
                options = {"cwd": ROOT, "env": environment, "stdout": stream, "stderr": stream}
                started.append(subprocess.Popen([program, *map(str, arguments)], **options))
        return [process.wait(240) for process in started], log.read_text()

    yield run
    for process in (process for process in started if process.poll() is None):
        for child in psutil.Process(process.pid).children(recursive=True):
            child.kill()
        process.kill()


@pytest.mark.cpu_only
def test_two_torchrun_launchers_shard_within_a_node_and_replicate_across(launch, tmp_path):
    port = free_port()
    codes, log = launch(*(([*torchrun(port, node, 2), *SCRIPT, tmp_path, "--nodes=2"], {}) for node in range(2)))
    assert codes == [0, 0], log
    ended = [torch.load(tmp_path / f"{rank}.pt") for rank in range(4)]
    assert_close([rank["weights"] for rank in ended], plain_loop(Task, batches(STEPS), clip=0.5))
    assert [(rank["node"], rank["shard_ranks"]) for rank in ended] == [(0, [0, 1])] * 2 + [(1, [2, 3])] * 2


def slurm(node, port):
    """What `srun` tells the one task on each of two nodes."""
    place = {"PROCID": node, "LOCALID": 0, "NODEID": node, "NTASKS": 2, "NNODES": 2}
    job = {"NTASKS_PER_NODE": 1, "JOB_NAME": "train", "JOB_ID": 7, "NODELIST": "127.0.0.1"}
    return {f"SLURM_{name}": str(value) for name, value in (place | job).items()} | {"MASTER_PORT": str(port)}


@pytest.mark.cpu_only
def test_the_slurm_example_runs_as_one_task_on_each_of_two_nodes(launch, tmp_path):
    pytest.importorskip("jsonargparse")
    # In place of SLURM, this srun is the task: the test starts the script once for each.
    (srun := tmp_path / "srun").write_text(f'#!/bin/sh\nshift 2\nexec "{sys.executable}" "$@"\n')
    srun.chmod(0o755)
    command = ["examples/slurm.sh", "--trainer.max_steps=3", "--trainer.accelerator=cpu"]
    command += [f"--trainer.default_root_dir={tmp_path}", "--trainer.val_check_interval=3"]
    port, path = free_port(), {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    codes, log = launch(*((command, slurm(node, port) | path) for node in range(2)), program="bash")
    assert codes == [0, 0], log
    assert "Starting with 2 processes" in log and "groups over 1 rank" in log  # each node is a replica
    assert [path.name for path in tmp_path.rglob("*.ckpt")] == ["epoch=0-step=3.ckpt"]


@pytest.mark.cpu_only
def test_fewer_slurm_tasks_than_devices_is_refused():
    os.environ.update(slurm(0, 1))
    with pytest.raises(ValueError, match="ntasks-per-node"):
        make_trainer(devices=2, num_nodes=2)


@pytest.mark.parametrize(
    ("launcher", "fault", "message"),
    [
        ("lightning", "raise", "Rank 1 failed with KeyError: 'this batch has no labels'"),
        ("lightning", "SIGKILL", "Another rank has died|terminated with code -9"),
        ("torchrun", "raise", "KeyError: 'this batch has no labels'"),
        ("torchrun", "SIGKILL", "SIGKILL"),
    ],
)
@pytest.mark.skipif(shares_a_card(2), reason="needs two GPUs")
def test_a_failing_rank_ends_the_job_with_its_error(launch, tmp_path, launcher, fault, message):
    port = free_port()
    prefix = torchrun(port) if launcher == "torchrun" else []
    [code], log = launch(([*prefix, *SCRIPT, tmp_path, f"--fault={fault}"], {"MASTER_PORT": str(port)}))
    assert code != 0 and any(part in log for part in message.split("|")), log
    for path in tmp_path.glob("*.pid"):
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(int(path.read_text()))
            while process.status() != psutil.STATUS_ZOMBIE and time.time() < path.stat().st_mtime + PROMPTLY:
                time.sleep(0.1)
    assert time.time() - (tmp_path / "fault").stat().st_mtime < PROMPTLY - 5


def test_a_sigterm_to_one_rank_stops_all_after_the_same_step(ranks):
    class Preempt(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            if index == 4 and trainer.global_rank == 1:
                os.kill(os.getpid(), signal.SIGTERM)

    def run():
        trainer = make_trainer(callbacks=[Preempt()], accumulate_grad_batches=2)
        with pytest.raises(SIGTERMException):
            trainer.fit(Task(), loader(batches(12)))
        return trainer.global_step

    try:
        assert ranks(2, run) == [3, 3]
    finally:
        ranks.pools[2].close()  # Lightning leaves its signal handlers behind
