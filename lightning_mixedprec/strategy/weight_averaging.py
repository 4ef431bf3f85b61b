"""Lightning's `WeightAveraging` copies the module before it is sharded. This lays the copy out to match, in fp32."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.optim.swa_utils import AveragedModel

from lightning_mixedprec.compat.lightning import Trainer, WeightAveraging
from lightning_mixedprec.compat.patch import MethodPatch, Patch, Wrapper, replace_inherited
from lightning_mixedprec.core.dtypes import HALF_DTYPES
from lightning_mixedprec.errors import SetupError


def _widened(tensor: Tensor) -> Tensor:
    return tensor.detach().float() if tensor.dtype in HALF_DTYPES else tensor.detach()


class _Widened(nn.Module):
    """What `AveragedModel` reads of a module, with nothing in 16 bits."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.source = module

    def __getattr__(self, name: str) -> Any:
        """A subclass of `AveragedModel` may read more."""
        return super().__getattr__(name) if name == "source" else getattr(self.source, name)

    def parameters(self, recurse: bool = True) -> Iterator[Any]:
        return map(_widened, self.source.parameters())

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return map(_widened, self.source.buffers())


def _update_widened(update: Callable[[nn.Module], None], model: nn.Module) -> None:
    update(_Widened(model))


@torch.no_grad()
def lay_out_average(callback: WeightAveraging, module: nn.Module) -> None:
    average = callback._average_model
    if average is None or isinstance(average.update_parameters, Wrapper):
        return
    MethodPatch(average, "update_parameters", _update_widened)
    copies = dict(average.module.named_modules())
    made: dict[Tensor, Tensor] = {}
    for path, owner in module.named_modules():
        for table in ("_parameters", "_buffers"):
            for name, tensor in getattr(owner, table).items():
                if tensor is not None:
                    if tensor not in made:
                        value = _widened(tensor).to(callback._device or tensor.device, copy=True)
                        made[tensor] = nn.Parameter(value, requires_grad=False) if table == "_parameters" else value
                    getattr(copies[path], table)[name] = made[tensor]
    if not isinstance(callback._swap_models, Wrapper):  # for as long as the callback lives
        replace_inherited(callback, WeightAveraging, "_swap_models", partial(_swap, set_aside=[]))


@torch.no_grad()
def _swap(callback: Any, pl_module: nn.Module, set_aside: list[Tensor]) -> None:
    """Lightning's own swap would send the average through the module's 16-bit storage and back."""
    average, current = callback._average_model, [*pl_module.parameters(), *pl_module.buffers()]
    incoming = set_aside[:] or [*average.module.parameters(), *average.module.buffers()]
    set_aside[:] = [] if set_aside else [tensor.detach().clone() for tensor in current]
    for tensor, value in zip(current, incoming, strict=True):
        tensor.data.copy_(value.to(tensor.device))


def explain_failed_copy(callback: WeightAveraging) -> Patch:
    """Its `setup` calls `configure_model` and copies the result, which FSDP2 answers with a bare assertion."""
    return MethodPatch(callback, "setup", _copying, type(callback).__name__)


def _copying(setup: Callable[..., None], name: str, trainer: Trainer, module: nn.Module, **kwargs: Any) -> None:
    try:
        setup(trainer, module, **kwargs)
    except AssertionError as error:
        if not any(isinstance(inner, FSDPModule) for inner in module.modules()):
            raise
        raise SetupError(
            f"{name} copies the module, which it cannot do after configure_model has sharded it. Delete the "
            "fully_shard calls, and the strategy shards the model."
        ) from error


_Average = AveragedModel  # older pickles name this
