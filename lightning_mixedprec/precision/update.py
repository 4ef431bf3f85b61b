"""A training step from the loss on: scale, backward, read, then unscale, clip and update, or skip on every rank."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_mixedprec.compat.dtensor import mixing_with_plain_tensors
from lightning_mixedprec.compat.lightning import LightningModule
from lightning_mixedprec.compat.trainer import goes_straight_to_update
from lightning_mixedprec.core.autocast import without_autocast
from lightning_mixedprec.errors import SetupError
from lightning_mixedprec.fsdp.dtensor_patches import WholeScalars, torch_semantics
from lightning_mixedprec.fsdp.runtime import Runtime
from lightning_mixedprec.optim.families import parameters_of
from lightning_mixedprec.optim.on_shards import on_shards
from lightning_mixedprec.optim.stepping import step_with_factor
from lightning_mixedprec.precision.accumulation import Accumulation
from lightning_mixedprec.precision.grad_norm import (
    clamp_gradients,
    clip_factor,
    multiply_gradients,
    non_finite_flags,
    read_early,
    read_norm,
)
from lightning_mixedprec.precision.gradient_readers import Readers, check_fp16_storage, has_fp16_gradients
from lightning_mixedprec.precision.record import StepCounts, StepRecord
from lightning_mixedprec.precision.scale import DynamicScale, UnitScale
from lightning_mixedprec.precision.skipped_step import BufferBackup, ScheduleHold


class Updater:
    """Lives for one `fit`."""

    def __init__(
        self,
        module: LightningModule,
        optimizers: list[Optimizer],
        scale: UnitScale,
        counts: StepCounts,
        peers: Runtime | None,
    ) -> None:
        self.module, self.optimizers, self.scale, self.peers = module, optimizers, scale, peers
        self.counts, self.readers = counts, Readers.of(module)
        self.records: list[StepRecord] = []
        self._own = list(module.parameters())
        self._accumulation, self._schedules, self._buffers = Accumulation(), ScheduleHold(), BufferBackup(module)
        self._norm_before_clipping: dict[Optimizer, float] = {}
        self._fresh_norm: float | None = None
        self._window_open = self._ever_scaled = self._updating = False
        for optimizer in optimizers:
            check_fp16_storage(optimizer, self.readers.after_backward + self.readers.before_step)
            if isinstance(optimizer, torch.optim.LBFGS) and (peers or isinstance(scale, DynamicScale)):
                raise SetupError(
                    "LBFGS searches along whole, unscaled gradients, so it works neither on shards nor with fp16 loss "
                    'scaling. Use one device, with precision="32-true" or "bf16-mixed".'
                )
        scaled = optimizers if isinstance(scale, DynamicScale) else []
        self._guards = [
            optimizer.register_step_pre_hook(self._refuse_own_step)
            for optimizer in scaled
            if isinstance(optimizer, Optimizer)
        ]

    def _refuse_own_step(self, optimizer: Optimizer, *unused: Any) -> None:
        if not self._updating:
            raise SetupError(
                f"{type(optimizer).__name__}.step was called past Lightning, so nothing would unscale the fp16 "
                "gradients or skip an overflow. Step the wrapper that self.optimizers() or optimizer_step gives you."
            )

    def begin_batch(self) -> None:
        self.records = []
        self._schedules.release()
        if not self._window_open:
            self._buffers.save()

    def end_batch(self) -> None:
        if self.readers.manual:
            self._schedules.release()
            self._norm_before_clipping.clear()

    def close(self) -> None:
        for guard in self._guards:
            guard.remove()
        self._schedules.release()

    def pending(self) -> tuple[float, dict[Tensor, Tensor]]:
        if not self._window_open:
            return 1.0, {}
        if self.peers:
            self.peers.reduce_pending()
        return self._accumulation.carried_scale, self._accumulation.totals(self._parameters())

    def resume(self, scale: float, sums: dict[Tensor, Tensor]) -> None:
        if sums:
            self._accumulation.restore(scale, sums)
            self._buffers.save()
            self._window_open = self._ever_scaled = True

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        parameters, scale, exposed = self._parameters(), self.scale.value, self.readers.between_backwards
        with (
            self._accumulation.adding(parameters, scale, maybe_edited=exposed),
            self.peers.backward(loss, kwargs) if self.peers else nullcontext(),
            without_autocast(self.module.device.type),
        ):
            if self.peers:
                # Only for a window of one batch: a sum of micro-batches is finished after the reduction.
                final = not (exposed or self._window_open or self._accumulation.holds_sums) and goes_straight_to_update(
                    self.module
                )
                read_early(self.peers, final)
            scaled = loss if scale == 1 else loss.to(torch.promote_types(loss.dtype, torch.float32)) * scale
            self.module.backward(scaled, *args, **kwargs)
        self._window_open = self._ever_scaled = True
        if exposed:
            # User code runs next. It gets true, averaged gradients, so whatever it clips is right.
            if scale != 1 and not any(map(has_fp16_gradients, self.optimizers)):
                self._accumulation.rescale(parameters, 1.0)
            if self.peers and (whole := [p for p in parameters if p.requires_grad and not isinstance(p, DTensor)]):
                read_norm(whole, self.peers)

    def clip(self, optimizer: Optimizer, limit: float, by_value: bool) -> None:
        """Clip true gradients in place."""
        check_fp16_storage(optimizer, ("clip_gradients",))
        parameters = parameters_of(optimizer)
        self._accumulation.rescale(self._parameters(), 1.0)
        norm = self._fresh_norm if self._fresh_norm is not None else read_norm(parameters, self.peers)
        self._norm_before_clipping.setdefault(optimizer, norm)
        if by_value:
            clamp_gradients(parameters, limit)
        elif math.isfinite(norm):
            multiply_gradients(parameters, clip_factor(norm, limit))

    def step(self, optimizer: Optimizer, closure: Callable[[], Any], hooks: Callable[[], None], **kwargs: Any) -> Any:
        """`closure` is forward and backward. `hooks` is the user's hooks, then Lightning's clipping."""
        loss = closure()
        # Under manual optimization all this happens inside `training_step`, so under its autocast.
        device_type = self.module.device.type
        autocasting = torch.is_autocast_enabled(device_type)

        def evaluate_again() -> Any:
            with mixing_with_plain_tensors(False), torch.autocast(device_type, enabled=autocasting):
                loss = closure()
            self._finish_gradients(optimizer, hooks)
            return loss

        with without_autocast(device_type), mixing_with_plain_tensors(True):
            self._schedules.release()
            if not (self._window_open or self.readers.manual):
                # `training_step` returned None throughout: there is nothing to apply, and nothing went wrong.
                hooks()
                self._schedules.hold(self.module, optimizer)
                return loss
            norm, factor = self._prepare(optimizer, hooks)
            scale, skipped = self.scale.value, factor is None
            flags = non_finite_flags(parameters_of(optimizer)) if skipped else {}
            if factor is None:
                self._schedules.hold(self.module, optimizer)
                self._buffers.restore_non_finite()
            else:
                self._updating = True
                with on_shards(optimizer) if self.peers else nullcontext(), torch_semantics():
                    loss = step_with_factor(optimizer, factor, _Evaluations(loss, evaluate_again), **kwargs)
                self._updating = False
        self._window_open = False
        self.counts.add(skipped)
        self.records.append(StepRecord(optimizer, norm, scale, skipped, self.scale.update(skipped), flags))
        return loss

    def _prepare(self, optimizer: Optimizer, hooks: Callable[[], None]) -> tuple[float, float | None]:
        """The true norm, and the factor that the gradients still need, or None to skip."""
        parameters, carried = parameters_of(optimizer), self._accumulation.carried_scale
        if self.peers:
            self.peers.reduce_pending()  # if the window's last batch returned None
            self.peers.before_update()
        norm = read_norm(parameters, self.peers) / carried
        if isinstance(self.scale, DynamicScale) and norm and not self._ever_scaled:
            raise SetupError(
                "The gradients come from a backward pass that was not scaled, so in fp16 the small ones are lost. "
                "Call self.manual_backward(loss) instead of loss.backward()."
            )
        finite = math.isfinite(norm)
        if self.readers.before_step:
            self._accumulation.rescale(self._parameters(), 1.0)
            only_clipping = not any("." in reader for reader in self.readers.before_step)
            self._fresh_norm = norm if only_clipping else None
            with WholeScalars() if self.peers else nullcontext():
                hooks()
            self._fresh_norm = None
            # A hook may have made them non-finite. If it clipped last, that has read them already.
            after = self._norm_before_clipping.get(optimizer) if not self.readers.manual else None
            finite = finite and math.isfinite(read_norm(parameters, self.peers) if after is None else after)
            factor = 1.0
        else:
            factor = clip_factor(norm, self.module.trainer.gradient_clip_val) / carried
        unclipped = self._norm_before_clipping.pop(optimizer, norm)
        self._accumulation.finish(parameters)
        norm = unclipped if self.readers.manual else norm
        return norm, factor if finite and math.isfinite(unclipped) else None

    def _finish_gradients(self, optimizer: Optimizer, hooks: Callable[[], None]) -> None:
        _, factor = self._prepare(optimizer, hooks)
        if factor is None:
            raise FloatingPointError(
                f"{type(optimizer).__name__} evaluated the model again within its step and got non-finite gradients. "
                "It has moved the weights already, so the step cannot be skipped. Lower its step size."
            )
        multiply_gradients(parameters_of(optimizer), factor)

    def _parameters(self) -> list[Tensor]:
        """The module's, and any that an optimizer has from elsewhere."""
        return list(
            dict.fromkeys([*self._own, *(p for optimizer in self.optimizers for p in parameters_of(optimizer))])
        )


class _Evaluations:
    """The closure that an optimizer gets. Its first call has been made already, to decide on a skip."""

    def __init__(self, first: Any, again: Callable[[], Any]) -> None:
        self._first, self._again = [first], again

    def __call__(self) -> Any:
        return self._first.pop() if self._first else self._again()
