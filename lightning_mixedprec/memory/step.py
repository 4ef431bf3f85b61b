"""One training batch under a budget: each call of a block gets its part of the layout, and may be measured."""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_mixedprec.compat.autograd import has_saving_hooks, in_backward, in_transform, noting_saved, unobserved
from lightning_mixedprec.core.autocast import without_cast_cache
from lightning_mixedprec.core.containers import tensors_in
from lightning_mixedprec.core.overrides import Forward
from lightning_mixedprec.memory.meters import Allocator, LiveTensors, plain_parts
from lightning_mixedprec.memory.profile import Call, Layout, Profile
from lightning_mixedprec.parallelize.activation_offload import movable_inputs
from lightning_mixedprec.parallelize.recomputer import Recomputer
from lightning_mixedprec.planning.recomputation import Recomputation


class Step:
    """`places` has each block's number and its place in the order, and `copies` the bytes of their working copies."""

    #: The bytes that each block's calls may take in all. Beyond them a call runs as in `smallest`.
    allowed: Sequence[float] | None = None
    #: Told the block's number and the bytes of its inputs, before the first call with gradients.
    before_first: Callable[[int, int], None] | None = None

    def __init__(
        self,
        recomputer: Recomputer,
        places: dict[nn.Module, tuple[int, int]],
        copies: Sequence[int],
        layout: Layout,
        smallest: Layout,
        meter: Allocator | LiveTensors | None,
    ) -> None:
        self._recomputer, self._places, self._copies, self.meter = recomputer, places, copies, meter
        self.layout, self._smallest = layout, smallest
        self.inputs: Counter[int] = Counter()
        self.calls: list[Call] = []
        self.others: set[int] = set()  # blocks that ran with nothing to choose
        self._idle: Counter[int] = Counter()  # as `inputs`, for the calls that give no gradient
        self.could_tile = False  # a longer batch would be tiled where this one is too short

    def steer(self, forward: Forward, block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        (number, place), recomputer = self._places[block], self._recomputer
        # Under a checkpoint of the module's own, the block is taken care of.
        if not torch.is_grad_enabled() or in_backward() or in_transform() or has_saving_hooks():
            self.others.add(number)
            if in_backward():  # a reentrant checkpoint, whose first run has no gradients
                self._idle.pop(number, None)
            elif not torch.is_grad_enabled():
                self._idle[number] = sum(tensor.nbytes for tensor in movable_inputs(args, kwargs))
            return forward(*args, **kwargs)
        inputs = movable_inputs(args, kwargs)
        size = sum(tensor.nbytes for tensor in inputs)
        if (before_first := self.before_first) is not None:
            self.before_first = None
            before_first(number, size)
        if any(tensor.requires_grad for tensor in chain(inputs, block.parameters(), tensors_in((args, kwargs)))):
            self.inputs[number] += size
        else:
            self._idle[number] = size
        surprises = self.allowed is not None and self.inputs[number] > self.allowed[number]
        layout = self._smallest if surprises else self.layout
        how = None
        if place < layout.recomputed:
            how = Recomputation(tiled=layout.tiled, offload=place < layout.offloaded)
        # In every layout, or compiled code would tell them apart.
        with nullcontext() if recomputer.how is None else without_cast_cache():
            if self.meter is None:
                return recomputer.run(forward, block, how, args, kwargs)
            call = Call(number, size, how is not None, bool(how and how.tiled), bool(how and how.offload))
            call.has_copy = place >= len(self._places) - self.layout.kept
            call.copy = self._copies[number] if all(other.block != number for other in self.calls) else 0
            self.could_tile |= any(x.shape[:-1].numel() <= x.shape[-1] for x in inputs[:1] if x.ndim)
            return self._measure(call, forward, block, how, args, kwargs)

    def _measure(
        self, call: Call, forward: Forward, block: nn.Module, how: Recomputation | None, args: Any, kwargs: Any
    ) -> Any:
        assert self.meter is not None
        tiling = self._recomputer.tiling
        if self._recomputer.how is not None:
            forward = _NotingFirstRun(forward, block, call)
        call.start, hidden = self.meter.mark(), tiling.hidden
        output = self._recomputer.run(forward, block, how, args, kwargs)
        call.end, call.hidden = self.meter.mark(), tiling.hidden - hidden
        self.calls.append(call)
        given = {id(tensor) for tensor in tensors_in((args, kwargs))}
        made = [tensor for tensor in tensors_in(output) if tensor.grad_fn is not None and id(tensor) not in given]
        for tensor in made[:1]:
            tensor.grad_fn.register_prehook(partial(_note_backward, weakref.ref(self), call))  # type: ignore[union-attr]
        return output

    def casts(self, number: int) -> int:
        """A bound on the bytes of autocast's copies in a block."""
        block = next(block for block, place in self._places.items() if place[0] == number)
        return 2 * sum(weight.numel() for weight in block.parameters() if weight.itemsize > 2)

    def profile(self, peaks: np.ndarray) -> Profile:
        """A block that gave no gradient may do so next time, and is taken to be like the largest that did."""
        blocks, steered = {number: block for block, (number, _) in self._places.items()}, {c.block for c in self.calls}
        first_kept = len(blocks) - self.layout.kept
        # A copy that is kept stays, whether or not there is a backward pass.
        calls = self.calls + [
            Call(number, 0, copy=self._copies[number], has_copy=self._places[blocks[number]][1] >= first_kept)
            for number in sorted(self.others - steered)
        ]
        idle, absent = frozenset(self._idle.keys() - self.inputs.keys()), blocks.keys() - self.others - steered
        waking = [self._idle[n] for n in idle if any(weight.requires_grad for weight in blocks[n].parameters())]
        if not (self.calls and (absent or waking)):
            return Profile(peaks, calls, idle=idle)
        like = max(self.calls, key=lambda call: call.saved + call.hidden)
        saved = like.saved + like.hidden
        calls += [Call(number, 0, copy=self._copies[number], saved=saved) for number in sorted(absent)]
        return Profile(peaks, calls, saved + len(absent) * like.inputs + sum(waking), idle)


def _note_backward(reference: "weakref.ref[Step]", call: Call, *unused: Any) -> None:
    if (step := reference()) is not None and step.meter is not None:
        call.backward = step.meter.mark()
        call.has_graph |= torch.is_grad_enabled()


class _NotingFirstRun:
    """Adds up what autograd saves in a block, whether or not that is then kept."""

    def __init__(self, forward: Forward, block: nn.Module, call: Call) -> None:
        self._forward, self._block, self._call, self._has_run = forward, block, call, False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._has_run:
            return self._forward(*args, **kwargs)
        self._has_run = True
        inputs = {key: tensor.nbytes for tensor in movable_inputs(args, kwargs) for key in _sizes(tensor)}
        given = _sizes([*tensors_in((args, kwargs)), *self._block.parameters(), *self._block.buffers()])
        saved: dict[Any, int] = {}
        with noting_saved(lambda tensor: saved.update(_sizes(tensor))):
            output = self._forward(*args, **kwargs)
        self._call.saved = sum(size for key, size in saved.items() if key not in given)
        self._call.unsaved = sum(size for key, size in inputs.items() if key not in saved)
        return output


def _sizes(value: Tensor | list[Tensor]) -> dict[Any, int]:
    """Of the storages, by keys that do not keep them alive."""
    with unobserved():
        storages = [part.untyped_storage() for part in plain_parts(value)]
    return {weakref.ref(storage): storage.nbytes() for storage in storages}
