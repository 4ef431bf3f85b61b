"""Training loops that take turns, a few steps each, so that a machine's changing speed falls on all alike."""

import statistics
import threading
import time

import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode

# DTensor uses fake tensors. With no GPU, torch 2.11's CUDA build crashes once the first thread to use them has ended.
with FakeTensorMode():
    pass


class Loop:
    """A contender in a thread of its own, which runs only inside `advance`. It is also the contender's probe."""

    def __init__(self, contender, job):
        self.device, self.losses = torch.device(job.device), []
        self._go, self._back = threading.Semaphore(0), threading.Semaphore(0)
        self._left, self._marks, self._error, self._around = 0, [], None, None
        self._matmul = torch.get_float32_matmul_precision()
        self._thread = threading.Thread(target=self._run, args=(contender, job), daemon=True)
        self._thread.start()

    def _run(self, contender, job):
        try:
            if self.device.type == "cuda":
                torch.cuda.set_device(self.device)
            self._wait()
            self._begun = time.perf_counter()
            contender(job, self)
        except BaseException as error:
            self._error = error
        self._back.release()

    def _wait(self):
        self._go.acquire()
        if self._around is not None:
            self._around.__enter__()
        self._start = self._now()

    def _now(self):
        if self.device.type != "cuda":
            return time.perf_counter()
        (event := torch.cuda.Event(enable_timing=True)).record()
        return event

    def _between(self, first, second):
        return first.elapsed_time(second) / 1000 if self.device.type == "cuda" else second - first

    def setup_ended(self):
        self.setup_seconds = time.perf_counter() - self._begun

    def backward_ended(self):
        self._marks.append(self._now())

    update_ended = backward_ended

    def step_ended(self, loss):
        self.losses.append(loss.detach())
        self._left -= 1
        if self._left == 0:
            self._end = self._now()
            if self._around is not None:
                self._around.__exit__(None, None, None)
            self._back.release()
            self._wait()

    def advance(self, steps, around=None):
        """Run `steps` steps inside the context `around`. Returns the seconds of a step and of its update."""
        self._left, self._marks, self._around = steps, [], around
        outer = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision(self._matmul)  # one setting for the process, which contenders choose
        if dist.is_initialized():
            dist.barrier()
        self._go.release()
        self._back.acquire()
        self._matmul = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision(outer)
        if self._error is not None:
            raise self._error
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        updates = map(self._between, self._marks[::2], self._marks[1::2])
        return self._between(self._start, self._end) / steps, sum(updates) / steps

    def finish(self):
        """Let the loop run out of batches."""
        if self._thread.is_alive():
            self.advance(10**9)
            self._thread.join()


def spread(values):
    """The median and the quartiles."""
    low, median, high = statistics.quantiles(values, n=4, method="inclusive") if len(values) > 1 else values * 3
    return {"median": median, "low": low, "high": high}


def shown(figure, scale=1, digits=2):
    if figure is None:
        return ""
    return "{} ({}-{})".format(*(f"{figure[key] * scale:.{digits}f}" for key in ("median", "low", "high")))
