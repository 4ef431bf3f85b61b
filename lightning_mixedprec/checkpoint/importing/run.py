"""What another trainer saved of a run, with its tensors still in their files."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from lightning_mixedprec.checkpoint.errors import CheckpointError
from lightning_mixedprec.checkpoint.exporting.reader import located
from lightning_mixedprec.checkpoint.format import full, tree
from lightning_mixedprec.checkpoint.format.chunks import Reader, Stored
from lightning_mixedprec.checkpoint.storage.path import StoragePath

WITHOUT_OPTIMIZER = "Pass --no-optimizer to take the weights and the step alone."


@dataclass(frozen=True, eq=False)
class Unread:
    """A tensor in a file. Tied weights are one such object."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    read: Callable[[], Tensor]
    # Gives `count` elements from `start` on, where the file holds them in a row.
    read_range: Callable[[int, int], Tensor] | None = None


@dataclass
class Run:
    trainer: str
    models: list[dict[str, Any]]
    # In torch's form. The groups list their parameters by name wherever the trainer kept names.
    optimizers: list[dict[str, Any]] = field(default_factory=list)
    step: int | None = None
    schedulers: list[dict[str, Any]] = field(default_factory=list)
    loss_scale: dict[str, Any] | None = None  # as `GradScaler` has it
    lightning: dict[str, Any] = field(default_factory=dict)  # Lightning's own entries, if it drove that trainer
    left_out: list[str] = field(default_factory=list)


class _Inert:
    """Takes the place of DeepSpeed's classes, so that none of their code runs and it need not be installed."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments


class _TrustingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Inert if module.startswith("deepspeed.") else super().find_class(module, name)


def unpickled(file: Path, trusted: bool) -> Any:
    """A `torch.save` file, checked against its checksums, with an `Unread` for each tensor."""
    if full.is_legacy(str(file)):
        raise CheckpointError(f"{file} is in torch's format from before 1.6. Load it and save it again with torch.")
    full.verify(str(file), str(file))
    if trusted:
        options = {"pickle_module": SimpleNamespace(__name__="pickle", Unpickler=_TrustingUnpickler)}
        content = tree.unpickled(str(file), str(file), False, map_location="meta", **options)
    else:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
        with torch.serialization.safe_globals([(_Inert, name) for name in names if name.startswith("deepspeed.")]):
            content = tree.unpickled(str(file), str(file), True, map_location="meta")
    place = StoragePath.of(file)

    @cache
    def unread(stored: Stored, strides: tuple[int, ...] | None) -> Unread:
        assert stored.dtype is not None
        (chunk,) = stored.chunks
        count = torch.Size(chunk.sizes).numel()
        row = Stored(stored.dtype, (count,), (chunk._replace(offsets=(0,), sizes=(count,)),))
        read_range = partial(_read_range, place.parent, row)
        if strides is not None:
            return Unread(stored.dtype, stored.shape, lambda: read_range(0, count).as_strided(stored.shape, strides))
        return Unread(stored.dtype, stored.shape, lambda: read_range(0, count).view(stored.shape), read_range)

    def leaf(path: tree.Path, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if type(value) not in (Tensor, torch.nn.Parameter):
            raise CheckpointError(f"{file} holds {'.'.join(map(str, path))} as a {type(value).__name__}, not whole.")
        if not value.numel():
            return Unread(value.dtype, tuple(value.shape), partial(torch.empty, value.shape, dtype=value.dtype))
        return unread(located(value, place.name), None if value.is_contiguous() else value.stride())

    return tree.rebuild(content, (), leaf)


def _read_range(folder: StoragePath, row: Stored, start: int, count: int) -> Tensor:
    with Reader(folder) as reader:
        return reader.box(row, (start,), (count,))


def read_all(value: Any) -> Any:
    """For the small things: settings, counters and schedules."""
    return tree.rebuild(value, (), lambda _, item: item.read() if isinstance(item, Unread) else item)


@contextmanager
def expecting_layout(what: object) -> Iterator[None]:
    try:
        yield
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise CheckpointError(
            f"{what} is not laid out as this command expects ({error!r}), so nothing was written. {WITHOUT_OPTIMIZER}"
        ) from error
