"""Fine-tune a pretrained causal language model on a text file, sharded over GPUs or over two CPU processes.

    python examples/finetune.py [--model distilbert/distilgpt2] [--text my.txt] [--steps 200] [--preset speed]

Nothing in the LightningModule knows of sharding or precision.
"""

import argparse
import warnings
from pathlib import Path
from pydoc_data.topics import topics

import lightning as L
import torch
from bs4 import UnicodeDammit
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics.text import Perplexity
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_mixedprec import (
    FreezeParameters,
    FSDP2Strategy,
    GradientMonitor,
    MasterWeightGuard,
    MixedPrecisionPlugin,
    SpeedMonitor,
)


class LanguageModel(L.LightningModule):
    def __init__(self, name: str, learning_rate: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        # On a GPU transformers would otherwise fetch kernels from the Hub, which a cluster's nodes may not reach.
        self.model = AutoModelForCausalLM.from_pretrained(name, use_kernels=False).train()
        self.model.loss_type = "ForCausalLM"  # transformers cannot tell that from GPT-2's class name, and would warn
        self.perplexity = Perplexity()

    def training_step(self, tokens: torch.Tensor, index: int) -> torch.Tensor:
        loss = self.model(tokens, labels=tokens, use_cache=False).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def test_step(self, tokens: torch.Tensor, index: int) -> None:
        logits = self.model(tokens, use_cache=False).logits
        self.perplexity.update(logits[:, :-1].float(), tokens[:, 1:])
        self.log("perplexity", self.perplexity)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.learning_rate)


def read_text(path: Path | None) -> str:
    if path is None:
        return "\n\n".join(dict.fromkeys(topics.values()))  # the language reference behind help()
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise SystemExit(f"Cannot read {path}: {error}") from error
    return (UnicodeDammit(raw, user_encodings=["utf-8", "windows-1252"]).unicode_markup or "").replace("\r\n", "\n")


def split(tokens: list[int], length: int, per_step: int, held_out_steps: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Sequences to train on, and others to hold out: at most a fifth, in whole steps."""
    count = len(tokens) // length
    if count < 2 * per_step:
        raise SystemExit(
            f"The text has {len(tokens)} tokens, and one training and one held-out step need {2 * per_step * length}. "
            "Use a longer text, or a smaller --length or --batch-size."
        )
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    sequences = torch.tensor(tokens[: count * length]).view(count, length)[order]
    held_out = per_step * max(1, min(held_out_steps, count // 5 // per_step))
    return sequences[held_out:], sequences[:held_out]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def main() -> None:
    gpus = torch.cuda.device_count()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a causal LM's Hub name or folder")
    parser.add_argument("--text", type=Path, help="a text file; by default Python's language reference")
    parser.add_argument("--precision", default="auto", help="such as bf16-mixed; by default the hardware's best")
    parser.add_argument("--preset", choices=("speed", "memory"), help="speed compiles, which takes a minute")
    parser.add_argument("--devices", type=positive, default=gpus or 2)
    parser.add_argument("--steps", type=positive, default=100 if gpus else 10)
    parser.add_argument("--batch-size", type=positive, default=4 if gpus else 2, help="for each rank")
    parser.add_argument("--length", type=positive, default=256 if gpus else 96, help="tokens in a sequence")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--freeze", nargs="*", default=[], metavar="GLOB", help="such as model.transformer.wpe")
    parser.add_argument("--out", type=Path, default=Path("runs/finetune"))
    options = parser.parse_args()

    warnings.filterwarnings("ignore", ".*LeafSpec")  # Lightning's own use of a name that torch has deprecated
    warnings.filterwarnings("ignore", ".*does not have many workers")  # the tokens are in memory already
    warnings.filterwarnings("ignore", "Checkpoint directory .* is not empty")  # each run replaces the last
    L.seed_everything(0, verbose=False)
    checkpoint = ModelCheckpoint(options.out, "last", enable_version_counter=False)
    trainer = L.Trainer(
        strategy=FSDP2Strategy(preset=options.preset),
        plugins=MixedPrecisionPlugin(options.precision),
        callbacks=[
            FreezeParameters(freeze_modules=options.freeze),
            MasterWeightGuard(),
            GradientMonitor(),
            SpeedMonitor(),
            TQDMProgressBar(),
            checkpoint,
        ],
        accelerator="cuda" if gpus else "cpu",
        devices=options.devices,
        gradient_clip_val=1.0,
        max_steps=options.steps,
        logger=CSVLogger(options.out, "logs"),
        log_every_n_steps=1,
        enable_model_summary=False,
        use_distributed_sampler=False,  # Lightning warns of padding with its own, and `split` leaves none
    )
    text = read_text(options.text)
    tokens = AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids
    training, held_out = split(tokens, options.length, options.batch_size * trainer.world_size, 8 if gpus else 3)
    module = LanguageModel(options.model, options.learning_rate)

    def loader(sequences: torch.Tensor, shuffle: bool) -> DataLoader:
        sampler = DistributedSampler(sequences, trainer.world_size, trainer.global_rank, shuffle)
        return DataLoader(sequences, options.batch_size, sampler=sampler, drop_last=True)

    def perplexity() -> float:
        return trainer.test(module, loader(held_out, shuffle=False), verbose=False)[0]["perplexity"]

    before = perplexity()
    trainer.fit(module, loader(training, shuffle=True))
    after = perplexity()
    trainer.print(f"Held-out perplexity: {before:.1f} before, {after:.1f} after {trainer.global_step} steps.")
    trainer.print(f"Checkpoint: {checkpoint.best_model_path}")


if __name__ == "__main__":
    main()
