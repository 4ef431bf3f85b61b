"""`activation_checkpointing="tiled"`: what treats each token alone, as an MLP or a norm does, runs on a few at a time.

Each tile is recomputed by itself, so the backward pass holds the activations of one. That is the mechanism of
recomputed blocks, with its checks. The tiles' shares of a 16-bit weight's gradient are summed in fp32.
"""

import threading
from collections.abc import Callable, Hashable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from lightning_mixedprec.compat.autograd import in_backward, next_node_number, path_taken
from lightning_mixedprec.compat.modules import has_hooks
from lightning_mixedprec.compat.patch import Patch
from lightning_mixedprec.core.autocast import without_cast_cache
from lightning_mixedprec.core.containers import tensors_in
from lightning_mixedprec.core.dtypes import HALF_DTYPES
from lightning_mixedprec.core.module_state import ModuleState
from lightning_mixedprec.core.names import some
from lightning_mixedprec.core.overrides import Forward
from lightning_mixedprec.core.self_check import FirstBatches, SelfCheckError, path_of
from lightning_mixedprec.parallelize.activation_checkpointing import recomputed
from lightning_mixedprec.parallelize.tile_check import Verdict, call_on_rows, judge, with_weights

_TILES, _LARGEST_TILE = 8, 32768


class _Thread(threading.local):
    tiling: "Tiling | None" = None  # while a block runs with it
    in_tile = False


_thread = _Thread()


def is_tiling() -> bool:
    """Whether a block that runs in tiles is running. It is not compiled then."""
    return _thread.tiling is not None


def in_tiles_if_asked(module: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """For a wrapper that gives `module` a plain tensor in place of one that cannot be tiled."""
    tiling = _thread.tiling
    return forward(*args, **kwargs) if tiling is None else tiling.call(module, forward, *args, **kwargs)


def tile_size(x: Tensor) -> int:
    """In tokens. With fewer than the width, a tile's activations would be smaller than the weights' gradients."""
    return max(x.shape[-1], min(-(-x.shape[:-1].numel() // _TILES), _LARGEST_TILE))


class Tiling:
    """For the blocks of one model. With `may_draw` dropout is tiled too, and so gets other masks from one seed."""

    def __init__(self, recompute: Callable[..., Any], may_draw: bool) -> None:
        self._recompute, self._may_draw = recompute, may_draw
        self._verdicts: dict[tuple[nn.Module, Hashable], Verdict] = {}
        self._paths: dict[tuple[nn.Module, bool], set[Hashable]] = {}  # that their tiles have taken
        self._obstacles: dict[str, str | None] = {}  # by the modules' classes
        self.hidden = 0  # a running sum of the bytes that tiles have not kept

    def describe(self) -> str:
        tiled = [name for name, obstacle in self._obstacles.items() if obstacle is None]
        refused = [f"{name} runs whole, as it {obstacle}." for name, obstacle in self._obstacles.items() if obstacle]
        return " ".join([f"In tiles of tokens: {some(tiled) or 'nothing'}.", *refused[:2]]) if self._obstacles else ""

    def run(self, block: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        with Patch(_thread, "tiling", self), ExitStack() as patches:
            for module in block.modules():
                if module is not block and next(module.parameters(), None) is not None:
                    patches.enter_context(Patch(module, "forward", partial(self.call, module, module.forward)))
            return forward(*args, **kwargs)

    def call(self, module: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        tensors = [] if _thread.in_tile or torch.compiler.is_compiling() else tensors_in((args, kwargs))
        if len(tensors) != 1 or not _can_split(module, x := tensors[0]):
            return forward(*args, **kwargs)
        place = next((at for at, value in (*enumerate(args), *kwargs.items()) if value is x), None)
        if place is None:
            return forward(*args, **kwargs)
        # It outlives the block, so it must not hold the input.
        call = partial(_call_with, forward, {**dict(enumerate(args)), **kwargs, place: None}, place)
        if (verdict := self._verdict(module, call, x, (*args, *kwargs.values()))).obstacle:
            return forward(*args, **kwargs)
        self.hidden += round(verdict.saved * x.shape[:-1].numel())
        return self._in_tiles(module, call, x)

    def _verdict(self, module: nn.Module, call: Callable[[Tensor], Any], x: Tensor, given: Iterable[Any]) -> Verdict:
        if (key := (module, _circumstances(module, x, given))) not in self._verdicts:
            self._verdicts[key] = verdict = judge(module, path_of(module), call, x, tile_size(x), self._may_draw)
            if verdict.obstacle is None or sum(weight.ndim > 1 for weight in module.parameters()) > 1:
                self._obstacles.setdefault(type(module).__name__, verdict.obstacle)
        return self._verdicts[key]

    def _check_path(self, module: nn.Module, call: Callable[[Tensor], Any], x: Tensor, taken: Hashable) -> None:
        paths = self._paths.setdefault((module, module.training), {taken})
        if taken not in paths:
            paths.add(taken)
            if obstacle := judge(module, path_of(module), call, x, tile_size(x), may_draw=True, is_tiled=True).obstacle:
                raise SelfCheckError(
                    f"{path_of(module)} has run in tiles so far, but now it {obstacle}. No update was made with it.\n"
                    "Pass FSDP2Strategy(activation_checkpointing=True)."
                )

    def _in_tiles(self, module: nn.Module, call: Callable[[Tensor], Any], x: Tensor) -> Tensor:
        narrow = [weight for weight in module.parameters() if weight.requires_grad and weight.dtype in HALF_DTYPES]
        sums, dimensions = {id(weight): _Sum.apply(weight) for weight in narrow}, x.ndim

        def summed(weight: Tensor) -> Tensor:
            return _Share.apply(sums[id(weight)], weight.detach()) if id(weight) in sums else weight

        def run(rows: Tensor) -> Tensor:
            with with_weights(module, summed), without_cast_cache():
                return call_on_rows(call, rows, dimensions)

        state, tiles = ModuleState(module), x.reshape(-1, x.shape[-1]).split(tile_size(x))
        start = next_node_number()
        outputs = [recomputed(run, module, [], self._recompute, tiles[0])]
        if not in_backward():
            self._check_path(module, call, x, path_taken(outputs, start))
        with Patch(FirstBatches, "current", None):  # one tile is checked for all
            outputs += [recomputed(run, module, [], self._recompute, tile) for tile in tiles[1:]]
        if state.has_changed:
            raise SelfCheckError(
                f"{path_of(module)} has begun to change its own state, which in tiles it does once for each. No update "
                "was made with it.\nPass FSDP2Strategy(activation_checkpointing=True)."
            )
        return torch.cat(outputs).view(*x.shape[:-1], -1)


def _call_with(forward: Forward, arguments: dict[Any, Any], place: object, x: Tensor) -> Any:
    given = {**arguments, place: x}
    with Patch(_thread, "in_tile", True):
        positional = [given.pop(at) for at in list(given) if isinstance(at, int)]
        return forward(*positional, **given)


def _circumstances(module: nn.Module, x: Tensor, given: Iterable[Any]) -> Hashable:
    """What a verdict rests on. Of a setting only whether it is on counts, since it may change in every step."""
    attributes = [value for inner in module.modules() for name, value in vars(inner).items() if name[0] != "_"]
    settings = [bool(value) for value in (*given, *attributes) if value is None or type(value) in (bool, int, float)]
    scales = [min(length.bit_length() // 2, 5) for length in x.shape[:-1]]
    return tuple(settings), tuple(scales), tuple(weight.requires_grad for weight in module.parameters())


def _can_split(module: nn.Module, x: Tensor) -> bool:
    is_plain = type(x) is Tensor and x.is_floating_point() and x.layout == torch.strided and not x.is_nested
    if not (is_plain and torch.is_grad_enabled() and x.ndim > 1 and x.shape[:-1].numel() > tile_size(x)):
        return False
    # A hook would run for each tile, and split weights would have a collective for each.
    if any(has_hooks(inner) or isinstance(inner, FSDPModule) for inner in module.modules() if inner is not module):
        return False
    weights = list(module.parameters())
    trains = x.requires_grad or any(weight.requires_grad for weight in weights)
    return trains and not any(isinstance(weight, DTensor) for weight in weights)


class _Sum(torch.autograd.Function):
    """An fp32 tensor with a weight's shape and no memory, at which autograd adds up the tiles' gradients."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.dtype = weight.dtype
        return torch.empty((), dtype=torch.float32, device=weight.device).expand(weight.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.to(ctx.dtype)


class _Share(torch.autograd.Function):
    """The weight for one tile, whose gradient goes to its `_Sum`."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, weight: Tensor) -> Tensor:
        return weight.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.float(), None
