"""The little of Transformer Engine that we call, for a CPU. It plays a GPU that has plain FP8 and no block scaling.

As in the library, a layer joins one global list at its first call, and the list's maxima are all-reduced as one tensor
when an outermost `autocast` ends and in the backward pass of the first layer that ran. Only a GPU checks the library.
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
STATE = SimpleNamespace(recipe=None, depth=0, first=False, listed=[], frozen=False)


class Float8CurrentScaling:
    def delayed(self):
        return isinstance(self, DelayedScaling)

    def mxfp8(self):
        return isinstance(self, MXFP8BlockScaling)

    def float8_block_scaling(self):
        return isinstance(self, Float8BlockScaling)

    def nvfp4(self):
        return False


class DelayedScaling(Float8CurrentScaling):
    pass


class MXFP8BlockScaling(Float8CurrentScaling):
    pass


class Float8BlockScaling(Float8CurrentScaling):
    pass


class FP8GlobalStateManager:
    @staticmethod
    def add_fp8_tensors_to_global_buffer(meta):
        if not meta.get("listed"):
            meta["listed"] = True
            STATE.listed.append(meta)

    @staticmethod
    def is_first_fp8_module():
        first, STATE.first = STATE.first, False
        return first

    @staticmethod
    def reduce_and_update_fp8_tensors(forward):
        states = [meta["scaling_fwd" if forward else "scaling_bwd"] for meta in STATE.listed]
        if not states:
            return
        dist.all_reduce(maxima := torch.stack([state.amax_history[0] for state in states]), dist.ReduceOp.MAX)
        for state, newest in zip(states, maxima, strict=True):
            if newest.any():
                state.amax_history[0] = newest
                state.scale.copy_(LARGEST / state.amax_history.amax(0).clamp(min=1e-6))
                state.amax_history.copy_(state.amax_history.roll(-1, 0))[0].zero_()


@contextmanager
def autocast(enabled, recipe):
    assert not (enabled and (recipe.mxfp8() or recipe.float8_block_scaling()))
    outer = STATE.recipe, STATE.depth, STATE.first
    STATE.recipe, STATE.first = recipe if enabled else None, STATE.first or STATE.depth == 0
    STATE.depth += 1
    try:
        yield
    finally:
        STATE.recipe, STATE.depth, STATE.first = outer
        if enabled and STATE.depth == 0 and torch.is_grad_enabled():
            FP8GlobalStateManager.reduce_and_update_fp8_tensors(forward=True)


def checkpoint(function, *args, use_reentrant, **options):
    recipe, scales = STATE.recipe, []

    def run(*args):
        outer = STATE.frozen
        STATE.frozen = scales
        try:
            with autocast(True, recipe):
                return function(*args)
        finally:
            STATE.frozen = outer

    return torch_checkpoint(run, *args, use_reentrant=use_reentrant, **options)


class Linear(nn.Linear):
    def __init__(self, in_features, out_features, bias=True, device="cpu"):
        super().__init__(in_features, out_features, bias, device)
        self.fp8_meta = {}

    @property
    def is_fsdp2(self):
        return getattr(self, "_is_fsdp2", False)

    def init_fp8_metadata(self, num_gemms=1):
        self.init_fp8_meta_tensors(STATE.recipe)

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
        output = F.linear(_rounded(x, scale[0]), _rounded(self.weight, scale[1]), self.bias)
        if STATE.recipe.delayed() and output.requires_grad:
            first = FP8GlobalStateManager.is_first_fp8_module()
            output.register_hook(lambda gradient: self._note_gradient(gradient, first))
        return output

    def _delayed_scale(self, amax):
        first_run = dict(STATE.frozen or ())
        if self in first_run:
            return first_run[self]
        self.init_fp8_metadata()
        FP8GlobalStateManager.add_fp8_tensors_to_global_buffer(self.fp8_meta)
        state = self.fp8_meta["scaling_fwd"]
        if STATE.frozen is not False:
            STATE.frozen.append((self, state.scale.clone()))
        state.amax_history[0, :2].clamp_(min=amax)
        return state.scale.clone()

    def _note_gradient(self, gradient, first):
        self.fp8_meta["scaling_bwd"].amax_history[0, 0].clamp_(min=gradient.abs().max().float())
        if first:
            FP8GlobalStateManager.reduce_and_update_fp8_tensors(forward=False)


def _rounded(value, scale):
    rounded = (value.detach().float() * scale).clamp(-LARGEST, LARGEST).to(torch.float8_e4m3fn).float() / scale
    return value + (rounded - value.detach()).to(value.dtype)


def is_fp8_available(return_reason):
    return True, ""


def is_mxfp8_available(return_reason):
    return False, "This device is too old."


is_fp8_block_scaling_available = is_mxfp8_available


@contextmanager
def installed():
    parts = ("", ".pytorch", ".pytorch.quantization", ".common.recipe")
    names = [f"transformer_engine{part}" for part in parts]
    sys.modules.update(dict.fromkeys(names, sys.modules[__name__]))
    try:
        yield
    finally:
        STATE.listed.clear()
        for name in names:
            del sys.modules[name]
