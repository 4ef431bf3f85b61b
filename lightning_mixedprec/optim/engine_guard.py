"""What Transformer Engine's optimizers take on trust: that weights are on a GPU, and that nobody else edits them."""

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_mixedprec.compat.optim import kernel_device
from lightning_mixedprec.compat.versions import require
from lightning_mixedprec.core.dtensors import local
from lightning_mixedprec.optim.families import Family, family_of, master_dtype, parameters_of
from lightning_mixedprec.optim.formats import MASTER, join


def guard_engine(optimizer: Optimizer) -> None:
    """Make each later step of a Transformer Engine optimizer safe. Others are left alone, and so is a second call."""
    if family_of(optimizer) is not Family.TRANSFORMER_ENGINE or vars(optimizer).get("_mixedprec_guarded"):
        return
    require(optimizer, "_dummy_overflow_buf")
    if "betas" in optimizer.defaults:
        require(optimizer, "master_weights", "master_weight_dtype", "store_param_remainders", "adam_w_mode")
    optimizer.register_step_pre_hook(_before_step)
    vars(optimizer)["_mixedprec_guarded"] = True


def check_kernels_reach(optimizer: Optimizer) -> None:
    device = kernel_device(optimizer)
    if device is not None and device.type != "cpu" and any(p.is_cpu for p in parameters_of(optimizer)):
        raise ValueError(
            f"{type(optimizer).__name__} has kernels only for the GPU, but some of its weights are in host memory, "
            "as all shards are under cpu_offload. Use MasterAdamW, which updates them there, or leave cpu_offload out."
        )


@torch.no_grad()
def _before_step(optimizer: Optimizer, *unused: object) -> None:
    """See Note [Outside edits]. An edit through `.data` leaves no mark, so every weight is read."""
    check_kernels_reach(optimizer)
    for parameter in parameters_of(optimizer):
        stored = optimizer.state.get(parameter, {}).get(MASTER)
        if stored is None or master_dtype(optimizer, {}, parameter.dtype) is None:
            continue
        weight, stored = local(parameter), local(stored)
        if type(weight) not in (Tensor, nn.Parameter):  # quantized, so no 16-bit rounding of its master
            continue
        if stored.dtype == torch.int16:
            # The kernel would borrow from a zero weight's sign bit, which makes a NaN.
            stored.masked_fill_(weight == 0, 0)
        else:
            stored.copy_(join(weight, stored))
