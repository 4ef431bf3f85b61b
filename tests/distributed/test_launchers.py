"""Real launchers over loopback: several nodes, and jobs in which one rank fails."""

import contextlib
import os
import shutil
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
from tests.ranks import free_port, rank_environment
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
@pytest.mark.long
def test_two_torchrun_launchers_shard_within_a_node_and_replicate_across(launch, tmp_path):
    port = free_port()
    codes, log = launch(*(([*torchrun(port, node, 2), *SCRIPT, tmp_path, "--nodes=2"], {}) for node in range(2)))
    assert codes == [0, 0], log
    ended = [torch.load(tmp_path / f"{rank}.pt") for rank in range(4)]
    assert_close([rank["weights"] for rank in ended], plain_loop(Task, batches(STEPS), clip=0.5))
    assert [(rank["node"], rank["shard_ranks"]) for rank in ended] == [(0, [0, 1])] * 2 + [(1, [2, 3])] * 2


def by_hand(rank, port):
    """The command and variables of one of two ranks, which may share a GPU."""
    variables = rank_environment(rank, 2, port) | {"RANK": str(rank), "WORLD_SIZE": "2"}
    return ["--devices=1", "--nodes=2"] if shares_a_card(2) else [], variables


@pytest.mark.core
def test_a_users_own_mesh_gets_the_time_out_and_ranks_that_stray_are_named(launch, tmp_path):
    """`init_device_mesh` names no backend, and torch then calls it "undefined"."""

    def run(*options):
        port = free_port()
        ranks = [by_hand(rank, port) for rank in range(2)]
        return launch(*(([*SCRIPT, tmp_path, "--own-mesh", *own, *options], variables) for own, variables in ranks))

    codes, log = run()
    assert codes == [0, 0], log
    ended = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
    assert_close([rank["weights"] for rank in ended], plain_loop(Task, batches(STEPS), clip=0.5))
    assert [rank["timeout"] for rank in ended] == [777, 777]
    codes, log = run("--fault=skip")
    assert all(codes[2:]) and "rank 0 was gathering model.layers.0; rank 1 was gathering model.layers.1" in log, log


@pytest.fixture
def two_hosts():
    """Network namespaces with two cables between them. Each also has one that leads nowhere, as with Docker."""
    hosts = [f"mixedprec{os.getpid()}-{node}" for node in range(2)]

    def ip(*words):
        return subprocess.run(["ip", *" ".join(words).split()], capture_output=True, check=True)

    if shutil.which("ip") is None or subprocess.run(["ip", "netns", "add", hosts[0]], capture_output=True).returncode:
        pytest.skip("needs iproute2 and the right to make network namespaces")
    try:
        ip("netns add", hosts[1])
        for host in hosts:
            ip("-n", host, "link add docker0 type veth peer name unused0")
        for cable in ("eth0", "ib0"):
            ip("-n", hosts[0], "link add", cable, "type veth peer name", cable, "netns", hosts[1])
        for node, host in enumerate(hosts, 1):
            for name, address in (("docker0", "172.17.0.1"), ("eth0", f"10.1.0.{node}"), ("ib0", f"10.2.0.{node}")):
                ip("-n", host, f"address add {address}/24 dev", name)
            for name in ("lo", "docker0", "unused0", "eth0", "ib0"):
                ip("-n", host, "link set", name, "up")
        yield hosts
    finally:
        for host in hosts:
            subprocess.run(["ip", "netns", "delete", host], capture_output=True)


@pytest.mark.long
@pytest.mark.parametrize(
    ("own_address", "variables", "interface"),
    [
        ("10.1.0.1", {}, "eth0"),
        ("127.0.1.1", {}, "eth0"),  # what Debian makes of the host's own name
        ("10.1.0.1", {"NCCL_SOCKET_IFNAME": "^docker,eth"}, "ib0"),
    ],
)
def test_two_hosts_connect_with_no_setting_for_gloo(two_hosts, launch, tmp_path, own_address, variables, interface):
    def command(node):
        address = "10.1.0.1" if node else own_address
        place = {"MASTER_ADDR": address, "MASTER_PORT": "29500", "NODE_RANK": str(node), "LOCAL_RANK": "0"}
        inside = ["netns", "exec", two_hosts[node], sys.executable]
        return [*inside, *SCRIPT, tmp_path, "--nodes=2", "--devices=1"], place | {"NCCL_HOSTID": str(node)} | variables

    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    codes, log = launch(command(0), command(1), program="ip")
    assert codes == [0, 0], log
    ended = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
    assert_close([rank["weights"] for rank in ended], plain_loop(Task, batches(STEPS), clip=0.5))
    assert [rank["interface"] for rank in ended] == [interface] * 2


def slurm(node, port):
    """What `srun` tells the one task on each of two nodes."""
    place = {"PROCID": node, "LOCALID": 0, "NODEID": node, "NTASKS": 2, "NNODES": 2}
    job = {"NTASKS_PER_NODE": 1, "JOB_NAME": "train", "JOB_ID": 7, "NODELIST": "127.0.0.1"}
    return {f"SLURM_{name}": str(value) for name, value in (place | job).items()} | {"MASTER_PORT": str(port)}


@pytest.mark.long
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


@pytest.mark.long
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
