"""The `ReduceLROnPlateau` step that ends an epoch.

Lightning takes it after the save. It keeps no metrics, so it skips that step and the first one after a resume.
"""

from typing import Any

import torch

from lightning_mixedprec.compat.lightning import Trainer


def capture(trainer: Trainer, ending_epoch: int | None) -> dict[str, Any] | None:
    """The watched metrics, and the epoch whose step is still to come, if it has no batches left."""
    names = [config.monitor for config in trainer.lr_scheduler_configs if config.reduce_on_plateau]
    if not names or not trainer.lightning_module.automatic_optimization:
        return None
    metrics = {name: float(value) for name, value in trainer.callback_metrics.items() if name in names}
    return {"metrics": metrics, "ending_epoch": ending_epoch}


def restore(trainer: Trainer, saved: dict[str, Any]) -> None:
    """Bring the metrics back, and take the step that was to follow the save."""
    metrics, epoch = saved["metrics"], saved["ending_epoch"]
    trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
    if epoch is None:
        return
    for config in trainer.lr_scheduler_configs:
        if not config.reduce_on_plateau or config.interval != "epoch" or (epoch + 1) % config.frequency:
            continue
        if config.monitor in metrics:
            trainer.lightning_module.lr_scheduler_step(config.scheduler, metrics[config.monitor])
