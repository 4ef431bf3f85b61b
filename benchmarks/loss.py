"""A language model's head and loss, forward and backward: `linear_cross_entropy` beside the other ways.

    python benchmarks/loss.py

Torch's own needs release 2.13, and Liger's a GPU and `pip install liger-kernel`.
"""

import argparse
import statistics
import time
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from machine import Memory, describe, hardware, table

from lightning_mixedprec import linear_cross_entropy


def unfused(hidden, weight, labels):
    return F.cross_entropy(F.linear(hidden, weight).float(), labels)


def torchs(hidden, weight, labels):
    return F.linear_cross_entropy(hidden, weight, labels, options=torch.nn.LinearCrossEntropyOptions())


def contenders(device):
    found = {"unfused": unfused, "ours": linear_cross_entropy}
    if hasattr(F, "linear_cross_entropy"):
        found["torch's, in chunks"] = torchs
    if device.type == "cuda":
        found["unfused, compiled"] = torch.compile(unfused)
    if device.type == "cuda" and find_spec("liger_kernel"):
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        found["Liger"] = liger_fused_linear_cross_entropy
    return found


def main():
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", type=torch.device, default="cuda" if on_gpu else "cpu")
    parser.add_argument("--tokens", type=int, default=8192 if on_gpu else 1024)
    parser.add_argument("--width", type=int, default=2048 if on_gpu else 128)
    parser.add_argument("--classes", type=int, default=128256 if on_gpu else 16000)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    device, memory = options.device, Memory(options.device)
    like = {"device": device, "dtype": torch.bfloat16 if device.type == "cuda" else torch.float32}
    hidden = torch.randn(options.tokens, options.width, **like).requires_grad_()
    weight = torch.randn(options.classes, options.width, **like).div_(options.width**0.5).requires_grad_()
    labels = torch.randint(options.classes, (options.tokens,), device=device)
    exact = weight.detach().float().requires_grad_()
    (expected,) = torch.autograd.grad(unfused(hidden.float(), exact, labels), exact)

    def run(function):
        began = time.perf_counter()
        _, gradient = torch.autograd.grad(function(hidden, weight, labels), (hidden, weight))
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - began, gradient

    functions, rows = contenders(device), {}
    for name, function in functions.items():
        error = (run(function)[1] - expected).norm() / expected.norm()
        before = memory.restart()
        run(function)
        rows[name] = {"peak, GB": f"{(memory.peak() - before) / 1e9:.2f}", "error of the gradient": f"{error:.1e}"}
    rounds = [{name: run(function)[0] for name, function in functions.items()} for _ in range(options.rounds)]
    times = {name: statistics.median(times[name] for times in rounds) for name in functions}
    print(f"{options.tokens} tokens, width {options.width}, {options.classes} classes. {describe(hardware())}\n")
    print(
        table(
            [
                {"": n, "ms": f"{1000 * t:.1f}", "to ours": f"{t / times['ours']:.2f}", **rows[n]}
                for n, t in times.items()
            ]
        )
    )


if __name__ == "__main__":
    main()
