"""Private torch APIs that the optimizer layer needs."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from types import MethodType
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from lightning_mixedprec.compat.patch import Patch

_STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")


def reads_grad_scale(optimizer: Optimizer) -> bool:
    """Whether `step` divides gradients by the optimizer's `grad_scale` attribute."""
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def reading_grad_scale(optimizer: Optimizer) -> Patch:
    """For one that has been made fused after its constructor."""
    return Patch(optimizer, "_step_supports_amp_scaling", True)


def step_hooks(optimizer: Optimizer) -> list[Any]:
    """Those that run before or after this optimizer's step."""
    own = [getattr(optimizer, name, {}) for name in _STEP_HOOKS]  # a wrapper may never have run torch's constructor
    return [
        hook for hooks in (*own, _global_optimizer_pre_hooks, _global_optimizer_post_hooks) for hook in hooks.values()
    ]


def has_wrapped_step(optimizer: Optimizer) -> bool:
    """Whether anything but a scheduler, which only notes the call, has replaced `step` on the instance."""
    step = vars(optimizer).get("step")
    if step is None:
        return False
    return not (hasattr(step, "_wrapped_by_lr_sched") and getattr(step, "__wrapped__", None) is type(optimizer).step)


def kernel_device(optimizer: Optimizer) -> torch.device | None:
    """Where a descendant of Apex's optimizers, such as Transformer Engine's or DeepSpeed's, runs its kernels."""
    flag = getattr(optimizer, "_dummy_overflow_buf", None)
    return None if flag is None else flag.device


def casting_state_on_load() -> AbstractContextManager[Any]:
    """Keep `load_state_dict` as it is up to torch 2.15. From 2.16 it warns of casts that we undo, or can omit them."""
    return getattr(torch.optim, "preserve_state_dtype_on_load", nullcontext)(False)


def step_with_hooks_outside(optimizer: Optimizer, step: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Run the optimizer's step hooks around `step`, and not inside the optimizer's own method that it calls."""
    if not all(name in vars(optimizer) for name in _STEP_HOOKS):  # a wrapper that never ran torch's constructor
        return step(*args, **kwargs)
    before, after = (list(vars(optimizer)[name].values()) for name in _STEP_HOOKS)
    args = (optimizer, *args)
    for hook in before:
        args, kwargs = hook(optimizer, args, kwargs) or (args, kwargs)
    with Patch(optimizer, _STEP_HOOKS[0], OrderedDict()), Patch(optimizer, _STEP_HOOKS[1], OrderedDict()):
        result = step(*args[1:], **kwargs)
    for hook in after:
        hook(optimizer, args, kwargs)
    return result


def replace_step(optimizer: Optimizer, step: Callable[..., Any]) -> None:
    """Where at most a scheduler has wrapped it. Schedulers look for the mark, and for the note of a call."""

    def noted(_: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        vars(optimizer)["_opt_called"] = True
        return step(*args, **kwargs)

    vars(noted).update(_wrapped_by_lr_sched=True, __wrapped__=type(optimizer).step)
    Patch(optimizer, "step", MethodType(noted, optimizer))


def taking_foreach_on_cpu() -> Patch:
    """Torch's optimizers then step all weights at once there, as they do on a GPU."""
    return Patch(import_module("torch.optim.optimizer"), "_get_foreach_kernels_supported_devices", lambda: ["cpu"])
