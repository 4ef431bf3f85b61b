"""From a parameter group to batches of local tensors that a kernel may address by pointer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from lightning_mixedprec.compat.dtensor import own_slices
from lightning_mixedprec.core.dtensors import like, local
from lightning_mixedprec.core.dtypes import dtype_name, holds_exactly
from lightning_mixedprec.optim.families import master_dtype
from lightning_mixedprec.optim.formats import MASTER
from lightning_mixedprec.optim.kernels.batch import Batch, Slot
from lightning_mixedprec.optim.kernels.pages import empty_state
from lightning_mixedprec.optim.settings import check_weight_dtype, moment_dtype

_PLAIN = (Tensor, nn.Parameter)
_offsets = WeakIdKeyDictionary()


def batches_of(optimizer: Optimizer, group: Mapping[str, Any], first_position: int) -> list[Batch]:
    """The parameters that have gradients, by device and dtypes. Creates the state that is missing."""
    batches: dict[tuple, Batch] = {}
    # A group can be edited at any time, and a kernel would take any 16-bit moment for bf16.
    first, second = (moment_dtype(group[name], name) for name in ("exp_avg_dtype", "exp_avg_sq_dtype"))
    for position, parameter in enumerate(group["params"], first_position):
        if parameter.grad is None:
            continue
        visible = local(parameter)
        check_weight_dtype(group, visible.dtype)
        weight = visible if _is_dense(visible) else visible.contiguous()
        grad, state = _gradient(parameter, weight), optimizer.state[parameter]
        stored_dtype = master_dtype(optimizer, group, weight.dtype)
        if stored_dtype is None and MASTER in state:
            # Left behind, it would be saved, and the next load would put it in place of the trained weight's bits.
            raise ValueError(
                f"A parameter has a master from earlier steps, but is now {dtype_name(weight.dtype)} and keeps none. "
                "Build a new optimizer after changing a parameter's dtype or a group's master_weights, and give it "
                "this one's state_dict()."
            )
        slot = Slot(
            weight,
            grad,
            _state(parameter, weight, state, "exp_avg", first),
            _state(parameter, weight, state, "exp_avg_sq", second),
            None if stored_dtype is None else _state(parameter, weight, state, MASTER, stored_dtype),
            _step(weight, state),
            position,
            _offset(parameter),
        )
        addressable = type(weight) in _PLAIN and type(grad) in _PLAIN
        key = (weight.device, weight.dtype, grad.dtype, addressable)
        if key not in batches:
            batches[key] = Batch(weight.device, addressable)
        batches[key].add(slot)
        batches[key].parameters.append(parameter)
        if weight is not visible:
            batches[key].copies.append((visible, weight))
    return list(batches.values())


def _is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one run of memory, in any order of dimensions."""
    if tensor.is_contiguous():
        return True
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).is_contiguous()


def _matches(tensor: Tensor, weight: Tensor) -> bool:
    same_order = tensor.stride() == weight.stride() or (tensor.is_contiguous() and weight.is_contiguous())
    return same_order and tensor.shape == weight.shape and tensor.device == weight.device


def _gradient(parameter: Tensor, weight: Tensor) -> Tensor:
    grad = parameter.grad
    assert grad is not None
    if grad.layout != torch.strided:
        raise ValueError("MasterAdamW needs dense gradients. Build embeddings with sparse=False, or use SparseAdam.")
    if isinstance(grad, DTensor) and isinstance(parameter, DTensor) and grad.placements != parameter.placements:
        # Tensor parallelism leaves partial sums on replicated weights.
        grad = grad.redistribute(placements=parameter.placements)
    grad = local(grad)
    dtype = grad.dtype if grad.dtype == weight.dtype else torch.float32
    if grad.dtype == dtype and _matches(grad, weight):
        return grad
    return torch.empty_like(weight, dtype=dtype).copy_(grad)


def _state(parameter: Tensor, weight: Tensor, state: dict[str, Any], name: str, dtype: torch.dtype) -> Tensor:
    """One state tensor, laid out in memory as the weight is."""
    held = local(state[name]) if name in state else None
    if held is not None and held.dtype == dtype and _matches(held, weight):
        return held
    fresh = empty_state(weight, dtype)
    if held is not None:
        same_kind = held.is_floating_point() == dtype.is_floating_point
        if held.shape != weight.shape or not same_kind or not holds_exactly(dtype, held.dtype):
            raise ValueError(
                f"The {name} of a parameter is {dtype_name(held.dtype)} {tuple(held.shape)}, but the parameter and "
                f"its group now need {dtype_name(dtype)} {tuple(weight.shape)}. Build a new optimizer after "
                "changing a parameter's shape or dtype, or a group's dtypes."
            )
        fresh.copy_(held)
    elif name == MASTER and dtype == torch.float32:
        fresh.copy_(weight)
    else:
        fresh.zero_()
    state[name] = like(parameter, fresh)
    return local(state[name])


def _step(weight: Tensor, state: dict[str, Any]) -> Tensor:
    """The count lives beside the weight, so that a skip decided on the device needs no host sync."""
    step = state.get("step", 0)
    if not isinstance(step, Tensor) or step.dtype != torch.float32 or step.device != weight.device:
        step = state["step"] = torch.full((), float(step), dtype=torch.float32, device=weight.device)
    return step


def _offset(parameter: Tensor) -> int:
    """Where this rank's shard starts in the flattened parameter. See Note [Rounding noise]."""
    if not isinstance(parameter, DTensor):
        return 0
    if parameter not in _offsets:
        corner = [own.start for own in own_slices(parameter)]
        _offsets[parameter] = sum(index * stride for index, stride in zip(corner, parameter.stride(), strict=True))
    return _offsets[parameter]
