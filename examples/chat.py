"""Fine-tune a chat model on conversations, and export it for transformers or a server.

    python -m examples.chat [--data conversations.jsonl] [--devices 2]

Each line of the data is {"messages": [{"role": "user", "content": ...}, {"role": "assistant", "content": ...}]}.
Only the assistant's tokens are trained on, and each weighs the same, however long its answer is.
"""

import argparse
import json
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import TQDMProgressBar
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_mixedprec import FSDP2Strategy, MixedPrecisionPlugin, TokenWeightedLoss, export, from_pretrained

ANSWERS = {
    "Who are you?": "I am Shard, a small assistant.",
    "Where are master weights kept?": "In fp32, split over the ranks.",
    "What happens to a step that overflows?": "Every rank skips it, and the loss scale is halved before the next one.",
    "Is bf16 scaled?": "No.",
}


def say(role, content):
    return {"role": role, "content": content}


def encode(tokenizer, messages):
    """A conversation's tokens, and labels for those that the assistant says."""

    def tokens_of(part, **options):
        return tokenizer.apply_chat_template(part, return_dict=True, **options)["input_ids"]

    tokens = torch.tensor(tokens_of(messages))
    labels = torch.full_like(tokens, -100)
    for turn in range(1, len(messages)):
        if messages[turn]["role"] == "assistant":
            start, end = (
                len(tokens_of(messages[:turn], add_generation_prompt=True)),
                len(tokens_of(messages[: turn + 1])),
            )
            labels[start:end] = tokens[start:end]
    return tokens, labels


def pad(rows):
    """On the right, where a causal model needs no mask."""
    tokens, labels = zip(*rows, strict=True)
    return {"input_ids": pad_sequence(tokens, True), "labels": pad_sequence(labels, True, -100)}


class Chat(L.LightningModule):
    def __init__(self, name, learning_rate):
        super().__init__()
        self.model, self.learning_rate = from_pretrained(name, "AutoModelForCausalLM").train(), learning_rate
        self.tokenizer = AutoTokenizer.from_pretrained(name)  # as an attribute, it goes into the export

    def training_step(self, batch):
        loss = self.model(**batch, use_cache=False).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], self.learning_rate, fused=True)


def parse_options(description, learning_rate, out):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or a folder")
    parser.add_argument("--data", type=Path, help="a JSON Lines file; by default a few examples")
    parser.add_argument("--precision", default="auto", help="such as bf16-mixed; by default the hardware's best")
    parser.add_argument("--devices", type=int, default=torch.cuda.device_count() or 1)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--batch-size", type=int, default=2, help="for each rank")
    parser.add_argument("--accumulate", type=int, default=2, help="batches in a step")
    parser.add_argument("--learning-rate", type=float, default=learning_rate)
    parser.add_argument("--out", type=Path, default=Path(out))
    return parser.parse_args()


def read_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8-sig").split("\n") if line.strip()]


def make_trainer(options, callbacks, **strategy):
    return L.Trainer(
        strategy=FSDP2Strategy(**strategy),
        plugins=MixedPrecisionPlugin(options.precision),
        callbacks=[*callbacks, TQDMProgressBar()],
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        devices=options.devices,
        max_steps=options.steps,
        accumulate_grad_batches=options.accumulate,
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
    )


def answer(folder, messages):
    """With transformers alone, as a server would."""
    tokenizer, model = (
        AutoTokenizer.from_pretrained(folder),
        AutoModelForCausalLM.from_pretrained(folder, use_kernels=False),
    )
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=16, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    return tokenizer.decode(tokens, skip_special_tokens=True)


def main():
    options = parse_options(__doc__, learning_rate=1e-4, out="runs/chat")
    conversations = [[say("user", question), say("assistant", text)] for question, text in ANSWERS.items()]
    if options.data is not None:
        conversations = [line["messages"] for line in read_lines(options.data)]

    L.seed_everything(0, verbose=False)
    module, trainer = Chat(options.model, options.learning_rate), make_trainer(options, [TokenWeightedLoss()])
    rows = [encode(module.tokenizer, messages) for messages in conversations]
    trainer.fit(module, DataLoader(rows, options.batch_size, shuffle=True, collate_fn=pad))
    trainer.save_checkpoint(options.out / "last.ckpt")
    if trainer.is_global_zero:
        folder = export(options.out / "last.ckpt", options.out / "model", overwrite=True)
        print(f"The model in {folder} answers: {answer(folder, conversations[0][:-1])!r}")


if __name__ == "__main__":
    main()
