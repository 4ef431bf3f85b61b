"""Finding the parameters that share memory with another tensor of the model. Shards could not go on sharing it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import combinations

import torch
from torch import Tensor, nn

from lightning_mixedprec.compat.modules import buffer_table
from lightning_mixedprec.core.names import join


def overlapping(modules: Mapping[str, nn.Module]) -> list[dict[Tensor, str]]:
    """Pairs of parameters, buffers and tensor attributes that have elements in common, each with its name."""
    by_storage: defaultdict[tuple[torch.device, int], dict[Tensor, str]] = defaultdict(dict)
    for name, tensor in _tensors(modules):
        if _is_ordinary(tensor):
            by_storage[tensor.device, tensor.untyped_storage().data_ptr()].setdefault(tensor, name)
    pairs = []
    for names in by_storage.values():
        for run in _runs(names):
            pairs += [{a: names[a], b: names[b]} for a, b in combinations(run, 2) if _have_common_element(a, b)]
    return pairs


def _tensors(modules: Mapping[str, nn.Module]) -> Iterable[tuple[str, Tensor]]:
    for path, module in modules.items():
        for name, value in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            yield join(path, name), value
        for name, value in vars(module).items():
            # A reparametrized weight starts as an alias of its parameter, and is computed anew at every call.
            if isinstance(value, Tensor) and not hasattr(module, f"{name}_orig"):
                yield join(path, name), value
            elif isinstance(value, list | tuple | dict) and value is not buffer_table(module):
                for item in value.values() if isinstance(value, dict) else value:
                    if type(item) is Tensor:
                        yield join(path, name), item


def _is_ordinary(tensor: Tensor) -> bool:
    plain = type(tensor) is Tensor or issubclass(type(tensor), nn.Parameter)
    if not plain or nn.parameter.is_lazy(tensor):
        return False
    return tensor.layout == torch.strided and not tensor.is_meta and tensor.numel() > 0


def _span(tensor: Tensor) -> tuple[int, int]:
    """The first byte of the storage that it uses, and the byte after its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = int(tensor.storage_offset()) * tensor.itemsize
    return start, start + (last + 1) * tensor.itemsize


def _runs(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """Tensors of one storage, grouped where their spans meet. A whole model may lie in one mapped file."""
    runs: list[list[Tensor]] = []
    reach = 0
    for tensor in sorted(tensors, key=_span):
        start, end = _span(tensor)
        if start >= reach:
            runs.append([])
        runs[-1].append(tensor)
        reach = max(reach, end)
    return runs


def _have_common_element(a: Tensor, b: Tensor) -> bool:
    """The column blocks of one matrix interleave, and still have none."""
    (start_a, end_a), (start_b, end_b) = _span(a), _span(b)
    if end_a <= start_b or end_b <= start_a:
        return False
    if start_a == start_b or a.itemsize != b.itemsize:
        return True
    start, unit = min(start_a, start_b), a.itemsize
    marks = torch.zeros((max(end_a, end_b) - start) // unit, dtype=torch.bool, device="cpu")
    marks.as_strided(a.shape, a.stride(), (start_a - start) // unit).fill_(True)
    return bool(marks.as_strided(b.shape, b.stride(), (start_b - start) // unit).any())
