"""What `import torch` calls, through the entry point that `run` writes."""

import os

import torch


def start() -> None:
    # A graph from this cache would not pass through `compiled`.
    os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"
    # The driver does not answer for cuDNN, so torch takes its own kernels.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.cuda._lazy_call(_give_values)


def _give_values() -> None:
    from simulated_gpu import compiled, operators, triton_kernels

    operators.install()
    triton_kernels.install()
    compiled.install()
