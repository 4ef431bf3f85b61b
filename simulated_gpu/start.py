"""What `import torch` calls, through the entry point that `run` writes."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from simulated_gpu import driver


def start() -> None:
    # A graph from this cache would not pass through `compiled`.
    os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"
    # The driver does not answer for cuDNN, so torch takes its own kernels.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.library.register_kernel = partial(_unless_bitsandbytes, torch.library.register_kernel)
    torch.cuda._lazy_call(_give_values)


def _unless_bitsandbytes(register: Callable[..., Any], op: Any, device_types: Any, *args: Any, **kwargs: Any) -> Any:
    """It launches its CUDA kernels itself. Without them it takes those that it has written in torch's operators."""
    if str(op).startswith("bitsandbytes::") and device_types == "cuda":
        return lambda function: function
    return register(op, device_types, *args, **kwargs)


def _give_values() -> None:
    from simulated_gpu import compiled, operators, triton_kernels

    operators.install()
    triton_kernels.install()
    compiled.install()
    abort = torch.distributed.ProcessGroup.abort

    def unblock_and_abort(group: Any) -> None:
        driver().abort_communicators()
        abort(group)

    torch.distributed.ProcessGroup.abort = unblock_and_abort
