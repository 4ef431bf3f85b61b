"""Time one optimizer step on a language model's tensor shapes, beside torch's fused fp32 AdamW.

    python benchmarks/optimizer.py --threads 1 2

Each timing of a contender comes right after one of torch's, and the table gives the median and range of those ratios.
On a GPU it also gives the host's part of a step and the kernels' own time.
"""

import argparse
import gc
import importlib.util
import statistics
import time
from functools import partial

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

from lightning_mixedprec.optim import MasterAdamW
from lightning_mixedprec.optim.kernels.pages import empty_state
from lightning_mixedprec.optim.stepping import step_with_factor

BF16, FP32 = torch.bfloat16, torch.float32
BF16_MOMENTS = {"exp_avg_dtype": BF16, "exp_avg_sq_dtype": BF16}
CLOCKS = {"wall": time.perf_counter, "thread": time.thread_time}


def optimi_adamw(parameters):
    import optimi

    return optimi.AdamW(parameters, lr=1e-3, kahan_sum=True)


def torchao_adamw(parameters):
    from torchao.optim import _AdamW

    return _AdamW(parameters, bf16_stochastic_round=True)


def transformer_engine_adam(parameters):
    from lightning_mixedprec.optim import transformer_engine_adam

    return transformer_engine_adam(parameters)


# Key: label, storage dtype, constructor, the bytes a parameter that one pass must move, the package needed.
CONTENDERS = {
    "a": ("MasterAdamW", BF16, partial(MasterAdamW, fused=True), 26, "torch"),
    "a-bf16": ("MasterAdamW, bf16 moments", BF16, partial(MasterAdamW, fused=True, **BF16_MOMENTS), 18, "torch"),
    "stochastic": (
        "MasterAdamW, no master, bf16 moments",
        BF16,
        partial(MasterAdamW, fused=True, master_weights=False, **BF16_MOMENTS),
        14,
        "torch",
    ),
    "b": ("MasterAdamW, fp32 weights", FP32, partial(MasterAdamW, fused=True), 28, "torch"),
    "reference": ("MasterAdamW, fused=False", BF16, partial(MasterAdamW, fused=False), 26, "torch"),
    "optimi": ("optimi AdamW, Kahan summation", BF16, optimi_adamw, 18, "optimi"),
    "torchao": ("torchao AdamW, stochastic rounding", BF16, torchao_adamw, 14, "torchao"),
    "te": ("Transformer Engine FusedAdam", BF16, transformer_engine_adam, 26, "transformer_engine"),
}
FUSED = ["a", "a-bf16", "stochastic", "b"]


def gpt2_shapes(width, layers):
    norm = [(width,), (width,)]
    block = [*norm, *norm]
    for rows, columns in ((1, 3), (1, 1), (1, 4), (4, 1)):
        block += [(rows * width, columns * width), (columns * width,)]
    return [(50257, width), (1024, width), *block * layers, *norm]


def llama_shapes():
    attention = [(2048, 2048), (512, 2048), (512, 2048), (2048, 2048)]
    block = [*attention, (8192, 2048), (8192, 2048), (2048, 8192), (2048,), (2048,)]
    return [(128256, 2048), *block * 16, (2048,)]


MODELS = {
    "distilgpt2": gpt2_shapes(768, 6),
    "gpt2": gpt2_shapes(768, 12),
    "gpt2-large": gpt2_shapes(1280, 36),
    "llama-1b": llama_shapes(),
}


def parameters_with_gradients(shapes, dtype, device):
    noise = torch.randn(max(torch.Size(shape).numel() for shape in shapes), device=device)
    parameters = []
    for shape in shapes:
        values = noise[: torch.Size(shape).numel()].view(shape)
        parameters.append(nn.Parameter(values.to(dtype, copy=True).mul_(0.02)))
        parameters[-1].grad = values.to(dtype, copy=True).mul_(1e-3)
    return parameters


def seconds(function, device, clock):
    """Until the device has finished, and until the call has returned."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = clock()
    function()
    returned = clock()
    wait()
    return clock() - start, returned - start


def kernel_seconds(function):
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        function()
        torch.cuda.synchronize()
    kernels = [event for event in trace.events() if event.device_type.name == "CUDA" and "Optimizer" not in event.name]
    return sum(event.device_time for event in kernels) / 1e6


def held_bytes(optimizer):
    """Weights, gradients and state, for each parameter."""
    parameters = optimizer.param_groups[0]["params"]
    tensors = [t for p in parameters for t in (p, p.grad, *optimizer.state[p].values()) if torch.is_tensor(t)]
    return sum(tensor.nbytes for tensor in tensors) / sum(p.numel() for p in parameters)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=MODELS, help="by default gpt2 on a CPU, and llama-1b on a GPU")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, nargs="+", default=[torch.get_num_threads()])
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, help="by default all, or on a GPU our fused ones")
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="thread: for one thread of a busy machine")
    parser.add_argument("--factor", type=float, default=1.0, help="a clip factor that every step has to apply")
    arguments = parser.parse_args()
    device, on_gpu, clock = arguments.device, arguments.device == "cuda", CLOCKS[arguments.clock]
    if arguments.clock == "thread" and (on_gpu or arguments.threads != [1]):
        parser.error("--clock thread needs --device cpu --threads 1")
    model = arguments.model or ("llama-1b" if on_gpu else "gpt2")
    shapes = MODELS[model]
    count = sum(torch.Size(shape).numel() for shape in shapes)
    hardware = torch.cuda.get_device_name() if device == "cuda" else torch.backends.cpu.get_cpu_capability()
    print(f"{model}: {count:,} parameters in {len(shapes)} tensors; {hardware}; torch {torch.__version__}")

    baseline = torch.optim.AdamW(parameters_with_gradients(shapes, FP32, device), fused=True)
    # Bandwidth is the better of two in-place operations on 256 MiB arrays, counting bytes read and written.
    streams = [empty_state(torch.empty(2**26, device=device), FP32).zero_() for _ in range(3)]
    probes = {partial(streams[0].mul_, -1): 2, partial(streams[0].addcmul_, *streams[1:]): 4}

    def bandwidth():
        return max(arrays * streams[0].nbytes / seconds(probe, device, clock)[0] for probe, arrays in probes.items())

    def row(label, optimizer, moved):
        def step(which):
            # Alternating keeps gradients that are scaled in place from decaying into subnormals.
            return seconds(lambda: step_with_factor(which, arguments.factor ** (-1) ** len(times)), device, clock)

        times = []
        step(baseline), step(optimizer)
        while len(times) < arguments.repeats:
            times.append((bandwidth(), step(baseline), step(optimizer)))
        ratios = [ours[0] / theirs[0] for _, theirs, ours in times]
        peak, ours = statistics.median(t[0] for t in times), [t[2][0] for t in times]
        parts = ""
        if on_gpu:
            host = statistics.median(t[2][1] for t in times)
            parts = f" {1e3 * host:.2f} | {1e3 * kernel_seconds(lambda: step(optimizer)):.2f} |"
        print(
            f"| {label} | {held_bytes(optimizer):.1f} | {1e3 * statistics.median(ours):.1f} "
            f"| {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) "
            f"| {moved * count / statistics.median(ours) / peak:.0%} of {peak / 1e9:.0f} GB/s |{parts}",
            flush=True,
        )

    for threads in arguments.threads:
        torch.set_num_threads(threads)
        print(f"\n{threads} thread{'s' * (threads > 1)}\n")
        columns = ["Optimizer", "Bytes held", "ms", "Time against torch", "Share of bandwidth"]
        columns += ["Host, ms", "Kernels, ms"] if on_gpu else []
        print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
        row("torch AdamW(fused=True), fp32", baseline, 28)
        for key in arguments.only or (FUSED if on_gpu else CONTENDERS):
            label, dtype, make, moved, package = CONTENDERS[key]
            if importlib.util.find_spec(package) is None:
                print(f"| {label} | | not installed | | |")
                continue
            row(label, make(parameters_with_gradients(shapes, dtype, device)), moved)
            gc.collect()


if __name__ == "__main__":
    main()
