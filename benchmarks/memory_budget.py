"""`memory_budget` and `plan` against the CUDA allocator, at real sizes.

    python benchmarks/memory_budget.py                      # on an 80 GB GPU
    simulated_gpu/run python benchmarks/memory_budget.py    # with none

Each part runs in a process of its own, and the command fails if a target is missed. Nothing is timed.
"""

import argparse
import gc
import json
import os
import random
import subprocess
import sys
from contextlib import redirect_stdout
from io import StringIO
from types import SimpleNamespace

os.environ.setdefault("SIMULATED_GPU_LARGEST", str(2**11))

import lightning as L
import torch
import torch.distributed as dist
import torch.nn.functional as F
from llama import quiet_trainer
from machine import SIMULATED, be_quiet, describe, hardware, play_eight_ranks, verdict
from torch.utils.data import DataLoader

from lightning_mixedprec import FSDP2Strategy
from lightning_mixedprec.cli import main as command
from lightning_mixedprec.core.self_check import Sketch
from lightning_mixedprec.parallelize import fused_loss

HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 2**20}
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, **HEADS}
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, **HEADS}
EXPERTS = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_hidden_layers": 8,
    "head_dim": 128,
}
VIT_LARGE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
# A model, one rank's batch, the ranks, and a budget in GB under which some blocks are recomputed.
CASES = {
    "Llama 1.5 B": ("llama", (4, 4096), 1, 40),
    "Llama 8 B, one of 8 ranks": ("llama_8b", (1, 8192), 8, 60),
    "Qwen3 mixture of experts, one of 8 ranks": ("experts", (2, 4096), 8, 30),
    "ViT-L": ("vit", (256, 3, 224, 224), 1, 25),
    "DiT-XL": ("dit", (128, 4, 32, 32), 1, 30),
}
LONGEST = 500_000


class Task(L.LightningModule):
    def __init__(self, kind: str, layers: int = 0):
        super().__init__()
        import transformers

        self.kind, fewer = kind, {"num_hidden_layers": layers} if layers else {}
        with torch.device("meta"):
            if kind == "dit":
                from diffusers import DiTTransformer2DModel

                self.model = DiTTransformer2DModel(num_layers=layers or 28)
            elif kind == "vit":
                self.model = transformers.ViTForImageClassification(transformers.ViTConfig(**VIT_LARGE | fewer))
            elif kind == "experts":
                self.model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**EXPERTS | fewer))
            else:
                sizes = LLAMA_1B if kind == "llama" else LLAMA_8B
                self.model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | fewer))
            if kind == "lora":
                from peft import LoraConfig, get_peft_model

                self.model = get_peft_model(self.model.bfloat16(), LoraConfig(r=16, target_modules="all-linear"))
        self.model.to_empty(device="cpu")  # memory that nothing touches costs nothing
        for buffer in self.model.buffers():
            buffer.zero_()
        for weight in self.model.parameters():
            if weight.numel() <= 2**11 or not SIMULATED:
                torch.nn.init.normal_(weight, std=0.02)

    def training_step(self, x):
        labels = torch.zeros(len(x), dtype=torch.int64, device=x.device)
        if self.kind == "vit":
            return self.model(x, labels=labels).loss
        if self.kind == "dit":
            return F.mse_loss(self.model(x, timestep=labels, class_labels=labels).sample, x)
        return self.model(input_ids=x, labels=x, use_cache=False).loss

    def configure_optimizers(self):
        return torch.optim.AdamW([weight for weight in self.parameters() if weight.requires_grad])


class Peaks(L.Callback):
    def __init__(self):
        self.allocated, self.reserved, self.choices = [], [], []

    def on_train_batch_start(self, *unused):
        torch.cuda.reset_peak_memory_stats()

    def on_train_batch_end(self, trainer, *unused):
        self.allocated.append(torch.cuda.max_memory_allocated())
        self.reserved.append(torch.cuda.max_memory_reserved())
        self.choices.append(trainer.strategy.memory_choice)


def train(make, shapes, ranks=1, **strategy):
    if ranks > 1 and not dist.is_initialized():
        play_eight_ranks("cuda")
    gc.collect()
    torch.cuda.empty_cache()

    def batch(shape):
        return torch.ones(shape, dtype=torch.int64) if len(shape) == 2 else torch.zeros(shape)

    options = {"accelerator": "cuda", "devices": 1, "num_nodes": ranks, "callbacks": [peaks := Peaks()]}
    trainer = quiet_trainer(strategy=FSDP2Strategy(**strategy), precision="bf16-mixed", **options)
    trainer.strategy.teardown = lambda: trainer.strategy._until_teardown.close()  # it would copy the model to the host
    trainer.fit(make(), DataLoader(shapes, batch_size=None, collate_fn=batch))
    return SimpleNamespace(allocated=peaks.allocated, reserved=peaks.reserved, choices=peaks.choices)  # not the module


def forecasts(name, options):
    kind, shape, ranks, budget = CASES[name]
    make = lambda: Task(kind, options.layers)  # noqa: E731
    with redirect_stdout(printed := StringIO()):
        given = [f"{__file__}:Task", f"--arg=kind={kind}", f"--arg=layers={options.layers}", f"--ranks={ranks}"]
        command(["plan", *given, f"--batch-shape={shape}", "--strategy-arg=preset=memory", "--json"])
    planned = json.loads(printed.getvalue())["forecast"]["peak"]
    peak = train(make, [shape] * 3, ranks, preset="memory").allocated[-1]
    run = train(make, [shape] * 5, ranks, memory_budget=budget * 1e9)
    # The forecast for a layout that has not been measured yet, and for one that has.
    errors = [run.choices[at].forecast / run.allocated[at] - 1 for at in (1, -1)]
    yield f"{name}: plan's forecast off the peak of {peak / 1e9:.1f} GB", verdict(abs(planned / peak - 1), 0.05)
    chosen = f"{run.choices[-1].recomputed} recomputed, {run.allocated[-1] / 1e9:.1f} of {budget} GB"
    yield f"{name}: the run's forecast off its peak ({chosen})", verdict(abs(errors[1]), 0.05)
    yield f"{name}: its first bound, from the smallest layout", f"{errors[0]:+.3f}"
    yield f"{name}: most reserved, to the budget", verdict(max(run.reserved) / budget / 1e9, 1)


def random_lengths(unused, options):
    draw, budget = random.Random(0), 30e9
    shapes = [(4, draw.randrange(256, 8192)) for _ in range(options.batches)]
    before = torch.cuda.memory_stats().get("num_alloc_retries", 0)
    run = train(lambda: Task("llama", options.layers or 8), shapes, memory_budget=budget)
    counts = [choice.recomputed for choice in run.choices]
    what = f"{len(shapes)} batches of random length ({min(counts)} to {max(counts)} of 8 blocks recomputed)"
    yield f"{what}: most reserved, to the budget", verdict(max(run.reserved) / budget, 1)
    yield "Times that the allocator emptied its cache there", torch.cuda.memory_stats()["num_alloc_retries"] - before


def fewest_blocks(unused, options):
    """By hand gets the same allocator, and may empty its cache in every step."""
    kind, shape, _, _ = CASES["Llama 1.5 B"]
    make, budgets = lambda: Task(kind, options.layers), (35e9, 50e9, 65e9)
    chosen = [train(make, [shape] * 5, memory_budget=budget).choices[-1].recomputed for budget in budgets]
    for budget, count in zip(budgets, chosen, strict=True):
        best = count
        while best:  # the peak falls with each block, so the first that fails ends the search
            blocks = [f"model.model.layers.{index}" for index in range(best - 1)] or False
            try:
                train(make, [shape] * 2, memory_budget=budget, activation_checkpointing=blocks, cpu_offload=False)
            except RuntimeError as error:
                if "memory_budget" not in str(error):
                    raise
                break
            best -= 1
        yield (
            f"Under {budget / 1e9:.0f} GB, blocks recomputed beyond the best by hand ({best})",
            verdict(count - best, 1),
        )


def longest(unused, options):
    run = train(lambda: Task("lora", options.layers), [(1, LONGEST)] * 2, memory_budget="80GB")
    what = f"Llama 8 B with LoRA on {LONGEST:,} tokens, {run.choices[-1].offloaded} blocks offloaded"
    yield f"{what}: most reserved, to 80 GB", verdict(max(run.reserved) / 80e9, 1)


def longest_with_preset(unused, options):
    """The peak is a line in the length. The first two batches are checked, which takes more."""
    lengths = 65536, 98304
    shapes = [(1, length) for length in (lengths[0], lengths[0], *lengths)]
    short, long = train(lambda: Task("lora", options.layers), shapes, preset="memory").allocated[2:]
    reach = lengths[1] + (80e9 - long) / (long - short) * (lengths[1] - lengths[0])
    yield 'The length at which preset="memory" reaches 80 GB, from two shorter ones', f"{round(reach, -3):,.0f}"


def only_memory_of_sketch(tensor):
    torch.empty(min(tensor.numel(), 2**24) * 2, device=tensor.device)
    return Sketch(torch.Size(), tensor.dtype, torch.zeros(2, 0))


PARTS = dict.fromkeys(CASES, forecasts) | {
    "random": random_lengths,
    "fewest": fewest_blocks,
    "longest": longest,
    "preset": longest_with_preset,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help=f"of these: {'; '.join(PARTS)}")
    parser.add_argument("--layers", type=int, default=0, help="fewer than the models have")
    parser.add_argument("--batches", type=int, default=200)
    parser.add_argument("--part", help=argparse.SUPPRESS)
    options = parser.parse_args()
    be_quiet()
    if SIMULATED:  # the self-checks have no values to compare
        Sketch.of, fused_loss.is_due = only_memory_of_sketch, lambda *unused: False
    if options.part:
        missed = False
        for what, found in PARTS[options.part](options.part, options):
            print(f"| {what} | {found} |", flush=True)
            missed |= str(found).endswith("MISSED")
        sys.exit(missed)
    print(describe(hardware()), flush=True)
    names = [name for name in PARTS if any(word in name for word in options.only)]
    sys.exit(sum(subprocess.call([sys.executable, *sys.argv, "--part", name]) != 0 for name in names))


if __name__ == "__main__":
    main()
