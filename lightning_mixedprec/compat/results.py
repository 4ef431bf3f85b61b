"""The accumulators behind `self.log(on_epoch=True)` and torchmetrics' metrics."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from lightning_mixedprec.compat.patch import MethodPatch

_SETTINGS = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "metric_attribute")


def logged_metrics(trainer: Any, validation: bool) -> list[Any]:
    loop = trainer.fit_loop.epoch_loop
    entries = (loop.val_loop if validation else loop)._results.values()
    return [entry.value for entry in entries if not entry.is_tensor and not entry.has_reset]


def describe_logged(trainer: Any) -> dict[str, dict[str, Any]]:
    return {
        key: {
            "settings": {name: getattr(entry.meta, name) for name in _SETTINGS}
            | {"sync_dist": entry.meta.sync.should, "rank_zero_only": entry.meta.sync.rank_zero_only},
            "reduction": entry.meta.reduce_fx.__name__,
            "value": float(entry.value) if entry.is_tensor else None,
            "weight": int(getattr(entry, "cumulated_batch_size", 0)),
        }
        for key, entry in trainer.fit_loop.epoch_loop._results.items()
        if entry.meta.on_epoch and not entry.has_reset
    }


def restore_logged(trainer: Any, shares: Sequence[dict[str, dict[str, Any]]]) -> ExitStack:
    """Each entry is made anew, and gives way to the module's own when that name is next logged."""
    results, module = trainer.fit_loop.epoch_loop._results, trainer.lightning_module
    waiting = {key: [share[key] for share in shares if key in share] for share in shares for key in share}
    for key, (first, *_) in list(waiting.items()):
        settings = first["settings"]
        value = torch.zeros((), device=module.device)
        if first["value"] is None and (value := dict(module.named_modules()).get(settings["metric_attribute"])) is None:  # type: ignore[assignment]
            del waiting[key]
            continue
        reduce = getattr(torch, first["reduction"])
        with torch.no_grad():
            # `on_step` would sync the value now.
            results.log(
                **{**settings, "on_step": False},
                value=value,
                reduce_fx=reduce,
                sync_dist_fn=trainer.strategy.reduce,
                batch_size=0,
            )
        results[key].meta.on_step = settings["on_step"]
        if first["value"] is not None:
            results[key].reset()
            results[key].has_reset = False
            results[key]._update_count = 1
            _add(results[key], waiting[key])

    def log(method: Callable[..., None], fx: str, name: str, *args: Any, **kwargs: Any) -> None:
        saved = waiting.pop(key := f"{fx}.{name}", None)
        still_open = saved is not None and not results.pop(key).has_reset
        method(fx, name, *args, **kwargs)
        if saved is not None and still_open and results[key].is_tensor:
            _add(results[key], saved)

    def reset(method: Callable[..., None], metrics: bool | None = None, fx: str | None = None) -> None:
        """Lightning takes the first batch after a resume for an epoch's first."""
        if fx is None or trainer.current_epoch != epoch:
            method(metrics, fx)

    patches, epoch = ExitStack(), trainer.current_epoch
    if waiting:
        patches.enter_context(MethodPatch(results, "reset", reset))
        patches.enter_context(MethodPatch(results, "log", log))
    return patches


def _add(entry: Any, shares: Sequence[dict[str, Any]]) -> None:
    for share in shares:
        value = entry.value.new_tensor(share["value"])
        is_sum = entry.meta.is_mean_reduction or entry.meta.is_sum_reduction
        entry.value = entry.value + value if is_sum else entry.meta.reduce_fx(entry.value, value)
        if entry.meta.is_mean_reduction:
            entry.cumulated_batch_size = entry.cumulated_batch_size + share["weight"]


def add_state(metric: Any, state: dict[str, Any], count: int, replace: bool) -> None:
    """Without `replace` the two are joined as those of two ranks would be."""
    for name, value in state.items():
        if not replace and isinstance(value, list):
            value = [*getattr(metric, name), *value]
        elif not replace and metric._reductions[name] is not None:
            value = metric._reductions[name](torch.stack([getattr(metric, name), value]))
        setattr(metric, name, value)
    metric._update_count, metric._computed = count + (0 if replace else metric._update_count), None
