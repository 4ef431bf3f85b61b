"""Where a pretrained tensor's values are, and how to read some rows of it without the rest."""

import os
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from lightning_mixedprec.compat.modules import map_tensors
from lightning_mixedprec.core.containers import tensors_in


class FileTensor:
    shape: torch.Size
    dtype: torch.dtype

    def read(self, rows: slice | None = None) -> Tensor:
        """The values in the file's dtype. They may be a view of the file, so copy them and let go."""
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a tensor that has been read owes nothing to the file."""
        return type(None), ()


class InSafetensors(FileTensor):
    """One tensor of a safetensors file."""

    def __init__(self, path: str, key: str, like: Tensor) -> None:
        self.path, self.key, self.shape, self.dtype = os.path.realpath(path), key, like.shape, like.dtype
        self._stamp = _stamp(self.path)

    @classmethod
    def all_in(cls, path: str) -> dict[str, FileTensor]:
        from safetensors import safe_open

        with safe_open(path, framework="pt") as file:
            return {key: cls(path, key, file.get_tensor(key)) for key in file.keys()}  # noqa: SIM118

    def read(self, rows: slice | None = None) -> Tensor:
        from safetensors import safe_open

        if _stamp(self.path) != self._stamp:
            raise ValueError(
                f"{self.path} was changed or removed after from_pretrained, before {self.key} had been read from it. "
                "Keep the files in place until the run has started."
            )
        # Opened for each read, because pages that stay mapped count against the process.
        with safe_open(self.path, framework="pt") as file:
            return file.get_tensor(self.key)[... if rows is None else rows]


class InMemory(FileTensor):
    """A tensor that is in memory, or mapped from a pickled file."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape, self.dtype = tensor.detach(), tensor.shape, tensor.dtype

    def read(self, rows: slice | None = None) -> Tensor:
        return self.tensor[... if rows is None else rows]


class Converted(FileTensor):
    """One result of an operation on other sources, such as stacking the experts of a mixture."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any, index: int, like: Tensor) -> None:
        self.function, self.args, self.kwargs, self.index = function, args, kwargs, index
        dtypes = [tensor.source.dtype for tensor in tensors_in((args, kwargs)) if isinstance(tensor, Traced)]
        self.shape, self.dtype = like.shape, reduce(torch.promote_types, dtypes)

    def read(self, rows: slice | None = None) -> Tensor:
        if rows is not None and not range(self.shape[0])[rows]:
            return torch.empty(0, *self.shape[1:], dtype=self.dtype)
        if rows is not None and self.function in (torch.stack, torch.cat) and self.args:
            parts, *rest = self.args
            dim = (rest[0] if rest else self.kwargs.get("dim", 0)) % len(self.shape)
            if dim:
                return self.function([_read(part, rows) for part in parts], dim)
            if self.function is torch.stack:
                return torch.stack([_read(part) for part in parts[rows]])
        if self.function is Tensor.contiguous:
            return _read(self.args[0], rows)
        args, kwargs = map_tensors(_read, (self.args, self.kwargs))
        return tensors_in(self.function(*args, **kwargs))[self.index][... if rows is None else rows]


class Traced(Tensor):
    """Stands in for a file's tensor while transformers renames, merges and splits it, and notes what was done."""

    source: FileTensor
    outline: Tensor

    @staticmethod
    def of(source: FileTensor, dtype: torch.dtype | None = None) -> "Traced":
        outline = torch.empty(source.shape, dtype=dtype or source.dtype, device="meta")
        traced = outline.as_subclass(Traced)
        traced.source, traced.outline = source, outline
        return traced

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        first: Any = args[0] if args else None
        if name == "__get__" and func.__self__.__name__ == "device":  # type: ignore[attr-defined]
            return torch.device("cpu")
        if name == "requires_grad_" or (name == "__getitem__" and args[1] is ...):
            return first
        if name == "detach":
            return Traced.of(first.source, first.outline.dtype)
        if name == "to" and isinstance(first, Traced):
            # The cast is left out of the source: a weight goes from its file to its planned dtype directly.
            dtype = first.outline.new_empty(0, device="cpu").to(*args[1:], **kwargs).dtype
            if dtype.is_floating_point == first.source.dtype.is_floating_point:
                return Traced.of(first.source, dtype)
            args, kwargs = (first, dtype), {}
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            raise NotImplementedError(
                f"This model's weights are converted in place ({name}) as they load, which cannot be put off. "
                "Load it with transformers' own from_pretrained."
            )
        outline_args, outline_kwargs = map_tensors(_outline, (args, kwargs))
        result = func(*outline_args, **outline_kwargs)
        # The caller may go on to change its lists.
        args = tuple(list(value) if isinstance(value, list) else value for value in args)
        indices = iter(range(len(tensors_in(result))))
        return map_tensors(lambda out: Traced.of(Converted(func, args, kwargs, next(indices), out), out.dtype), result)


def _outline(tensor: Tensor) -> Tensor:
    return tensor.outline if isinstance(tensor, Traced) else tensor.to("meta")


def _read(tensor: Tensor, rows: slice | None = None) -> Tensor:
    return (tensor.source if isinstance(tensor, Traced) else InMemory(tensor)).read(rows)


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
