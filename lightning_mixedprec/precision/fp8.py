"""FP8 matmuls in the plan's layers.

No module is swapped: a layer keeps its class, its name and its fp32 weight, and only its `forward` changes. So the
plan, the guard, checkpoints and export see the same model as under bf16.

Note [Delayed scaling]
    Transformer Engine all-reduces the maxima of all layers as one tensor. Left alone, it lists a layer at its first
    call, and reduces whenever an outermost `autocast` ends and in the backward pass of whichever layer ran first. All
    three depend on which layers a rank runs, and an expert may be idle. So we list every layer at set-up, and reduce
    twice in each training step and nowhere else.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from lightning_mixedprec.compat import transformer_engine as fp8_engine
from lightning_mixedprec.compat.lightning import rank_zero_info
from lightning_mixedprec.core.names import first_paths, join, modules_by_path
from lightning_mixedprec.core.overrides import Forward, override_forward
from lightning_mixedprec.planning.fp8 import ENGINE, Fp8Settings, is_engine_layer, is_transposed_linear
from lightning_mixedprec.planning.plan import Plan
from lightning_mixedprec.stored import stored

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]


@stored
class Fp8:
    """What a back end does beyond its matmul. This class itself is a run without FP8."""

    multiple = 16  # of a matmul's three sizes

    def install(self, root: nn.Module, plan: Plan) -> None:
        if not plan.fp8 and type(self) is not Fp8:
            rank_zero_info("Every linear layer is narrower than fp8_min_width, so all of them multiply in bf16.")
        modules = modules_by_path(root)
        for module, path in {modules[path]: path for path in reversed(plan.fp8)}.items():
            if not is_engine_layer(module):
                linear = self._linear_for(module, path, plan)
                override_forward(module, _in_fp8, module, linear, self.multiple, is_transposed_linear(module))

    def _linear_for(self, module: nn.Module, path: str, plan: Plan) -> Linear:
        raise NotImplementedError

    def context(self) -> AbstractContextManager[None]:
        """Surrounds a step method."""
        return nullcontext()

    def end_backward(self) -> None:
        """Finish the last step's scaling, on every rank. The next step or `state_dict` does, if nobody has."""

    def checkpoint(self, function: Forward, *args: Any) -> Any:
        """Activation checkpointing whose second run scales as the first did."""
        return checkpoint(function, *args, use_reentrant=False)

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        return {}

    def load_state_dict(self, state: Mapping[str, dict[str, Tensor]]) -> None:
        pass

    def drop_pickles(self, weights: dict[str, Any]) -> None:
        """Take from a model's state dict what `state_dict` holds in a safer form."""


def _in_fp8(forward: Forward, module: Any, linear: Linear, multiple: int, transposed: bool, /, input: Tensor) -> Tensor:
    if not (torch.is_autocast_enabled(input.device.type) and input.numel()):  # as under `full_precision`
        return forward(input)
    weight, bias = module.weight.bfloat16(), None if module.bias is None else module.bias.bfloat16()
    weight, rows = weight.t() if transposed else weight, input.bfloat16()
    if isinstance(rows, DTensor):
        return linear(rows, weight, bias)
    rows = rows.reshape(-1, rows.shape[-1])
    # The weight's gradient sums over the rows, so they too must come in whole tiles.
    missing = -rows.shape[0] % multiple
    output = linear(F.pad(rows, (0, 0, 0, missing)), weight, bias)[:-missing] if missing else linear(rows, weight, bias)
    return output.reshape(*input.shape[:-1], output.shape[-1])


@stored
class _Torchao(Fp8):
    def __init__(self, recipe: Any, device: torch.device) -> None:
        try:
            make_matmul = import_module("lightning_mixedprec.compat.torchao").make_matmul
        except ImportError as error:
            raise ValueError(
                f"FP8 needs torchao or Transformer Engine, and torchao does not load ({error}). Install it with "
                'pip install "lightning-mixedprec[fp8]".'
            ) from error
        emulate = device.type != "cuda"
        if not (emulate or getattr(recipe, "emulate", False)) and torch.cuda.get_device_capability(device) < (8, 9):
            raise ValueError(
                f"{torch.cuda.get_device_name(device)} has no FP8 matmul, which needs compute capability 8.9. "
                'Use precision="bf16-mixed".'
            )
        if emulate:
            rank_zero_info(f"FP8 is emulated on the {device.type.upper()}: it rounds as a GPU would, and is slower.")
        self._matmul = make_matmul(recipe, emulate)

    def install(self, root: nn.Module, plan: Plan) -> None:
        if own := next((path for path, module in modules_by_path(root).items() if is_engine_layer(module)), None):
            raise ValueError(f'{own} is a Transformer Engine layer, so FP8 needs fp8_backend="transformer-engine".')
        super().install(root, plan)

    def _linear_for(self, module: nn.Module, path: str, plan: Plan) -> Linear:
        return self._linear

    def _linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        output = self._matmul(inputs, weight)
        return output if bias is None else output + bias


class _Reusable(AbstractContextManager[None]):
    """A new context at each entry: with `retain_graph`, a block is recomputed more than once."""

    def __init__(self, make: Callable[[], AbstractContextManager[Any]]) -> None:
        self._make = make

    def __enter__(self) -> None:
        self._entered = self._make()
        self._entered.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._entered.__exit__(*exception)


class _Engine(Fp8):
    _RECIPES = {
        "tensorwise": "Float8CurrentScaling",
        "delayed": "DelayedScaling",
        "mxfp8": "MXFP8BlockScaling",
        "blockwise": "Float8BlockScaling",
    }
    # Kinds of recipe that need more of a GPU than plain FP8 does.
    _SUPPORT = {
        "mxfp8": "is_mxfp8_available",
        "float8_block_scaling": "is_fp8_block_scaling_available",
        "nvfp4": "is_nvfp4_available",
    }

    def __init__(self, recipe: Any) -> None:
        self._engine: Any = import_module("transformer_engine.pytorch")
        recipes = import_module("transformer_engine.common.recipe")
        self._recipe = getattr(recipes, self._RECIPES[recipe])() if isinstance(recipe, str) else recipe
        for kind, query in self._SUPPORT.items():
            if getattr(self._recipe, kind)() and not (answer := getattr(self._engine, query)(return_reason=True))[0]:
                raise ValueError(
                    f"Transformer Engine cannot run {type(self._recipe).__name__} here: {answer[1].rstrip('.')}. "
                    'Use fp8_recipe="tensorwise" or "delayed".'
                )
        self.multiple = 32 if self._recipe.mxfp8() else 128 if self._recipe.float8_block_scaling() else 16
        self._layers: dict[str, nn.Module] = {}
        self._scales = fp8_engine.GlobalScales()
        self._inside = self._backward_pending = False

    def install(self, root: nn.Module, plan: Plan) -> None:
        super().install(root, plan)
        chosen = set(plan.fp8)
        for module, path in first_paths(root).items():
            if is_engine_layer(module):
                self._layers[path] = module
                override_forward(module, self._own_layer, path in chosen)
        if self._recipe.delayed():
            with self._enabled():
                for path in sorted(chosen & self._layers.keys()):
                    self._scales.enlist(self._layers[path])

    def _own_layer(self, forward: Forward, in_fp8: bool, /, *args: Any, **kwargs: Any) -> Any:
        with self._enabled() if in_fp8 else self._engine.autocast(enabled=False, recipe=self._recipe):
            return forward(*args, **kwargs)

    def _linear_for(self, module: Any, path: str, plan: Plan) -> Linear:
        sizes = module.weight.shape if is_transposed_linear(module) else module.weight.shape[::-1]
        # It holds the scaling state, and borrows the weights for each call.
        layer = self._layers[path] = self._engine.Linear(*sizes, bias=module.bias is not None, device="meta")
        if plan.mesh.sharded:
            fp8_engine.mark_sharded(layer)

        def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            if isinstance(weight, DTensor):
                raise ValueError(f'{path} is tensor-parallel, which in FP8 needs fp8_backend="torchao".')
            with self._enabled():
                return fp8_engine.call_with(layer, inputs, weight.contiguous(), bias)

        return linear

    @contextmanager
    def context(self) -> Iterator[None]:
        """See Note [Delayed scaling]."""
        self.end_backward()
        with self._enabled():
            yield
        self._scales.update(forward=True)
        self._backward_pending = True

    def end_backward(self) -> None:
        if self._backward_pending:
            self._backward_pending = False
            self._scales.update(forward=False)

    @contextmanager
    def _enabled(self) -> Iterator[None]:
        if self._inside:
            yield
            return
        self._inside = True
        try:
            # An `autocast` inside another reduces nothing, and neither does one that is off.
            with self._engine.autocast(enabled=False, recipe=self._recipe):
                self._scales.claim_backward_update()
                with self._engine.autocast(enabled=True, recipe=self._recipe):
                    yield
        finally:
            self._inside = False

    def checkpoint(self, function: Forward, *args: Any) -> Any:
        second_run = _Reusable(partial(self._engine.autocast, enabled=False, recipe=self._recipe))
        with self._enabled():
            return self._engine.checkpoint(
                function, *args, use_reentrant=False, context_fn=lambda: (nullcontext(), second_run)
            )

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        self.end_backward()
        return {path: state for path, layer in self._layers.items() if (state := fp8_engine.scaling_state(layer))}

    def load_state_dict(self, state: Mapping[str, dict[str, Tensor]]) -> None:
        if not self._recipe.delayed():
            return
        for path in self._layers.keys() & state.keys():
            fp8_engine.load_scaling_state(self._layers[path], state[path], self._recipe)

    def drop_pickles(self, weights: dict[str, Any]) -> None:
        # Transformer Engine refuses to load its own pickled state unless the user declares the file trusted.
        for key in weights.keys() & {join(path, "_extra_state") for path in self._layers}:
            weights[key] = torch.empty(0, dtype=torch.uint8)


def open_backend(settings: Fp8Settings, device: torch.device) -> Fp8:
    """Transformer Engine where it can run, and torchao elsewhere, unless the settings choose."""
    if settings.backend in (None, ENGINE):
        obstacle = _engine_obstacle()
        if obstacle is None and (settings.backend or device.type == "cuda"):
            return _Engine(settings.recipe)
        if settings.backend:
            raise ValueError(
                f"Transformer Engine cannot run FP8 here: {obstacle}. Use "
                'MixedPrecisionPlugin("transformer-engine", fp8_backend="torchao"), which needs no special build.'
            )
    return _Torchao(settings.recipe, device)


def _engine_obstacle() -> str | None:
    try:
        available, reason = import_module("transformer_engine.pytorch").is_fp8_available(return_reason=True)
    except (ImportError, OSError, RuntimeError, AssertionError) as error:  # the last three: its binaries are missing
        return str(error).strip().partition("\n")[0].rstrip(".")
    return None if available else reason.rstrip(".")
