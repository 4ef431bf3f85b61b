"""Context and expert parallelism at real sizes, as one rank of many: its memory, and the bytes that it gathers.

    SIMULATED_GPU_LARGEST=300000 SIMULATED_GPU_GB=80 simulated_gpu/run python benchmarks/parallel.py

Torch's fake process group stands for the other ranks. The same command runs on one real GPU. Speed is not measured.
"""

import argparse
import gc
import sys

import lightning as L
import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # registers the backend
from counting import Collectives
from llama import quiet_trainer
from machine import be_quiet, table
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

from lightning_mixedprec import FSDP2Strategy
from lightning_mixedprec.core.self_check import Sketch

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "attn_implementation": "by_documents",
}
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
LONG, DOCUMENT, STEPS = 262_144, 32_768, 3
MEMORY, MOST_GATHERED = 80e9, 1 / 4


def by_documents(module, query, key, value, mask, *, cu_seq_lens_q, max_length_q, **kwargs):
    """Torch's own FlashAttention for packed documents, in place of the flash-attn package."""
    key, value = (tensor.repeat_interleave(module.num_key_value_groups, 1) for tensor in (key, value))
    rows = [tensor[0].transpose(0, 1).to(value.dtype) for tensor in (query, key, value)]
    places = cu_seq_lens_q, cu_seq_lens_q, max_length_q, max_length_q
    return varlen_attn(*rows, *places, window_size=(-1, 0))[None], None


class Pretraining(L.LightningModule):
    def __init__(self, config):
        super().__init__()
        with torch.device("meta"):
            self.model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))

    def training_step(self, batch, index):
        return self.model(**batch, labels=batch["input_ids"], use_cache=False).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), fused=True)

    def on_train_batch_start(self, batch, index):
        if index == STEPS - 1:  # the first with no extra checks
            self.collectives = Collectives().__enter__()

    def on_train_end(self):
        self.collectives.__exit__(None, None, None)


def echo(output, input, *unused, **options):
    """Every other rank sends what this one sends it."""
    output.copy_(input) if output.shape == input.shape else output.zero_()


def add_up(tensor, op=dist.ReduceOp.SUM, group=None, **options):
    if op == dist.ReduceOp.SUM:
        tensor.mul_(dist.get_world_size(group))


def without_values(sketch_of):
    """Large tensors have none on the simulated GPU. The self-checks still take their memory, and compare nothing."""
    return staticmethod(lambda tensor: (sketch := sketch_of(tensor))._replace(values=sketch.values[:, :0]))


def measure(name, config, ranks, batch, **arguments):
    dist.init_process_group("fake", rank=0, world_size=ranks, store=dist.HashStore())
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    strategy, module = FSDP2Strategy(preset="memory", **arguments), Pretraining(config)
    options = {"accelerator": "cuda", "devices": 1, "num_nodes": ranks, "gradient_clip_val": 1.0}
    trainer = quiet_trainer(strategy=strategy, precision="bf16-mixed", **options)
    trainer.fit(module, torch.utils.data.DataLoader([batch] * STEPS, batch_size=None))
    assert trainer.global_step == STEPS and trainer.optimizers[0].state
    dist.destroy_process_group()
    return {
        "run": f"{name}, {ranks} ranks, {batch['input_ids'].numel():,} tokens, {arguments or 'sharded only'}",
        "allocated": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.max_memory_reserved(),
        "gathered": module.collectives.received["gather"],
        "planned": strategy.plan.budget().traffic.gather,
    }


def long_context(layers):
    batch = {
        "input_ids": torch.zeros(1, LONG, dtype=torch.int64),
        "position_ids": torch.arange(LONG)[None] % DOCUMENT,
        "cu_seq_lens_q": torch.arange(0, LONG + 1, DOCUMENT, dtype=torch.int32),
        "max_length_q": DOCUMENT,
    }
    row = measure("Llama 8 B", LLAMA_8B | layers, 8, batch, context_parallel_size=8)
    return [row], row["reserved"] <= MEMORY


def experts(layers):
    batch = {"input_ids": torch.zeros(1, 4096, dtype=torch.int64)}
    plain, split = (
        measure("Qwen3-30B-A3B", QWEN3_30B_A3B | layers, 64, batch, **arguments)
        for arguments in ({}, {"expert_parallel_size": 8})
    )
    print(f"With 8 expert ranks it gathers {split['gathered'] / plain['gathered']:.1%} of the bytes.")
    return [plain, split], split["gathered"] <= MOST_GATHERED * plain["gathered"]


def main():
    runs = {"context": long_context, "expert": experts}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", choices=runs, default=list(runs))
    parser.add_argument("--layers", type=int, help="fewer than the models have")
    options = parser.parse_args()
    be_quiet()
    AttentionInterface.register("by_documents", by_documents)
    dist.all_to_all_single, dist.all_reduce, Sketch.of = echo, add_up, without_values(Sketch.of)
    rows, missed = [], []
    for name in options.only:
        found, is_met = runs[name]({"num_hidden_layers": options.layers} if options.layers else {})
        rows += found
        if not is_met or any(abs(row["gathered"] / row["planned"] - 1) > 0.01 for row in found):
            missed.append(name)
    print("Peak memory over set-up and three steps, and what a step gathers, in GB. Speed is not measured.\n")
    print(table([{key: value if key == "run" else f"{value / 1e9:.1f}" for key, value in row.items()} for row in rows]))
    if missed:
        sys.exit(f"Missed its target, or differs from the plan: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
