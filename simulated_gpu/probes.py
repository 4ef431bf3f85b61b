"""What `known_faults` runs. It uses only names that every release has."""

import os
import socket
import sys
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

from lightning_mixedprec import FSDP2Strategy


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 4000))

    def training_step(self, x: Tensor) -> Tensor:
        logits, labels = self.layers(x), torch.arange(len(x), device=x.device)
        loss = F.cross_entropy(logits, labels)
        self.error = abs(loss.item() / F.cross_entropy(logits.double(), labels).item() - 1)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def step(**options: Any) -> Classifier:
    quiet: dict[str, Any] = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    strategy = FSDP2Strategy(shard_single_device=True, **options)
    trainer = L.Trainer(accelerator="cuda", devices=1, strategy=strategy, precision="bf16-mixed", max_steps=1, **quiet)
    trainer.fit(module := Classifier(), DataLoader(torch.randn(4, 8), batch_size=4))  # type: ignore[arg-type]
    return module


def loss() -> None:
    assert (error := step().error) < 1e-6, f"the loss is off by {error:.1e}"


def own_mesh() -> None:
    mesh = init_device_mesh("cuda", (1,), mesh_dim_names=("dp",))
    step(device_mesh=mesh, timeout=77)
    backend: Any = mesh.get_group()._get_backend(torch.device("cuda"))
    assert (seconds := backend.options._timeout.total_seconds()) == 77, f"the time-out is {seconds} s"


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    torch.manual_seed(0)
    {"step": step, "loss": loss, "own_mesh": own_mesh}[sys.argv[1]]()
