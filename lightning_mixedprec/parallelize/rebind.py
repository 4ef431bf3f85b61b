"""Sharding replaces parameter objects. These keep the user's older references to them working."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_mixedprec.core.dtensors import laid_out_as

_MODULE_INTERNALS = frozenset(vars(nn.Module()))


def redirect_attributes(owners: Iterable[object], replaced: Mapping[Tensor, Tensor]) -> None:
    """Point lists, dicts and optimizers that `owners` hold at the new parameters."""
    seen: set[int] = set()
    for owner in owners:
        attributes = vars(owner)
        for name in attributes.keys() - _MODULE_INTERNALS:
            attributes[name] = _redirected(attributes[name], replaced, seen)


def _redirected(value: Any, replaced: Mapping[Tensor, Tensor], seen: set[int]) -> Any:
    if isinstance(value, Tensor):
        return replaced.get(value, value)
    if type(value) in (tuple, set) and _may_hold_parameters(value):
        items = [_redirected(item, replaced, seen) for item in value]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else type(value)(items)
    if id(value) in seen or not isinstance(value, (list, dict, Optimizer)):
        return value
    seen.add(id(value))
    if isinstance(value, Optimizer):
        redirect_optimizer(value, replaced)
    elif isinstance(value, list) and _may_hold_parameters(value):
        value[:] = [_redirected(item, replaced, seen) for item in value]
    elif isinstance(value, dict):
        for key, item in list(value.items()):
            if (new := _redirected(item, replaced, seen)) is not item:
                value[key] = new
            if isinstance(key, Tensor) and key in replaced:
                value[replaced[key]] = value.pop(key)
    return value


def _may_hold_parameters(items: Any) -> bool:
    """A long list of numbers or text is data."""
    return len(items) < 64 or not isinstance(next(iter(items)), (int, float, str, bytes))


def redirect_optimizer(optimizer: Optimizer, replaced: Mapping[Tensor, Tensor]) -> None:
    for group in optimizer.param_groups:
        group["params"][:] = [replaced.get(parameter, parameter) for parameter in group["params"]]
    for old in [parameter for parameter in optimizer.state if parameter in replaced]:
        new, state = replaced[old], optimizer.state.pop(old)
        optimizer.state[new] = {
            name: laid_out_as(new, value)
            if isinstance(value, Tensor) and value.ndim and value.shape == new.shape
            else value
            for name, value in state.items()
        }
