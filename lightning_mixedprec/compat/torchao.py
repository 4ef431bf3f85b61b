"""torchao's float8 matmul, without the module swap that its public entry point makes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training, float8_linear

from lightning_mixedprec.compat.versions import require, require_parameters


def make_matmul(recipe: Any, emulate: bool) -> Callable[[Tensor, Tensor], Tensor]:
    """A function of an input and an (out, in) weight. It keeps no state, so all layers share it."""
    config = Float8LinearConfig.from_recipe_name(recipe) if isinstance(recipe, str) else recipe
    if config.enable_fsdp_float8_all_gather:
        raise ValueError(
            "FSDP2Strategy gathers weights in bf16. Leave enable_fsdp_float8_all_gather out of fp8_recipe."
        )
    config = replace(config, emulate=config.emulate or emulate)
    layer = convert_to_float8_training(nn.Linear(16, 16, device="meta"), config=config)
    require(layer, "linear_mm_config")
    require(float8_linear, "matmul_with_hp_or_float8_args")
    function, settings = float8_linear.matmul_with_hp_or_float8_args, layer.linear_mm_config
    require_parameters(function.forward, "ctx", "input_hp", "weight_hp_t", "linear_mm_config", "config")
    return partial(_matmul, settings, config)


def _matmul(settings: Any, config: Any, inputs: Tensor, weight: Tensor) -> Tensor:
    return float8_linear.matmul_with_hp_or_float8_args.apply(inputs, weight.t(), settings, config)
