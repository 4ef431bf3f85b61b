"""`MixedPrecisionPlugin`: Lightning's precision hooks, each a call into the modules beside this one."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_mixedprec.compat.lightning import (
    DeepSpeedStrategy,
    GradClipAlgorithmType,
    LightningModule,
    LightningOptimizer,
    Precision,
    rank_zero_warn,
)
from lightning_mixedprec.compat.modules import map_tensors
from lightning_mixedprec.compat.namespaces import right_import
from lightning_mixedprec.compat.trainer import run_hooks_before_step, set_available_flops
from lightning_mixedprec.core import tf32
from lightning_mixedprec.core.autocast import computing_in
from lightning_mixedprec.core.names import canonical, parameter_names
from lightning_mixedprec.core.overrides import keep_overrides, remove_overrides
from lightning_mixedprec.core.parsing import is_unset, parse_choice, parse_count, parse_float
from lightning_mixedprec.errors import SetupError, as_setup_error
from lightning_mixedprec.fsdp.runtime import Runtime
from lightning_mixedprec.loss.host_labels import keeping_labels_on_demand
from lightning_mixedprec.planning.fp8 import Fp8Settings
from lightning_mixedprec.planning.plan import Plan
from lightning_mixedprec.planning.precisions import best_precision, parse_precision
from lightning_mixedprec.planning.rules import make_plan
from lightning_mixedprec.precision.autocast_rules import mended_autocast
from lightning_mixedprec.precision.fp8 import Fp8
from lightning_mixedprec.precision.master_seeds import AppliedPlan, MasterSeeds, needs_seed
from lightning_mixedprec.precision.record import StepCounts, StepRecord
from lightning_mixedprec.precision.regions import install_regions
from lightning_mixedprec.precision.scale import DynamicScale, UnitScale
from lightning_mixedprec.precision.storage import report_raised, store_in_place
from lightning_mixedprec.precision.token_weights import TokenWeights
from lightning_mixedprec.precision.update import Updater

_STOCK_STATE_KEY = "MixedPrecision"


class MixedPrecisionPlugin(Precision):
    """Autocast, fp16 loss scaling, clipping of true gradients, and a skip on every rank when one is not finite.

    `FSDP2Strategy` makes one from `Trainer(precision=...)`. Pass your own to set the details, or to use it on one
    device or under DDP.

    Args:
        precision: One of Lightning's precision strings, or "auto" for the best that the hardware has.
        init_scale: The first loss scale. This and the next three act only where gradients pass through fp16.
        growth_factor: Multiplies the scale after `growth_interval` steps in a row without an overflow.
        backoff_factor: Multiplies the scale after an overflow.
        growth_interval: See `growth_factor`. On a resume, these three keep their saved values unless you set them.
        matmul_precision: For `torch.set_float32_matmul_precision` during the run. By default TF32 is on under a
            16-bit precision, and the setting is left alone otherwise. Protected modules never use it.
        fp8_backend: Under "transformer-engine": "torchao", "transformer-engine", or by default whichever can run.
        fp8_recipe: How FP8 values are scaled: a name ("tensorwise" by default), or the back end's own object.
        fp8_exclude: Modules to keep out of FP8, beyond those that the plan leaves out.
        fp8_min_width: Layers narrower than this stay in bf16. "auto" is an estimate of where FP8 starts to gain.
    """

    _applied: AppliedPlan | None = None
    _until_teardown: ExitStack | None = None
    #: `TokenWeightedLoss` sets this for the coming `fit`.
    token_weights: TokenWeights | None = None

    def __init__(
        self,
        precision: str | int = "auto",
        init_scale: float = 65536.0,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        matmul_precision: str | None = None,
        fp8_backend: str | None = None,
        fp8_recipe: Any = None,
        fp8_exclude: Any = None,
        fp8_min_width: int | str | None = None,
    ) -> None:
        with as_setup_error():
            self._requested = parse_precision("auto" if is_unset(precision) else precision, allow_auto=True)
            self.dynamic_scale = DynamicScale(
                DynamicScale.value if is_unset(init_scale) else parse_float(init_scale, "init_scale"),
                DynamicScale.growth_factor if is_unset(growth_factor) else parse_float(growth_factor, "growth_factor"),
                DynamicScale.backoff_factor
                if is_unset(backoff_factor)
                else parse_float(backoff_factor, "backoff_factor"),
                DynamicScale.growth_interval
                if is_unset(growth_interval)
                else parse_count(growth_interval, "growth_interval"),
            )
            self.matmul_precision = (
                None
                if is_unset(matmul_precision)
                else parse_choice(matmul_precision, "matmul_precision", ("highest", "high", "medium"))
            )
            fp8 = Fp8Settings.parse(fp8_backend, fp8_recipe, fp8_exclude, fp8_min_width)
            self.fp8_settings = fp8 if self._requested == "transformer-engine" else None
            if self.fp8_settings is None and fp8 != Fp8Settings():
                raise ValueError(f'The fp8_ arguments need precision="transformer-engine", not {self._requested!r}.')
        self.fp8 = Fp8()
        self.precision = self._requested  # type: ignore[assignment]
        self.counts = StepCounts()
        self._scale: UnitScale = self.dynamic_scale if self._requested in ("16-mixed", "16-true") else UnitScale()
        self._device_type = "cpu"
        self._runtime: Runtime | None = None
        self._updater: Updater | None = None
        self._stand_alone: nn.Module | None = None

    def __repr__(self) -> str:
        return f"<{right_import(self)}>"

    @property
    def plan(self) -> Plan | None:
        return self._applied.plan if self._applied else None

    @property
    def loss_scale(self) -> float:
        """The present scale; 1 without fp16."""
        return self._scale.value

    @property
    def records(self) -> list[StepRecord]:
        """One record for each optimizer step of the latest training batch."""
        return self._updater.records if self._updater else []

    @property
    def reads_old_gradients(self) -> bool:
        """Whether user code may look at the gradients of one step during the next."""
        return self._updater is None or self._updater.readers.manual or bool(self._updater.readers.before_zero_grad)

    def resolve(self, device: torch.device) -> str:
        """The precision, with "auto" decided for `device`."""
        self._device_type = device.type
        if self._requested == "auto":
            self.precision = best_precision(device)  # type: ignore[assignment]
        return self.precision

    def adopt(self, applied: AppliedPlan, runtime: Runtime | None) -> None:
        """Follow a plan that has been applied."""
        self._applied, self._runtime = applied, runtime
        self._scale = self.dynamic_scale if applied.plan.scaled else UnitScale()

    @override
    def convert_module(self, module: nn.Module) -> nn.Module:
        """Under one of Lightning's own strategies, apply the plan for a model that is not sharded."""
        assert isinstance(module, LightningModule)
        if isinstance(module.trainer.strategy, DeepSpeedStrategy):
            raise SetupError("DeepSpeed scales and steps by itself. Remove MixedPrecisionPlugin, or use FSDP2Strategy.")
        if self.resolve(module.trainer.strategy.root_device) == "transformer-engine":
            raise SetupError('precision="transformer-engine" needs strategy=FSDP2Strategy(), on one device too.')
        seeds = self._applied.seeds if self._applied else MasterSeeds()
        with as_setup_error():
            plan = make_plan(module, self.precision)
            if any(
                isinstance(p, DTensor) and p.dtype != plan[name].storage for p, name in parameter_names(module).items()
            ):
                raise ValueError(
                    f"precision={self.precision!r} needs other storage dtypes than this model was sharded in. "
                    "Use strategy=FSDP2Strategy(), or convert the model before sharding it."
                )
            store_in_place(module, plan, seeds)
        report_raised(plan)
        remove_overrides(module)
        install_regions(module, plan, self._device_type)
        applied = AppliedPlan(module, plan, seeds)
        applied.overrides = keep_overrides(module)
        self.adopt(applied, None)
        self._stand_alone = module
        return module

    @override
    def connect(
        self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: list[Any]
    ) -> tuple[nn.Module, list[Optimizer], list[Any]]:
        module = next(module for module in model.modules() if isinstance(module, LightningModule))
        self._updater = None
        if module.trainer.state.fn == "fit":
            tokens, self.token_weights = self.token_weights, None
            self._updater = Updater(module, optimizers, self._scale, self.counts, self._runtime, tokens)
            self._seed_masters(optimizers)
        if (plan := self.plan) is not None:
            set_available_flops(module.trainer, torch.int8 if plan.fp8 else plan.autocast or plan.compute)
        self._undo_settings()  # of a run that raised
        self._until_teardown = settings = ExitStack()
        settings.enter_context(mended_autocast())
        settings.enter_context(keeping_labels_on_demand())
        self._set_matmul_precision(settings)
        settings.callback(tf32.reset)
        return model, optimizers, lr_schedulers

    def _seed_masters(self, optimizers: list[Optimizer]) -> None:
        assert self._applied is not None
        self._applied.seeds.give_to(optimizers, self._applied.names)

    def _set_matmul_precision(self, undo: ExitStack) -> None:
        assert self.plan is not None
        try:
            before = torch.get_float32_matmul_precision()
        except RuntimeError:  # the user chose through torch's per-backend settings, which this one cannot express
            if self.matmul_precision is None:
                return
            raise
        default = "high" if self.plan.autocast and before == "highest" else None
        if wanted := self.matmul_precision or default:
            undo.callback(torch.set_float32_matmul_precision, before)
            torch.set_float32_matmul_precision(wanted)

    def _undo_settings(self) -> None:
        if self._until_teardown is not None:
            self._until_teardown.close()
            self._until_teardown = None

    @override
    def teardown(self) -> None:
        self._undo_settings()
        if self._updater is not None:
            self._updater.close()

    @override
    def convert_input(self, data: Any) -> Any:
        if self.precision != "64-true":
            return data
        return map_tensors(lambda tensor: tensor.double() if tensor.is_floating_point() else tensor, data)

    @override
    def module_init_context(self) -> AbstractContextManager[Any]:
        # Never in 16 bits: the masters start from the full fp32 values.
        return computing_in(torch.float64 if self.precision == "64-true" else None, self._device_type)

    @override
    def forward_context(self) -> AbstractContextManager[Any]:
        if self._applied is None:
            raise RuntimeError("MixedPrecisionPlugin has no model yet. Call this during or after a Trainer's run.")
        if self._applied.overrides is not None:
            self._applied.overrides.restore()
        return computing_in(self._applied.plan.forward_dtype, self._device_type)

    @override
    @contextmanager
    def train_step_context(self) -> Iterator[None]:
        assert self._updater is not None
        self._updater.begin_batch()
        tf32.reset()
        with self.forward_context(), self.fp8.context():
            yield
        self._updater.end_batch()

    @override
    def backward(self, tensor: Tensor, model: LightningModule, optimizer: Any, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        if self._updater is None:  # `manual_backward` in an evaluation step
            model.backward(tensor, *args, **kwargs)
        else:
            self._updater.backward(tensor, *args, **kwargs)
            self.fp8.end_backward()

    @override
    def clip_gradients(
        self,
        optimizer: Optimizer,
        clip_val: float = 0.0,
        gradient_clip_algorithm: GradClipAlgorithmType = GradClipAlgorithmType.NORM,
    ) -> None:
        assert self._updater is not None
        if clip_val > 0:
            optimizer = optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer
            self._updater.clip(optimizer, clip_val, gradient_clip_algorithm == GradClipAlgorithmType.VALUE)

    @override
    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        self.clip_gradients(optimizer, clip_val, GradClipAlgorithmType.NORM)

    @override
    def clip_grad_by_value(self, optimizer: Optimizer, clip_val: float) -> None:
        self.clip_gradients(optimizer, clip_val, GradClipAlgorithmType.VALUE)

    @override
    def optimizer_step(self, optimizer: Any, model: LightningModule, closure: Callable[[], Any], **kwargs: Any) -> Any:  # type: ignore[override]
        assert self._updater is not None

        def evaluate() -> Any:
            loss = closure()
            # For weights that have thawed since the last step, or within this one.
            self.before_update(optimizer)
            self._seed_masters([optimizer])
            return loss

        return self._updater.step(optimizer, evaluate, partial(run_hooks_before_step, self, model, optimizer), **kwargs)

    def before_update(self, optimizer: Optimizer) -> None:
        """The strategy puts its own in the place of this."""

    def pending_gradients(self) -> tuple[float, dict[Tensor, Tensor]]:
        """For a save in an unfinished accumulation window: the loss scale that its sums carry, and the sums."""
        return self._updater.pending() if self._updater else (1.0, {})

    def pending_share(self) -> float | None:
        """This rank's tokens in that window, if they are counted. See Note [Token weights]."""
        return float(self._updater.tokens.share) if self._updater and self._updater.tokens else None

    def resume_gradients(self, scale: float, sums: dict[Tensor, Tensor], share: float | None = None) -> None:
        assert self._updater is not None
        self._updater.resume(scale, sums, share)

    @override
    def state_dict(self) -> dict[str, Any]:
        fp8 = self.fp8.state_dict()
        return {**self._scale.state_dict(), **asdict(self.counts), **({"fp8": fp8} if fp8 else {})}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._scale.load_state_dict(state_dict)
        self.counts.load_state_dict(state_dict)
        self.fp8.load_state_dict(state_dict.get("fp8", {}))

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.fp8.drop_pickles(checkpoint.get("state_dict", {}))
        if scale := self._scale.state_dict():
            checkpoint[_STOCK_STATE_KEY] = scale  # so that stock Lightning resumes with it

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get(type(self).__qualname__) or checkpoint.get(_STOCK_STATE_KEY) or {}
        self.load_state_dict(saved)
        if self._updater and self._scale is self.dynamic_scale and "scale" not in saved:
            rank_zero_warn(
                f"The checkpoint holds no loss scale, so fp16 training starts again at {self.loss_scale:g}. "
                "Expect a few skipped steps while it settles."
            )
        if self._stand_alone is not None:
            self._reload(self._stand_alone, checkpoint.get("current_model_state") or checkpoint.get("state_dict", {}))

    @torch.no_grad()
    def _reload(self, module: nn.Module, weights: dict[str, Tensor]) -> None:
        """Lightning's strategies load weights before `convert_module`, so into the dtype that they arrived in."""
        assert self._applied is not None and self.plan is not None
        for key, tensor in module.state_dict(keep_vars=True).items():
            if key in weights and canonical(key) in self.plan:
                row = self.plan[canonical(key)]
                if row.storage.itemsize > row.arrived.itemsize:
                    tensor.copy_(weights[key])
                if needs_seed(row, weights[key].dtype):
                    self._applied.seeds.keep(row.name, tensor, weights[key])
