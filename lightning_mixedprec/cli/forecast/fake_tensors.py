"""Tensors that have a shape and no values.

They are ordinary CPU tensors whose memory nothing touches, so it costs nothing: an operator's meta kernel gives the
shape of its result, and its real kernel is skipped. Torch's own fake tensors are a subclass, for which transformers,
the optimizers and this package all take other paths than in a real run. Small tensors and integers keep their values,
and every other rank is taken to have the same ones.
"""

import mmap
import tempfile
from dataclasses import dataclass
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_mixedprec.compat.modules import has_storage, storage_of
from lightning_mixedprec.compat.operations import InterceptionOfParts, Operation, spread
from lightning_mixedprec.compat.process_groups import finished_work, group_of, sums

_MOST_FLOATS, _MOST_INTEGERS = 2**17, 2**24  # that keep their values
_MOST_PROMISED = psutil.virtual_memory().total * 0.9  # the system may refuse more, though it is never used
_RANKINGS = ("topk", "sort", "argsort", "max", "argmax", "min", "argmin")


@dataclass(frozen=True)
class _Result:
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    nbytes: int
    source: int | None  # the argument whose memory it has


def fake_tensors() -> InterceptionOfParts:
    return InterceptionOfParts(_Skipping())


def give_memory(root: nn.Module) -> None:
    """To what is on the meta device. Call it under `fake_tensors`."""
    held = [value for module in root.modules() for value in vars(module).values()]
    for tensor in {id(t): t for t in (*root.parameters(), *root.buffers(), *held) if isinstance(t, Tensor)}.values():
        if tensor.is_meta:
            values = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
            twin = nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values
            vars(twin).update(vars(tensor))
            torch.utils.swap_tensors(tensor, twin)


class _Skipping:
    def __init__(self) -> None:
        self._results: dict[Any, Any] = {}

    def __call__(self, operation: Operation) -> Any:
        if operation.is_view or torch.Tag.inplace_view in getattr(operation.kernel, "tags", [torch.Tag.inplace_view]):
            return operation.run()
        tensors = [value for value in spread([operation.args, *operation.kwargs.values()]) if isinstance(value, Tensor)]
        if any(not (tensor.is_cpu and has_storage(tensor)) for tensor in tensors):
            return operation.run()
        is_fake = any(_is_fake(tensor.dtype, storage_of(tensor).nbytes()) for tensor in tensors)
        if operation.kernel.namespace == "c10d":
            return _collective(operation, tensors, is_fake)
        if operation.name == "_local_scalar_dense":
            return tensors[0].new_ones(()).item() if is_fake else operation.run()
        if is_fake and operation.name in ("index", "index_put_", "index_put", "_index_put_impl_"):
            return self._skip(_with_indices_for_masks(operation))
        return self._skip(operation) if is_fake else self._run_if_small(operation)

    def _run_if_small(self, operation: Operation) -> Any:
        if str(operation.kwargs.get("device")) == "meta":
            return operation.run()
        try:
            results = [] if operation.written else spread([[self._results_of(operation)]])
        except (RuntimeError, TypeError):  # its values decide
            results = []
        if any(isinstance(result, _Result) and _is_fake(result.dtype, result.nbytes) for result in results):
            return self._skip(operation)
        result = operation.run()
        for tensor in spread([result]):
            if isinstance(tensor, Tensor) and tensor.layout == torch.strided and not operation.written:
                if "empty" in operation.name:
                    tensor.zero_()
                elif tensor.is_floating_point() and tensor.itemsize > 1 and tensor.is_contiguous():
                    tensor.nan_to_num_(1, 1, -1)
        return result

    def _skip(self, operation: Operation) -> Any:
        tensors = [value for value in spread([operation.args, *operation.kwargs.values()]) if isinstance(value, Tensor)]
        for tensor in operation.written:
            if tensor.ndim and tensor.is_floating_point() and not _is_fake(tensor.dtype, storage_of(tensor).nbytes()):
                tensor.fill_(1)
        if not operation.returns:
            return None
        if operation.name in ("equal", "allclose"):
            return True
        return _made(self._results_of(operation), operation, tensors)

    def _results_of(self, operation: Operation) -> Any:
        key = operation.kernel, _key(operation.args), _key(list(operation.kwargs.items()))
        if key not in self._results:
            try:
                self._results[key] = _ask_meta_kernel(operation)
            except RuntimeError as error:  # some take only the dtype of their fastest kernel, as a grouped matmul does
                try:
                    self._results[key] = _ask_meta_kernel(operation, torch.bfloat16)
                except RuntimeError:
                    raise error from None
        return self._results[key]


def _is_fake(dtype: torch.dtype, nbytes: int) -> bool:
    return nbytes > dtype.itemsize * (_MOST_FLOATS if dtype.is_floating_point or dtype.is_complex else _MOST_INTEGERS)


def _key(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_key, value)) if isinstance(value, (list, tuple)) else (type(value), value)


def _ask_meta_kernel(operation: Operation, stand_in: torch.dtype | None = None) -> Any:
    """`stand_in` takes the place of the first floating-point dtype among the arguments."""
    sources: list[Any] = []
    floats = (value.dtype for value in operation.operands if isinstance(value, Tensor) and value.is_floating_point())
    there = {real: stand_in} if stand_in and (real := next(floats, None)) else {}
    back = {fake: real for real, fake in there.items()}

    def on_meta(value: Any) -> Any:
        if isinstance(value, Tensor):
            twin = torch.empty_strided(
                value.shape, value.stride(), dtype=there.get(value.dtype, value.dtype), device="meta"
            )
            sources.append(storage_of(twin))
            return twin
        return torch.device("meta") if isinstance(value, torch.device) else value

    def described(found: Any) -> Any:
        if isinstance(found, (list, tuple)):
            return (list if isinstance(found, list) else tuple)(map(described, found))
        if not isinstance(found, Tensor):
            return found
        source = next((at for at, storage in enumerate(sources) if storage is storage_of(found)), None)
        layout = found.shape, found.stride(), int(found.storage_offset())
        dtype = back.get(found.dtype, found.dtype)
        return _Result(*layout, dtype, storage_of(found).nbytes() // found.itemsize * dtype.itemsize, source)

    twin = operation.mapped(on_meta)
    if twin.takes("device"):
        twin.kwargs |= {"device": torch.device("meta")} | ({"pin_memory": False} if twin.takes("pin_memory") else {})
    return described(twin.run())


def _made(result: Any, operation: Operation, tensors: list[Tensor]) -> Any:
    if type(result) in (list, tuple):
        return type(result)(_made(item, operation, tensors) for item in result)
    if not isinstance(result, _Result):
        return result
    if result.source is None:
        return _new(result, operation, tensors)
    source = tensors[result.source]
    if (source.shape, source.stride(), 0) == (result.shape, result.stride, result.offset):
        return source
    return source.as_strided(result.shape, result.stride, source.storage_offset() + result.offset)


def _new(result: _Result, operation: Operation, tensors: list[Tensor]) -> Tensor:
    if result.nbytes > _MOST_PROMISED:
        with tempfile.TemporaryFile() as sparse:
            sparse.truncate(result.nbytes)
            flat = torch.frombuffer(mmap.mmap(sparse.fileno(), result.nbytes), dtype=result.dtype)
    else:
        flat = torch.empty(result.nbytes // result.dtype.itemsize, dtype=result.dtype, device="cpu")
    if not _is_fake(result.dtype, result.nbytes):
        flat.fill_(result.dtype.is_floating_point)
        if result.dtype == torch.int64 and operation.name in _RANKINGS:  # so that a router uses all experts alike
            torch.arange(len(flat), out=flat).remainder_(max(tensors[0].shape[-1:], default=1))
    return flat.new_empty(0).set_(storage_of(flat), result.offset, result.shape, result.stride)


def _with_indices_for_masks(operation: Operation) -> Operation:
    indices = [
        part
        for index in operation.args[1]
        for part in (index.nonzero(as_tuple=True) if index is not None and index.dtype == torch.bool else [index])
    ]
    return operation.with_arguments({"indices": indices})


def _collective(operation: Operation, tensors: list[Tensor], is_fake: bool) -> Any:
    group: dist.ProcessGroup = group_of(operation.args)
    if is_fake:
        work = finished_work(group)
        return (operation.args[0], work) if operation.returns > 1 else work
    if operation.name == "allreduce_" and sums(operation.args[2]):
        tensors[0].mul_(group.size())
    return operation.run()
