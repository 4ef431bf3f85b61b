"""Counting the collectives of a stretch of code, and the times that it reads a device's tensor on the host."""

from collections import Counter

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

_KINDS = {
    "allgather": "gather",
    "reducescatter": "reduce_scatter",
    "alltoall": "reduce_scatter",
    "allreduce": "all_reduce",
}


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class Collectives(TorchDispatchMode):
    """`calls` and `received` (bytes at one rank, as a ring moves them) by kind. Groups of one rank do not count."""

    def __init__(self):
        super().__init__()
        self.calls, self.received = Counter(), Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # come back with the local tensors, and the collectives that they need
        if func.namespace in ("c10d", "_c10d_functional") and (ranks := group_size(args)) > 1:
            name = func.__name__.partition(".")[0].strip("_")
            kind = next((kind for key, kind in _KINDS.items() if key in name.replace("_", "")), name)
            largest = max((sum(t.nbytes for t in tensors_in(argument)) for argument in args), default=0)
            whole = largest * (ranks if (kind, func.namespace) == ("gather", "_c10d_functional") else 1)
            self.calls[kind] += 1
            self.received[kind] += whole * (ranks - 1) / ranks * (2 if kind == "all_reduce" else 1)
        return func(*args, **(kwargs or {}))


def group_size(args):
    for argument in args:
        if isinstance(argument, torch.ScriptObject) and argument._type().name() == "ProcessGroup":
            return dist.ProcessGroup.unbox(argument).size()
    name = args[-1] if args and isinstance(args[-1], str) else None
    return dist.distributed_c10d._resolve_process_group(name).size() if name else 0


class HostReads:
    """Counts reads of what would be on a device. On a CPU that is whatever was computed from `sources`."""

    def __init__(self, sources):
        self.count, self._on_device = 0, WeakIdKeyDictionary()
        self._mark(sources)
        self._modes = _Spread(self), _Reads(self)

    def _storages(self, value):
        parts = (t._local_tensor if isinstance(t, DTensor) else t for t in tensors_in(value))
        return [part.untyped_storage() for part in parts]

    def _mark(self, value):
        self._on_device.update((storage, True) for storage in self._storages(value))

    def is_on_device(self, value):
        return any(storage in self._on_device for storage in self._storages(value))

    def __enter__(self):
        for mode in self._modes:
            mode.__enter__()
        return self

    def __exit__(self, *exception):
        for mode in reversed(self._modes):
            mode.__exit__(*exception)


class _Spread(TorchDispatchMode):
    def __init__(self, reads):
        super().__init__()
        self.reads = reads

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if self.reads.is_on_device(args):
            self.reads.count += func is torch.ops.aten._local_scalar_dense.default
            written = [a for a, spec in zip(args, func._schema.arguments, strict=False) if spec.is_write]
            self.reads._mark((result, written, (kwargs or {}).get("out")))
        return result


class _Reads(TorchFunctionMode):
    """These copy to the host without passing the dispatcher on a CPU."""

    def __init__(self, reads):
        super().__init__()
        self.reads = reads

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") in ("tolist", "numpy", "cpu") and self.reads.is_on_device(args):
            self.reads.count += 1
        return func(*args, **(kwargs or {}))
