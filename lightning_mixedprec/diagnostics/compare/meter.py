"""Measuring one run: memory on the last warm-up step, time on the steps after it, and the loss on all."""

import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile
from typing_extensions import override

from lightning_mixedprec.compat.lightning import Callback, LightningModule, Trainer
from lightning_mixedprec.compat.operations import is_weight_copy, readable
from lightning_mixedprec.compat.patch import MethodPatch


class Meter(Callback):
    """A step here is the batches up to and including an update. Nothing waits for the device until the run is over."""

    def __init__(self, warmup: int, on_steps: Callable[[int], object]) -> None:
        self._warmup, self._on_steps = warmup, on_steps
        self.peak_bytes = self.saved_bytes = 0
        self._losses: list[list[Tensor]] = [[]]
        self._times: list[list[tuple[Any, Any]]] = [[]]
        self._during_batch = ExitStack()
        self._global_step, self._started, self._on_cuda = 0, None, False

    @property
    def losses(self) -> list[float]:
        return [float(sum(step)) for step in self._losses if step]

    @property
    def seconds(self) -> list[float]:
        """Of each timed step."""
        if self._on_cuda:
            torch.cuda.synchronize()
        steps = self._times[self._warmup :]
        return [sum(a.elapsed_time(b) / 1e3 if self._on_cuda else b - a for a, b in step) for step in steps if step]

    def _now(self) -> Any:
        if not self._on_cuda:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._during_batch.close()
        self._global_step, self._on_cuda = trainer.global_step, pl_module.device.type == "cuda"
        if len(self._times) == self._warmup:
            self._count_saved_tensors()
            if not self._on_cuda:
                self._profile_memory(trainer)
        elif len(self._times) == self._warmup + 1 and not self._times[-1] and self._on_cuda:
            torch.cuda.reset_peak_memory_stats(pl_module.device)
        self._during_batch.enter_context(MethodPatch(trainer.strategy, "backward", self._note_loss))
        self._started = self._now()

    def _note_loss(self, backward: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._losses[-1].append(loss.detach().float().mean())
        return backward(loss, *args, **kwargs)

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        self._times[-1].append((self._started, self._now()))
        self._during_batch.close()
        if trainer.global_step == self._global_step:
            return
        if self._on_cuda:
            self.peak_bytes = torch.cuda.max_memory_allocated(pl_module.device)
        self._times.append([])
        self._losses.append([])
        self._on_steps(trainer.global_step - self._global_step)

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._during_batch.close()

    def _count_saved_tensors(self) -> None:
        seen, sizes = WeakSet[torch.UntypedStorage](), []

        def pack(value: Tensor) -> Tensor:
            tensor = readable(value)
            if tensor is not None and not is_weight_copy(value) and tensor.untyped_storage() not in seen:
                seen.add(tensor.untyped_storage())
                sizes.append(tensor.untyped_storage().nbytes())
            return value.detach()

        def total() -> None:
            self.saved_bytes = max(self.saved_bytes, sum(sizes))

        self._during_batch.callback(total)
        self._during_batch.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor))

    def _profile_memory(self, trainer: Trainer) -> None:
        """The CPU allocator keeps no peak, so it is what is held now plus the most that the step adds."""
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces each start and stop
        module, profiler = trainer.lightning_module, profile(activities=[ProfilerActivity.CPU], profile_memory=True)
        state = [
            value for optimizer in trainer.optimizers for entry in optimizer.state.values() for value in entry.values()
        ]
        # The gradients of the last update are freed before the forward pass.
        gradients = [parameter.grad for parameter in module.parameters()] if self._times[-1] else []
        tensors = map(readable, [*module.parameters(), *module.buffers(), *state, *gradients])
        held = sum(storage.nbytes() for storage in {t.untyped_storage() for t in tensors if t is not None})

        def read() -> None:
            with tempfile.TemporaryDirectory() as folder:
                profiler.export_chrome_trace(str(path := Path(folder, "trace.json")))
                events = json.loads(path.read_text(encoding="utf-8", errors="replace"))["traceEvents"]
            self.peak_bytes = max(self.peak_bytes, held + _highest(events))

        self._during_batch.callback(read)
        self._during_batch.enter_context(_without_lines(b"Memory block of unknown size"))
        self._during_batch.enter_context(profiler)


@contextmanager
def _without_lines(text: bytes) -> Iterator[None]:
    """The allocator complains from C++ when the step frees what was allocated before it, which `_highest` expects."""
    with tempfile.TemporaryFile() as held, os.fdopen(os.dup(2), "wb") as real:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(real.fileno(), 2)
            held.seek(0)
            real.writelines(line for line in held if text not in line)


def _highest(events: list[dict[str, Any]]) -> int:
    """The most bytes alive at once, among those that were allocated in this trace."""
    alive, changes = set(), []
    for event in sorted((event for event in events if event.get("name") == "[memory]"), key=lambda event: event["ts"]):
        size, address = event["args"]["Bytes"], event["args"]["Addr"]
        if size > 0 or address in alive:
            changes.append(size)
            alive.add(address) if size > 0 else alive.discard(address)
    return max(accumulate(changes), default=0)
