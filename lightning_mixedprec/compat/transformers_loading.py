"""The one step of transformers' `from_pretrained` that reads weights, and a way to stand in for it."""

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
    require(modeling_utils, "load_state_dict", "LoadStateDictConfig")
    require(modeling_utils.LoadStateDictConfig, "hf_quantizer")
    # No class declares the mark on a loaded tensor, so only a trial shows that it is still read.
    install_loaded(holder := nn.Module(), "loaded", torch.ones(1, device="cpu"))
    if not initialization.zeros_(holder.loaded).item():
        require(initialization, "_is_hf_initialized")


@contextmanager
def loading_through(loader: Loader) -> Iterator[None]:
    from transformers import PreTrainedModel

    thread = threading.get_ident()

    def load(model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, expected_keys: Any = None) -> Any:
        def stock(tensors: Any) -> Any:
            return original(model, tensors, checkpoint_files, load_config, expected_keys)

        # Quantizers compute with the values, and adapters, which come with `expected_keys`, are small.
        if load_config.hf_quantizer is not None or expected_keys is not None or threading.get_ident() != thread:
            return stock(state_dict)
        return loader(model, checkpoint_files or [], state_dict, stock)

    with _PATCHING:
        _check_transformers()
        original = PreTrainedModel._load_pretrained_model
        with Patch(PreTrainedModel, "_load_pretrained_model", staticmethod(load)):
            yield


def install_loaded(module: nn.Module, name: str, tensor: Tensor) -> None:
    vars(tensor)["_is_hf_initialized"] = True  # or transformers would initialise it
    setattr(module, name, tensor)


def read_pickled(path: str, weights_only: bool) -> dict[str, Tensor]:
    from transformers.modeling_utils import load_state_dict

    return load_state_dict(path, weights_only=weights_only)
