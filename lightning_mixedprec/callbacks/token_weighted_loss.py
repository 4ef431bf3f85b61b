"""`TokenWeightedLoss`: every token of a step weighs the same."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from typing import Any

from torch import Tensor, nn
from typing_extensions import override

from lightning_mixedprec.compat.lightning import LightningModule, Trainer
from lightning_mixedprec.compat.namespaces import CheckedCallback
from lightning_mixedprec.errors import SetupError
from lightning_mixedprec.precision.plugin import MixedPrecisionPlugin
from lightning_mixedprec.precision.token_weights import TokenWeights

_IGNORED = -100
_ADVICE = "Pass TokenWeightedLoss(count=...), a function that gives the number of terms in a batch's mean loss."


class TokenWeightedLoss(CheckedCallback):
    """Makes a step's gradient that of one whole batch, over all ranks and micro-batches.

    The module's loss must be a mean over the counted tokens.

    Args:
        count: A function of the batch that gives that number of tokens. By default it is what the loss is a mean
            over.
    """

    def __init__(self, count: Callable[[Any], Tensor | float] | None = None) -> None:
        if count is not None and not callable(count):
            raise SetupError(f"count={count!r} is not a function. {_ADVICE}")
        self.count = count
        self._weights = TokenWeights()
        self._shifts = False

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage != "fit":
            return
        plugin = trainer.precision_plugin
        if not isinstance(plugin, MixedPrecisionPlugin):
            raise SetupError(
                f"TokenWeightedLoss cannot work with {type(plugin).__name__}. Use strategy=FSDP2Strategy(), or "
                f"plugins=[MixedPrecisionPlugin({plugin.precision!r})] in place of precision=."
            )
        if not pl_module.automatic_optimization:
            raise SetupError(
                "TokenWeightedLoss needs automatic optimization: it cannot tell which of a step's own backward passes "
                "are means over the batch's tokens. Remove it, and weigh those losses in training_step."
            )
        if "dataloader_iter" in inspect.signature(pl_module.training_step).parameters:
            raise SetupError(
                "TokenWeightedLoss cannot see the batches that training_step takes from dataloader_iter. "
                "Have training_step take `batch`."
            )
        self._weights = plugin.token_weights = TokenWeights()

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._shifts = self.count is None and _shifts_labels(pl_module)

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self.count is None:
            count: Any = partial(_labels_of, batch, self._shifts)
        else:
            count = self.count(batch)
            if not (isinstance(count, Real) or (isinstance(count, Tensor) and count.numel() == 1)):
                found = f"a tensor of shape {tuple(count.shape)}" if isinstance(count, Tensor) else repr(count)
                raise SetupError(f"TokenWeightedLoss's `count` returned {found}. It must return one number.")
        self._weights.expect(count)

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"unit": self._weights.largest_unit}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._weights.largest_unit = state_dict["unit"]


def _labels_of(batch: Any, shifts: bool) -> Tensor:
    if (count := _count_labels(batch, shifts)) is None:
        raise SetupError(
            f"The loss does not show what it is a mean over, and the batch, a {type(batch).__name__}, has no integer "
            f'"labels" to count. {_ADVICE}'
        )
    return count


def count_tokens(module: nn.Module, batch: Any) -> Tensor | None:
    """How many of the batch's `labels` the loss uses, or None if it has none. The count stays on their device."""
    return _count_labels(batch, _shifts_labels(module))


def _count_labels(batch: Any, shifts: bool) -> Tensor | None:
    if not isinstance(batch, Mapping):
        labels = getattr(batch, "labels", None)
    elif batch.get("shift_labels") is not None:  # transformers then uses these as they are
        labels, shifts = batch["shift_labels"], False
    else:
        labels = batch.get("labels")
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        return None
    return ((labels[..., 1:] if shifts else labels) != _IGNORED).sum()


def _shifts_labels(module: nn.Module) -> bool:
    """Whether the module holds a model of transformers that predicts each label from the position before it."""
    homes = {base.__module__ for base in type(module).__mro__}
    model: Any = module
    if {"transformers.modeling_utils", "transformers.generation.utils"} <= homes:
        return not model.config.is_encoder_decoder  # whose decoder may be a causal model that gets no labels
    adapter = model.active_peft_config if "peft.peft_model" in homes else None
    if adapter and adapter.is_prompt_learning and adapter.peft_type not in ("PREFIX_TUNING", "CARTRIDGE"):
        return False  # virtual tokens predict the first label, unless they are only in the cache
    return any(_shifts_labels(child) for child in module.children())
