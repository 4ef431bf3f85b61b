"""Train a few named tensors of a pretrained language model, and print what changed.

    python examples/named_tensors.py [--devices 2] [--train model.transformer.ln_f.weight ...]

Names are paths from the LightningModule. A wrong one stops the run and lists the nearest real ones.
"""

import argparse

import lightning as L
import torch
from lightning.pytorch.callbacks import TQDMProgressBar
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

from lightning_mixedprec import FreezeParameters, FSDP2Strategy, MasterWeightGuard, ModuleSelector, from_pretrained

TEXT = "Only the named tensors move. Their siblings get no gradient, no optimizer state and no weight decay."
NAMES = ["model.transformer.h.5.ln_2.weight", "model.transformer.h.5.mlp.c_proj.bias", "model.transformer.ln_f.weight"]


class LanguageModel(L.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.name, self.model = name, None

    def configure_model(self):
        if self.model is None:
            self.model = from_pretrained(self.name, "AutoModelForCausalLM").train()

    def training_step(self, tokens):
        loss = self.model(tokens, labels=tokens).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3, weight_decay=0.1)


class PrintChanges(L.Callback):
    def on_train_start(self, trainer, module):
        self.before = {name: parameter.detach().clone() for name, parameter in module.named_parameters()}

    def on_train_end(self, trainer, module):
        changed = 0
        for name, parameter in module.named_parameters():
            distance = (parameter.detach() - self.before[name]).float().norm()
            distance = distance.full_tensor() if isinstance(distance, DTensor) else distance
            if distance > 0:
                changed += 1
                module.print(f"{name} ({parameter.dtype}) moved by {distance:.4f}")
        module.print(f"{changed} tensors changed; the other {len(self.before) - changed} are as they were.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--train", nargs="+", default=NAMES)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--precision", default="bf16-mixed")
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()

    L.seed_everything(0)
    tokens = AutoTokenizer.from_pretrained(arguments.model)(TEXT, return_tensors="pt").input_ids
    freeze = FreezeParameters(freeze_modules=[ModuleSelector(glob="*")], unfreeze_parameters=arguments.train)
    trainer = L.Trainer(
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        strategy=FSDP2Strategy(),
        precision=arguments.precision,
        devices=arguments.devices,
        max_steps=arguments.steps,
        callbacks=[freeze, MasterWeightGuard(), PrintChanges(), TQDMProgressBar()],
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(LanguageModel(arguments.model), DataLoader(tokens))


if __name__ == "__main__":
    main()
