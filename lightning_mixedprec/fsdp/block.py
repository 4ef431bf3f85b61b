"""One module that has its own FSDP2 state, and what happens around each call of it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.utils._pytree import tree_leaves

from lightning_mixedprec.compat.autograd import in_transform, next_node_number, node_number, unobserved
from lightning_mixedprec.compat.fsdp2 import groups_of
from lightning_mixedprec.compat.modules import is_view
from lightning_mixedprec.core.containers import put_back, replace_tensors, tensors_in
from lightning_mixedprec.fsdp.param import WorkingCopy
from lightning_mixedprec.fsdp.schedule import BlockCall, Schedule

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Block:
    """FSDP2's forward hooks are taken off, and run from here on tensors alone, as they would copy containers."""

    def __init__(self, module: nn.Module, schedule: Schedule, in_list: str | None) -> None:
        self.module, self.state = module, module._get_fsdp_state()  # type: ignore[operator]
        self.groups = groups_of(self.state)
        self._schedule, self._in_list = schedule, in_list
        self._checked = False
        self.state._pre_forward_hook_handle.remove()
        self.state._post_forward_hook_handle.remove()

    @property
    def is_idle(self) -> bool:
        """Also where a custom backward pass calls the block's modules in turn, and the first has been reduced."""
        phase = self.state._training_state
        return phase is TrainingState.IDLE or (phase is TrainingState.PRE_BACKWARD and self._is_reduced)

    @property
    def _is_reduced(self) -> bool:
        return all(group._training_state is TrainingState.POST_BACKWARD and group.is_sharded for group in self.groups)

    def before_forward(self, call: BlockCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        call.transformed = in_transform()
        if self.state._training_state is TrainingState.PRE_BACKWARD and self._is_reduced:
            self.state._training_state = TrainingState.IDLE
        with unobserved():
            self._schedule.before_block(self.groups, self._in_list)
            for group in self.groups:
                if group.is_unsharded and group in group.state.held:
                    group.register_copies()
            if call.transformed:
                self._hold()
            else:
                args, kwargs = self._pre_forward(call, args, kwargs)
            if not self._checked:
                for group in self.groups:
                    group.check_gathered()
                self._checked = True
        return args, kwargs

    def _hold(self) -> None:
        """A transform differentiates out of reach of FSDP2's hooks."""
        for group in self.groups:
            self._schedule.gather_for_use(group)
            group.state.held.add(group)
            group.register_copies()
        self.state._training_state = TrainingState.FORWARD

    def _pre_forward(self, call: BlockCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        # Any one input will do to tell when the block's backward pass has ended, so containers are a last resort.
        inputs = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor) and value.requires_grad]
        nested = not inputs and torch.is_grad_enabled()
        if nested:
            inputs = [tensor for tensor in tensors_in((args, kwargs)) if tensor.requires_grad]
        distinct = {id(tensor): tensor for tensor in inputs}
        hooked, _ = self.state._pre_forward(self.module, tuple(distinct.values()), {})
        stand_ins = dict(zip(distinct, hooked, strict=True))

        def stand_in(value: Any) -> Any:
            if nested:
                return replace_tensors(lambda tensor: stand_ins.get(id(tensor), tensor), value, call.replaced)
            return stand_ins.get(id(value), value)

        return tuple(map(stand_in, args)), {name: stand_in(value) for name, value in kwargs.items()}

    def after_forward(self, call: BlockCall, output: Any) -> Any:
        if call.transformed:
            self.state._training_state = TrainingState.IDLE
            with unobserved():
                for group in self.groups:
                    group.register_shards()
            return output

        def is_new(tensor: Tensor) -> bool:
            return tensor.grad_fn is not None and node_number(tensor.grad_fn) >= call.start

        def with_own_memory(tensor: Tensor) -> Tensor:
            # An in-place operation on a view would drop the hook that gathers the block for its backward pass.
            return tensor.clone() if isinstance(tensor, WorkingCopy) or (is_view(tensor) and is_new(tensor)) else tensor

        with unobserved():
            put_back(call.replaced)
            call.replaced.clear()
            output = replace_tensors(with_own_memory, output, [])
            outputs = {id(tensor): tensor for tensor in _tensors_of(output) if is_new(tensor)}
            self.state._post_forward(self.module, None, tuple(outputs.values()))
            call.outputs = {node_number(tensor.grad_fn) for tensor in outputs.values()}  # type: ignore[arg-type]
        call.end = next_node_number()
        self._schedule.after_block(call)
        return output

    def before_backward(self, *unused: Any) -> None:
        self.state._pre_backward(None)


def _tensors_of(output: Any) -> list[Tensor]:
    if isinstance(output, Tensor):
        return [output]
    if not torch.is_grad_enabled():
        return []
    return [*tensors_in(output), *(leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor))]
