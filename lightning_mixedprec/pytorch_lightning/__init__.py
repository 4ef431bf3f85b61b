"""The public names of `lightning_mixedprec`, for programs that `import pytorch_lightning`."""

import logging
import sys
from importlib import import_module
from typing import Any

from lightning_utilities.core import rank_zero

import lightning_mixedprec
from lightning_mixedprec.compat.namespaces import register_strategy
from lightning_mixedprec.compat.patch import Patch
from lightning_mixedprec.pytorch_lightning._rebinding import Finder

__all__ = list(lightning_mixedprec.__all__)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"{__name__}.{lightning_mixedprec._HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*globals(), *__all__]


sys.meta_path.insert(0, Finder())
import_module("pytorch_lightning")
register_strategy()
import_module(f"{__name__}.compat.checkpoint_lookup").load_folders_with(lightning_mixedprec._load_folder)
# Both namespaces print through one logger, that of whichever was imported last. These users configure this one.
Patch(rank_zero, "log", logging.getLogger("pytorch_lightning.utilities.rank_zero"))
