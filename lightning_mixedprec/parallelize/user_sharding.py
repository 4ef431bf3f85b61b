"""Reading and undoing the `fully_shard` calls that a module made by itself."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, register_fsdp_forward_method

from lightning_mixedprec.compat.fsdp2 import groups_of
from lightning_mixedprec.fsdp.sharded_model import forget_sharding


@dataclass(frozen=True)
class UserCall:
    """What one call of `fully_shard` asked for."""

    modules: tuple[nn.Module, ...]
    policy: MixedPrecisionPolicy
    reshard_after_forward: bool | int | None  # None where it was left to torch
    offload: bool
    prefetch: int
    divide_factor: float | None
    mesh_dims: dict[Tensor, int]  # how many leading dimensions of each parameter's mesh this call added
    shard_dims: dict[Tensor, int]


def undo_sharding(root: nn.Module) -> tuple[list[UserCall], dict[nn.Module, type]]:
    """Take FSDP2 off the modules, which keep their shards. Also returns the class that each module had."""
    classes: dict[nn.Module, type] = {m: type(m) for m in root.modules() if isinstance(m, FSDPModule)}
    if not classes:
        return [], {}
    states = dict.fromkeys(module._get_fsdp_state() for module in classes)  # type: ignore[operator]
    calls = [_undo(state) for state in states]
    for module in root.modules():
        forget_sharding(module)
    for module in classes:
        # These come from `register_fsdp_forward_method`. Our own hooks gather for any method.
        for name, value in list(vars(module).items()):
            home = getattr(getattr(value, "__func__", None), "__globals__", None)
            if home is register_fsdp_forward_method.__globals__:
                del vars(module)[name]
    return calls, classes


def _undo(state: Any) -> UserCall:
    state._pre_forward_hook_handle.remove()
    state._post_forward_hook_handle.remove()
    groups = groups_of(state)
    for group in groups:
        group._to_sharded()
        for handle in (
            *group._module_to_pre_save_state_dict_hook_handle.values(),
            *group._module_to_pre_load_state_dict_hook_handle.values(),
            *(p._post_load_hook_handle for p in group.fsdp_params),
        ):
            handle.remove()
    # `to_empty` and `load_state_dict(assign=True)` leave FSDP2's own references behind.
    slots = {
        getattr(p._module_info.module, p._module_info.param_name): p for group in groups for p in group.fsdp_params
    }
    return UserCall(
        state._modules,
        state._mp_policy,
        None if state._auto_reshard_after_forward or not groups else _reshard_setting(groups[0]),
        any(isinstance(group.offload_policy, CPUOffloadPolicy) for group in groups),
        max(len(state._states_to_forward_prefetch), len(state._states_to_backward_prefetch)),
        next((group.gradient_divide_factor for group in groups), None),
        {parameter: p.mesh_info.mesh.ndim for parameter, p in slots.items()},
        {parameter: p.fsdp_placement.dim for parameter, p in slots.items()},
    )


def _reshard_setting(group: Any) -> bool | int:
    return (
        group.post_forward_mesh_info.shard_mesh_size if group._use_post_forward_mesh else group._reshard_after_forward
    )


def stand_for_root(root: nn.Module, classes: Iterable[tuple[nn.Module, type]]) -> None:
    """A module whose group became the root's is an `FSDPModule` again, for the user's `isinstance` and `reshard()`."""
    for module, kind in classes:
        if not isinstance(module, FSDPModule):
            module.__class__ = kind
            _module_state_mapping[module] = _module_state_mapping[root]
