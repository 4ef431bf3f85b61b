"""`FreezeParameters`: exact control over which parameters train."""

from typing import Any

from torch import Tensor
from typing_extensions import override

from lightning_mixedprec.compat.lightning import (
    BaseFinetuning,
    LightningModule,
    Trainer,
    is_overridden,
    rank_zero_warn,
)
from lightning_mixedprec.compat.namespaces import CheckedCallback
from lightning_mixedprec.core.names import parameter_names, some
from lightning_mixedprec.core.parsing import is_unset
from lightning_mixedprec.errors import SetupError, as_setup_error
from lightning_mixedprec.planning.freeze import FreezeConfig, Names, Selectors, apply_decisions, decide
from lightning_mixedprec.strategy.fsdp2 import FSDP2Strategy


class FreezeParameters(CheckedCallback):
    """Freezes and unfreezes by name, before the model is sharded and before the optimizer is built.

    Takes a `FreezeConfig`, or its fields as keywords. Names are paths from the LightningModule.

    Args:
        config: A `FreezeConfig`, or a mapping of its fields.
        freeze_modules: Selectors of modules to freeze, with all that is below them.
        unfreeze_modules: Selectors of modules to train all the same.
        freeze_parameters: Exact names to freeze. These win over everything.
        unfreeze_parameters: Exact names to train.
        switches: NeMo's, such as `freeze_vision_tower`. They are refused with the selectors to write.
    """

    def __init__(
        self,
        config: dict[str, Any] | FreezeConfig | None = None,
        *,
        freeze_modules: Selectors = None,
        unfreeze_modules: Selectors = None,
        freeze_parameters: Names = None,
        unfreeze_parameters: Names = None,
        **switches: Any,
    ) -> None:
        with as_setup_error():
            keywords = FreezeConfig(freeze_modules, unfreeze_modules, freeze_parameters, unfreeze_parameters)
            if switches:
                keywords = FreezeConfig.parse({**vars(keywords), **switches})
            if not is_unset(config) and keywords != FreezeConfig():
                raise ValueError("FreezeParameters takes either a config or its fields as keywords, not both.")
            self.freeze_config = keywords if is_unset(config) else FreezeConfig.parse(config)
        self._expected: dict[Tensor, tuple[str, bool]] = {}

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if isinstance(trainer.strategy, FSDP2Strategy):
            return  # the strategy applies the rules, after `configure_model`
        try:
            apply_decisions(pl_module, decide(pl_module, [self.freeze_config]))
        except ValueError as error:
            late = any(is_overridden(hook, pl_module) for hook in ("configure_model", "setup"))
            raise SetupError(f"{error}\n{_TOO_EARLY}" if late else str(error)) from error

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        own = [callback for callback in trainer.callbacks if isinstance(callback, FreezeParameters)]  # type: ignore[attr-defined]
        if self is not own[0]:
            return
        with as_setup_error():
            decisions = decide(pl_module, [callback.freeze_config for callback in own])
        names = parameter_names(pl_module)
        self._expected = {p: (name, decisions[name]) for p, name in names.items() if name in decisions}
        if not isinstance(trainer.strategy, FSDP2Strategy) and (missed := self._flipped()):
            raise SetupError(f"The freeze rules missed {some(missed.values())}, which changed after them. {_TOO_EARLY}")

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        flipped = self._flipped()
        for parameter in flipped:
            del self._expected[parameter]
        if flipped:
            scheduled = any(isinstance(callback, BaseFinetuning) for callback in trainer.callbacks)  # type: ignore[attr-defined]
            rank_zero_warn(
                f"requires_grad of {some(flipped.values())} was changed against the freeze rules before step "
                f"{trainer.global_step}{', perhaps by the fine-tuning callback' if scheduled else ''}. The change "
                "stands. If it is meant, take these out of the rules and freeze them by requires_grad instead."
            )

    def _flipped(self) -> dict[Tensor, str]:
        return {p: name for p, (name, trainable) in self._expected.items() if p.requires_grad != trainable}


_TOO_EARLY = (
    "Under Lightning's own strategies the rules apply before the module's setup and configure_model. "
    "Build the model in __init__, or use strategy=FSDP2Strategy()."
)
