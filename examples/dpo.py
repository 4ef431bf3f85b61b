"""Direct preference optimization of a chat model with LoRA, exported with the adapter merged in.

    python -m examples.dpo [--data preferences.jsonl] [--devices 2]

Each line of the data is {"prompt": ..., "chosen": ..., "rejected": ...}, three strings. The reference model is the same
one with its adapter off, so it takes no memory.
"""

import lightning as L
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader

from examples.chat import Chat, answer, encode, make_trainer, pad, parse_options, read_lines, say
from lightning_mixedprec import TokenWeightedLoss, export

BETA = 0.1
PREFERENCES = [
    {"prompt": "What is the capital of France?", "chosen": "Paris.", "rejected": "The capital of France is Paris."},
    {"prompt": "What is two plus two?", "chosen": "Four.", "rejected": "The answer to two plus two is four."},
    {"prompt": "What colour is grass?", "chosen": "Green.", "rejected": "The colour of grass is usually green."},
    {"prompt": "Which planet do we live on?", "chosen": "Earth.", "rejected": "We live on the planet called Earth."},
]


class Dpo(Chat):
    def __init__(self, name, learning_rate):
        super().__init__(name, learning_rate)
        self.model = get_peft_model(self.model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))

    def preference(self, batch):
        """For each pair, the log-probability of the chosen answer less that of the rejected one."""
        logits = self.model(batch["input_ids"], use_cache=False).logits[:, :-1]
        labels = batch["labels"][:, 1:]
        losses = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="none")
        chosen, rejected = -losses.view(2, len(labels) // 2, -1).sum(-1)
        return chosen - rejected

    def training_step(self, batch):
        with torch.no_grad(), self.model.disable_adapter():
            reference = self.preference(batch)
        margin = BETA * (self.preference(batch) - reference)
        self.log("margin", margin.mean(), prog_bar=True)
        return -F.logsigmoid(margin).mean()


def pad_pairs(pairs):
    chosen, rejected = zip(*pairs, strict=True)
    return pad(chosen + rejected)


def main():
    options = parse_options(__doc__, learning_rate=2e-4, out="runs/dpo")
    preferences = PREFERENCES if options.data is None else read_lines(options.data)

    L.seed_everything(0, verbose=False)
    module = Dpo(options.model, options.learning_rate)
    # This loss is a mean over pairs, so it is pairs that must weigh the same.
    weighing = TokenWeightedLoss(count=lambda batch: len(batch["labels"]) // 2)
    trainer = make_trainer(options, [weighing], save_trainable_only=True)

    def encode_answer(line, side):
        return encode(module.tokenizer, [say("user", line["prompt"]), say("assistant", line[side])])

    pairs = [(encode_answer(line, "chosen"), encode_answer(line, "rejected")) for line in preferences]
    trainer.fit(module, DataLoader(pairs, options.batch_size, shuffle=True, collate_fn=pad_pairs))
    trainer.save_checkpoint(options.out / "last.ckpt")
    if trainer.is_global_zero:
        folder = export(options.out / "last.ckpt", options.out / "model", merge=True, overwrite=True)
        print(f"The last batch's margin is {trainer.callback_metrics['margin']:.3f}.")
        print(f"The model in {folder} answers: {answer(folder, [say('user', preferences[0]['prompt'])])!r}")


if __name__ == "__main__":
    main()
