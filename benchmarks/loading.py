"""Memory while a pretrained model is loaded into shards, and what a frozen base costs afterwards.

    python benchmarks/loading.py [--devices 4] [--layers 16] [--width 1024] [--experts 0]

A random Llama (a Mixtral with --experts) is saved in fp32. Each way of loading it runs in fresh processes, after a tiny
model has taken the same path, so that the idle figure includes every import. The peak is each rank's resident
high-water mark above its idle size, summed over the ranks; pages of mapped files count. Needs Linux and glibc.
"""

import argparse
import ctypes
import gc
import json
import logging
import os
import re
import tempfile
import time
import warnings
from pathlib import Path

import lightning as L
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader

from lightning_mixedprec import FSDP2Strategy, from_pretrained

WAYS = {
    "whole": "transformers' from_pretrained on each rank",
    "shards": "our from_pretrained",
    "lora": "our from_pretrained, with LoRA",
    "nf4": "our from_pretrained in NF4, with LoRA",
}


def status(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def release_free_memory():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


class Load(L.LightningModule):
    def __init__(self, folder, way):
        super().__init__()
        self.folder, self.way = folder, way

    def configure_model(self):
        release_free_memory()
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        self.idle, self.started = status("VmRSS"), time.perf_counter()
        load = transformers.AutoModelForCausalLM.from_pretrained if self.way == "whole" else from_pretrained
        self.model = load(self.folder, **({"quantization": "nf4"} if self.way == "nf4" else {}))
        if self.way in ("lora", "nf4"):
            self.model = get_peft_model(self.model, LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))

    def on_fit_start(self):
        seconds, peak = time.perf_counter() - self.started, status("VmHWM")
        release_free_memory()
        frozen = [p for p in self.parameters() if not p.requires_grad]
        plan, parameters = self.trainer.strategy.plan, dict(self.named_parameters())
        quantized = [row for row in plan.rows if row.quantized]
        own = {
            "quantized_bytes": sum(parameters[row.name].to_local().untyped_storage().nbytes() for row in quantized),
            "quantized_count": sum(row.quantized.count for row in quantized),
            "other_bytes": sum(p.to_local().nbytes for name, p in parameters.items() if not plan[name].quantized),
            "seconds": seconds,
            "peak": peak - self.idle,
            "resident": status("VmRSS") - self.idle,
            "frozen_bytes": sum(p.to_local().untyped_storage().nbytes() for p in frozen),
            "frozen_count": sum(p.numel() for p in frozen),
        }
        self.figures = [None] * self.trainer.world_size
        torch.distributed.all_gather_object(self.figures, own)

    def training_step(self, tokens):
        return self.model(tokens, labels=tokens).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def measure(rank, devices, folder, way):
    os.environ["LOCAL_RANK"] = str(rank)
    rendezvous = f"file://{folder}/{way}"
    torch.distributed.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=devices)
    for name in ("tiny", "model"):
        module = Load(Path(folder) / name, way)
        trainer = L.Trainer(
            strategy=FSDP2Strategy(),
            precision="bf16-mixed",
            accelerator="cpu",
            devices=devices,
            barebones=True,
            max_epochs=0,
        )
        trainer.fit(module, DataLoader(torch.zeros(8, 4, dtype=torch.long)))
    if trainer.is_global_zero:
        (Path(folder) / "figures.json").write_text(json.dumps(module.figures))


def publish(folder, layers, width, experts):
    kind = transformers.MixtralForCausalLM if experts else transformers.LlamaForCausalLM
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8}
    mixture = {"num_local_experts": experts} if experts else {}
    model = kind(kind.config_class(vocab_size=16 * width, **sizes, **heads, **mixture))
    model.save_pretrained(folder)
    return model.num_parameters()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in (("devices", 4), ("layers", 16), ("width", 1024), ("experts", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # the ranks are forked
    if arguments.devices < 2:
        parser.error("--devices must be 2 or more: one device holds the whole model")

    with tempfile.TemporaryDirectory() as folder:
        publish(Path(folder) / "tiny", 2, 32, arguments.experts)
        count = publish(Path(folder) / "model", arguments.layers, arguments.width, arguments.experts)
        release_free_memory()
        print(f"{count / 1e6:.0f} M parameters, {4 * count / 1e6:.0f} MB in fp32, {arguments.devices} ranks")
        print(f"{'':44}{'peak, in fp32 copies':>22}{'seconds':>9}")
        figures = {}
        for way, label in WAYS.items():
            job = (arguments.devices, folder, way)
            torch.multiprocessing.start_processes(measure, job, arguments.devices, start_method="fork")
            ranks = figures[way] = json.loads((Path(folder) / "figures.json").read_text())
            peak, seconds = sum(rank["peak"] for rank in ranks), max(rank["seconds"] for rank in ranks)
            print(f"{label:44}{peak / (4 * count):22.2f}{seconds:9.1f}", flush=True)
    ranks = figures["lora"]
    for field, label in (("frozen_bytes", "the frozen shards' storage"), ("resident", "the whole process's growth")):
        share = max(rank[field] for rank in ranks) / ranks[0]["frozen_count"]
        print(f"With LoRA, bytes per frozen parameter by {label}: {share * len(ranks):.3f} / ranks")
    totals = {field: sum(rank[field] for rank in figures["nf4"]) for field in ranks[0]}
    for held, label in (
        (totals["quantized_bytes"], "their shards' storage"),
        (totals["resident"] - totals["other_bytes"], "the processes' growth, less the other weights"),
    ):
        share = held / figures["nf4"][0]["quantized_count"]
        print(f"In NF4, bytes per quantized parameter over all ranks by {label}: {share:.3f}")


if __name__ == "__main__":
    main()
