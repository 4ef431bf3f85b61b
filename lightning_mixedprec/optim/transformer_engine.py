"""Transformer Engine's `FusedAdam`, built from a config and with its masters switched on."""

import importlib
import re
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from lightning_mixedprec.core.dtypes import parse_dtype
from lightning_mixedprec.core.parsing import parse_bool, parse_float
from lightning_mixedprec.optim.engine_guard import guard_engine
from lightning_mixedprec.optim.settings import parse_betas

# The first release whose optimizer state is sharded as its parameters are.
_OLDEST = (2, 18)
_INSTEAD = "lightning_mixedprec.MasterAdamW takes the same settings, keeps the same masters and runs anywhere."
_SWITCHES = (
    *("amsgrad", "bias_correction", "adam_w_mode", "capturable"),
    *("master_weights", "store_param_remainders", "use_decoupled_grad"),
)


def transformer_engine_adam(params: ParamsT, **settings: Any) -> Optimizer:
    """`FusedAdam(params, **settings)`, where settings may be strings and fp32 masters are on by default."""
    parsed = {name: _parse(name, value) for name, value in settings.items()}
    parsed.setdefault("master_weights", True)
    parsed.setdefault("store_param_remainders", not parsed.get("capturable"))
    optimizer = _fused_adam()(params, **parsed)
    guard_engine(optimizer)
    return optimizer


def _parse(name: str, value: object) -> Any:
    if name in ("lr", "eps", "weight_decay"):
        return parse_float(value, name)
    if name == "betas":
        return parse_betas(value)
    if name.endswith("_dtype") and not isinstance(value, torch.dtype):
        return parse_dtype(value, name)
    return parse_bool(value, name) if name in _SWITCHES else value


def _fused_adam() -> Any:
    try:
        version = importlib.import_module("transformer_engine").__version__
        found = importlib.import_module("transformer_engine.pytorch.optimizers.fused_adam").FusedAdam
    # Without its CUDA libraries, importing it raises more than ImportError.
    except (ImportError, RuntimeError, OSError, AssertionError) as error:
        raise RuntimeError(
            f"Transformer Engine cannot be imported ({error}). It needs CUDA and this package's `te` extra. {_INSTEAD}"
        ) from error
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
        raise RuntimeError(f"Transformer Engine {version} cannot shard its state. Install 2.18 or later. {_INSTEAD}")
    if not torch.cuda.is_available():
        raise RuntimeError(f"Transformer Engine's FusedAdam needs a CUDA device, and there is none. {_INSTEAD}")
    return found
