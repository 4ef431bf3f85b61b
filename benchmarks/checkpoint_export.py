"""Peak memory of an export above an idle process, for a transformers model and one ten times its size. Linux only.

python benchmarks/checkpoint_export.py [--layers 3] [--max-shard-size 100MB] [--folder DIR]
"""

import argparse
import logging
import multiprocessing
import re
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import lightning as L
import torch

from lightning_mixedprec import FSDP2Strategy
from lightning_mixedprec.checkpoint import export


class Holder(L.LightningModule):
    def __init__(self, layers):
        from transformers import LlamaConfig, LlamaForCausalLM

        super().__init__()
        sizes = {"vocab_size": 2000 * layers, "hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 8}
        self.model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, tie_word_embeddings=True, **sizes))

    def predict_step(self, batch):
        return None


def save(folder, layers, kind):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    trainer = L.Trainer(strategy=FSDP2Strategy(checkpoint_format=kind), accelerator="cpu", devices=1, barebones=True)
    trainer.predict(Holder(layers), [torch.zeros(1)])
    trainer.save_checkpoint(folder / "checkpoint")


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def measure(folder, max_shard_size):
    idle, start = resident("VmRSS"), time.perf_counter()
    export(folder / "checkpoint", folder / "out", "bf16", max_shard_size=max_shard_size, progress=False)
    return resident("VmHWM") - idle, time.perf_counter() - start


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--max-shard-size", default="100MB")
    parser.add_argument("--folder", help="default: the temporary folder")
    arguments = parser.parse_args()
    print("format   fp32 weights  largest shard  peak above idle  beyond the shard  time")
    for layers in (arguments.layers, 10 * arguments.layers):
        for kind in ("sharded", "full"):
            with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
                folder = Path(name)
                in_new_process(save, folder, layers, kind)
                peak, seconds = in_new_process(measure, folder, arguments.max_shard_size)
                sizes = [file.stat().st_size / 1e6 for file in (folder / "out").glob("*.safetensors")]
                print(
                    f"{kind:<9}{2 * sum(sizes):9.0f} MB{max(sizes):12.0f} MB{peak / 1e6:14.0f} MB"
                    f"{peak / 1e6 - max(sizes):15.0f} MB{seconds:6.1f} s"
                )


if __name__ == "__main__":
    main()
