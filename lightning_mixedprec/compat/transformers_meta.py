"""transformers models with no weights, and with no weight file read or fetched."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from lightning_mixedprec.compat.patch import Patch
from lightning_mixedprec.compat.versions import require


def from_config(kind: Any, config: Any, **kwargs: Any) -> nn.Module:
    with torch.device("meta"):
        return (getattr(kind, "from_config", None) or kind._from_config)(config, **kwargs)


@contextmanager
def instead_of_loading(build: Callable[..., nn.Module]) -> Iterator[None]:
    """Make every model class's `from_pretrained` call `build(model_class, ...)`, if transformers is installed."""
    if find_spec("transformers") is None:
        yield
        return
    from transformers import PreTrainedModel as base

    require(base, "from_pretrained", "_from_config")
    with Patch(base, "from_pretrained", classmethod(build)):
        yield
