"""`from_pretrained` for diffusers' models, whose files name each tensor as its module does."""

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_mixedprec.compat.lightning import rank_zero_info
from lightning_mixedprec.errors import SetupError
from lightning_mixedprec.planning.module_kinds import declared, is_of_diffusers
from lightning_mixedprec.weights.file_tensors import InSafetensors
from lightning_mixedprec.weights.lazy_tensor import deferred_parameter, set_origin
from lightning_mixedprec.weights.meta_parameters import parameters_on_meta
from lightning_mixedprec.weights.widening import fields_of, refuse_unless_kept

_HUB = ("cache_dir", "force_download", "local_files_only", "revision", "token")
_STEM = "diffusion_pytorch_model"


def class_for(given: Any, location: str, subfolder: str | None) -> Any:
    """None unless the model is one of diffusers'."""
    if isinstance(given, type):
        return given if is_of_diffusers(given) else None
    if isinstance(given, str) and given.strip().startswith("diffusers."):
        name = given.strip().removeprefix("diffusers.")
    else:
        file = Path(location, subfolder or "", "config.json")
        config = json.loads(file.read_bytes()) if file.is_file() else {}
        if "_class_name" not in config or "model_type" in config:
            return None
        name = str(given or config["_class_name"]).strip()
    import diffusers

    if (found := getattr(diffusers, name, None)) is None:
        raise SetupError(f"diffusers has no {name}: pass model_class.")
    return found


def load(kind: Any, location: str, kwargs: Mapping[str, Any]) -> nn.Module:
    options = dict(kwargs)
    dtype = options.pop("dtype", None) or options.pop("torch_dtype", None)
    dtype = None if dtype == "auto" else dtype
    try:
        return _deferred(kind, location, dtype, options)
    except _NotAsSavedError as reason:
        rank_zero_info(f"{kind.__name__} is loaded whole on every rank, by diffusers: {reason}.")
    with torch.device("cpu"):
        return kind.from_pretrained(location, **({"torch_dtype": dtype} if dtype else {}), **options)


class _NotAsSavedError(Exception):
    """Only diffusers knows how to load it."""


def _deferred(kind: Any, location: str, dtype: torch.dtype | None, options: Mapping[str, Any]) -> nn.Module:
    if others := options.keys() - {*_HUB, "subfolder", "variant"}:
        raise _NotAsSavedError(f"it was given {min(others)}")
    if not issubclass(kind, sys.modules["diffusers.models.modeling_utils"].ModelMixin):
        raise _NotAsSavedError("that is not the class of one model")
    folder, files = _files(location, options)
    config = kind.load_config(folder)
    if quantization := config.get("quantization_config"):
        refuse_unless_kept(fields_of(quantization)["quant_method"])
    if quantization or not files:
        raise _NotAsSavedError("it is quantized" if files else "it has no safetensors files")
    sources = {key: source for path in files for key, source in InSafetensors.all_in(str(path)).items()}
    with torch.device("cpu"), parameters_on_meta():
        model = kind.from_config(config)
    tensors = model.state_dict(keep_vars=True)
    if {key: tensor.shape for key, tensor in tensors.items()} != {key: s.shape for key, s in sources.items()}:
        raise _NotAsSavedError("its files hold other tensors than its class has")
    protected, made = declared(model, "_keep_in_fp32_modules"), {}
    for key, source in sources.items():
        wanted = source.dtype
        if wanted.is_floating_point:
            wanted = (dtype or wanted) if protected.isdisjoint(key.split(".")) else torch.float32
        if (old := tensors[key]) not in made and isinstance(old, nn.Parameter):
            made[old] = deferred_parameter(source, old.to(wanted)).requires_grad_(old.requires_grad)
        elif old not in made:  # every rank holds buffers whole
            made[old] = source.read().to(wanted, copy=True)
            set_origin(made[old], source)
        owner, _, name = key.rpartition(".")
        setattr(model.get_submodule(owner), name, made[old])
    model.register_to_config(_name_or_path=location)
    return model.eval()


def _files(location: str, options: Mapping[str, Any]) -> tuple[Path, list[Path]]:
    subfolder, variant = options.get("subfolder") or "", options.get("variant")
    stem = f"{_STEM}.{variant}" if variant else _STEM
    patterns = [f"{stem}.safetensors", f"{stem}-*-of-?????.safetensors"]
    if not os.path.isdir(location):
        from huggingface_hub import snapshot_download

        wanted = [str(Path(subfolder, name)) for name in ("config.json", *patterns)]
        hub = {name: options[name] for name in _HUB if name in options}
        location = snapshot_download(location, allow_patterns=wanted, **hub)
    folder = Path(location, subfolder)
    whole, parts = (sorted(folder.glob(pattern)) for pattern in patterns)
    if len(whole) + len({path.stem[-5:] for path in parts}) > 1:
        raise _NotAsSavedError("its folder holds more than one set of weights")
    return folder, whole or parts
