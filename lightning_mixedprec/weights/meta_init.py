"""Running the initialisers of modules that were built on the meta device.

Note [Initialising in passes]
    Initializers are written for whole tensors, and a parent's may write anywhere below it. So they run in passes. Each
    pass lends the model whole scratch tensors for a few modules, and meta stand-ins for everything else, which soak
    up writes: loaded weights cannot be touched, and memory stays small. Only where an initialiser reads a stand-in
    does one pass have to hold everything.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_mixedprec.compat.modules import map_tensors, set_parameter, times_written
from lightning_mixedprec.core.names import first_paths, join, lineage, modules_by_path
from lightning_mixedprec.planning.module_kinds import is_adapter
from lightning_mixedprec.planning.plan import Plan, Row
from lightning_mixedprec.weights.meta_writes import INITIALISERS, Unrepeatable, Writes

ELEMENTS_PER_PASS = 2**25
_UNSET_BYTE = 0xA5


class ReadsOtherTensors(Exception):
    """An initialiser needs the values of a tensor outside this pass."""


def passes(rows: Sequence[Row]) -> list[list[Row]]:
    by_owner: dict[str, list[Row]] = {}
    for row in rows:
        by_owner.setdefault(row.name.rpartition(".")[0], []).append(row)
    batches: list[list[Row]] = []
    room = 0
    for own in by_owner.values():
        size = sum(torch.Size(row.shape).numel() for row in own)
        if size > room or not batches:
            batches.append([])
            room = ELEMENTS_PER_PASS
        batches[-1] += own
        room -= size
    return batches


class Initializers:
    def __init__(self, root: nn.Module, plan: Plan, device: torch.device, writes: Mapping[str, Writes]) -> None:
        self.modules, self.plan, self.device = modules_by_path(root), plan, device
        self._writes, self._histories = writes, {id(found.calls) for found in writes.values()}
        self._order = list(dict.fromkeys(_children_first(root)))
        self._paths = first_paths(root)
        # transformers ties after initialising, so what is written to a name that it declares tied is lost.
        self._followers = {
            join(path, name)
            for path, module in self.modules.items()
            for name in vars(module).get("all_tied_weights_keys") or ()
            if name.endswith("weight")  # a bare bias may have no initialiser but its follower's
        }

    def run(self, rows: Sequence[Row], known: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Whole values for those of `rows` that something initialises. `known` holds copies that may be read."""
        scratch = {row.name: _unset(row, self.device) for row in rows}
        above = {self.modules[path] for row in rows for alias in row.aliases for path in lineage(alias)[:-1]}
        reached = [module for module in self._order if module in above]
        # Adapters come last: the model's own initialiser would take their matrices for ordinary layers.
        calls = [call for find in (self._own, self._of_adapters) for module in reached for call in find(module)]
        with self._in_place_of_all({**known, **scratch}):
            with torch.no_grad(), _StandIns():
                for call in calls:
                    call()
            values = {row.name: getattr(*self._slot(self._owners(row)[0])).detach() for row in rows}
        found = {
            row.name: self._with_writes(row, values[row.name], times_written(scratch[row.name]) - 1) for row in rows
        }
        return {name: value for name, value in found.items() if value is not None}

    def _with_writes(self, row: Row, value: Tensor, count: int) -> Tensor | None:
        """See Note [Writes on the meta device]. The initialisers have written to it `count` times."""
        initialised, writes = value if self._is_set(row, value) else None, self._writes.get(row.name)
        if writes is None:
            return initialised
        try:
            if initialised is not None and writes.unseen > count:
                raise Unrepeatable
            written = writes.applied_to(initialised, self.device, self._histories)
        except Unrepeatable as error:
            if initialised is None:
                return None
            raise ValueError(
                f"{row.name} was written to on the meta device, which keeps no values, in a way that cannot be "
                "repeated.\nMove that code into a reset_parameters() method, or build that module on the CPU."
            ) from error
        if written is initialised or written is None:
            return written
        written = written.to(_wide(row))
        if value.is_floating_point() and value.shape == written.shape and writes.is_placeholder(self._histories):
            written = torch.where(value.isnan(), written, value.to(written.device))  # an initialiser has set a part
        return None if written.isnan().any() else written

    def _own(self, module: nn.Module) -> Iterator[Callable[[], Any]]:
        # A transformers model's `init_weights` would redo its whole subtree, and tie weights anew.
        names: Sequence[str] = INITIALISERS
        names = names[:2] if hasattr(type(module), "post_init") else names
        # One method may have two names: importing Lightning's demos gives MultiheadAttention's a second.
        yield from dict.fromkeys(getattr(module, name) for name in names if _takes(module, name, 0))
        for path in reversed(lineage(self._paths[module])):
            above: Any = self.modules[path]
            if _takes(above, "_init_weights", 1):
                yield partial(above._init_weights, module)
                return

    def _of_adapters(self, module: Any) -> Iterator[Callable[[], Any]]:
        if hasattr(type(module), "reset_lora_parameters"):
            for adapter, config in self._peft_configs(self._paths[module]).items():
                if _is_plain_lora(config):
                    yield partial(module.reset_lora_parameters, adapter, config.init_lora_weights)

    def _peft_configs(self, name: str) -> dict[str, Any]:
        found = (
            vars(self.modules[path]).get("peft_config") for path in reversed(lineage(name)) if path in self.modules
        )
        return next((configs for configs in found if configs), {})

    def _is_set(self, row: Row, value: Tensor) -> bool:
        if value.is_meta or value.shape != row.shape:
            return False
        configs = self._peft_configs(row.name)
        if configs and is_adapter(row.name, self.modules) and not all(map(_is_plain_lora, configs.values())):
            return False  # its layers' own initialisers are not the method's
        if value.is_floating_point() or value.is_complex():
            return not value.isnan().any()
        unset = (value.reshape(-1, 1).contiguous().view(torch.uint8) == _UNSET_BYTE).all(1)
        is_byte = value.dtype in (torch.uint8, torch.int8) and value.numel() > 0
        return not (unset.all() if is_byte else unset.any())

    def _slot(self, name: str) -> tuple[nn.Module, str]:
        owner, _, leaf = name.rpartition(".")
        return self.modules[owner], leaf

    def _owners(self, row: Row) -> Sequence[str]:
        """The names under which initialisers reach a tensor."""
        return [alias for alias in row.aliases if alias not in self._followers] or row.aliases

    @contextmanager
    def _in_place_of_all(self, tensors: Mapping[str, Tensor]) -> Iterator[None]:
        real = [(row, getattr(*self._slot(row.name))) for row in self.plan.rows]
        try:
            for row, tensor in real:
                self.install(row, _in_place_of(tensor, torch.empty(row.shape, dtype=_wide(row), device="meta")))
                if row.name in tensors:
                    self.install(row, _in_place_of(tensor, tensors[row.name]), self._owners(row))
            yield
        finally:
            for row, tensor in real:
                self.install(row, tensor)

    def install(self, row: Row, tensor: Any, aliases: Sequence[str] = ()) -> None:
        for alias in aliases or row.aliases:
            (set_parameter if row.kind == "parameter" else setattr)(*self._slot(alias), tensor)

    def stranded(self) -> list[str]:
        """Tensors on the meta device that are plain attributes, which no plan knows of."""
        return [
            join(path, name)
            for module, path in self._paths.items()
            for name, value in vars(module).items()
            if isinstance(value, Tensor) and value.is_meta
        ]


class _StandIns(TorchFunctionMode):
    """Torch lets some operations between real and meta tensors do nothing, without a word."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        on_meta: list[bool] = []

        def note(tensor: Tensor) -> Tensor:
            on_meta.append(tensor.is_meta)
            return tensor

        map_tensors(note, (args, kwargs))
        if not any(on_meta):
            return func(*args, **kwargs)
        writes = name in ("__setitem__", "__set__") or (name.endswith("_") and not name.endswith("__"))
        if writes and on_meta[0]:
            return None if name.endswith("__") else args[0] if args else kwargs["tensor"]
        if writes:
            raise ReadsOtherTensors
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            raise ReadsOtherTensors from error


def _in_place_of(real: Tensor, lent: Tensor) -> Tensor:
    return nn.Parameter(lent, real.requires_grad) if isinstance(real, nn.Parameter) else lent


def _children_first(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _children_first(child)
    yield module


def _takes(module: nn.Module, method: str, count: int) -> bool:
    """Looks at the class, because wrappers forward `getattr` to what they wrap."""
    if not callable(getattr(type(module), method, None)):
        return False
    try:
        inspect.signature(getattr(module, method)).bind(*[None] * count)
    except TypeError:
        return False
    return True


def _is_plain_lora(config: Any) -> bool:
    """Other methods and initialisations start from the base weights, or in ways of their own."""
    plain = type(config).__name__ == "LoraConfig" and not config.use_dora
    return plain and str(config.init_lora_weights).lower() in ("true", "false", "gaussian")


def _wide(row: Row) -> torch.dtype:
    return torch.promote_types(row.storage, torch.float32) if row.storage.is_floating_point else row.storage


def _unset(row: Row, device: torch.device) -> Tensor:
    tensor = torch.empty(row.shape, dtype=_wide(row), device=device)
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.fill_(torch.nan)
    tensor.view(-1).view(torch.uint8).fill_(_UNSET_BYTE)
    return tensor
