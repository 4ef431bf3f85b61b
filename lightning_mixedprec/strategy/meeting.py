"""Where ranks meet before they gather a shard whose model is gone."""

from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import torch

from lightning_mixedprec.strategy.lockstep import Lockstep


def meet_without_model(side_group: Any, device: torch.device, patience: timedelta) -> Callable[[str], None]:
    """As `Session.meet`, but it keeps no model alive."""
    lockstep = Lockstep(None, side_group, device)  # type: ignore[arg-type]
    return partial(lockstep.insist_outside_steps, patience)
