"""Train a small byte-level transformer on text that ships with Python, on two ranks. It needs no download.

python examples/small_transformer.py
"""

from pydoc_data.topics import topics

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import TQDMProgressBar
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_mixedprec import FreezeParameters, FSDP2Strategy, GradientMonitor, MasterWeightGuard


class Layer(nn.Module):
    def __init__(self, width: int, heads: int = 4) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class ByteModel(L.LightningModule):
    def __init__(self, width: int = 48, depth: int = 2, length: int = 32, lora_rank: int = 0) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.embedding, self.position = nn.Embedding(256, width), nn.Parameter(torch.zeros(length, width))
        self.layers = nn.Sequential(*(Layer(width) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 256)
        if lora_rank:
            from peft import LoraConfig, inject_adapter_in_model

            inject_adapter_in_model(LoraConfig(r=lora_rank, target_modules=["qkv", "up", "down"]), self.layers)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.norm(self.layers(self.embedding(tokens) + self.position[: tokens.size(1)])))

    def loss(self, tokens: Tensor) -> Tensor:
        return F.cross_entropy(self(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    def training_step(self, tokens: Tensor, index: int) -> Tensor:
        return self.loss(tokens)

    def validation_step(self, tokens: Tensor, index: int) -> None:
        self.log("val_loss", self.loss(tokens), sync_dist=True, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


class PythonReference(L.LightningDataModule):
    def __init__(self, batch_size: int = 8, length: int = 32) -> None:
        super().__init__()
        text = torch.tensor(list("".join(dict.fromkeys(topics.values())).encode()))
        rows = text.unfold(0, length + 1, length + 1)
        rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
        self.batch_size, self.held_out, self.training = batch_size, rows[:64], rows[64:]

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.training, self.batch_size, shuffle=True, drop_last=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.held_out, self.batch_size)


if __name__ == "__main__":
    L.seed_everything(0, verbose=False)
    trainer = L.Trainer(
        strategy=FSDP2Strategy(),
        precision="bf16-mixed",
        callbacks=[
            FreezeParameters(freeze_parameters=["norm.bias"]),
            MasterWeightGuard(),
            GradientMonitor(),
            TQDMProgressBar(),
        ],
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        devices=torch.cuda.device_count() or 2,
        gradient_clip_val=1.0,
        max_steps=60,
        log_every_n_steps=10,
        default_root_dir="runs/small_transformer",
    )
    model, data = ByteModel(), PythonReference()
    before = trainer.validate(model, data, verbose=False)[0]["val_loss"]
    trainer.fit(model, data)
    after = trainer.validate(model, data, verbose=False)[0]["val_loss"]
    trainer.print(f"Held-out loss: {before:.2f} before, {after:.2f} after {trainer.global_step} steps.")
