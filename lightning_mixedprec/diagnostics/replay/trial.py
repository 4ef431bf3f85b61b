"""One replay of a batch under other settings, and what it gave."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from typing_extensions import override

from lightning_mixedprec.compat.lightning import LightningModule
from lightning_mixedprec.compat.modules import map_tensors
from lightning_mixedprec.compat.operations import Operation, measuring, readable
from lightning_mixedprec.compat.patch import MethodPatch
from lightning_mixedprec.core import tf32
from lightning_mixedprec.core.names import first_paths, lineage, parameter_names
from lightning_mixedprec.diagnostics.replay.own_error import OwnErrors
from lightning_mixedprec.diagnostics.replay.weights import WideWeights
from lightning_mixedprec.diagnostics.replay.widening import (
    in_fp32,
    is_half,
    run_with_fp32_draws,
    with_common_noise,
)
from lightning_mixedprec.diagnostics.watch.operations import Author, Location, Watch, author

# A larger gradient is folded into this many numbers with random signs, which keeps norms and angles to about 2%.
_SKETCH = 4093


@dataclass(frozen=True)
class Settings:
    """What a trial changes. By default nothing."""

    keep_fp32: tuple[str, ...] = ()  # as the strategy's argument would; "" is the whole step
    ignore_casts: bool = False  # also where the code of those modules asks for 16 bits
    bf16: bool = False  # in place of fp16
    scale: float = 1.0


FP32 = Settings(("",), ignore_casts=True)


class Trial(Watch):
    def __init__(self, root: LightningModule, settings: Settings, weights: WideWeights, own_errors: bool) -> None:
        super().__init__(root)
        self.settings, self.loss = settings, 0.0
        self.gradients: dict[str, Tensor] = {}  # this rank's, unscaled and sketched
        self.own_errors = OwnErrors(lambda w: weights.of(self._name_of(w), w)) if own_errors else None
        self._weights, self._names = weights, dict[Tensor, str]()
        self._at_kept_border = False

    def _is_kept(self, path: str) -> bool:
        return any(outer in self.settings.keep_fp32 for outer in lineage(path))

    def _name_of(self, weight: Tensor) -> str:
        if weight not in self._names:  # a gathered copy shows only while its block runs
            self._names.update(parameter_names(self.root))
        return self._names.setdefault(weight, "")

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Surrounds the replay."""
        settings = self.settings
        with ExitStack() as stack:
            stack.callback(torch.clear_autocast_cache)
            if settings.keep_fp32 or settings.bf16:
                stack.enter_context(self._weights.lent(lambda name: settings.bf16 or self._is_kept(name), self._add))
            if settings == FP32:
                stack.enter_context(tf32.switch_off())
            for module, path in first_paths(self.root).items():
                if isinstance(module, torch.jit.ScriptModule) or not path:
                    continue
                stack.enter_context(module.register_forward_pre_hook(partial(self._at_border, path), prepend=True))
                if self._is_kept(path) and not self._is_kept("") and type(module).forward is not nn.Module.forward:
                    stack.enter_context(MethodPatch(module, "forward", self._in_fp32))
            yield

    def _at_border(self, path: str, *unused: Any) -> None:
        self._at_kept_border = self._is_kept(path)

    def _in_fp32(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_tensors(lambda tensor: tensor.float() if is_half(tensor) else tensor, (args, kwargs))
        with torch.autocast(self.root.device.type, enabled=False):
            return forward(*args, **kwargs)

    @override
    def forward(self, training_step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        with ExitStack() as stack:
            if self._is_kept(""):
                stack.callback(torch.set_default_dtype, torch.get_default_dtype())
                if is_half(torch.get_default_dtype()):
                    torch.set_default_dtype(torch.float32)
                training_step = partial(self._in_fp32, training_step)
            elif self.settings.bf16:
                stack.enter_context(torch.autocast(self.root.device.type, torch.bfloat16, cache_enabled=False))
            return super().forward(training_step, batch, *args)

    @override
    def on_enter(self, path: str, inputs: list[Tensor]) -> None:
        if self.own_errors:
            self.own_errors.enter(path, inputs)

    @override
    def on_leave(self, path: str, outputs: list[Tensor]) -> None:
        self._at_border(path)
        if self.own_errors:
            self.own_errors.leave(outputs)

    @override
    def on_loss(self, loss: Tensor) -> None:
        if (value := readable(loss)) is not None:
            self.loss += value.double().mean().item()
        if self.own_errors:
            self.own_errors.judge_loss(loss)

    @override
    def on_gradient(self, weight: Tensor, gradient: Tensor) -> None:
        self._add(self._names.get(weight, ""), gradient)

    def _add(self, name: str, gradient: Tensor) -> None:
        values = readable(gradient.to_dense() if gradient.is_sparse else gradient)
        if values is not None and name:
            sketch = _sketch(values).double().cpu() / self.settings.scale
            self.gradients[name] = sketch + self.gradients.get(name, 0)

    @override
    def on_operation(self, operation: Operation, location: Location) -> Any:
        if operation.is_collective or (written_by := author()) is Author.RUNTIME:
            return operation.run()
        operation = with_common_noise(self._changed(operation, location, written_by))
        if location.node is not None:
            return run_with_fp32_draws(operation)
        for weight in operation.operands:
            if isinstance(weight, nn.Parameter):
                self._name_of(weight)
        if self.own_errors is None:
            return run_with_fp32_draws(operation)
        with measuring():
            twins = self.own_errors.before(operation)
        result = run_with_fp32_draws(operation)
        with measuring():
            self.own_errors.after(operation, result, twins)
        return result

    def _changed(self, operation: Operation, location: Location, written_by: Author) -> Operation:
        if operation.is_view or any(map(is_half, operation.written)):
            return operation
        ignores_casts = self.settings.ignore_casts and self._is_kept(location.path)
        if location.node is not None and not location.recomputed:
            # Autograd casts a gradient to the dtype of its tensor, and that cast must stand.
            mixed = any(isinstance(value, Tensor) and value.dtype == torch.float32 for value in operation.operands)
            return in_fp32(operation) if ignores_casts and mixed and operation.name != "_to_copy" else operation
        if written_by is Author.PLAN and operation.name == "_to_copy":
            if self._at_kept_border or self._is_kept(location.path):
                return in_fp32(operation)
            if self.settings.bf16:
                return operation.mapped(lambda value: torch.bfloat16 if value is torch.float16 else value)
        return in_fp32(operation) if ignores_casts else operation


def _sketch(gradient: Tensor) -> Tensor:
    flat = (torch.view_as_real(gradient) if gradient.is_complex() else gradient).reshape(-1)
    if flat.numel() <= _SKETCH:
        return flat
    rows = F.pad(flat, (0, -flat.numel() % _SKETCH)).view(-1, _SKETCH)
    signs = torch.randint(2, (len(rows), 1), generator=torch.Generator().manual_seed(0), device="cpu") * 2 - 1
    return (rows * signs.to(rows)).sum(0, dtype=torch.float32)
