"""Following the bytes on a device through a step. Neither meter touches the peak that torch reports."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_mixedprec.compat.allocator import recording_allocations
from lightning_mixedprec.compat.autograd import unobserved
from lightning_mixedprec.compat.modules import has_storage, without_torch_function
from lightning_mixedprec.compat.operations import InterceptionOfParts, Operation, spread
from lightning_mixedprec.compat.patch import Patch


class Allocator:
    """A GPU's. Each stream has a cache of its own, so more is held than is in use at any moment."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._recording = device, ExitStack()

    def level(self) -> int:
        return torch.cuda.memory_allocated(self._device)

    def watching(self) -> AbstractContextManager[Any]:
        """Surrounds each part of a step that is measured."""
        return nullcontext()

    def start(self) -> None:
        self._read = self._recording.enter_context(recording_allocations(self._device))
        self._level, self._marks = self.level(), [self._events()]

    def mark(self) -> int:
        """Begin a segment, and return its number."""
        self._marks.append(self._events())
        return len(self._marks) - 1

    def begin_update(self) -> None:
        pass

    def _events(self) -> int:
        counts = torch.cuda.memory_stats_as_nested_dict(self._device)["allocation"]["all"]
        return counts["allocated"] + counts["freed"]

    def peaks(self) -> np.ndarray | None:
        """Of each segment: the most in use, and the most held. None if a recording of the user's was too short."""
        ends = [mark - self._marks[0] for mark in (*self._marks, self._events())]
        events = self._read()[-ends[-1] :]
        if not events or len(events) != ends[-1]:
            return None
        own = torch.cuda.current_stream(self._device).cuda_stream
        streams, changes = np.array([(own, 0), *events], dtype=np.int64).T
        used = held = self._level + changes.cumsum()
        for stream in set(streams.tolist()) - {own}:
            on_stream = (changes * (streams == stream)).cumsum()
            held = held + on_stream.max() - on_stream
        return np.array([[line[start : end + 1].max() for start, end in pairwise(ends)] for line in (used, held)])

    def stop(self) -> None:
        self._recording.close()


class LiveTensors:
    """A CPU's, with the methods of `Allocator`. It counts `lasting()`, and all that an operator takes or gives."""

    def __init__(self, lasting: Callable[[], Iterable[Any]], has_host: bool) -> None:
        """With `has_host`, what is downloaded leaves the device."""
        self._lasting, self._has_host, self._depth = lasting, has_host, 0
        self._sizes: dict[weakref.ref[Any], int | None] = {}  # of the storages; None for those that do not count
        self._level, self._peaks = 0, [0]
        self.on_rise: Callable[[int], None] | None = None
        self._updates_on_host = self._in_host_code = False

    def level(self) -> int:
        with without_torch_function():
            self._count(list(self._lasting()))
        for storage in [reference() for reference in list(self._sizes)]:
            if storage is not None:
                self._note(storage)
        return self._level

    @contextmanager
    def watching(self) -> Iterator[None]:
        stock = torch.UntypedStorage.resize_

        def resize_(storage: Any, size: int) -> Any:  # as FSDP2 frees and gathers
            stock(storage, size)
            self._note(storage)
            return storage

        with ExitStack() as stack:
            if not self._depth:
                stack.enter_context(Patch(torch.UntypedStorage, "resize_", resize_))
                stack.enter_context(InterceptionOfParts(self._run))
            stack.enter_context(Patch(self, "_depth", 1))
            yield

    def start(self) -> None:
        self._peaks = [self.level()]

    def mark(self) -> int:
        self._peaks.append(self._level)
        return len(self._peaks) - 1

    def peaks(self) -> np.ndarray | None:
        return np.array([self._peaks] * 2)

    def begin_update(self) -> None:
        self._in_host_code = self._updates_on_host

    def stop(self) -> None:
        self.on_rise, self._in_host_code = None, False

    def keep_on_host(self, shards: Sequence[Tensor]) -> None:
        """As `cpu_offload` does on a GPU, with their gradients and their update."""
        self._updates_on_host = True
        self.leave_out(shards)
        for shard in shards:
            if shard.requires_grad:
                shard.register_post_accumulate_grad_hook(lambda shard: self.leave_out(shard.grad))

    def leave_out(self, value: Any) -> None:
        for storage in _storages(value):
            self._forget(weakref.ref(storage))
            self._sizes[weakref.ref(storage, self._forget)] = None

    def _run(self, operation: Operation) -> Any:
        result = operation.run()
        if self._has_host and operation.name == "_to_copy" and operation.kwargs.get("non_blocking"):
            self.leave_out(result)
        self._count((operation.args, list(operation.kwargs.values()), result))
        return result

    def _count(self, value: Any) -> None:
        for storage in _storages(value):
            self._note(storage)

    def _note(self, storage: Any) -> None:
        key = weakref.ref(storage)
        if key not in self._sizes:
            self._sizes[weakref.ref(storage, self._forget)] = None if self._in_host_code else 0
        if (before := self._sizes[key]) is not None and before != (size := storage.nbytes()):
            self._sizes[key] = size
            self._level += size - before
            if self._level > self._peaks[-1]:
                self._peaks[-1] = self._level
                if self.on_rise is not None:
                    self.on_rise(self._level)

    def _forget(self, key: "weakref.ref[Any]") -> None:
        self._level -= self._sizes.pop(key, None) or 0


def plain_parts(value: Any) -> Iterator[Tensor]:
    """The dense tensors in `value`, and in the subclasses there."""
    for tensor in spread([value]):
        if not isinstance(tensor, Tensor):
            continue
        if hasattr(type(tensor), "__tensor_flatten__"):
            yield from plain_parts([getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]])  # type: ignore[attr-defined]
        elif type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and tensor.layout == torch.strided:
            yield tensor


def _storages(value: Any) -> list[Any]:
    with unobserved():
        return [part.untyped_storage() for part in plain_parts(value) if part.is_cpu and has_storage(part)]
