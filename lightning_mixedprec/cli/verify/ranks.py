"""Local ranks that run one function at a time. The command watches them, so a crash or a hang is a finding."""

import contextlib
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import torch.distributed as dist

from lightning_mixedprec.cli.config.classes import described
from lightning_mixedprec.diagnostics import printable

_GRACE = 2.0  # seconds for the other ranks to give their errors


class RunError(Exception):
    """A rank raised, died or hung. `trace` is its traceback."""

    def __init__(self, message: str, trace: str = "") -> None:
        super().__init__(message, trace)
        self.message, self.trace = message, trace


class Ranks:
    def __init__(self, size: int, device: str, patience: float, reuse: bool) -> None:
        self.size, self.device, self._patience, self._reuse = size, device, patience, reuse
        self._workers: dict[Connection, Any] = {}

    def __enter__(self) -> "Ranks":
        self._temporary = tempfile.TemporaryDirectory(prefix="verify-")
        self.folder = self._temporary.name
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
        self._temporary.cleanup()

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls it on each rank, and returns the first's result."""
        try:
            if not self._workers:
                self._start(function.__module__)
            for pipe in self._workers:
                pipe.send_bytes(pickle.dumps((function, args)))
            result = self._collect()
        except BaseException:
            self.stop()
            raise
        if not self._reuse:
            self.stop()
        return result

    def _start(self, module: str) -> None:
        context = multiprocessing.get_context("forkserver")
        slow = ["torch._dynamo", "torch.distributed.checkpoint", *({"transformers.modeling_utils"} & set(sys.modules))]
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # DDP's advice on speed would bury the progress
        context.set_forkserver_preload([module, *slow])
        store = os.path.join(tempfile.mkdtemp(dir=self.folder), "store")
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = rank, self.size, self.device, store, dict(os.environ), theirs
            self._workers[ours] = context.Process(target=_serve, args=arguments)
            self._workers[ours].start()
            theirs.close()

    def _collect(self) -> Any:
        replies: dict[Any, Any] = {}
        errors, deadline = list[RunError](), time.monotonic() + self._patience
        while waiting := [pipe for pipe in self._workers if pipe not in replies]:
            if not (ready := wait(waiting, max(0, deadline - time.monotonic()))):
                errors.append(RunError(f"No end after {self._patience:g} s. If the run is only slow, raise --timeout."))
                break
            for pipe in ready:
                replies[pipe] = RunError("A rank's process died, as it does when the machine is out of memory.")
                with contextlib.suppress(EOFError, ConnectionError):
                    replies[pipe] = pickle.loads(pipe.recv_bytes())  # type: ignore[union-attr]
                if isinstance(replies[pipe], RunError):
                    errors.append(replies[pipe])
                    deadline = min(deadline, time.monotonic() + _GRACE)
        if errors:
            raise errors[0]
        return replies[next(iter(self._workers))]

    def stop(self) -> None:
        for pipe, process in self._workers.items():
            process.kill()
            process.join()
            pipe.close()
        self._workers = {}


def _serve(rank: int, size: int, device: str, store: str, environment: dict[str, str], pipe: Connection) -> None:
    os.dup2(2, 1)  # the command's output is the report
    multiprocessing.set_start_method(None, force=True)  # loaders start their workers as in the user's program
    environment |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(size), "NODE_RANK": "0"}
    environment |= {"GROUP_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    torch.set_num_threads(max(1, torch.get_num_threads() // size))
    while True:
        os.environ.clear()
        os.environ.update(environment)
        try:
            job = pipe.recv_bytes()
        except EOFError:
            os._exit(0)
        try:
            if not dist.is_initialized():
                if device == "cuda":
                    torch.cuda.set_device(rank)
                backend = "cuda:nccl,cpu:gloo" if device == "cuda" else "gloo"
                dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=size)
            function, args = pickle.loads(job)
            result = function(*args)
            reply = pickle.dumps(None if rank else result)
        except BaseException as error:
            reply = pickle.dumps(RunError(_message_of(error), traceback.format_exc()))
        pipe.send_bytes(reply)


def _message_of(error: BaseException) -> str:
    """Our own errors give the fix after their first line."""
    rest = [*str(error).strip().splitlines()[1:4], *getattr(error, "__notes__", ())]
    return "\n".join(printable(line) for line in (described(error), *rest) if line.strip())
