"""The little of Transformer Engine that we call, with delayed scaling of the forward pass, for a CPU.

It checks when we enter the library's context and what we save of its state. Only a GPU checks the library itself.
"""

import sys
from contextlib import contextmanager
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint as torch_checkpoint

LARGEST = torch.finfo(torch.float8_e4m3fn).max
STATE = SimpleNamespace(recipe=None, depth=0, ran={}, frozen=False)


class Float8CurrentScaling:
    def delayed(self):
        return isinstance(self, DelayedScaling)

    def mxfp8(self):
        return False

    float8_block_scaling = mxfp8


class DelayedScaling(Float8CurrentScaling):
    pass


@contextmanager
def autocast(enabled, recipe):
    outer, STATE.recipe, STATE.depth = STATE.recipe, recipe if enabled else None, STATE.depth + 1
    try:
        yield
    finally:
        STATE.recipe, STATE.depth = outer, STATE.depth - 1
    if enabled and STATE.depth == 0 and torch.is_grad_enabled():
        while STATE.ran:
            _, state = STATE.ran.popitem()
            dist.all_reduce(state.amax_history[0], dist.ReduceOp.MAX)
            state.scale.copy_(LARGEST / state.amax_history.amax(0).clamp(min=1e-6))
            state.amax_history.copy_(state.amax_history.roll(-1, 0))[0].zero_()


def checkpoint(function, *args, use_reentrant):
    recipe, scales = STATE.recipe, []

    def run(*args):
        outer = STATE.frozen
        STATE.frozen = scales
        try:
            with autocast(True, recipe):
                return function(*args)
        finally:
            STATE.frozen = outer

    return torch_checkpoint(run, *args, use_reentrant=use_reentrant)


class Linear(nn.Linear):
    def __init__(self, in_features, out_features, bias=True, device="cpu"):
        super().__init__(in_features, out_features, bias, device)
        self.fp8_meta = {}

    def init_fp8_meta_tensors(self, recipe):
        for name, count in (("scaling_fwd", 3), ("scaling_bwd", 2)) if recipe.delayed() else ():
            self.fp8_meta.setdefault(
                name, SimpleNamespace(scale=torch.ones(count), amax_history=torch.zeros(16, count))
            )

    def forward(self, x):
        if STATE.recipe is None:
            return F.linear(x, self.weight, self.bias)
        assert x.shape[:-1].numel() % 16 == 0
        amax = torch.stack([x.detach().abs().max(), self.weight.detach().abs().max()]).float()
        scale = self._delayed_scale(amax) if STATE.recipe.delayed() else LARGEST / amax
        return F.linear(_rounded(x, scale[0]), _rounded(self.weight, scale[1]), self.bias)

    def _delayed_scale(self, amax):
        self.init_fp8_meta_tensors(STATE.recipe)
        state, first_run = self.fp8_meta["scaling_fwd"], dict(STATE.frozen or ())
        if self in first_run:
            return first_run[self]
        if STATE.frozen is not False:
            STATE.frozen.append((self, state.scale.clone()))
        STATE.ran[self], state.amax_history[0, :2] = state, amax
        return state.scale.clone()


def _rounded(value, scale):
    rounded = (value.detach().float() * scale).clamp(-LARGEST, LARGEST).to(torch.float8_e4m3fn).float() / scale
    return value + (rounded - value.detach()).to(value.dtype)


def is_fp8_available(return_reason):
    return True, ""


@contextmanager
def installed():
    names = ("transformer_engine", "transformer_engine.pytorch", "transformer_engine.common.recipe")
    sys.modules.update(dict.fromkeys(names, sys.modules[__name__]))
    try:
        yield
    finally:
        for name in names:
            del sys.modules[name]
