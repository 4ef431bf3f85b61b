"""`from_pretrained`: a published model whose weights stay in their files until the plan says where they go."""

import json
import os
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_mixedprec.compat.lightning import rank_zero_info
from lightning_mixedprec.compat.transformers_loading import install_loaded, loading_through, read_pickled
from lightning_mixedprec.core.dtypes import parse_dtype
from lightning_mixedprec.core.names import nearest
from lightning_mixedprec.core.parsing import is_auto, is_unset, parse_choice
from lightning_mixedprec.errors import SetupError, as_setup_error
from lightning_mixedprec.weights import diffusion
from lightning_mixedprec.weights.file_tensors import FileTensor, InMemory, InSafetensors, Traced
from lightning_mixedprec.weights.lazy_tensor import deferred_parameter, set_origin
from lightning_mixedprec.weights.nf4 import quantize_when_read, require_torchao
from lightning_mixedprec.weights.widening import Release, refuse_unscaled

_PLACEMENT = ("device_map", "max_memory", "offload_folder", "tp_plan", "tp_size", "device_mesh", "distributed_config")
_HUB = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    model_class: type | str | None = None,
    *,
    dtype: torch.dtype | str | None = None,
    quantization: str | None = None,
    **kwargs: Any,
) -> Any:
    """Build a transformers or diffusers model that takes no memory. The strategy reads each rank's shards from files.

    A weight that other code reads or changes first is loaded whole at that moment, so the model also works anywhere
    else. As from transformers, it comes in eval mode. A release in block-wise FP8 or MXFP4 is widened as it is read.

    Args:
        name_or_folder: A name on the Hugging Face Hub, or a folder.
        model_class: A model class, an Auto class, or the name of either. By default the class that was saved.
            A diffusers model in a folder needs none; one on the Hub needs its class.
        dtype: The model's dtype before the strategy plans it; by default, or with "auto", the published one. A weight
            that is planned in another dtype goes there from the file directly.
        quantization: "nf4" freezes the linear layers, and has torchao quantize each to 4 bits as it is read.
        kwargs: For the library's `from_pretrained`: `revision`, `attn_implementation`, config overrides and so on.
            `use_kernels` is False unless you set it.
    """
    if find_spec("transformers") is None:
        raise ModuleNotFoundError('from_pretrained needs transformers: pip install "lightning-mixedprec[hf]".')
    if refused := [name for name in (*_PLACEMENT, "disable_mmap") if kwargs.get(name)]:
        raise SetupError(f"from_pretrained does not take {refused[0]}, because the strategy places the weights.")
    with as_setup_error():
        if not is_unset(dtype):
            kwargs["dtype"] = "auto" if is_auto(dtype) else parse_dtype(dtype, "dtype")
        quantizes = not is_unset(quantization) and parse_choice(quantization, "quantization", ("nf4",))
    if quantizes:
        require_torchao()
        if kwargs.get("quantization_config"):
            raise SetupError("from_pretrained takes quantization or quantization_config, not both. Leave one out.")
    location = os.path.expanduser(name_or_folder)
    if (diffusion_class := diffusion.class_for(model_class, location, kwargs.get("subfolder"))) is not None:
        loaded = diffusion.load(diffusion_class, location, kwargs)
        if quantizes:
            quantize_when_read(loaded)
        return loaded
    # On CUDA transformers would fetch kernels from the Hub, at each change of mode, and fail on a node with no network.
    kwargs.setdefault("use_kernels", "kernel_config" in kwargs)
    chosen, reading = _model_class(model_class, location, kwargs), _Reading(kwargs.get("weights_only", True))
    # transformers refuses to load under `torch.device("meta")`, which `init_module(empty_init=True)` sets.
    with torch.device("cpu"), loading_through(reading.defer, reading.takes_quantization):
        loaded = chosen.from_pretrained(location, **kwargs)
    if quantizes:
        quantize_when_read(loaded[0] if isinstance(loaded, tuple) else loaded)  # as with `output_loading_info`
    return loaded


def _model_class(given: type | str | None, location: str, kwargs: Mapping[str, Any]) -> Any:
    import transformers

    if is_unset(given):
        config = kwargs.get("config") or location
        if isinstance(config, transformers.PreTrainedConfig):
            fields = config.to_dict()
        else:
            hub = {name: kwargs[name] for name in _HUB if name in kwargs}
            fields, _ = transformers.PreTrainedConfig.get_config_dict(config, **hub)
            if not fields and (adapter := transformers.utils.find_adapter_config_file(config, **hub)):
                # A saved adapter has no config of its own, and AutoModel would drop its base's head.
                base = json.loads(Path(adapter).read_text(encoding="utf-8"))["base_model_name_or_path"]
                shared = {name: value for name, value in hub.items() if name not in ("revision", "subfolder")}
                fields, _ = transformers.PreTrainedConfig.get_config_dict(base, **shared)
        saved = (fields.get("architectures") or ["AutoModel"])[0]
        given = class_to_load(saved, fields, bool(kwargs.get("trust_remote_code")))
    found = given
    if isinstance(given, str):
        name = given.strip().removeprefix("transformers.")
        if (found := getattr(transformers, name, None)) is None:
            raise SetupError(f"transformers has no {name}: pass model_class. {nearest(name, dir(transformers))}")
    if not (isinstance(found, type) and hasattr(found, "from_pretrained")) or not (
        issubclass(found, nn.Module) or hasattr(found, "from_config")
    ):
        raise SetupError(f'model_class={given!r} is not a model class. Use one such as "AutoModelForCausalLM".')
    return found


def class_to_load(saved: str, config: Mapping[str, Any], trusted: bool) -> str:
    """The name of the class that gives a model of the class `saved`: an Auto class, for one with code of its own."""
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

    remote = [auto for auto, path in (config.get("auto_map") or {}).items() if str(path).endswith(f".{saved}")]
    # Without trust an Auto class takes the library's class for that type of model, whatever head was saved.
    if not remote or (not trusted and hasattr(transformers, saved)):
        return saved
    chosen = min(remote, key=lambda auto: (not hasattr(transformers, auto), auto == "AutoModel"))
    if chosen == "AutoModel" and not trusted and (bare := MODEL_MAPPING_NAMES.get(config.get("model_type", ""))):
        raise SetupError(
            f"{saved} is in the model's own code, and without that it would be built as {bare}, with no head. Pass"
            f" trust_remote_code=True if you trust it, or name {bare} as the model class."
        )
    return chosen


@dataclass
class _Reading:
    """One call of transformers' `from_pretrained`."""

    weights_only: bool
    # A constructor may load a part of its model, so calls nest.
    releases: list[Release | None] = field(default_factory=list)

    def takes_quantization(self, config: Any, given: Any) -> bool:
        release = Release.taken_from(config, given)
        if release or not (given or getattr(config, "quantization_config", None)):  # so `defer` will follow
            self.releases.append(release)
        return release is not None

    def defer(
        self,
        model: nn.Module,
        files: list[str],
        state_dict: Mapping[str, Tensor] | None,
        load: Callable[[Mapping[str, Tensor]], Any],
    ) -> Any:
        sources: dict[str, FileTensor] = {key: InMemory(tensor) for key, tensor in (state_dict or {}).items()}
        if state_dict is None:
            for path in files:
                sources.update(_sources_in(path, self.weights_only))
        in_files = set(sources.values())
        if release := self.releases.pop() if self.releases else None:
            sources = release.widen(sources)
            rank_zero_info(f"{type(model).__name__} is published in {release}, and is widened as it is read.")
        refuse_unscaled(sources, model.state_dict(), release)
        sizes: Counter[torch.dtype] = Counter()
        for source in sources.values():
            if source.dtype.is_floating_point and source in in_files:
                sizes[source.dtype] += source.shape.numel()
        report = load({key: Traced.of(source) for key, source in sources.items()})
        _install(model)
        vars(model)["_mixedprec_published_dtype"] = max(sizes, key=sizes.__getitem__, default=None)
        return report


def _install(model: nn.Module) -> None:
    for module in model.modules():
        for name, tensor in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if isinstance(tensor, Traced):
                install_loaded(module, name, deferred_parameter(tensor.source, tensor.outline))
        for name, traced in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            if isinstance(traced, Traced):  # every rank holds buffers whole
                install_loaded(module, name, buffer := traced.source.read().to(traced.dtype, copy=True))
                set_origin(buffer, traced.source)


def _sources_in(path: str, weights_only: bool) -> dict[str, FileTensor]:
    if not path.endswith(".safetensors"):
        return {key: InMemory(tensor) for key, tensor in read_pickled(path, weights_only).items()}
    return InSafetensors.all_in(path)
