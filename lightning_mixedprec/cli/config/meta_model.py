"""Building a model with shapes and dtypes but no weights."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from lightning_mixedprec.cli.config.classes import ClassSpec, causes, described, resolve
from lightning_mixedprec.compat.lightning import LightningModule, rank_zero_info
from lightning_mixedprec.compat.transformers_meta import from_config, instead_of_loading
from lightning_mixedprec.core.dtypes import dtype_name, parse_dtype
from lightning_mixedprec.core.names import nearest
from lightning_mixedprec.core.parsing import is_unset
from lightning_mixedprec.errors import SetupError
from lightning_mixedprec.weights.meta_parameters import parameters_on_meta
from lightning_mixedprec.weights.pretrained import class_to_load
from lightning_mixedprec.weights.widening import Release, fields_of

_AS_IF_PLAIN = "To plan a published one as if it were not quantized, pass --arg quantization_config=null."


def outline_of_class(spec: ClassSpec) -> nn.Module:
    try:
        return _built(spec, torch.device("meta"))
    except (RuntimeError, ValueError) as error:
        if not _may_need_values(error):
            raise
    try:
        return _built(spec, parameters_on_meta())
    except (RuntimeError, ValueError) as error:
        if not _may_need_values(error):
            raise
        raise ValueError(
            f"{spec.path} cannot be built without its weights: {described(error)}\n"
            "Build it yourself and call make_plan on it."
        ) from error


def _may_need_values(error: Exception) -> bool:
    """Code that reads a meta tensor raises a RuntimeError, which jsonargparse wraps in errors of its own."""
    return any(isinstance(each, RuntimeError) for each in causes(error))


def _built(spec: ClassSpec, context: AbstractContextManager[Any]) -> nn.Module:
    resolve(spec.path)  # imports must not happen on the meta device
    with ExitStack() as stack:
        stack.enter_context(without_weight_files())
        stack.enter_context(context)
        model = spec.build()
        if isinstance(model, LightningModule):
            if next(model.parameters(), None) is None:
                model.setup("fit")
            model.configure_model()
    if not isinstance(model, nn.Module):
        raise ValueError(f"{spec.path} gives a {type(model).__name__}, not a torch module.")
    return model


def outline_of_pretrained(location: str, model_class: str | None, overrides: Mapping[str, Any]) -> nn.Module:
    """From the model's `config.json` alone."""
    if find_spec("transformers") is None:
        raise ImportError(
            f"{location!r} is neither a config file nor a module:Class. If it is a transformers model: "
            'pip install "lightning-mixedprec[hf]".'
        )
    import transformers

    if os.path.isdir(location) and not os.path.exists(os.path.join(location, "config.json")):
        raise FileNotFoundError(f"{location} has no config.json, so it is not a transformers model.")
    try:
        config, unused = transformers.AutoConfig.from_pretrained(
            location, return_unused_kwargs=True, **{"trust_remote_code": False, **overrides}
        )
    except OSError as error:
        raise OSError(
            f"{location!r} is not a config file, a module:Class, or a transformers model that can be read: "
            f"{str(error).splitlines()[0]}"
        ) from error
    if unknown := [name for name in overrides if name in unused and name != "trust_remote_code"]:
        raise ValueError(f"The model's config has no field {unknown[0]!r}. {nearest(unknown[0], config.to_dict())}")
    _assume_widened(config)
    name = (model_class or (config.architectures or ["AutoModel"])[0]).removeprefix("transformers.")
    loader = class_to_load(name, config.to_dict(), bool(overrides.get("trust_remote_code")))
    kind = resolve(name) if "." in name or ":" in name else getattr(transformers, loader, None)
    if kind is None:
        raise ValueError(f"transformers has no {name}: pass --model-class. {nearest(name, dir(transformers))}")
    trust = {"trust_remote_code": overrides.get("trust_remote_code", False)} if hasattr(kind, "from_config") else {}
    return from_config(kind, config, dtype=config.dtype or torch.float32, **trust)


def without_weight_files() -> AbstractContextManager[None]:
    return instead_of_loading(_from_its_config)


def _from_its_config(kind: Any, location: Any, *args: Any, config: Any = None, **kwargs: Any) -> nn.Module:
    """Stands in for transformers' `from_pretrained`."""
    given = kwargs.pop("dtype", None) or kwargs.pop("torch_dtype", None)
    quantization = kwargs.pop("quantization_config", None)
    if not hasattr(config, "to_dict"):
        config = kind.config_class.from_pretrained(config or location, **kwargs)
    _assume_widened(config, quantization)
    dtype = config.dtype if is_unset(given) or given == "auto" else parse_dtype(given, "dtype")
    return from_config(kind, config, dtype=dtype or torch.float32)


def _assume_widened(config: Any, given: Any = None) -> None:
    try:
        release = Release.taken_from(config, given)
    except SetupError as error:
        raise ValueError(f"{error} {_AS_IF_PLAIN}") from error
    if release is not None:
        rank_zero_info(
            f"The model is published quantized, in {release}. This assumes that lightning_mixedprec.from_pretrained"
            f" widens it to {dtype_name(config.dtype)}, so no weight counts as quantized, frozen or not."
        )
    elif kept := given or getattr(config, "quantization_config", None):
        raise ValueError(
            f"The sizes of a model that is quantized with {fields_of(kept)['quant_method']} are known only once it is"
            f" loaded. Load it and call make_plan on it. {_AS_IF_PLAIN}"
        )
