"""`activation_checkpointing="offload"`: a recomputed block's inputs wait on the host for its backward pass.

Note [Offloaded inputs]
    The copies run on a stream of their own. A block's inputs go down while it runs, and come up during the backward
    pass of the block after it. Device memory is always the compute stream's, and is let go only once that has waited
    for the copy. So its use does not depend on how far the host is ahead.

    A block may change its input in place, as `ReLU(inplace=True)` does, and so may its caller, as in `x += block(x)`.
    So a block waits for the copy until a backward pass has shown that neither does.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_mixedprec.compat.modules import storage_of, times_written
from lightning_mixedprec.core.containers import tensors_in
from lightning_mixedprec.core.overrides import Forward

_EDITED = (
    "An input of a recomputed block was changed in place, so the block cannot run again. Change a clone of it, or "
    "pass FSDP2Strategy(activation_checkpointing=False), or name only other modules there."
)


def movable_inputs(args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The first, and those with a gradient. Masks and tables are shared by the blocks, and stay."""
    plain = [value for value in (*args, *kwargs.values()) if type(value) is Tensor and value.is_floating_point()]
    dense = [tensor for tensor in plain if tensor.layout == torch.strided and not tensor.is_nested and tensor.numel()]
    return list({id(t): t for at, t in enumerate(dense) if at == 0 or t.requires_grad}.values())


class _Slot(int):
    """Stands for a tensor among the arguments: its place from their end."""


class _OnHost:
    def __init__(self, tensor: Tensor, block: nn.Module, earlier: "list[weakref.ref[_OnHost]]") -> None:
        self.device, self.block, self.earlier = tensor.device, block, earlier  # those of the call before
        self._witness, self._writes = tensor.detach(), times_written(tensor)
        self._witness.data = tensor.new_empty(0)  # it still counts the tensor's writes
        place = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        self.source = weakref.ref(storage_of(tensor)), times_written(tensor), place
        self.values: Tensor

    @property
    def was_edited(self) -> bool:
        return times_written(self._witness) != self._writes


class Offloader:
    """For the blocks of one model. See Note [Offloaded inputs]."""

    def __init__(self) -> None:
        self._streams: dict[torch.device, Any] = {}
        self._latest: list[weakref.ref[_OnHost]] = []
        self._arriving: dict[_OnHost, Tensor] = {}
        self._edits: dict[nn.Module, bool] = {}

    def may_edit(self, block: nn.Module) -> bool:
        """Whether its inputs need a copy from before it runs."""
        return self._edits.get(block, True)

    def call(self, recompute: Callable[..., Any], forward: Forward, block: nn.Module, args: Any, kwargs: Any) -> Any:
        """`recompute(forward, *args, **kwargs)`, which must save the positional tensors and hold no others of them."""
        moved = movable_inputs(args, kwargs)
        if not moved:
            return recompute(forward, *args, **kwargs)
        device = moved[0].device
        waiting = {id(tensor): _OnHost(tensor, block, self._latest) for tensor in moved if tensor.device == device}
        # Each tensor is saved once, or `query is key` would not hold in the second run.
        tensors = {id(value): value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)}
        slots = {key: _Slot(at - len(tensors)) for at, key in enumerate(tensors)}

        def with_tensors(*values: Any, **named: Any) -> Any:
            def filled(value: Any) -> Any:
                return values[value] if type(value) is _Slot else value

            return forward(*map(filled, values[: -len(slots)]), **{name: filled(v) for name, v in named.items()})

        def pack(tensor: Tensor) -> Any:
            return waiting.get(id(tensor)) or (tensor, times_written(tensor))

        shared = {saved.source: saved.values for saved in _alive(self._latest)}
        with self._copying(device):
            for tensor in moved:
                if (saved := waiting.get(id(tensor))) is not None:
                    known = shared.get(saved.source)
                    saved.values = tensor.detach().to("cpu", non_blocking=True, copy=True) if known is None else known
        self._latest, writes = list(map(weakref.ref, waiting.values())), list(map(times_written, moved))
        if waits := self.may_edit(block):
            self._wait_for_copies(device)
        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, self._unpack):
                named = {name: slots.get(id(value), value) for name, value in kwargs.items()}
                output = recompute(with_tensors, *(slots.get(id(v), v) for v in args), *tensors.values(), **named)
        finally:
            self._wait_for_copies(device)
            self._arriving.clear()  # of a backward pass that did not reach them
            waiting.clear()
        if not waits and writes != list(map(times_written, moved)):
            raise RuntimeError(_EDITED)
        if not any(tensor.requires_grad for tensor in tensors_in(output)):  # it will not run again
            self._edits.setdefault(block, False)
        return output

    def _unpack(self, saved: Any) -> Tensor:
        if not isinstance(saved, _OnHost):
            if times_written(saved[0]) != saved[1]:
                raise RuntimeError(_EDITED)
            return saved[0]
        self._edits[saved.block] = saved.was_edited or self._edits.get(saved.block, False)
        if saved not in self._arriving:
            self._upload(saved)
        self._wait_for_copies(saved.device)
        tensor = self._arriving.pop(saved)
        self._arriving = {other: values for other, values in self._arriving.items() if other.earlier is saved.earlier}
        for earlier in () if self._arriving else _alive(saved.earlier):
            self._upload(earlier)
        return tensor

    def _upload(self, saved: _OnHost) -> None:
        self._arriving[saved] = target = torch.empty_like(saved.values, device=saved.device)
        with self._copying(saved.device):
            target.copy_(saved.values, non_blocking=True)

    @contextmanager
    def _copying(self, device: torch.device) -> Iterator[None]:
        module = torch.get_device_module(device)
        if device not in self._streams:
            self._streams[device] = module.Stream()
        self._streams[device].wait_stream(module.current_stream(device))
        with module.stream(self._streams[device]):
            yield

    def _wait_for_copies(self, device: torch.device) -> None:
        torch.get_device_module(device).current_stream(device).wait_stream(self._streams[device])


def _alive(references: "list[weakref.ref[_OnHost]]") -> list[_OnHost]:
    return [saved for reference in references if (saved := reference()) is not None]
