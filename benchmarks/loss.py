"""A language model's head and loss, forward and backward: `linear_cross_entropy` beside the other ways.

    python benchmarks/loss.py

Torch's own needs release 2.13. Liger and Cut Cross-Entropy need a GPU, and
`pip install liger-kernel cut-cross-entropy`.
At its own sizes on a CPU, the command fails if a target is missed.
"""

import argparse
import statistics
import sys
import time
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from machine import Memory, describe, hardware, keep_freed_memory, table, verdict

from lightning_mixedprec import linear_cross_entropy
from lightning_mixedprec.core.dtypes import cpu_multiplies_bf16
from lightning_mixedprec.loss.host_labels import KeepingLabels

PEER = "unfused, compiled"
# For each share of ignored labels, the most of the peer's time that ours may take on a CPU.
TARGETS = {0.0: 0.90, 0.75: 0.35}


def unfused(hidden, weight, labels):
    return F.cross_entropy(F.linear(hidden, weight).float(), labels)


def torchs(hidden, weight, labels):
    return F.linear_cross_entropy(hidden, weight, labels, options=torch.nn.LinearCrossEntropyOptions())


def contenders(device):
    found = {"unfused": unfused, PEER: torch.compile(unfused), "ours": linear_cross_entropy}
    if hasattr(F, "linear_cross_entropy"):
        found["torch's, in chunks"] = torchs
    if device.type == "cuda" and find_spec("cut_cross_entropy"):
        from cut_cross_entropy import linear_cross_entropy as cut

        found["Cut Cross-Entropy"] = cut
    if device.type == "cuda" and find_spec("liger_kernel"):
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        found["Liger"] = liger_fused_linear_cross_entropy
    return found


def parse():
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", type=torch.device, default="cuda" if on_gpu else "cpu")
    parser.add_argument("--tokens", type=int, default=8192 if on_gpu else 1024)
    parser.add_argument("--width", type=int, default=2048 if on_gpu else 512)
    parser.add_argument("--classes", type=int, default=128256 if on_gpu else 32000)
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    own_sizes = all(getattr(options, name) == parser.get_default(name) for name in ("tokens", "width", "classes"))
    return options, own_sizes and options.device.type == "cpu"


def main():
    options, is_judged = parse()
    device, memory = options.device, Memory(options.device)
    dtype = torch.bfloat16 if device.type == "cuda" or cpu_multiplies_bf16() else torch.float32
    like = {"device": device, "dtype": dtype}
    hidden = torch.randn(options.tokens, options.width, **like).requires_grad_()
    weight = torch.randn(options.classes, options.width, **like).div_(options.width**0.5).requires_grad_()
    labels = {}
    for share in TARGETS:
        drawn = torch.randint(options.classes, (options.tokens,))
        drawn[torch.randperm(options.tokens)[: int(share * options.tokens)]] = -100
        with KeepingLabels():  # as the strategy moves a batch
            labels[share] = drawn.to(device)

    def run(function, share):
        began = time.perf_counter()
        _, gradient = torch.autograd.grad(function(hidden, weight, labels[share]), (hidden, weight))
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - began, gradient

    functions, rows, missed = contenders(device), {}, False
    for share in TARGETS:
        exact = weight.detach().float().requires_grad_()
        (expected,) = torch.autograd.grad(unfused(hidden.float(), exact, labels[share]), exact)
        for name, function in functions.items():
            error = (run(function, share)[1] - expected).norm() / expected.norm()
            before = memory.restart()
            run(function, share)
            peak = (memory.peak() - before) / 1e9
            rows[share, name] = {"peak, GB": f"{peak:.2f}", "error of the gradient": f"{error:.1e}"}
    keep_freed_memory()
    print(f"{options.tokens} tokens, width {options.width}, {options.classes} classes, {dtype}. {describe(hardware())}")
    for share, limit in TARGETS.items():
        rounds = [{name: run(f, share)[0] for name, f in functions.items()} for _ in range(options.rounds)]
        times = {name: statistics.median(times[name] for times in rounds) for name in functions}
        said = {n: verdict(t / times[PEER], limit if is_judged and n == "ours" else None) for n, t in times.items()}
        print(f"\n{share:.0%} of the labels ignored\n")
        print(
            table(
                [{"": n, "ms": f"{1000 * t:.0f}", "to compiled": said[n], **rows[share, n]} for n, t in times.items()]
            )
        )
        missed |= said["ours"].endswith("MISSED")
    sys.exit("A target was missed." if missed else 0)


if __name__ == "__main__":
    main()
