"""The batch that `plan` traces, and a step for a transformers model that has no module around it."""

import inspect
import math
import re
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from typing_extensions import override

from lightning_mixedprec.cli.config.training import QUIET
from lightning_mixedprec.compat.lightning import LightningModule, Trainer
from lightning_mixedprec.core.containers import tensors_in
from lightning_mixedprec.core.parsing import parse_count
from lightning_mixedprec.memory.history import tensors_of

MOST_ELEMENTS = 2**30
_MOST_TOKENS, _MOST_ROWS = 2**24, 2**14


class ModelTask(LightningModule):
    """A language model learns its input, and any other makes its first output small."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model.train()

    @override
    def training_step(self, batch: Tensor) -> Tensor:
        model: Any = self.model
        arguments: dict[str, Any] = {model.main_input_name: batch}
        if "use_cache" in inspect.signature(type(model).forward).parameters:
            arguments["use_cache"] = False
        if model.main_input_name == "input_ids" and model.get_output_embeddings() is not None:
            return model(**arguments, labels=batch).loss
        return next(tensor for tensor in tensors_in(model(**arguments)) if tensor.requires_grad).mean()


def parse_shape(text: str) -> tuple[int, ...]:
    parts = re.split(r"\s*[,x*\s]\s*", text.strip().strip("()[]").strip().rstrip(",").lower())
    if not 2 <= len(parts) <= 8:
        raise ValueError(f"--batch-shape={text!r} needs 2 to 8 sizes, with the rows first, as in 4,2048.")
    shape = tuple(parse_count(part, "each size of --batch-shape") for part in parts)
    if math.prod(shape) > (most := _MOST_TOKENS if len(shape) == 2 else MOST_ELEMENTS):
        raise ValueError(f"--batch-shape={text!r} is past the limit of {most:,} elements. It is for one rank.")
    return shape


def batch_of_shape(shape: tuple[int, ...], model: nn.Module) -> Tensor:
    """A matrix holds tokens, if the model has an embedding to look them up in."""
    is_text = len(shape) == 2 and any(isinstance(module, nn.Embedding) for module in model.modules())
    return torch.ones(shape, dtype=torch.int64) if is_text else torch.empty(shape)


def first_batch(module: LightningModule, data: Any) -> Any:
    """`data` is a data module, a loader, or None for the module's own."""
    source = module if data is None else data
    if hasattr(source, "train_dataloader"):
        source.trainer = Trainer(accelerator="cpu", devices=1, **QUIET)
        source.prepare_data()
        source.setup("fit")
        data = source.train_dataloader()
    if isinstance(data, (dict, list, tuple)) and not tensors_of(data):  # several loaders
        return apply_to_collection(data, torch.utils.data.DataLoader, lambda loader: next(iter(loader)))
    for batch in data:
        return batch
    raise ValueError("the data has no batch")


def main_shape(batch: Any) -> tuple[int, ...]:
    return tuple(max((tensor.shape for tensor in tensors_of(batch)), key=math.prod, default=()))


def with_rows(batch: Any, rows: int | None) -> Any:
    """A copy, with its own rows over again if their number is given."""
    had = main_shape(batch)[:1]

    def repeated(tensor: Tensor) -> Tensor:
        return tensor[torch.arange(rows) % len(tensor)] if rows and had == tensor.shape[:1] else tensor.clone()

    return apply_to_collection(batch, Tensor, repeated, allow_frozen=True)


def most_rows(batch: Any) -> int:
    """That are tried. In a larger batch integers would lose their values."""
    rows = main_shape(batch)[0]
    limits = [
        (MOST_ELEMENTS if t.is_floating_point() else _MOST_TOKENS) // max(t.numel(), 1) for t in tensors_of(batch)
    ]
    return max(min(min(limits) * rows, _MOST_ROWS), rows)
