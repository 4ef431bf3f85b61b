"""Lightning's `WeightAveraging` copies the module before it is sharded. This lays the copy out to match, in fp32."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.optim.swa_utils import AveragedModel

from lightning_mixedprec.compat.lightning import Trainer, WeightAveraging
from lightning_mixedprec.compat.modules import times_written
from lightning_mixedprec.compat.patch import MethodPatch, Patch, Wrapper, replace_inherited
from lightning_mixedprec.core.dtypes import HALF_DTYPES
from lightning_mixedprec.errors import SetupError


def _widened(tensor: Tensor) -> Tensor:
    return tensor.detach().float() if tensor.dtype in HALF_DTYPES else tensor.detach()


class _Widened(nn.Module):
    """What `AveragedModel` reads of a module, with nothing in 16 bits."""

    def __init__(self, module: nn.Module, left_out: Collection[int]) -> None:
        super().__init__()
        self.source, self._left_out = module, left_out

    def __getattr__(self, name: str) -> Any:
        """A subclass of `AveragedModel` may read more."""
        return super().__getattr__(name) if name == "source" else getattr(self.source, name)

    def parameters(self, recurse: bool = True) -> Iterator[Any]:
        return (_widened(p) for p in self.source.parameters() if id(p) not in self._left_out)

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return map(_widened, self.source.buffers())


def _update(update: Callable[..., None], average: Any, frozen: dict[str, int | None], model: nn.Module) -> None:
    """`frozen` names the weights that are their own average, with how often each had been written to."""
    parameters = dict(model.named_parameters())
    for name, count in frozen.items():
        frozen[name] = times_written(parameters[name])
        if parameters[name].requires_grad or count not in (None, frozen[name]):
            raise SetupError(
                f"{name} was frozen when the run began and has changed since, but under save_trainable_only a weight "
                "average holds no copy of it. Leave save_trainable_only out, or let it be trainable from the start."
            )
    left_out = {id(parameters[name]) for name in frozen}
    averaged = [parameter for parameter in average.module.parameters() if id(parameter) not in left_out]
    with Patch(average.module, "parameters", lambda: iter(averaged)):
        update(_Widened(model, left_out))


@torch.no_grad()
def lay_out_average(callback: WeightAveraging, module: nn.Module, copies_frozen: bool) -> None:
    average = callback._average_model
    if average is None or isinstance(average.update_parameters, Wrapper):
        return
    frozen = {name: p for name, p in module.named_parameters() if not (p.requires_grad or copies_frozen)}
    MethodPatch(average, "update_parameters", _update, average, dict.fromkeys(frozen))
    copies = dict(average.module.named_modules())
    made: dict[Tensor, Tensor] = {parameter: parameter for parameter in frozen.values()}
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
    averaged = [*average.module.parameters(), *average.module.buffers()]
    pairs = [(tensor, value) for tensor, value in zip(current, averaged, strict=True) if tensor is not value]
    current, incoming = [tensor for tensor, _ in pairs], set_aside[:] or [value for _, value in pairs]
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
