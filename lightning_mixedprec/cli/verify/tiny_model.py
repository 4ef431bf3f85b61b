"""A transformers model made tiny, with random batches that it accepts, as a target."""

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from typing_extensions import override

from lightning_mixedprec.cli.config.classes import ClassSpec, described
from lightning_mixedprec.cli.verify.tiny_config import FIRST_WORD, VARIANTS, VOCABULARY, shrunk
from lightning_mixedprec.compat.lightning import LightningModule
from lightning_mixedprec.core.containers import tensors_in
from lightning_mixedprec.core.names import some
from lightning_mixedprec.core.self_check import pattern
from lightning_mixedprec.diagnostics import starred

_BATCHES, _ROWS, _TOKENS = 16, 2, 16
_STEP = 0.05  # the length of the first update
Batch = dict[str, Any]


class TinyTask(LightningModule):
    def __init__(self, model: nn.Module, batches: list[Batch], rate: float) -> None:
        super().__init__()
        self.model, self._batches, self._rate = model.train(), batches, rate

    @override
    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        return _loss_of(self.model, batch)

    @override
    def configure_optimizers(self) -> torch.optim.Optimizer:
        # Unlike Adam, SGD shows a gradient that is wrong by a factor.
        return torch.optim.SGD(self.parameters(), self._rate, momentum=0.5)

    @override
    def train_dataloader(self) -> DataLoader[Batch]:
        return DataLoader(self._batches, batch_size=None)  # type: ignore[arg-type]


@dataclass(frozen=True, kw_only=True)
class TinyModel(ClassSpec):
    kind: Any
    config: Any
    batches: list[Batch]
    rate: float
    summary: str

    @override
    def build(self) -> TinyTask:
        return TinyTask(new_model(self.kind, self.config), self.batches, self.rate)


def new_model(kind: Any, config: Any) -> Any:
    torch.manual_seed(0)
    model = kind(copy.deepcopy(config)).float().train()
    with torch.no_grad():
        for parameter in model.parameters():  # so that no gate or bias is zero
            parameter.add_(torch.randn_like(parameter), alpha=0.02)
    return model


def tiny_model(outline: Any, pinned: Mapping[str, Mapping[str, Any]], most_parameters: int = 200_000_000) -> TinyModel:
    """The smallest variant that trains and has each kind of layer of `outline`, or else the one that lacks fewest."""
    kind, wanted = type(outline), _kinds_in(outline)
    best: tuple[set[str], TinyModel] | None = None
    errors = []
    for variant in VARIANTS:
        try:
            config = shrunk(outline.config, variant, pinned, {})
            with torch.device("meta"):
                small = kind(copy.deepcopy(config))
            if (size := sum(parameter.numel() for parameter in small.parameters())) > most_parameters:
                raise ValueError(f"it still has {size:,} parameters")
            missing = wanted - _kinds_in(small)
            if best and len(missing) >= len(best[0]):
                continue
            inputs, batches, rate = _first_that_trains(new_model(kind, config))
        except Exception as error:  # any of the model's own checks
            errors.append(error)
            continue
        kinds = f"It lacks these kinds of layer: {some(sorted(missing))}" if missing else "It has each kind of layer"
        summary = f"{kind.__name__} was shrunk to {size:,} parameters, and trains on random {inputs}. {kinds}."
        best = missing, TinyModel(kind.__name__, kind=kind, config=config, batches=batches, rate=rate, summary=summary)
        if not missing:
            break
    if best is None:
        raise ValueError(
            f"No tiny {kind.__name__} could be trained: {described(errors[0])}\n"
            "Set the fields that this names with --arg NAME=VALUE, or give your own module:Class as the target."
        )
    return best[1]


def _kinds_in(model: nn.Module) -> set[str]:
    kinds = {f"{type(module).__name__} at {starred(path)}" for path, module in model.named_modules()}
    configs = {id(config): config for module in model.modules() if (config := vars(module).get("config"))}
    return kinds | {str(kind) for config in configs.values() for kind in getattr(config, "layer_types", None) or ()}


def _first_that_trains(model: Any) -> tuple[str, list[Batch], float]:
    failures: list[Exception] = []
    for inputs, batches in _ways_to_call(model):
        try:
            model.zero_grad()
            _loss_of(model, batches[0]).backward()
            norm = float(nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None]))
            if not 0 < norm < math.inf:
                raise ValueError(f"its gradient's norm is {norm}")
        except Exception as error:
            failures.append(error)
        else:
            return inputs, batches, _STEP / norm
    raise failures[-1]


def _loss_of(model: nn.Module, batch: Batch) -> Tensor:
    output = model(**{key: value.clone() if isinstance(value, Tensor) else value for key, value in batch.items()})
    if "labels" in batch:
        return output.loss.mean()
    first = next(tensor for tensor in tensors_in(output) if tensor.requires_grad)
    return (first.float() - pattern(first, first.shape)).square().mean()


def _ways_to_call(model: Any) -> Iterator[tuple[str, list[Batch]]]:
    """From the richest to the plainest."""
    generator, config = torch.Generator().manual_seed(0), model.config
    mask = torch.ones(_ROWS, _TOKENS, dtype=torch.long)
    mask[1, -3:] = 0
    tokens = [torch.randint(FIRST_WORD, VOCABULARY, mask.shape, generator=generator) for _ in range(_BATCHES)]
    texts = [{"input_ids": t, "attention_mask": mask, "labels": t.masked_fill(mask == 0, -100)} for t in tokens]

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    if model.main_input_name != "input_ids":
        size, frames = getattr(config, "image_size", 64), 2 * getattr(config, "max_source_positions", 32)
        sides = size if isinstance(size, list | tuple) else (size, size)
        for shape in (
            (getattr(config, "num_channels", 3), *sides),
            (getattr(config, "num_mel_bins", 80), frames),
            (4000,),
        ):
            signals = [{model.main_input_name: noise(_ROWS, *shape)} for _ in tokens]
            yield "signals and text", [{**one, "labels": t} for one, t in zip(signals, tokens, strict=True)]
            yield "signals", signals
    for shape, others in _images_for(getattr(config, "vision_config", None)):
        mark = getattr(config, "image_token_id", None) or getattr(config, "image_token_index", None)
        pixels = [noise(*shape) for _ in texts]
        for count in (4, 16, 1, 17) if mark else (0,):
            batches = []
            for text, image in zip(texts, pixels, strict=True):
                fills = {"input_ids": mark or 0, "attention_mask": 1, "labels": -100}
                batch = {key: nn.functional.pad(text[key], (count, 0), value=fill) for key, fill in fills.items()}
                types = {"mm_token_type_ids": batch["input_ids"].eq(mark or 0).long()} if others else {}
                batches.append({**batch, **others, **types, "pixel_values": image})
            yield "images and text", batches
    yield "text", texts
    yield "text", [{**text, "use_cache": False} for text in texts]
    yield "text", [{"input_ids": t, "labels": t, "use_cache": False} for t in tokens]
    keys = ["input_ids", "decoder_input_ids"] if config.is_encoder_decoder else ["input_ids"]
    yield "text", [{**dict.fromkeys(keys, t), "attention_mask": mask} for t in tokens]


def _images_for(vision: Any) -> Iterator[tuple[tuple[int, ...], Batch]]:
    size, patch = getattr(vision, "image_size", None), getattr(vision, "patch_size", None)
    if type(patch) is int and type(size) is int and size <= 256:
        yield (_ROWS, 3, size, size), {}
    if type(patch) is int and hasattr(vision, "spatial_merge_size"):
        width = 3 * getattr(vision, "temporal_patch_size", 1) * patch**2
        yield (16 * _ROWS, width), {"image_grid_thw": torch.tensor([[1, 4, 4]] * _ROWS)}
