"""A tensor whose values are still in a file.

Note [Deferred tensors]
    A tensor on the meta device swallows every write and cannot be read, so resizing an embedding, DoRA, or an edit in
    `configure_model` would silently be lost. A deferred tensor holds no memory either, but it passes for a CPU tensor,
    and the first operation that needs its values reads them and turns it, in place, into an ordinary tensor. Asking
    for its shape, aliasing it, casting it and deep-copying it need no values.
"""

import copy
import re
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lightning_mixedprec.compat.modules import TENSOR_DATA, map_tensors, without_torch_function
from lightning_mixedprec.core.packing import QUANTIZER
from lightning_mixedprec.weights.file_tensors import tensors_in

_CELL, _ORIGIN = "_mixedprec_cell", "_mixedprec_origin"
_VIEWS = {"data", "T", "mT", "H", "mH", "real", "imag"}
_CASTS = {"to", "float", "double", "half", "bfloat16"}
_DESCRIBES = re.compile(
    r"size|dim|ndimension|numel|nelement|element_size|is_floating_point|is_complex|requires_grad_|register_\w*hook|"
    r"__len__|__hash__|__dir__|_has_compatible_shallow_copy_type|(empty|zeros|ones)_like|new_(empty|zeros|ones)"
)


class Readable(Protocol):
    def read(self) -> Tensor: ...


class _Cell:
    """What a deferred tensor shares with its aliases."""

    def __init__(self, source: Readable, casts: tuple[torch.dtype, ...], parent: "_Cell | None" = None) -> None:
        self.source, self.casts = source, casts
        self.value: Tensor | None = None
        self._parent = parent and weakref.ref(parent)

    def load(self) -> Tensor:
        if self.value is None:
            # A forward pass that casts its weight would otherwise read the file at every step.
            if self._parent and (parent := self._parent()):
                parent.load()
            with torch.inference_mode(False), torch.device("cpu"):
                value = self.source.read().to(self.casts[0], memory_format=torch.contiguous_format, copy=True)
                for dtype in self.casts[1:]:
                    value = value.to(dtype)
            self.value = value
        return self.value


class LazyTensor(Tensor):
    """See Note [Deferred tensors]."""

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        field = func.__self__.__name__ if name in ("__get__", "__set__") else None  # type: ignore[attr-defined]
        with without_torch_function():
            if (field and field not in _VIEWS) or _DESCRIBES.fullmatch(name):
                return func(*args, **kwargs)
            if field == "data" and name == "__set__" and isinstance(args[0], LazyTensor):
                return _assign(*args)
            if args and is_deferred(tensor := args[0]):
                cell = vars(tensor)[_CELL]
                if name == "detach":
                    return _stand_in(tensor.shape, cell)
                if name in _CASTS and _only_casts(*args, **kwargs):
                    dtype = func(tensor.new_empty(0), *args[1:], **kwargs).dtype
                    cast = _Cell(cell.source, (*cell.casts, dtype), cell)
                    return tensor if dtype == tensor.dtype else _stand_in(tensor.shape, cast)
            quantizes = any(QUANTIZER in vars(leaf) for leaf in tensors_in((args, kwargs)))
            map_tensors(_load, (args, kwargs))
            if not quantizes:
                return func(*args, **kwargs)
        return func(*args, **kwargs)  # as the quantized tensor's class has it

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not is_deferred(self):
            return copy.deepcopy(_load(self), memo)
        cell = vars(self)[_CELL]
        twin = _stand_in(self.shape, _Cell(cell.source, cell.casts)).requires_grad_(self.requires_grad)
        vars(twin).update({name: value for name, value in vars(self).items() if name != _CELL})
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _load(self).__reduce_ex__(protocol)


def deferred_parameter(source: Readable, like: Tensor) -> nn.Parameter:
    return nn.Parameter(_stand_in(like.shape, _Cell(source, (like.dtype,))), requires_grad=like.is_floating_point())


def is_deferred(tensor: object) -> bool:
    return isinstance(tensor, LazyTensor) and vars(tensor)[_CELL].value is None


def is_blank(tensor: Tensor) -> bool:
    """Whether `tensor` has no values yet. If an alias has read them, it becomes an ordinary tensor here."""
    # Torch does not tell a subclass of `other.data = deferred`.
    expanded = type(tensor) is nn.Parameter and tensor.layout == torch.strided and 0 in tensor.stride()
    if expanded and (cell := vars(tensor.untyped_storage()).get(_CELL)):
        tensor.data = cell.load()
    return is_deferred(tensor) or _load(tensor).is_meta


def set_origin(tensor: Tensor, source: Readable) -> None:
    vars(tensor)[_ORIGIN] = source


def take_origin(tensor: Tensor) -> Any:
    """The source of an ordinary tensor that was read from one, or that replaced a deferred one. It then forgets."""
    cell, origin = vars(tensor).pop(_CELL, None), vars(tensor).pop(_ORIGIN, None)
    return cell.source if cell else origin


def _only_casts(tensor: Tensor, *args: Any, **kwargs: Any) -> bool:
    """Naming a device loads, because every strategy but ours moves the model before C++ code reads it."""
    plain = all(
        value is None or value is False or isinstance(value, torch.dtype) for value in (*args, *kwargs.values())
    )
    return plain and not (tensor.requires_grad and torch.is_grad_enabled())


def _stand_in(shape: torch.Size, cell: _Cell) -> LazyTensor:
    dtype = cell.casts[-1]
    with torch.inference_mode(False):
        # Code that gets past `__torch_function__` finds NaN, and cannot write to it.
        nothing = torch.full((), torch.nan if dtype.is_floating_point else 0, dtype=dtype, device="cpu").expand(shape)
        tensor = Tensor._make_subclass(LazyTensor, nothing)
    vars(tensor)[_CELL] = vars(nothing.untyped_storage())[_CELL] = cell
    return tensor


def _load(tensor: Tensor) -> Tensor:
    if isinstance(tensor, LazyTensor):
        _assign(tensor, vars(tensor)[_CELL].load())
    return tensor


def _become_quantized(tensor: LazyTensor, value: Tensor) -> None:
    attributes = {name: value for name, value in vars(tensor).items() if name not in (_CELL, QUANTIZER)}
    with torch.inference_mode(False):
        quantized = nn.Parameter(vars(tensor)[QUANTIZER](value), requires_grad=False)
    vars(quantized).update(attributes)
    torch.utils.swap_tensors(tensor, quantized)


def _assign(tensor: LazyTensor, value: Tensor) -> None:
    if QUANTIZER in vars(tensor) and not is_deferred(value):
        _become_quantized(tensor, _load(value))
        return
    with without_torch_function():
        TENSOR_DATA.__set__(tensor, value if is_deferred(value) else _load(value))
    if is_deferred(value):
        vars(tensor)[_CELL] = vars(value)[_CELL]
        return
    source = vars(tensor).pop(_CELL).source
    is_parameter = vars(tensor).pop("_is_param", False)
    tensor.__class__ = nn.Parameter if is_parameter else Tensor  # type: ignore[assignment]
    if is_parameter:
        set_origin(tensor, source)
