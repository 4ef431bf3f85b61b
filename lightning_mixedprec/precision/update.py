"""A training step from the loss on: scale, backward, read, then unscale, clip and update, or skip on every rank."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_mixedprec.compat.autograd import leaves_of, reachable_nodes
from lightning_mixedprec.compat.lightning import LightningModule, rank_zero_warn
from lightning_mixedprec.compat.patch import MethodPatch
from lightning_mixedprec.compat.trainer import ends_accumulation_window, goes_straight_to_update
from lightning_mixedprec.core.autocast import without_autocast
from lightning_mixedprec.core.transfers import DEVICES_WITH_EVENTS
from lightning_mixedprec.errors import SetupError
from lightning_mixedprec.fsdp.runtime import Runtime
from lightning_mixedprec.optim.families import parameters_of
from lightning_mixedprec.optim.fused_default import fused_by_default
from lightning_mixedprec.optim.stepping import skips_on_device, step_on_device, step_with_factor
from lightning_mixedprec.precision.accumulation import Accumulation
from lightning_mixedprec.precision.grad_norm import (
    GradientPass,
    KnownNorm,
    clamp_gradients,
    clip_factor,
    multiply_gradients,
    non_finite_flags,
    read_early,
    read_large_norm,
    read_norm,
)
from lightning_mixedprec.precision.gradient_readers import Readers, check_fp16_storage, has_fp16_gradients
from lightning_mixedprec.precision.record import StepCounts, StepRecord
from lightning_mixedprec.precision.scale import DynamicScale, UnitScale
from lightning_mixedprec.precision.skipped_step import BufferBackup, ScheduleHold, SkipWarnings
from lightning_mixedprec.precision.token_weights import TokenWeights, weighing


class _Verdict(NamedTuple):
    norm: float  # true, before clipping
    factor: float | None  # what the gradients still need, or None to skip
    applied: bool = False  # the device has made the update already
    empty: bool = False  # no rank had a token


class Updater:
    """Lives for one `fit`."""

    def __init__(
        self,
        module: LightningModule,
        optimizers: list[Optimizer],
        scale: UnitScale,
        counts: StepCounts,
        runtime: Runtime | None,
        tokens: TokenWeights | None = None,
    ) -> None:
        self.module, self.optimizers, self.scale = module, optimizers, scale
        self.runtime = runtime  # None unless our strategy has sharded the model
        self.counts, self.readers = counts, Readers.of(module)
        self.records: list[StepRecord] = []
        self.tokens = tokens
        self._mean_share: float | None = None  # once the window's gradients have been divided by it
        self._own = list(module.parameters())
        self._own_ids = set(map(id, self._own))
        self._warnings = SkipWarnings()
        self._accumulation, self._schedules, self._buffers = Accumulation(), ScheduleHold(), BufferBackup(module)
        self._norm_before_clipping: dict[Optimizer, float] = {}
        self._known: KnownNorm | None = None  # while the hooks before a step run
        self._window_open = self._ever_scaled = self._updating = False
        for optimizer in optimizers:
            check_fp16_storage(optimizer, self.readers.after_backward + self.readers.before_step)
            if isinstance(optimizer, torch.optim.LBFGS) and isinstance(scale, DynamicScale):
                raise SetupError(
                    "LBFGS searches along unscaled gradients, so it does not work with fp16 loss scaling. "
                    'Use precision="32-true" or "bf16-mixed".'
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
        self.records, self._known = [], None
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
        self._warnings.end_run()

    def pending(self) -> tuple[float, dict[Tensor, Tensor]]:
        if not self._window_open:
            return 1.0, {}
        if self.runtime:
            self.runtime.reduce_pending()
        return self._accumulation.carried_scale, self._accumulation.totals(self._parameters())

    def resume(self, scale: float, sums: dict[Tensor, Tensor], share: float | None) -> None:
        if (share is None) != (self.tokens is None):
            rank_zero_warn(
                "The checkpoint was saved inside an accumulation window, and TokenWeightedLoss has been added or "
                "removed since. The first step uses only the rest of that window."
            )
        elif sums:
            if self.tokens and share is not None:
                self.tokens.share = share
            self._accumulation.restore(scale, sums)
            self._buffers.save()
            self._window_open = self._ever_scaled = True

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        parameters, scale = self._parameters(), self.scale.value
        exposed = self.readers.between_backwards  # the user's code will see these gradients
        if self.runtime and self.runtime.own_gradients.are_shown:
            self._accumulation.rescale(parameters, scale)
            self.runtime.own_gradients.take_back()
        unsynced = self.runtime is not None and self.readers.manual and self.runtime.holds_back
        with (
            self._accumulation.adding(parameters, scale, maybe_edited=exposed),
            self.runtime.backward(loss, kwargs) if self.runtime else nullcontext(),
            without_autocast(self.module.device.type),
        ):
            if self.runtime:
                # Only for a window of one batch: a sum of micro-batches is finished after the reduction.
                may_change = exposed or self._window_open or self._accumulation.holds_sums
                read_early(self.runtime, not may_change and goes_straight_to_update(self.module))
            with self._weighing(loss):
                scaled = loss if scale == 1 else loss.to(torch.promote_types(loss.dtype, torch.float32)) * scale
                self.module.backward(scaled, *args, **kwargs)
        self._window_open = self._ever_scaled = True
        if exposed:
            # User code runs next. It gets true gradients, so whatever it clips is right.
            if unsynced and self.runtime:
                self.runtime.own_gradients.show()
            if scale != 1 and not any(map(has_fp16_gradients, self.optimizers)):
                self._accumulation.rescale(parameters, 1.0)
            if self.tokens and ends_accumulation_window(self.module):
                self._divide_by_tokens(self.tokens)
            elif self.runtime and not unsynced:
                unsharded = [p for p in parameters if p.requires_grad and not isinstance(p, DTensor)]
                if unsharded:
                    read_norm(unsharded, self.runtime)  # the pass is what averages their gradients

    def _weighing(self, loss: Tensor) -> AbstractContextManager[None]:
        adds_nothing = getattr(self.module.trainer.precision_plugin, "adds_nothing", False)  # see Note [Uneven streams]
        if self.tokens is None and not adds_nothing:
            return nullcontext()
        sent = self.runtime.sent_tokens if self.runtime else None
        if sent is not None and sent.weights is None:
            raise RuntimeError(
                "This rank's stream has ended before the others', and its experts would lose their gradients. Give "
                "every rank the same number of batches, or leave the routing to expert_parallel_size."
            )
        weights = [p for p in self._parameters() if not isinstance(p, DTensor)]
        if self.runtime:
            experts = (sent and sent.weights) or ()
            weights += [p.working_copy for p in self.runtime.model.params if p.has_copy and p.name not in experts]
        elif len(weights) < len(self._parameters()):  # another strategy's gathered ones
            weights += leaves_of(reachable_nodes(loss))
        trained = {id(weight): weight for weight in weights if weight.requires_grad}
        batches = self.module.trainer.accumulate_grad_batches
        factor = 0.0 if adds_nothing or self.tokens is None else self.tokens.factor_for(loss, batches)
        return weighing(loss, trained.values(), factor, sent)

    def _divide_by_tokens(self, tokens: TokenWeights) -> None:
        parameters = self._parameters()
        reading = GradientPass(parameters, self.runtime, share=tokens.share, replicas=self._replicas).read()
        self._mean_share = reading.mean_share
        self._accumulation.carried_scale *= reading.mean_share or 1.0
        self._accumulation.rescale(parameters, 1.0)

    @property
    def _replicas(self) -> int:
        return self.module.trainer.world_size

    def clip(self, optimizer: Optimizer, limit: float, by_value: bool) -> None:
        """Clip true gradients in place."""
        check_fp16_storage(optimizer, ("clip_gradients",))
        parameters = parameters_of(optimizer)
        self._accumulation.rescale(self._parameters(), 1.0)
        if self.runtime and self.runtime.own_gradients.are_shown:
            (nn.utils.clip_grad_value_ if by_value else nn.utils.clip_grad_norm_)(parameters, limit)
            return
        norm = self._true_norm(parameters)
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
            with torch.autocast(device_type, enabled=autocasting):
                loss = closure()
            self._finish_gradients(optimizer, hooks)
            return loss

        with without_autocast(device_type):
            self._schedules.release()
            if not (self._window_open or self.readers.manual):
                # `training_step` returned None throughout: there is nothing to apply, and nothing went wrong.
                hooks()
                self._schedules.hold(self.module, optimizer)
                return loss
            norm, factor, applied, empty = self._prepare(optimizer, hooks, kwargs)
            scale, skipped = self.scale.value, factor is None
            flags = non_finite_flags(parameters_of(optimizer)) if skipped else {}
            if factor is None:
                self._schedules.hold(self.module, optimizer)
                self._buffers.restore_non_finite()
            elif not applied:
                with self._stepping(), fused_by_default(optimizer):
                    loss = step_with_factor(optimizer, factor, _Evaluations(loss, evaluate_again), **kwargs)
        self._window_open = False
        if empty:
            self._warnings.add_empty(self.module.global_step)
            return loss
        self.counts.add(skipped)
        self.records.append(StepRecord(optimizer, norm, scale, skipped, self.scale.update(skipped), flags))
        self._warnings.add(self.records[-1], self.scale.value, self.module.global_step)
        return loss

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        self._updating = True
        try:
            yield
        finally:
            self._updating = False

    def _prepare(
        self, optimizer: Optimizer, hooks: Callable[[], None], step_arguments: dict[str, Any] | None = None
    ) -> _Verdict:
        """Run the gradient pass. Given `step_arguments`, launch the update before the read where that is safe."""
        parameters, carried = parameters_of(optimizer), self._accumulation.carried_scale
        if self.runtime:
            self.runtime.reduce_pending()  # if the window's last batch returned None
            self.runtime.before_update()
        limit = None if self.readers.before_step else self.module.trainer.gradient_clip_val
        share = self.tokens.share if self.tokens and self._mean_share is None else None
        gradient_pass = GradientPass(
            parameters, self.runtime, carried, limit, share, self._replicas, before_update=True
        )
        may_launch = step_arguments is not None and self._may_launch(optimizer, gradient_pass)
        launched = may_launch and self._launch(optimizer, gradient_pass, step_arguments or {})
        reading = gradient_pass.read()
        launched = launched and not reading.edits_differed
        if isinstance(self.scale, DynamicScale) and reading.norm and not self._ever_scaled:
            raise SetupError(
                "The gradients come from a backward pass that was not scaled, so in fp16 the small ones are lost. "
                "Call self.manual_backward(loss) instead of loss.backward()."
            )
        mean_share = reading.mean_share if self._mean_share is None else self._mean_share
        if self.tokens:
            self.tokens.end_window(mean_share)
            self._mean_share = None

        norm, carried = reading.norm, carried * reading.mean_share
        if mean_share == 0:
            verdict = _Verdict(0.0, None, empty=True)
        elif self.readers.before_step:
            self._accumulation.carried_scale = carried
            verdict = self._run_hooks(optimizer, hooks, norm)
        elif norm == math.inf:
            norm = read_large_norm(parameters, self.runtime) / carried
            clipped = limit and math.isfinite(norm)
            verdict = _Verdict(norm, clip_factor(norm, limit) / carried if clipped else None)
        else:
            verdict = _Verdict(norm, None if math.isnan(norm) else 1 / reading.divisor, applied=launched)
        self._accumulation.finish(parameters)
        unclipped = self._norm_before_clipping.pop(optimizer, None)
        if unclipped is not None and (self.readers.manual or not math.isfinite(unclipped)):
            return _Verdict(unclipped, verdict.factor if math.isfinite(unclipped) else None)
        return verdict

    def _may_launch(self, optimizer: Optimizer, gradient_pass: GradientPass) -> bool:
        """Whether nothing that the host does after the read bears on the update."""
        return (
            not self.readers.before_step
            and self._mean_share != 0
            and optimizer not in self._norm_before_clipping
            and (self._ever_scaled or not isinstance(self.scale, DynamicScale))
            and gradient_pass.device.type in DEVICES_WITH_EVENTS
            and gradient_pass.knows_gradients
        )

    def _launch(self, optimizer: Optimizer, gradient_pass: GradientPass, arguments: dict[str, Any]) -> bool:
        """Returns whether the optimizer could take the update before the read."""
        with fused_by_default(optimizer):
            if not skips_on_device(optimizer, gradient_pass.device, own_hooks=[self._refuse_own_step]):
                return False
            divisor, skip = gradient_pass.decide_on_device()
            with self._stepping():
                step_on_device(optimizer, divisor, skip, **arguments)
        return True

    def _run_hooks(self, optimizer: Optimizer, hooks: Callable[[], None], norm: float) -> _Verdict:
        """Show true gradients to the user's hooks and to clipping. The verdict has the norm between those two."""
        parameters, readers = parameters_of(optimizer), self.readers
        self._accumulation.rescale(self._parameters(), 1.0)
        if norm == math.inf:
            norm = read_large_norm(parameters, self.runtime)
        edited: list[float] = []

        def read_then_clip(configure_gradient_clipping: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            edited.append(self._true_norm(parameters))
            configure_gradient_clipping(*args, **kwargs)

        may_edit, may_clip = readers.has("on_before_optimizer_step"), readers.has("configure_gradient_clipping")
        self._known = KnownNorm(parameters, norm, self.runtime, may_change=may_edit or may_clip)
        with ExitStack() as stack:
            if may_edit and may_clip:
                stack.enter_context(MethodPatch(self.module, "configure_gradient_clipping", read_then_clip))
            hooks()
        # A hook may have made them non-finite. If it clipped last, that has read them already.
        after = None if readers.manual else self._norm_before_clipping.get(optimizer)
        if after is None:
            after = self._read_norm(parameters)
        self._known = None
        if not (math.isfinite(norm) and math.isfinite(after)):
            return _Verdict(norm, None)
        if may_edit:
            norm = edited[0] if edited else after
        return _Verdict(norm, 1.0)

    def _true_norm(self, parameters: list[Tensor]) -> float:
        norm = self._read_norm(parameters)
        return read_large_norm(parameters, self.runtime) if norm == math.inf else norm

    def _read_norm(self, parameters: list[Tensor]) -> float:
        if self._known is not None and self._known.holds_for(parameters):
            return self._known.norm
        return read_norm(parameters, self.runtime)

    def _finish_gradients(self, optimizer: Optimizer, hooks: Callable[[], None]) -> None:
        factor = self._prepare(optimizer, hooks).factor
        if factor is None:
            raise FloatingPointError(
                f"{type(optimizer).__name__} evaluated the model again within its step and got non-finite gradients. "
                "It has moved the weights already, so the step cannot be skipped. Lower its step size."
            )
        multiply_gradients(parameters_of(optimizer), factor)

    def _parameters(self) -> list[Tensor]:
        """The module's, and any that an optimizer has from elsewhere."""
        held = [parameter for optimizer in self.optimizers for parameter in parameters_of(optimizer)]
        others = {id(parameter): parameter for parameter in held if id(parameter) not in self._own_ids}
        return [*self._own, *others.values()]


class _Evaluations:
    """The closure that an optimizer gets. Its first call has been made already, to decide on a skip."""

    def __init__(self, first: Any, again: Callable[[], Any]) -> None:
        self._first, self._again = [first], again

    @property
    def has_result(self) -> bool:
        """Whether the next call leaves the model alone, so that an optimizer's stand-ins can stay."""
        return bool(self._first)

    def __call__(self) -> Any:
        return self._first.pop() if self._first else self._again()
