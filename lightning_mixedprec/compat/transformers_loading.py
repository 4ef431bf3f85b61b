"""The steps of transformers' `from_pretrained` that choose a quantizer and read weights, and standing in for them."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_mixedprec.compat.patch import Patch
from lightning_mixedprec.compat.versions import require, require_parameters, warn_if_untested

# Takes the model, its files, a state dict that was given instead, and transformers' own loader of state dicts.
Loader = Callable[[Any, list[str], Mapping[str, Tensor] | None, Callable[[Mapping[str, Tensor]], Any]], Any]
_PATCHING = threading.RLock()


def _check_transformers() -> None:
    from transformers import PreTrainedModel, initialization, modeling_utils

    warn_if_untested("transformers")
    require(PreTrainedModel, "_load_pretrained_model")
    require_parameters(
        PreTrainedModel._load_pretrained_model,
        "model",
        "state_dict",
        "checkpoint_files",
        "load_config",
        "expected_keys",
    )
    require(modeling_utils, "load_state_dict", "LoadStateDictConfig", "get_hf_quantizer")
    require_parameters(modeling_utils.get_hf_quantizer, "config", "quantization_config")
    require(modeling_utils.LoadStateDictConfig, "hf_quantizer")
    # No class declares the mark on a loaded tensor, so only a trial shows that it is still read.
    install_loaded(holder := nn.Module(), "loaded", torch.ones(1, device="cpu"))
    if not initialization.zeros_(holder.loaded).item():
        require(initialization, "_is_hf_initialized")


@contextmanager
def loading_through(loader: Loader, takes_quantization: Callable[[Any, Any], bool]) -> Iterator[None]:
    """`takes_quantization` gets the config and the caller's `quantization_config`. If true, no quantizer is made."""
    from transformers import PreTrainedModel, modeling_utils

    thread = threading.get_ident()

    def get_quantizer(config: Any, given: Any, *args: Any, **kwargs: Any) -> Any:
        is_taken = threading.get_ident() == thread and not kwargs.get("gguf_file") and takes_quantization(config, given)
        return stock_quantizer(config, None if is_taken else given, *args, **kwargs)

    def load(model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, expected_keys: Any = None) -> Any:
        def stock(tensors: Any) -> Any:
            return original(model, tensors, checkpoint_files, load_config, expected_keys)

        # Quantizers compute with the values, and adapters, which come with `expected_keys`, are small.
        if load_config.hf_quantizer is not None or expected_keys is not None or threading.get_ident() != thread:
            return stock(state_dict)
        return loader(model, checkpoint_files or [], state_dict, stock)

    with _PATCHING:
        _check_transformers()
        original, stock_quantizer = PreTrainedModel._load_pretrained_model, modeling_utils.get_hf_quantizer
        with (
            Patch(PreTrainedModel, "_load_pretrained_model", staticmethod(load)),
            Patch(modeling_utils, "get_hf_quantizer", get_quantizer),
        ):
            yield


def install_loaded(module: nn.Module, name: str, tensor: Tensor) -> None:
    vars(tensor)["_is_hf_initialized"] = True  # or transformers would initialise it
    setattr(module, name, tensor)


def read_pickled(path: str, weights_only: bool) -> dict[str, Tensor]:
    from transformers.modeling_utils import load_state_dict

    return load_state_dict(path, weights_only=weights_only)
