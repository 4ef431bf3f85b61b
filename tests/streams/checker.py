"""Finds a GPU's ordering faults on a CPU.

FSDP2 and this package make all their stream and event calls on a CPU too, on classes that do nothing. `Checker` puts
classes with clocks in their place, and holds the reads and writes of every tensor operation against those clocks.

Note [Playing the host]
    Here every tensor is a CPU tensor, so where each would be is inferred. On the host: what is pinned, what is moved to
    a "cpu" that the caller spells out, what is filled from the device without blocking, and what is computed from those
    alone. On the device: what is uploaded without blocking, what is made on a side stream or by FSDP2's kernels, and
    what is computed from those. The host is taken to wait for a stream only when it reads a tensor that is known to be
    on the device.

It does not see kernels that take raw pointers, or a download spelled `.to(other.device)`. Nor does it follow other
threads, so giving one work counts as reading all of the host's memory.
"""

import math
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from itertools import chain
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tests.streams.clocks import Memory, Place, Timeline

_COLLECTIVES = "c10d"
_FUNCTIONAL_COLLECTIVES = "_c10d_functional"
_HOST_READS = {"_local_scalar_dense", "item", "is_nonzero", "equal", "nonzero"}


class Launch(NamedTuple):
    operation: str
    queue: object
    tick: int
    elements: int
    after: dict  # queue -> its last tick that is over before this starts


class Checker(TorchDispatchMode):
    """Build the model inside it. `waits` are the sites to try doing without, `logged` the operations to list."""

    def __init__(self, waits=(), logged=lambda operation: False):
        super().__init__()
        self._sites = {(wait.file, line): wait.name for wait in waits for line in wait.lines}
        self._logged, self.launches, self.reached = logged, [], set()
        self._timeline = Timeline(dict.fromkeys(self._sites.values()))
        self._thread = threading.get_ident()
        self._memories, self._group_queues, self._in_flight = {}, {}, {}
        self._move = None

    @property
    def faults(self):
        return [f"{fault}, in {where}" for fault, where in self._timeline.faults[None].items()]

    @property
    def needed(self):
        """The waits without which there would have been a further fault, each with one such fault."""
        faults = self._timeline.faults
        further = {site: sorted(faults[site].keys() - faults[None].keys()) for site in faults}
        return {site: found[0] for site, found in further.items() if found}

    def __enter__(self):
        self._patches = ExitStack()
        kinds = self._stream_patches(), self._tensor_patches(), self._thread_patches(), self._fsdp_patches()
        for owner, name, value in chain(*kinds):
            self._patches.enter_context(patch.object(owner, name, value, create=True))
        return super().__enter__()

    def __exit__(self, *error):
        with self._patches:
            self._memories.clear()
            self._in_flight.clear()
            return super().__exit__(*error)

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled here, and the wrapper would double the cost of an operation

    # Streams and events

    @property
    def _current(self):
        return torch.cpu.current_stream().queue

    def _site(self):
        """The site that called the function that calls this."""
        frame = sys._getframe(2)
        site = self._sites.get((frame.f_code.co_filename, frame.f_lineno))
        if site is not None:
            self.reached.add(site)
        return site

    def _stream_patches(self):
        checker, timeline, host = self, self._timeline, self._timeline.host
        wait_for_work = dist.Work.wait

        class Event:
            def __init__(self, *args, **kwargs):
                self.clock = timeline.host.now()

            def record(self, stream=None):
                self.clock = (stream or torch.cpu.current_stream()).queue.now()

            def wait(self, stream=None):
                (stream or torch.cpu.current_stream()).queue.clock.learn(self.clock, checker._site())

            def synchronize(self):
                host.clock.learn(self.clock, checker._site())

            def query(self):
                return False  # the device is as far behind as it can be

        class Stream:
            def __init__(self, *args, **kwargs):
                self.queue = timeline.new_queue()

            def wait_stream(self, stream):
                self.queue.clock.learn(stream.queue.now(), checker._site())

            def wait_event(self, event):
                self.queue.clock.learn(event.clock, checker._site())

            def record_event(self, event=None):
                event = event or Event()
                event.record(self)
                return event

            def synchronize(self):
                host.clock.learn(self.queue.now(), checker._site())

        def synchronize(device=None):
            site = self._site()
            for queue in timeline.queues:
                host.clock.learn(queue.now(), site)

        def wait(work, *args, **kwargs):
            if self._watching and id(work) in self._in_flight:
                self._current.clock.learn(self._in_flight.pop(id(work))[0], self._site())
            with _disable_current_modes():  # gloo finishes some collectives here, with copies that NCCL does not make
                return wait_for_work(work, *args, **kwargs)

        default = Stream()
        yield from ((torch.cpu, name, default) for name in ("_current_stream", "_default_cpu_stream"))
        yield from ((module, "synchronize", synchronize) for module in (torch.cpu, torch.accelerator))
        yield torch.accelerator, "current_stream", torch.cpu.current_stream
        yield torch.cpu, "Stream", Stream
        yield torch.cpu, "Event", Event
        yield dist.Work, "wait", wait

    # What the dispatcher does not see, or on a CPU does not do

    @property
    def _watching(self):
        return threading.get_ident() == self._thread

    def _tensor_patches(self):
        original = {name: getattr(Tensor, name) for name in ("to", "cpu", "tolist", "numpy")}
        resize = torch.UntypedStorage.resize_

        def place(tensor):
            return self._memory(tensor).place if self._watching and _has_memory(tensor) else None

        def moved(tensor, destination, blocking, *args, **kwargs):
            self._move = destination, blocking
            try:
                return original["to"](tensor, *args, **{**kwargs, "copy": True})
            finally:
                self._move = None

        def to(tensor, *args, **kwargs):
            target, source = kwargs.get("device", args[0] if args else None), place(tensor)
            if source and isinstance(target, str | torch.device) and str(target) == "cpu":
                blocking = not kwargs.get("non_blocking")
                if isinstance(target, str) or "cpu" in sys._getframe(1).f_code.co_consts:
                    if source is Place.DEVICE:
                        return moved(tensor, Place.HOST, blocking, *args, **kwargs)
                elif not blocking and source is not Place.DEVICE:
                    return moved(tensor, Place.DEVICE, blocking, *args, **kwargs)
            return original["to"](tensor, *args, **kwargs)

        def cpu(tensor, *args, **kwargs):
            if place(tensor) is Place.DEVICE:
                return moved(tensor, Place.HOST, True, "cpu")
            return original["cpu"](tensor, *args, **kwargs)

        def pin_memory(tensor):
            pinned = tensor.clone()
            if place(pinned):
                self._memory(pinned).move_to_host()
            return pinned

        def reading(name):
            def read(tensor, *args, **kwargs):
                if place(tensor):
                    self._run(name, [tensor], [], [], host_reads=True)
                return original[name](tensor, *args, **kwargs)

            return read

        def record_stream(tensor, stream):
            self._memory(tensor).recorded.setdefault(stream.queue, set()).add(self._site())

        def resize_(storage, size):
            if self._watching and size != storage.size():
                self._free(storage._cdata)
                self._allocate(storage, Place.DEVICE, fresh=True)
            return resize(storage, size)

        replacements = {"to": to, "cpu": cpu, "pin_memory": pin_memory, "record_stream": record_stream}
        replacements |= {name: reading(name) for name in ("tolist", "numpy")}
        replacements["is_pinned"] = lambda tensor: place(tensor) is Place.HOST
        yield from ((Tensor, name, value) for name, value in replacements.items())
        yield torch.UntypedStorage, "resize_", resize_

    def _thread_patches(self):
        def handing_over(original):
            def hand_over(*args, **kwargs):
                for memory, _ in list(self._memories.values()) if self._watching else ():
                    if memory.place is Place.HOST:
                        self._timeline.touch(self._timeline.host, memory, 0, math.inf, False, "another thread")
                return original(*args, **kwargs)

            return hand_over

        yield threading.Thread, "start", handing_over(threading.Thread.start)
        yield ThreadPoolExecutor, "submit", handing_over(ThreadPoolExecutor.submit)

    def _fsdp_patches(self):
        """Take the branches that FSDP2 takes on a GPU."""
        yield FSDPParam, "pin_memory", property(lambda p: p.offload_to_cpu, lambda p, value: None)
        if hasattr(_fsdp_collectives, "record_grad_output_stream"):
            yield _fsdp_collectives, "record_grad_output_stream", lambda tensor, stream: tensor.record_stream(stream)

    # Memory

    def _memory(self, tensor):
        storage = tensor.untyped_storage()
        entry = self._memories.get(storage._cdata)
        return entry[0] if entry else self._allocate(storage, Place.UNKNOWN, fresh=False)

    def _allocate(self, storage, place, fresh):
        key = storage._cdata
        memory = Memory(self._current if fresh else self._timeline.queues[0], place, fresh)
        self._memories[key] = memory, weakref.ref(storage, lambda _: self._free(key))
        return memory

    def _free(self, key):
        if entry := self._memories.pop(key, None):
            entry[0].free()

    # Operations

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind is not FakeTensor and not _is_plain(kind) for kind in types):
            return NotImplemented  # it comes back as operations on the tensors that the subclass wraps
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            self._note(func, args, kwargs, result, sys._getframe(1))
        return result

    def _note(self, func, args, kwargs, result, caller):
        space, name, names, written = _describe(func)
        given = dict(zip(names, args, strict=False), **kwargs)
        reads = [tensor for key, value in given.items() if key not in written for tensor in _tensors(value)]
        writes = [tensor for key in written for tensor in _tensors(given.get(key))]
        inputs = {tensor.untyped_storage()._cdata for tensor in reads + writes}
        made = [tensor for tensor in _tensors(result) if tensor.untyped_storage()._cdata not in inputs]
        if name == "all_gather_copy_in":  # writes this rank's part of the buffer, though its schema does not say so
            reads, writes = list(_tensors(args[0])), list(_tensors(result[0]))
        if name == "copy_" and given.get("non_blocking") and reads and writes:
            source, target = self._memory(reads[0]), self._memory(writes[0])
            if (source.place, target.place) == (Place.DEVICE, Place.UNKNOWN):
                target.move_to_host()
            elif source.place is Place.HOST and self._current is not self._timeline.queues[0]:
                target.place = Place.DEVICE
        if space == _FUNCTIONAL_COLLECTIVES and name.startswith("wait_tensor"):
            for key in inputs & self._in_flight.keys():
                self._current.clock.learn(self._in_flight.pop(key)[0])
        elif _is_async(space, given, caller):
            self._run_beside(name, given, reads, writes, made, result)
        elif name in _HOST_READS:
            self._run(name, reads, writes, made, host_reads=True)
        elif (writes or made) and torch.Tag.inplace_view not in func.tags:
            self._run(name, reads, writes, made, blocking=not given.get("non_blocking"), on_device=space == "fsdp")

    def _run_beside(self, name, given, reads, writes, made, result):
        """As NCCL does: on the group's own stream, after the current one, holding the tensors until `wait`."""
        group = given.get("group_name") or dist.ProcessGroup.unbox(given["process_group"]).group_name
        group = getattr(group, "group_name", group)
        if group not in self._group_queues:
            self._group_queues[group] = self._timeline.new_queue(f"the stream of group {group}")
        queue = self._group_queues[group]
        queue.clock.learn(self._current.now())
        self._run(name, reads, writes, made, queue=queue)
        if "process_group" in given:
            work = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
            self._in_flight[id(work)] = queue.now(), work, reads, writes
        else:
            for tensor in _tensors(result):
                self._in_flight[tensor.untyped_storage()._cdata] = queue.now(), tensor, reads

    def _run(self, name, reads, writes, made, *, queue=None, blocking=True, host_reads=False, on_device=False):
        timeline, host, queue = self._timeline, self._timeline.host, queue or self._current
        accesses = [(t, self._memory(t), False) for t in reads] + [(t, self._memory(t), True) for t in writes]
        places = {memory.place for _, memory, _ in accesses}
        if self._move:
            (place, blocking), transfer = self._move, True
        else:
            transfer = name in ("copy_", "_foreach_copy_") and {Place.HOST, Place.DEVICE} <= places
            place = _place_of_result(accesses, places, on_device or self._current is not timeline.queues[0])
        if name.endswith("_like") or name.startswith("new_"):  # only the shape is read
            accesses = []
        for tensor in made:
            memory = self._allocate(tensor.untyped_storage(), place, fresh=True)
            if "empty" not in name:
                accesses.append((tensor, memory, True))

        queue.tick += 1
        for tensor, memory, writing in accesses:
            if writing and memory.place is Place.UNKNOWN and place is Place.DEVICE:
                memory.place = place
            by_host = memory.place is Place.HOST and not transfer
            timeline.touch(host if by_host else queue, memory, *_extent(tensor), writing, name)
        if self._logged(name):
            elements = sum(tensor.numel() for tensor in writes + made)
            self.launches.append(Launch(name, queue, queue.tick, elements, queue.now().known[None]))
        if (transfer and blocking) or (host_reads and Place.DEVICE in places):
            host.clock.learn(queue.now())


def _place_of_result(accesses, places, device_code):
    if any(writing and memory.place is Place.HOST for _, memory, writing in accesses):
        return Place.HOST
    if Place.DEVICE in places:
        return Place.DEVICE
    if Place.HOST in places:
        return Place.HOST
    return Place.DEVICE if device_code else Place.UNKNOWN


@cache
def _describe(func):
    arguments = func._schema.arguments
    written = [argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write]
    if func.namespace == _COLLECTIVES and not written:
        written = [arguments[0].name]  # which their schemas do not say
    return func.namespace, func._opname, [argument.name for argument in arguments], written


def _is_async(space, given, caller):
    if space == _FUNCTIONAL_COLLECTIVES:
        return "group_name" in given
    # C++ that starts a collective also waits for it, out of sight. The dispatcher leaves out a default argument.
    from_python = caller.f_globals.get("__name__") == dist.distributed_c10d.__name__
    return space == _COLLECTIVES and "process_group" in given and from_python and given.get("async_op", True)


def _is_plain(kind):
    return kind.__torch_dispatch__ is Tensor.__torch_dispatch__


def _has_memory(tensor):
    with torch._C.DisableTorchFunction():
        return _is_plain(type(tensor)) and tensor.is_cpu and tensor.layout is torch.strided and tensor.numel() > 0


def _tensors(value):
    if isinstance(value, Tensor):
        if _has_memory(value):
            yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def _extent(tensor):
    """From the first byte to past the last."""
    start = tensor.storage_offset()
    span = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start * tensor.itemsize, (start + span + 1) * tensor.itemsize
