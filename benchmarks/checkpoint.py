"""Saving and loading through the Trainer, against bare torch.distributed.checkpoint on the same state.

    python benchmarks/checkpoint.py [--devices 2] [--layers 8] [--width 1024] [--folder DIR]

Both sides write weights and AdamW moments to a new folder, with fsync. Both load from the page cache into an optimizer
that has no state yet, as a resume does. Our times include Lightning's own work and all checksums.
"""

import argparse
import logging
import shutil
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path

import lightning as L
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.utils.data import DataLoader

from lightning_mixedprec import FSDP2Strategy


class Stack(L.LightningModule):
    def __init__(self, layers, width):
        super().__init__()
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Linear(width, 2 * width), nn.Linear(2 * width, width)) for _ in range(layers))
        )

    def training_step(self, batch):
        return self.blocks(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Measure(L.Callback):
    def __init__(self, folder, rounds):
        self.folder, self.rounds, self.seconds = folder, rounds, defaultdict(list)

    def on_train_batch_end(self, trainer, module, *_):
        strategy, optimizer = trainer.strategy, trainer.optimizers[0]
        folder = Path(strategy.broadcast(tempfile.mkdtemp(dir=self.folder) if trainer.is_global_zero else None))
        alone = trainer.world_size == 1

        def state():
            return {"model": module.state_dict(), "optimizer": optimizer.state_dict()["state"]}

        def bare_save():
            dcp.save(state(), storage_writer=dcp.FileSystemWriter(folder / "bare", sync_files=True), no_dist=alone)

        def bare_load():
            for parameter in module.parameters():
                moments = {name: torch.empty_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                optimizer.state[parameter] = {"step": torch.zeros(()), **moments}
            dcp.load(state(), checkpoint_id=folder / "bare", no_dist=alone)

        def save(name, background):
            strategy.async_save = background
            trainer.save_checkpoint(folder / name)

        def load():
            checkpoint = strategy.load_checkpoint(folder / "ours")
            strategy.load_model_state_dict(checkpoint)
            strategy.load_optimizer_state_dict(checkpoint)

        def timed(name, work):
            strategy.barrier()
            start = time.perf_counter()
            work()
            strategy.barrier()
            self.seconds[name].append(time.perf_counter() - start)
            strategy.wait_for_checkpoint()

        for number in range(self.rounds):
            order = 1 if number % 2 else -1
            for name, work in [("bare save", bare_save), ("save", lambda: save("ours", False))][::order]:
                timed(name, work)
            for name, work in [("bare load", bare_load), ("load", load)][::order]:
                optimizer.state.clear()
                timed(name, work)
            timed("asynchronous", lambda: save("background", True))
            if trainer.is_global_zero:
                self.size = sum(file.stat().st_size for file in (folder / "ours").iterdir())
                shutil.rmtree(folder)
            strategy.barrier()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {"devices": 2, "layers": 8, "width": 1024, "rounds": 7}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--folder", help="on the disk to measure; default: the temporary folder")
    arguments = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    measure = Measure(arguments.folder, arguments.rounds)
    trainer = L.Trainer(
        strategy=FSDP2Strategy(), devices=arguments.devices, max_steps=1, callbacks=[measure], logger=False,
        enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
    )  # fmt: skip
    trainer.fit(Stack(arguments.layers, arguments.width), DataLoader(torch.randn(4, arguments.width)))
    if trainer.is_global_zero:
        median = {name: statistics.median(values) for name, values in measure.seconds.items()}
        median["first asynchronous"] = measure.seconds["asynchronous"][0]
        print(f"{measure.size / 1e6:.0f} MB on {trainer.world_size} rank(s), median of {arguments.rounds}")
        pairs = [("save", "bare save"), ("load", "bare load"), ("asynchronous", "save"), ("first asynchronous", "save")]
        for ours, peer in pairs:
            ratio = median[ours] / median[peer]
            print(f"{ours:<20}{median[ours]:7.3f} s  {ratio:5.2f} of {peer} ({median[peer]:.3f} s)")


if __name__ == "__main__":
    main()
