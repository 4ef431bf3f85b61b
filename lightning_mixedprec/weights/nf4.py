"""Marking a pretrained model's linear layers, so that torchao quantizes each to NF4 as it is read."""

import math
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from lightning_mixedprec.core.names import join, lineage, modules_by_path, parameter_aliases
from lightning_mixedprec.core.packing import QUANTIZER
from lightning_mixedprec.errors import SetupError
from lightning_mixedprec.planning.module_kinds import declared_fp32, is_adapter, routers
from lightning_mixedprec.weights.lazy_tensor import is_deferred

_BLOCK, _MOST_SCALES_IN_A_BLOCK = 64, 256


def require_torchao() -> None:
    if find_spec("torchao") is None:
        raise ModuleNotFoundError('quantization="nf4" needs torchao: pip install torchao.')


def to_nf4(weight: Tensor) -> Tensor:
    from lightning_mixedprec.compat import torchao_nf4  # torchao is optional

    # The scales' own factors overflow fp16.
    weight = weight.detach().float() if weight.dtype == torch.float16 else weight.detach()
    scales_in_a_block = math.gcd(weight.numel() // _BLOCK, _MOST_SCALES_IN_A_BLOCK)
    return torchao_nf4.to_nf4(weight.contiguous(), _BLOCK, scales_in_a_block)


def quantize_when_read(model: Any) -> None:
    """Freeze and mark each linear layer's weight, but for those that are tied, new, protected or the output's."""
    modules, aliases = modules_by_path(model), parameter_aliases(model)
    names = [name for all_names in aliases.values() for name in all_names]
    protected = routers(modules) | declared_fp32(modules, names, torch.float16)
    output = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # diffusers names none
    chosen = []
    for path, layer in modules.items():
        if (
            not isinstance(layer, nn.Linear)
            or layer is output
            or not (is_deferred(layer.weight) or layer.weight.is_meta)
        ):
            continue
        name = join(path, "weight")
        is_special = len(aliases[layer.weight]) > 1 or is_adapter(name, modules)
        if not is_special and protected.isdisjoint(lineage(name)) and layer.weight.numel() % _BLOCK == 0:
            chosen.append(layer.weight)
    if not chosen:
        raise SetupError(
            f'quantization="nf4" found nothing to quantize in {type(model).__name__}: it takes the nn.Linear layers of '
            f"a model that is not quantized yet, whose size is a multiple of {_BLOCK}. Leave it out."
        )
    for weight in chosen:
        vars(weight.requires_grad_(False))[QUANTIZER] = to_nf4
