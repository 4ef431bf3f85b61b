"""What an optimizer keeps for each weight, found without building it over the model."""

import inspect
import math
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_mixedprec.core.dtypes import HALF_DTYPES, dtype_name, parse_dtype
from lightning_mixedprec.core.names import nearest
from lightning_mixedprec.core.parsing import is_unset, parse_bool
from lightning_mixedprec.planning.optimizer_kinds import is_quantized_by_torchao, tested_kind

# Parts of the names under which optimizers keep an exact copy of a weight, or the error of its last rounding.
MASTER_WORDS = ("master", "fp32", "main_param", "kahan", "compensation")

# Its `master_weights`, for an optimizer that has an argument of that name too.
STRATEGYS_MASTERS = "strategy.master_weights"
_OURS, _ENGINE = "MasterAdamW", "FusedAdam"
_FORMAT_OPTIONS = ("master_weights", "store_param_remainders", "exp_avg_dtype", "exp_avg_sq_dtype")
_OTHER_OPTIONS = (
    *("lr", "betas", "eps", "weight_decay", "amsgrad", "adam_w_mode", "bias_correction", "maximize", "fused"),
    *("foreach", "capturable", "differentiable", "master_weight_dtype", "use_decoupled_grad", "set_grad_none"),
)
# Large enough for 8-bit optimizers to quantize, and with unequal sides so that factored state can be told apart.
_PROBE_SHAPE = (64, 128)
_UNQUANTIZED_PROBE_SHAPE = (15, 17)


@dataclass(frozen=True)
class State:
    """Bytes for each element of a weight; factored moments count by row and by column instead."""

    master: float
    moments: float
    guarded: bool  # whether an update below the weight's last bit survives
    moments_by_row: float = 0
    moments_by_column: float = 0


class OptimizerState:
    """`optimizer` is a name, an import path, a class, an instance, or LightningCLI's `class_path` mapping."""

    def __init__(self, optimizer: Any, options: Mapping[str, Any]) -> None:
        if isinstance(optimizer, Mapping):
            optimizer, options = optimizer.get("class_path"), {**(optimizer.get("init_args") or {}), **options}
        elif isinstance(optimizer, Optimizer):
            accepted = inspect.signature(type(optimizer)).parameters
            held = {**vars(optimizer), **optimizer.defaults}
            optimizer, options = type(optimizer), {**{k: v for k, v in held.items() if k in accepted}, **options}
        self._options = {name: value for name, value in options.items() if not is_unset(value)}
        self._known = known_format(optimizer)
        # The strategy's own arguments.
        shard = self._options.pop("shard_optimizer", None)
        masters = self._options.pop(STRATEGYS_MASTERS, None)
        masters = masters if self._known else self._options.pop("master_weights", masters)
        self._given_masters = None if masters is None else parse_bool(masters, "master_weights")
        self._build = None if self._known else resolve_optimizer(optimizer)
        self.name: str = self._known or getattr(getattr(self._build, "func", self._build), "__name__", "optimizer")
        self._found: dict[tuple[torch.dtype, bool, bool], State] = {}
        self._shard = None if shard is None else parse_bool(shard, "shard_optimizer")
        self._tested = self._known is not None
        self._block_size = 1
        if self._known and (unknown := sorted(set(self._options) - {*_FORMAT_OPTIONS, *_OTHER_OPTIONS})):
            raise ValueError(f"{self.name} has no option {unknown[0]!r}. {nearest(unknown[0], _FORMAT_OPTIONS)}")

    @property
    def unscales_in_fp32(self) -> bool:
        is_stock_adam = self.name in ("Adam", "AdamW") and self._tested and not self._options.get("amsgrad")
        return (
            self._switch("master_weights")
            if self._known == _OURS
            else is_stock_adam and self._given_masters is not False
        )

    @property
    def is_whole(self) -> bool:
        """Whether every rank keeps all of the state. Known after a call of `of`."""
        return not (self._tested if self._shard is None else self._shard)

    def of(self, dtype: torch.dtype, shape: Sequence[int]) -> State:
        masters = self._given_masters is not False and dtype in HALF_DTYPES
        if masters and (self._known or self._given_masters is None) and self._alone(dtype, shape).guarded:
            masters = False
        state = self._alone(torch.float32 if masters else dtype, shape)
        return replace(state, master=2 if dtype == torch.bfloat16 else 4, guarded=True) if masters else state

    def _alone(self, dtype: torch.dtype, shape: Sequence[int]) -> State:
        if self._known:
            return self._from_settings(dtype)
        state = self._probed(dtype, len(shape) > 1, large=True)
        if not is_quantized_by_torchao(math.prod(shape), self._block_size):
            state = self._probed(dtype, len(shape) > 1, large=False)
        return state

    def _probed(self, dtype: torch.dtype, matrix: bool, large: bool) -> State:
        if (dtype, matrix, large) not in self._found:
            shape = _PROBE_SHAPE if large else _UNQUANTIZED_PROBE_SHAPE
            self._found[dtype, matrix, large] = self._probe(dtype, matrix, shape)
        return self._found[dtype, matrix, large]

    def _switch(self, name: str) -> bool:
        return parse_bool(self._options.get(name, self._known == _OURS), name)

    def _from_settings(self, dtype: torch.dtype) -> State:
        """These two share a format, and Transformer Engine's cannot run where there is no GPU."""
        moments = sum(parse_dtype(self._options.get(name, "fp32"), name).itemsize for name in _FORMAT_OPTIONS[2:])
        if not self._switch("master_weights"):
            return State(0, moments, self._known == _OURS and dtype == torch.bfloat16)
        if dtype not in HALF_DTYPES:
            return State(4 if self._known == _ENGINE else 0, moments, True)
        if parse_dtype(self._options.get("master_weight_dtype", "fp32"), "master_weight_dtype") in HALF_DTYPES:
            return State(2, moments, False)
        return State(2 if dtype == torch.bfloat16 and self._switch("store_param_remainders") else 4, moments, True)

    def _probe(self, dtype: torch.dtype, matrix: bool, shape: tuple[int, int]) -> State:
        """Take one step on a small weight, and look at what the optimizer made."""
        assert self._build is not None
        (rows, columns), elements = shape, math.prod(shape)
        weight = nn.Parameter(torch.ones(shape if matrix else (elements,), dtype=dtype, device="cpu"))
        weight.grad = torch.ones_like(weight)
        try:
            with torch.random.fork_rng(devices=[]), torch.compiler.set_stance("force_eager"):
                optimizer = self._build([weight], **self._options)
                optimizer.step(lambda: 0.0)
        except Exception as error:
            raise ValueError(
                f"{self.name} could not take a trial step on a small {dtype_name(dtype)} weight, so the size of its "
                f"state is unknown: {error}\nCheck its options, or plan with an optimizer that keeps the same state."
            ) from error
        self._tested = tested_kind(type(optimizer), optimizer.defaults) is not None
        if isinstance(block_size := getattr(optimizer, "block_size", None), int):
            self._block_size = block_size
        master = moments = by_row = by_column = 0.0
        for name, value in optimizer.state[weight].items():
            if not isinstance(value, Tensor) or value.numel() == 1 or str(name).startswith("qmap"):
                continue
            if any(word in str(name).lower() for word in MASTER_WORDS):
                master += _bytes(value) / elements
            elif matrix and value.numel() == rows:
                by_row += value.itemsize
            elif matrix and value.numel() == columns:
                by_column += value.itemsize
            else:
                moments += _bytes(value) / elements
        stochastic = dtype == torch.bfloat16 and getattr(optimizer, "bf16_stochastic_round", False)
        return State(master, moments, bool(master or stochastic), by_row, by_column)


def _bytes(tensor: Tensor) -> int:
    if hasattr(tensor, "__tensor_flatten__"):  # quantized state
        # Its table of values has a fixed size, which on the probe would look like a share of the weight.
        return sum(_bytes(getattr(tensor, inner)) for inner in tensor.__tensor_flatten__()[0] if inner != "qmap")
    return tensor.nbytes


def known_format(optimizer: Any) -> str | None:
    if isinstance(optimizer, type):
        paths = [f"{base.__module__}.{base.__name__}" for base in optimizer.__mro__]
    else:
        paths = [optimizer.strip().replace(":", ".")] if isinstance(optimizer, str) else []
    for path in paths:
        module, _, name = path.lower().rpartition(".")
        for known, package in ((_OURS, "lightning_mixedprec"), (_ENGINE, "transformer_engine")):
            if name == known.lower() and module.partition(".")[0] in ("", package):
                return known
    return None


def resolve_optimizer(optimizer: Any) -> Any:
    if callable(optimizer):
        return optimizer
    text = str(optimizer).strip()
    classes = {
        name: kind for name, kind in vars(torch.optim).items() if isinstance(kind, type) and kind is not Optimizer
    }
    if found := [kind for name, kind in classes.items() if text.lower().removeprefix("torch.optim.") == name.lower()]:
        return found[0]
    try:
        return pkgutil.resolve_name(text)
    except (AttributeError, ImportError, ValueError) as error:
        raise ValueError(
            f"optimizer={optimizer!r} is neither an optimizer's name nor an import path ({error}). "
            f"{nearest(text, [*classes, _OURS, _ENGINE])}"
        ) from error
