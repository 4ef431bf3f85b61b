"""Torch's fused kernels for its Adam, AdamW and SGD, where the user has chosen neither `fused` nor `foreach`.

They take the clipping factor and the skip flag on the device, and a fraction of the host's time. The choice is made
for one step at a time, so that the optimizer's settings and checkpoints stay as the user made them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_mixedprec.compat.modules import without_torch_function
from lightning_mixedprec.compat.optim import has_wrapped_step, reading_grad_scale, step_hooks


@contextmanager
def fused_by_default(optimizer: Optimizer) -> Iterator[None]:
    """Surrounds a step whose gradients are in place."""
    with without_torch_function():
        groups = optimizer.param_groups if _can_fuse(optimizer) else []
        stepped = [p for group in groups for p in group["params"] if p.grad is not None]
        for state, device in [(optimizer.state.get(p, {}), p.device) for p in stepped]:
            if isinstance(step := state.get("step"), Tensor) and (step.device != device or step.dtype != torch.float32):
                state["step"] = step.to(device, torch.float32, non_blocking=step.is_cpu)
    if not groups:
        yield
        return
    for group in groups:
        group["fused"] = True
    try:
        with reading_grad_scale(optimizer):
            yield
    finally:
        for group in groups:
            group["fused"] = None
    # The fused kernels do not, and a graph that has saved the old weights must notice.
    torch.autograd.graph.increment_version(stepped)


def _can_fuse(optimizer: Optimizer) -> bool:
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD):
        return False
    for group in optimizer.param_groups:
        chosen = group.get("fused") is not None or group.get("foreach") is not None
        on_device = [value for value in (*group.values(), *group.get("betas", ())) if isinstance(value, Tensor)]
        if chosen or on_device or group.get("differentiable") or group.get("capturable"):
            return False
        if not _fits_kernel(optimizer, group):
            return False
    # A hook of the user's would see gradients that the kernel has yet to unscale and clip.
    homes = [str(getattr(hook, "__module__", "")).partition(".")[0] for hook in step_hooks(optimizer)]
    return not has_wrapped_step(optimizer) and set(homes) <= {"lightning_mixedprec"}


def _fits_kernel(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """The kernels read a weight, its gradient and its state as flat fp32 memory."""
    if len(set(map(id, group["params"]))) < len(group["params"]):  # torch would step it twice in turn
        return False
    for parameter in group["params"]:
        if not parameter.requires_grad and parameter.grad is None:
            continue
        state, spec = optimizer.state.get(parameter, {}), getattr(parameter, "_spec", None)
        # Fused SGD starts all buffers at once, or none.
        if type(parameter) is DTensor or (group.get("momentum") and state.get("momentum_buffer") is None):
            return False
        for name, tensor in (("", parameter), ("", parameter.grad), *state.items()):
            if tensor is None or name == "step":
                continue
            part = getattr(tensor, "_local_tensor", tensor)
            if type(part) not in (Tensor, nn.Parameter) or part.layout != torch.strided or part.dtype != torch.float32:
                return False
            if not (part.is_cpu or part.is_cuda) or not part.is_contiguous():
                return False
            if (own := getattr(tensor, "_spec", None)) is not spec and not (
                own and spec and own.placements == spec.placements
            ):
                return False
    return True
