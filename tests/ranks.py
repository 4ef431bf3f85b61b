"""A pool of ranks that outlives a test, because starting processes is the slow part."""

import contextlib
import logging
import multiprocessing
import os
import socket
import time
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait

import cloudpickle
import torch
import torch.distributed as dist

from lightning_mixedprec import FSDP2Strategy
from tests.device import CUDA, DEVICE, shares_a_card

COLLECTIVE_TIMEOUT = timedelta(seconds=40 if CUDA else 60)
# After one rank fails the others may sit in a collective; they get this long to fail as well.
GRACE_SECONDS = 5
DIED = "the process died"


class RankError(Exception):
    """At least one rank failed. `errors` maps each such rank to its traceback, and `results` the others."""

    def __init__(self, errors, results):
        super().__init__("\n".join(f"--- rank {rank}\n{text}" for rank, text in sorted(errors.items())))
        self.errors, self.results = errors, results


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def rank_environment(rank, size, port):
    """The variables that tell Lightning and NCCL which rank a process is."""
    place = {"LOCAL_RANK": str(rank), "NODE_RANK": "0"}
    if shares_a_card(size):
        # NCCL refuses two ranks of one host on one device. As two hosts they talk over loopback.
        place = {"LOCAL_RANK": "0", "NODE_RANK": str(rank), "NCCL_HOSTID": f"node{rank}"}
        place.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), **place}


def _serve(rank, size, port, pipe):
    os.environ.update(rank_environment(rank, size, port))
    torch.set_num_threads(1)
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.simplefilter("ignore")
    card = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if CUDA else None
    if CUDA:
        torch.cuda.set_device(card)
    backend = "nccl" if CUDA else "gloo"
    dist.init_process_group(backend, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT, device_id=card)
    environment = dict(os.environ)
    while True:
        # Lightning keeps its seed there, and one test's must not reach the next.
        os.environ.clear()
        os.environ.update(environment)
        try:
            job = pipe.recv_bytes()
        except EOFError:
            os._exit(0)
        try:
            function, args, kwargs = cloudpickle.loads(job)
            reply = cloudpickle.dumps((True, function(*args, **kwargs)))
        except BaseException:
            reply = cloudpickle.dumps((False, traceback.format_exc()))
        pipe.send_bytes(reply)


class Pool:
    """`size` processes in one process group. A failure replaces them, so no test inherits a broken group."""

    def __init__(self, size):
        self.size = size
        self.processes, self.pipes = [], []

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        # A new rank would otherwise spend seconds on the imports that its first optimizer and checkpoint make.
        lazy = ["torch._dynamo", "torch.distributed.checkpoint"]
        context.set_forkserver_preload(["lightning_mixedprec.strategy.fsdp2", "tests.ranks", *lazy])
        port = free_port()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, self.size, port, theirs))
            process.start()
            theirs.close()
            self.processes.append(process)
            self.pipes.append(ours)

    def run(self, function, *args, **kwargs):
        """Call `function` on every rank; return the results in rank order."""
        if not self.processes:
            self._start()
        try:
            job = cloudpickle.dumps((function, args, kwargs))
            for pipe in self.pipes:
                pipe.send_bytes(job)
            return self._collect()
        except BaseException:
            self.close()
            raise

    def _collect(self):
        results, errors, waiting, deadline = {}, {}, list(self.pipes), None
        while waiting and (ready := wait(waiting, deadline and max(0, deadline - time.monotonic()))):
            for pipe in ready:
                waiting.remove(pipe)
                succeeded, value = False, DIED
                with contextlib.suppress(EOFError, ConnectionError):
                    succeeded, value = cloudpickle.loads(pipe.recv_bytes())
                (results if succeeded else errors)[self.pipes.index(pipe)] = value
                if errors and deadline is None:
                    deadline = time.monotonic() + GRACE_SECONDS
        if errors:
            raise RankError(errors, results)
        return [results[rank] for rank in range(self.size)]

    def close_unless_refused(self, errors):
        """A set-up that all ranks refuse together leaves their group usable, and new ranks are slow on a GPU."""
        if len(set(errors)) == 1 and errors[0].startswith(("SetupError", "ValueError")):
            with contextlib.suppress(RankError):
                self.run(lambda: dist.barrier())
        else:
            self.close()

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.pipes = [], []


class Ranks:
    """`ranks(2, function, ...)` runs `function` on two ranks. One rank runs in this process, with no group."""

    def __init__(self):
        self.pools = {}

    def __call__(self, size, function, *args, **kwargs):
        if size == 1:
            return [function(*args, **kwargs)]
        return self.pool(size).run(function, *args, **kwargs)

    def pool(self, size):
        return self.pools.setdefault(size, Pool(size))

    def errors(self, size, function, *args, **kwargs):
        """The `Type: message` of what each rank raises. Every rank must raise."""

        def caught():
            try:
                function(*args, **kwargs)
            except Exception as error:
                return f"{type(error).__name__}: {error}"
            raise AssertionError("this rank raised nothing")

        try:
            errors = self(size, caught)
        except RankError as failure:
            # NCCL's watchdog ends a process where gloo raises.
            if CUDA and set(failure.errors.values()) == {DIED}:
                return [failure.results.get(index, DIED) for index in range(size)]
            raise
        if size > 1:
            self.pools[size].close_unless_refused(errors)
        return errors

    def close(self):
        for pool in self.pools.values():
            pool.close()


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def world():
    return dist.get_world_size() if dist.is_initialized() else 1


def placement():
    """The arguments that put a Trainer on the tests' device, over all the ranks."""
    devices, nodes = (1, world()) if shares_a_card(world()) else (world(), 1)
    return {"accelerator": DEVICE, "devices": devices, "num_nodes": nodes}


def make_strategy(**options):
    """On NCCL ours would replace the pool's time-out with its own 30 minutes."""
    return FSDP2Strategy(**{"timeout": COLLECTIVE_TIMEOUT if CUDA else None, **options})
