"""Transformer Engine's real `FusedAdam` class over stand-ins for its CUDA kernels.

This exercises its bookkeeping and ours, not its kernels. It needs only the Python part of the package:
`pip install --no-deps transformer-engine`.
"""

import importlib
import importlib.util
import sys
import types
from functools import cache
from pathlib import Path
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

SPEC = importlib.util.find_spec("transformer_engine")


def _adam(weight, grad, exp_avg, exp_avg_sq, lr, beta1, beta2, eps, step, decoupled, corrected, decay):
    grad = grad.float() if decoupled else grad.float() + decay * weight
    m = beta1 * exp_avg.float() + (1 - beta1) * grad
    v = beta2 * exp_avg_sq.float() + (1 - beta2) * grad * grad
    exp_avg.copy_(m)
    exp_avg_sq.copy_(v)
    if corrected:
        m, v = m / (1 - beta1**step), v / (1 - beta2**step)
    return weight - lr * (m / (v.sqrt() + eps) + decoupled * decay * weight)


@torch.no_grad()
def _multi_tensor_adam(_chunk, _flag, lists, *settings):
    for grad, weight, exp_avg, exp_avg_sq, *master in zip(*lists, strict=True):
        new = _adam((master[0] if master else weight).float(), grad, exp_avg, exp_avg_sq, *settings)
        for target in (weight, *master):
            target.copy_(new)


@torch.no_grad()
def _multi_tensor_adam_param_remainder(_chunk, _flag, lists, *settings):
    for grad, weight, exp_avg, exp_avg_sq, remainder in zip(*lists, strict=True):
        # As in the real kernel, nothing stops this borrow under a zero weight.
        high = weight.view(torch.int16) - (remainder < 0).short()
        master = torch.stack([remainder, high], -1).view(torch.float32).squeeze(-1)
        low, high = _adam(master, grad, exp_avg, exp_avg_sq, *settings)[..., None].view(torch.int16).unbind(-1)
        remainder.copy_(low)
        weight.view(torch.int16).copy_(high + (low < 0).short())


def _module(name, **contents):
    module = types.ModuleType(name)
    vars(module).update(contents)
    return module


@cache
def _fused_adam():
    root, top = Path(SPEC.origin).parent, "transformer_engine.pytorch"
    unused = type("Unused", (), {"kFloat32": None})
    absent = ("multi_tensor_adam_fp8", "multi_tensor_adam_capturable", "multi_tensor_adam_capturable_master")
    modules = [
        _module(
            "transformer_engine_torch",
            multi_tensor_adam=_multi_tensor_adam,
            multi_tensor_adam_param_remainder=_multi_tensor_adam_param_remainder,
            DType=unused,
            **dict.fromkeys(absent),
        ),
        _module("transformer_engine", __path__=[]),
        _module(top, __path__=[]),
        _module(f"{top}.optimizers", __path__=[str(root / "pytorch" / "optimizers")]),
        _module(f"{top}.constants", DType=unused),
        _module(f"{top}.quantized_tensor", QuantizedTensor=unused),
        _module(f"{top}.tensor.float8_tensor", Float8Tensor=unused, Float8Quantizer=unused),
    ]
    importlib.import_module("torch.distributed._tensor")
    with mock.patch.dict(sys.modules, {module.__name__: module for module in modules}):
        # Where the library is whole it may have been imported already, over its real kernels.
        sys.modules.pop(f"{top}.optimizers.fused_adam", None)
        return importlib.import_module(f"{top}.optimizers.fused_adam").FusedAdam


class _InPlaceOfCuda(TorchFunctionMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if kwargs.get("device") == "cuda":
            kwargs["device"] = self.device
        return function(*args, **kwargs)


def fused_adam(params, kernels_on="cpu", **settings):
    """With `kernels_on="meta"`, host memory is as foreign to it as it is to the real one."""
    kind = _fused_adam()
    with _InPlaceOfCuda(kernels_on):
        return kind(params, **{"master_weights": True, "store_param_remainders": True, **settings})
