"""Compiles our Triton kernels as our own launch code specialises them, and judges the machine code. It needs no GPU.

python -m tests.triton_ahead 80 90 100
"""

import re
import subprocess
import sys
import tempfile
from collections import Counter
from itertools import product
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from lightning_mixedprec.loss import cross_entropy, triton_score
from lightning_mixedprec.optim.kernels import cuda
from lightning_mixedprec.optim.kernels.batch import Batch, Rule, Slot

F32, F16, BF16, I16 = torch.float32, torch.float16, torch.bfloat16, torch.int16
# Of the weight, its gradient, both moments and the master.
LAYOUTS = [
    (F32, F32, F32, F32, None),
    (BF16, BF16, F32, F32, I16),
    (BF16, F32, BF16, BF16, F32),
    (F16, F16, F32, F32, F32),
    (BF16, BF16, BF16, BF16, None),
]
# Llama 3, Gemma with its cap, GPT-2, Llama 2 with added tokens, Qwen, Llama 2.
HEADS = [
    (BF16, 128256, None),
    (BF16, 262144, 30.0),
    (BF16, 50257, None),
    (BF16, 32008, None),
    (F32, 151936, None),
    (F16, 32000, None),
]
MOST_SPILLED = 32  # bytes a thread


def compile_only(architecture):
    """From now on a launch only compiles. Returns the list to which it adds the result."""
    target, kernels, run = GPUTarget("cuda", architecture, 32), [], JITFunction.__dict__.get("_run", JITFunction.run)
    # Triton keeps compiled kernels by device, so each architecture plays one.
    driver = {"get_current_target": lambda: target, "get_current_device": lambda: architecture}
    triton.runtime.driver.set_active(SimpleNamespace(**driver, get_current_stream=int))
    JITFunction._run = run
    JITFunction.run = lambda self, *args, warmup, **options: kernels.append(run(self, *args, warmup=True, **options))
    return kernels


def machine_code(kernel):
    """The bytes that a thread spills, and how many loads and stores it has of each width."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        code = subprocess.check_output(
            [triton.knobs.nvidia.nvdisasm.path, file.name], text=True, stderr=subprocess.PIPE
        )
    accesses = Counter()
    for kind, modifiers in re.findall(r"\b(LDG|STG)(\.\S+)", code):
        width = re.search(r"\.[US]?(8|16|64|128|256)(\.|$)", modifiers)
        accesses[kind, int(width[1]) if width else 32] += 1
    return int(re.search(r"STACK:(\d+)", usage)[1]), accesses


def vector_bytes(accesses, kind):
    return sum(count * bits // 8 for (its, bits), count in accesses.items() if its == kind and bits >= 128)


def update_faults(kernels, dtypes, offset):
    """A tensor's last block, and a tensor that is not aligned, are scalar by design."""
    batch = Batch(torch.device("cpu"), addressable=True)
    batch.add(Slot(*(dtype and torch.zeros(9, dtype=dtype)[offset:] for dtype in dtypes), torch.zeros(()), 0, 0))
    flag = torch.ones(()) if offset else None
    cuda.update(batch, Rule(1e-3, 0.9, 0.99, 1e-8, 1.0, 0.1 * offset, 1.0, True, flag, flag))
    (prepare_spills, _), (spilled, accesses) = map(machine_code, kernels[-2:])
    if max(prepare_spills, spilled) > MOST_SPILLED:
        yield f"spills {max(prepare_spills, spilled)} bytes"
    elements = cuda.BLOCK // (32 * kernels[-1].metadata.num_warps)
    read = elements * sum(dtype.itemsize for dtype in dtypes if dtype)
    for kind, needed in (("LDG", read), ("STG", read - elements * dtypes[1].itemsize)):
        if not offset and vector_bytes(accesses, kind) < needed:
            yield f"has scalar {kind} in its main path: {dict(accesses)}"


def loss_faults(kernels, dtype, classes, cap, padded=cross_entropy.padded_classes):
    logits, squash = torch.zeros(8, padded(classes), dtype=dtype), cross_entropy.Squash(1.0, cap)
    for lift in (None, 1.0):
        triton_score.score(logits, classes, torch.zeros(8, dtype=torch.int64), torch.zeros(8), squash, lift)
        spilled, accesses = machine_code(kernels[-1])
        if spilled > MOST_SPILLED:
            yield f"spills {spilled} bytes"
        scalar = Counter(kind for (kind, bits) in accesses.elements() if bits < 128)
        if scalar["LDG"] > 2 or scalar["STG"] > 1:  # the label and its logit; the loss
            yield f"has scalar accesses in its main loop: {dict(accesses)}"


def main(*architectures):
    failed = False
    for architecture in map(int, architectures):
        kernels = compile_only(architecture)
        forms = [(update_faults, form) for form in product(LAYOUTS, (0, 1))] + [(loss_faults, form) for form in HEADS]
        faults = [f"{judge.__name__}{form}: {fault}" for judge, form in forms for fault in judge(kernels, *form)]
        print(
            *faults,
            f"Triton {triton.__version__}, sm_{architecture}: {len(kernels)} launches, {len(faults)} faults",
            sep="\n",
        )
        failed |= bool(faults)
    sys.exit(failed)


if __name__ == "__main__":
    main(*sys.argv[1:] or [90])
