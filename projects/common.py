"""What each project's program is given, and what it hands back."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch.distributed.tensor import DTensor

from tests.training import weights

TRAINER = {"accelerator": "cpu", "devices": 2, "enable_progress_bar": False, "enable_model_summary": False}


@dataclass
class Outcome:
    sharded: bool
    weights: dict[str, torch.Tensor]
    predictions: torch.Tensor


def is_sharded(module):
    return any(isinstance(tensor, DTensor) for tensor in module.state_dict().values())


def outcome(sharded, best, predictions):
    """`sharded` says how the run trained, and `best` is the module that holds the best checkpoint."""
    tensors = {name: tensor for name, tensor in weights(best).items() if torch.is_tensor(tensor)}
    return Outcome(sharded, tensors, torch.tensor(np.array(predictions, dtype=np.float64)))


def daily_series(count=4, days=64):
    """Noisy weekly waves, in the long format."""
    noise = np.random.default_rng(0).normal(scale=0.1, size=(count, days))
    day, dates = np.arange(days), pd.date_range("2024-01-01", periods=days)
    frames = [
        pd.DataFrame({"unique_id": str(index), "ds": dates, "day": day, "y": 2 + np.sin(day + index) + noise[index]})
        for index in range(count)
    ]
    return pd.concat(frames, ignore_index=True).astype({"y": "float32"})
