"""A training script for real launchers. Each rank writes what it ended with into a folder."""

import argparse
import os
import signal
from pathlib import Path

import lightning as L
import torch
from torch.distributed.device_mesh import init_device_mesh

from tests.device import DEVICE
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
            if self.kind == "skip":
                module.model.layers = module.model.layers[1:]
                return
            os.kill(os.getpid(), getattr(signal, self.kind))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--fault")
    parser.add_argument("--own-mesh", action="store_true", help="its process group is made with no backend named")
    options, module = parser.parse_args(), Task()
    strategy = {"replicate_size": options.nodes if options.devices > 1 else 1, "timeout": None, "async_save": True}
    if options.own_mesh:
        strategy = {"device_mesh": init_device_mesh(DEVICE, (2,), mesh_dim_names=("dp",)), "timeout": 777}
    trainer = make_trainer(
        strategy=strategy,
        devices=options.devices,
        num_nodes=options.nodes,
        gradient_clip_val=0.5,
        callbacks=[Fault(options.fault, options.folder)],
    )
    trainer.fit(module, Dealt(batches(STEPS)))
    trainer.save_checkpoint(options.folder / "saved.ckpt")  # in the background, over a group of its own
    trainer.strategy.wait_for_checkpoint()
    group = trainer.strategy.shard_mesh.get_group(trainer.strategy.shard_mesh.ndim - 1)
    ended = {
        "weights": weights(module),
        "node": trainer.node_rank,
        "shard_ranks": torch.distributed.get_process_group_ranks(group),
        "timeout": group._get_backend(module.device).options._timeout.total_seconds(),
        "interface": os.environ.get("GLOO_SOCKET_IFNAME"),
    }
    torch.save(ended, options.folder / f"{trainer.global_rank}.pt")
