"""A small mixture of experts under tensor, expert or context parallelism. The module is the same for all.

    python examples/parallel.py --tensor 2
    python examples/parallel.py --expert 2 --context 2

It runs on two CPU ranks where there are too few GPUs, and needs transformers and no download.
"""

import argparse

import lightning as L
import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from lightning_mixedprec import FSDP2Strategy

CONFIG = Qwen3MoeConfig(
    vocab_size=64,
    hidden_size=32,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=8,
    num_experts=4,
    num_experts_per_tok=2,
    moe_intermediate_size=16,
    output_router_logits=True,
    use_cache=False,
)


class Counting(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.losses = Qwen3MoeForCausalLM(CONFIG), []

    def training_step(self, tokens, index):
        loss = self.model(input_ids=tokens, labels=tokens).loss
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for kind in ("tensor", "expert", "context"):
        parser.add_argument(f"--{kind}", type=int, default=1, help=f"{kind}_parallel_size")
    parser.add_argument("--devices", type=int, default=2)
    options = parser.parse_args()

    L.seed_everything(0)
    strategy = FSDP2Strategy(
        tensor_parallel_size=options.tensor,
        expert_parallel_size=options.expert,
        context_parallel_size=options.context,
    )
    trainer = L.Trainer(
        strategy=strategy,
        precision="bf16-mixed",
        accelerator="cuda" if torch.cuda.device_count() >= options.devices else "cpu",
        devices=options.devices,
        max_steps=20,
        log_every_n_steps=10,
        logger=L.pytorch.loggers.CSVLogger("runs", "parallel"),
        enable_checkpointing=False,
    )
    rows = (torch.randint(64, (256, 1)) + torch.arange(33)) % 64
    trainer.fit(module := Counting(), torch.utils.data.DataLoader(rows, batch_size=4))
    trainer.print(f"Loss: {module.losses[0]:.2f} before, {module.losses[-1]:.2f} after")


if __name__ == "__main__":
    main()
