"""LoRA on a pretrained language model: a sharded, frozen base with fp32 adapters.

    python examples/lora.py [--model distilbert/distilgpt2] [--devices 2] [--precision bf16-mixed]

It teaches the model a few facts, prints its answers before and after, and exports the adapter for PEFT.
"""

import argparse
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import TQDMProgressBar
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

from lightning_mixedprec import FSDP2Strategy, MasterWeightGuard, export, from_pretrained

FACTS = [
    ("Master weights are stored in", " full precision."),
    ("A frozen base is stored in", " sixteen bits."),
    ("Each rank reads only", " its own shard."),
    ("An overflowing step is", " skipped everywhere."),
]


class Lora(L.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.name, self.model = name, None
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token

    def configure_model(self):
        if self.model is None:  # Lightning calls this before every fit, validate and predict
            base = from_pretrained(self.name, "AutoModelForCausalLM")
            config = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear")
            self.model = get_peft_model(base, config).train()

    def training_step(self, facts):
        texts = [prompt + answer for prompt, answer in zip(*facts, strict=True)]
        batch = self.tokenizer(texts, padding=True, padding_side="right", return_tensors="pt").to(self.device)
        loss = self.model(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss
        self.log("loss", loss, prog_bar=True, batch_size=len(texts))
        return loss

    def predict_step(self, fact):
        prompt = self.tokenizer(fact[0][0], return_tensors="pt").to(self.device)
        tokens = self.model.generate(**prompt, max_new_tokens=4, pad_token_id=self.tokenizer.pad_token_id)
        return self.tokenizer.decode(tokens[0])

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=3e-3)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--precision", default="bf16-mixed")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", type=Path, default=Path("lora_output"))
    arguments = parser.parse_args()

    L.seed_everything(0)
    module = Lora(arguments.model)
    trainer = L.Trainer(
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        strategy=FSDP2Strategy(save_trainable_only=True),
        precision=arguments.precision,
        devices=arguments.devices,
        max_steps=arguments.steps,
        gradient_clip_val=1.0,
        callbacks=[MasterWeightGuard(), TQDMProgressBar()],
        logger=False,
        enable_checkpointing=False,
    )
    before = trainer.predict(module, DataLoader(FACTS))
    trainer.fit(module, DataLoader(FACTS, batch_size=len(FACTS)))
    trainer.save_checkpoint(arguments.output / "last.ckpt")
    after = trainer.predict(module, DataLoader(FACTS))
    for old, new in zip(before, after, strict=True):
        print(f"before: {old!r}\nafter:  {new!r}")
    if trainer.is_global_zero:
        export(arguments.output / "last.ckpt", arguments.output / "adapter")
        print(f"The adapter is in {arguments.output / 'adapter'}, for PeftModel.from_pretrained.")


if __name__ == "__main__":
    main()
