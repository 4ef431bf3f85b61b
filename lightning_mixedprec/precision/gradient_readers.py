"""Which of the user's code looks at gradients. Where none does, they are never rewritten."""

from dataclasses import dataclass

import torch
from torch.optim import Optimizer

from lightning_mixedprec.compat.lightning import Callback, GradClipAlgorithmType, LightningModule, is_overridden
from lightning_mixedprec.errors import SetupError
from lightning_mixedprec.optim.families import parameters_of
from lightning_mixedprec.optim.safety import unscales_in_fp32


@dataclass(frozen=True)
class Readers:
    """The names of the readers at each point of a step."""

    after_backward: tuple[str, ...] = ()
    before_step: tuple[str, ...] = ()
    before_zero_grad: tuple[str, ...] = ()
    manual: bool = False

    @classmethod
    def of(cls, module: LightningModule) -> "Readers":
        trainer = module.trainer
        before_step = _overriding(module, "on_before_optimizer_step", "configure_gradient_clipping")
        if trainer.gradient_clip_val and trainer.gradient_clip_algorithm == GradClipAlgorithmType.VALUE:
            before_step += ('gradient_clip_algorithm="value"',)
        return cls(
            _overriding(module, "on_after_backward", "optimizer_step"),
            before_step,
            _overriding(module, "on_before_zero_grad", "optimizer_zero_grad"),
            not module.automatic_optimization,
        )

    def has(self, hook: str) -> bool:
        """Whether the user has this one of the hooks that run before a step."""
        return any(reader.endswith(f".{hook}") for reader in self.before_step)

    @property
    def between_backwards(self) -> bool:
        return self.manual or bool(self.after_backward)


def _overriding(module: LightningModule, *hooks: str) -> tuple[str, ...]:
    owners = [(module, LightningModule), *((callback, Callback) for callback in module.trainer.callbacks)]  # type: ignore[attr-defined]
    return tuple(
        f"{type(owner).__name__.removeprefix('FSDP')}.{hook}"
        for owner, base in owners
        for hook in hooks
        if hasattr(base, hook) and is_overridden(hook, owner, base)
    )


def has_fp16_gradients(optimizer: Optimizer) -> bool:
    return any(parameter.requires_grad and parameter.dtype == torch.float16 for parameter in parameters_of(optimizer))


def check_fp16_storage(optimizer: Optimizer, readers: tuple[str, ...]) -> None:
    """fp16 gradients cannot be unscaled in place: the small ones would flush to zero."""
    if not has_fp16_gradients(optimizer):
        return
    if not unscales_in_fp32(optimizer):
        raise SetupError(
            f'{type(optimizer).__name__} would update weights that are stored in fp16, as under precision="16-true". '
            "It keeps no fp32 master or cannot unscale in fp32, so updates and small gradients would round away.\n"
            'Use precision="16-mixed" for fp32 storage, with no fp16 storage_dtype, lora_dtype or parts; or '
            "MasterAdamW to keep fp16 storage."
        )
    if readers:
        raise SetupError(
            f'{readers[0]} needs true gradients, but under fp16 storage (precision="16-true") they stay scaled until '
            'the optimizer reads them.\nUse precision="16-mixed", or remove it; Trainer(gradient_clip_val=...) by norm '
            "and GradientMonitor work as they are."
        )
