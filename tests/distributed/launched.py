"""A training script for real launchers. Each rank writes what it ended with into a folder."""

import argparse
import os
import signal
from pathlib import Path

import lightning as L
import torch

from tests.parallelize.models import Dealt
from tests.training import Task, batches, make_trainer, weights

STEPS = 6


class Fault(L.Callback):
    def __init__(self, kind, folder):
        self.kind, self.folder = kind, folder

    def on_train_start(self, trainer, module):
        (self.folder / f"{trainer.global_rank}.pid").write_text(str(os.getpid()))

    def on_train_batch_start(self, trainer, module, batch, index):
        if index == 3 and trainer.global_rank == trainer.world_size - 1 and self.kind:
            (self.folder / "fault").touch()
            if self.kind == "raise":
                raise KeyError("this batch has no labels")
            os.kill(os.getpid(), getattr(signal, self.kind))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--fault")
    options, module = parser.parse_args(), Task()
    trainer = make_trainer(
        strategy={"replicate_size": options.nodes, "timeout": None},
        devices=2,
        num_nodes=options.nodes,
        gradient_clip_val=0.5,
        callbacks=[Fault(options.fault, options.folder)],
    )
    trainer.fit(module, Dealt(batches(STEPS)))
    shard_ranks = torch.distributed.get_process_group_ranks(trainer.strategy.device_mesh.get_group("data_parallel"))
    ended = {"weights": weights(module), "node": trainer.node_rank, "shard_ranks": shard_ranks}
    torch.save(ended, options.folder / f"{trainer.global_rank}.pt")
