"""Train one small language model under each precision pattern, and compare held-out losses with fp32's.

    python benchmarks/convergence.py --plot docs/convergence.png

Finished runs are kept in --results, so an interrupted benchmark continues where it stopped.
"""

import argparse
import hashlib
import json
import logging
import math
import re
import statistics
import time
import warnings
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from lightning_mixedprec import FSDP2Strategy, MasterAdamW, MixedPrecisionPlugin

BF16_MOMENTS = {"exp_avg_dtype": "bf16", "exp_avg_sq_dtype": "bf16"}


def adamw_8_bit(*args, **options):
    from torchao.optim import AdamW8bit

    return AdamW8bit(*args, **options)


# Name: precision, optimizer.
PATTERNS = {
    "fp32": ("32-true", partial(torch.optim.AdamW, fused=True)),
    "B": ("bf16-mixed", partial(torch.optim.AdamW, fused=True)),
    "B, 8-bit moments": ("bf16-mixed", adamw_8_bit),
    "A": ("bf16-true", MasterAdamW),
    "A, bf16 moments": ("bf16-true", partial(MasterAdamW, **BF16_MOMENTS)),
    "stochastic rounding": ("bf16-true", partial(MasterAdamW, master_weights=False, **BF16_MOMENTS)),
    "fp16": ("16-mixed", partial(torch.optim.AdamW, fused=True)),
    "risky": ("bf16-true", partial(torch.optim.AdamW, fused=True)),
}
MUST_MATCH = ("B", "A")
CHECKS = 8


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, 16)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class CharacterModel(L.LightningModule):
    def __init__(self, vocabulary, settings, make_optimizer):
        super().__init__()
        width = settings["width"]
        self.settings, self.make_optimizer = settings, make_optimizer
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(settings["context"], width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(settings["layers"])))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.1)
        self.curve, self.losses = [], []

    def loss(self, window):
        places = torch.arange(window.shape[1] - 1, device=window.device)
        logits = self.head(self.blocks(self.tokens(window[:, :-1]) + self.positions(places)))
        return F.cross_entropy(logits.float().flatten(0, 1), window[:, 1:].flatten())

    def training_step(self, window):
        return self.loss(window)

    def validation_step(self, window):
        self.losses.append(self.loss(window).item())

    def on_validation_epoch_end(self):
        self.curve.append((self.global_step, statistics.fmean(self.losses)))
        self.losses = []

    def configure_optimizers(self):
        groups = [
            {"params": [p for p in self.parameters() if p.ndim > 1], "weight_decay": 0.1},
            {"params": [p for p in self.parameters() if p.ndim == 1], "weight_decay": 0.0},
        ]
        optimizer = self.make_optimizer(groups, lr=self.settings["lr"])
        steps = self.settings["steps"]

        def warm_then_cosine(step):
            return min(1, (step + 1) / (steps / 20)) * (0.05 + 0.95 * (1 + math.cos(math.pi * step / steps)) / 2)

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_then_cosine)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def read_text(path):
    """By default the Python language reference, which ships with Python, less its ruled lines and repeats."""
    text = path.read_text(encoding="utf-8") if path else re.sub(r"[-=*+|~^]{4,}", "", "\n\n".join(topics.values()))
    paragraphs = list(dict.fromkeys(" ".join(paragraph.split()) for paragraph in text.split("\n\n")))
    held_out = "\n".join(paragraphs[::20])
    return "\n".join(paragraph for index, paragraph in enumerate(paragraphs) if index % 20), held_out


def train(pattern, seed, texts, settings):
    """Runs that share a seed share their first weights and their batches."""
    alphabet = {character: index for index, character in enumerate(sorted(set("".join(texts))))}
    training, held_out = (torch.tensor([alphabet[character] for character in text]) for text in texts)
    context, steps, batch = settings["context"], settings["steps"], settings["batch"]
    precision, make_optimizer = PATTERNS[pattern]
    torch.manual_seed(seed)
    windows = training.unfold(0, context + 1, 1)
    batches = windows[torch.randint(len(windows), (steps, batch))]
    held_out = held_out.unfold(0, context + 1, context)
    if len(held_out) < 32:
        raise SystemExit("The text is too short to hold some out. Give one with more paragraphs.")
    model = CharacterModel(len(alphabet), settings, make_optimizer)
    trainer = L.Trainer(
        accelerator=settings["device"],
        devices=1,
        strategy=FSDP2Strategy(master_weights=False if pattern == "risky" else None),
        plugins=[MixedPrecisionPlugin(precision)],
        gradient_clip_val=1.0,
        max_epochs=1,
        val_check_interval=steps // CHECKS,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(batches, batch_size=None), DataLoader(held_out, batch_size=32, drop_last=True))
    return model.curve


def report(curves):
    """Prints the table. Returns whether B and A end within 0.5% of fp32, or within its spread between seeds."""
    finals = {pattern: [curve[-1][1] for curve in runs] for pattern, runs in curves.items()}
    base, spread = statistics.fmean(finals["fp32"]), max(finals["fp32"]) - min(finals["fp32"])
    print("| Pattern | Held-out loss | By seed | Against fp32 | By seed |\n|---|---|---|---|---|")
    for pattern, losses in finals.items():
        each = ", ".join(f"{loss:.4f}" for loss in losses)
        by_seed = ", ".join(f"{ours / theirs - 1:+.2%}" for ours, theirs in zip(losses, finals["fp32"], strict=True))
        mean = statistics.fmean(losses)
        print(f"| {pattern} | {mean:.4f} | {each} | {mean / base - 1:+.2%} | {by_seed} |")
    print(f"\nfp32's spread between seeds: {spread / base:.2%}")
    gaps = [abs(statistics.fmean(finals[pattern]) - base) for pattern in MUST_MATCH if pattern in finals]
    return all(gap <= max(0.005 * base, spread) for gap in gaps)


def plot(curves, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    absolute, relative = figure.subplots(1, 2)
    steps = [step for step, _ in curves["fp32"][0]]
    losses = {pattern: torch.tensor(runs)[..., 1] for pattern, runs in curves.items()}
    for pattern, loss in losses.items():
        gap = 100 * (loss / losses["fp32"] - 1)
        (line,) = absolute.plot(steps, loss.mean(0), label=pattern)
        relative.plot(steps, gap.mean(0), color=line.get_color())
        relative.fill_between(steps, gap.amin(0), gap.amax(0), color=line.get_color(), alpha=0.15, linewidth=0)
    absolute.set(xlabel="step", ylabel="held-out loss, nats a character", title="Mean over seeds")
    relative.set(xlabel="step", ylabel="% above fp32 with the same seed", title="Mean and range over seeds")
    absolute.legend()
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    sizes = {"steps": 2000, "width": 48, "layers": 2, "context": 32, "batch": 4}
    for name, default in {**sizes, "seeds": 3, "threads": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default {default}")
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--text", type=Path, help="a UTF-8 file with blank lines between paragraphs")
    parser.add_argument("--results", type=Path, default=Path("runs/convergence.json"))
    parser.add_argument("--plot", type=Path, help="where to write the plot")
    parser.add_argument("--only", nargs="+", choices=PATTERNS, metavar="PATTERN", help="these patterns, and fp32")
    arguments = parser.parse_args()
    patterns = [pattern for pattern in PATTERNS if pattern in ("fp32", *(arguments.only or PATTERNS))]
    if arguments.width % 16 or arguments.steps % CHECKS:
        parser.error(f"--width must be a multiple of 16, and --steps of {CHECKS}")

    torch.set_num_threads(arguments.threads)
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", ".*(many workers|LeafSpec).*")
    texts = read_text(arguments.text)
    settings = {name: getattr(arguments, name) for name in (*sizes, "lr", "device")}
    settings["text"] = hashlib.sha256("".join(texts).encode()).hexdigest()[:12]
    print(f"{len(texts[0]):,} characters to train on, {len(texts[1]):,} held out; {settings}")

    kept = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
    runs = kept.setdefault(json.dumps(settings), {})
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    for seed in range(arguments.seeds):
        for pattern in patterns:
            if (key := f"{pattern}, seed {seed}") not in runs:
                start = time.process_time()
                runs[key] = train(pattern, seed, texts, settings)
                arguments.results.write_text(json.dumps(kept))
                print(f"{key}: {runs[key][-1][1]:.4f} after {time.process_time() - start:.0f} CPU s", flush=True)

    curves = {pattern: [runs[f"{pattern}, seed {seed}"] for seed in range(arguments.seeds)] for pattern in patterns}
    if arguments.plot:
        plot(curves, arguments.plot)
    if not report(curves):
        raise SystemExit("B or A ended further from fp32 than 0.5% and than the spread between seeds.")


if __name__ == "__main__":
    main()
