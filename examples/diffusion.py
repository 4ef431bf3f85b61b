"""LoRA on a diffusion transformer, with a frozen VAE and text encoder and a moving average of the adapter.

    python examples/diffusion.py my_pictures [--model Efficient-Large-Model/Sana_600M_512px_diffusers]

The folder has each picture's caption beside it, as in cat.jpg and cat.txt. The model is a Sana pipeline.
"""

import argparse
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from diffusers import AutoencoderDC, SanaTransformer2DModel
from diffusers.image_processor import VaeImageProcessor
from lightning.pytorch.callbacks import EMAWeightAveraging, TQDMProgressBar
from peft import LoraConfig
from PIL import Image, ImageOps
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

from lightning_mixedprec import FSDP2Strategy, export, from_pretrained


class TextToImage(L.LightningModule):
    def __init__(self, name, learning_rate):
        super().__init__()
        self.learning_rate = learning_rate
        self.tokenizer = AutoTokenizer.from_pretrained(name, subfolder="tokenizer", padding_side="right")
        self.text_encoder = from_pretrained(name, subfolder="text_encoder").requires_grad_(False)
        self.vae = from_pretrained(name, AutoencoderDC, subfolder="vae").requires_grad_(False)
        self.transformer = from_pretrained(name, SanaTransformer2DModel, subfolder="transformer").train()
        self.transformer.add_adapter(LoraConfig(r=8, lora_alpha=8, target_modules=["to_q", "to_k", "to_v"]))

    def training_step(self, batch):
        pixels, captions = batch
        with torch.no_grad():
            text = self.tokenizer(captions, padding=True, truncation=True, max_length=300, return_tensors="pt")
            text = text.to(self.device)
            prompt = self.text_encoder(**text, use_cache=False).last_hidden_state
            clean = self.vae.encode(pixels).latent.float() * self.vae.config.scaling_factor
        # Flow matching: from a point between the picture and noise, predict the way to the noise.
        noise, time = torch.randn_like(clean), torch.randn(len(clean), device=self.device).sigmoid()
        noisy = clean.lerp(noise, time.view(-1, 1, 1, 1))
        velocity = self.transformer(noisy, prompt, 1000 * time, encoder_attention_mask=text.attention_mask).sample
        loss = F.mse_loss(velocity.float(), noise - clean)
        self.log("loss", loss, prog_bar=True, batch_size=len(clean))
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=self.learning_rate)


def read_pictures(folder, size):
    files = [file for file in sorted(folder.glob("*")) if file.suffix.lower() in Image.registered_extensions()]
    if not files or not all(file.with_suffix(".txt").is_file() for file in files):
        raise SystemExit(f"{folder} needs pictures, each with its caption in a .txt file of the same name.")
    pictures = [ImageOps.fit(ImageOps.exif_transpose(Image.open(file)).convert("RGB"), (size, size)) for file in files]
    captions = [file.with_suffix(".txt").read_text(encoding="utf-8").strip() for file in files]
    return list(zip(VaeImageProcessor().preprocess(pictures), captions, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pictures", type=Path)
    parser.add_argument("--model", default="Efficient-Large-Model/Sana_600M_512px_diffusers")
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--devices", type=int, default=torch.cuda.device_count() or 1)
    parser.add_argument("--precision", default="bf16-mixed")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--out", type=Path, default=Path("runs/diffusion"))
    options = parser.parse_args()

    data = DataLoader(read_pictures(options.pictures, options.size), shuffle=True)
    trainer = L.Trainer(
        strategy=FSDP2Strategy(save_trainable_only=True),
        precision=options.precision,
        callbacks=[EMAWeightAveraging(decay=0.99), TQDMProgressBar()],
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        devices=options.devices,
        max_steps=options.steps,
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(TextToImage(options.model, options.learning_rate), data)
    trainer.save_checkpoint(options.out / "last.ckpt")
    if trainer.is_global_zero:
        adapter = export(options.out / "last.ckpt", options.out / "adapter", average=True, overwrite=True)
        print(f"Load it with pipeline.transformer.load_lora_adapter({adapter!r}, prefix=None, use_safetensors=True)")


if __name__ == "__main__":
    main()
