"""What an epoch has logged so far, and the states of the module's metrics. Lightning saves neither."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torchmetrics import Metric

from lightning_mixedprec.compat import results
from lightning_mixedprec.compat.lightning import Trainer
from lightning_mixedprec.compat.modules import map_tensors
from lightning_mixedprec.core.names import canonical


def capture(trainer: Trainer, epoch_goes_on: bool) -> dict[str, Any]:
    """This rank's. A metric that Lightning is about to reset is left out."""
    ending = results.logged_metrics(trainer, validation=True)
    ending += [] if epoch_goes_on else results.logged_metrics(trainer, validation=False)
    states = {
        path: {"count": metric.update_count, "state": map_tensors(_on_host, metric.metric_state)}
        for path, metric in _metrics(trainer.lightning_module).items()
        if metric.update_count and not any(metric is other for other in ending)
    }
    return {"metrics": states, "logged": results.describe_logged(trainer) if epoch_goes_on else {}}


def restore(trainer: Trainer, shares: Sequence[dict[str, Any]]) -> ExitStack:
    """`shares` are those of the saved ranks that this rank takes over. Returns what ends it."""
    metrics, restored = _metrics(trainer.lightning_module), set()
    for share in shares:
        for path, saved in share["metrics"].items():
            if (metric := metrics.get(path)) is not None and saved["state"].keys() == metric.metric_state.keys():
                state = map_tensors(lambda tensor, to=metric.device: tensor.to(to, copy=True), saved["state"])  # type: ignore[misc]
                results.add_state(metric, state, saved["count"], replace=path not in restored)
                restored.add(path)
    return results.restore_logged(trainer, [share["logged"] for share in shares])


def _metrics(module: nn.Module) -> dict[str, Metric]:
    return {canonical(path): found for path, found in module.named_modules() if isinstance(found, Metric)}


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)
