"""The chat and DPO examples, cut down to a tiny model."""

import json
import sys

import pytest
import torch
import transformers

from examples import chat, dpo

TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] }}:{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


@pytest.fixture
def start(tmp_path, monkeypatch):
    """`start(example, lines, *flags)` runs an example on that data."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=384, eos_token_id=1, initializer_range=0.2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "base")
    transformers.ByT5Tokenizer(chat_template=TEMPLATE).save_pretrained(tmp_path / "base")

    def run(example, lines, *flags):
        (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, lines)))
        paths = [f"--model={tmp_path / 'base'}", f"--data={tmp_path / 'data.jsonl'}", f"--out={tmp_path}"]
        monkeypatch.setattr(sys, "argv", ["example", *paths, "--devices=1", "--precision=32-true", *flags])
        example.main()

    return run


def test_the_exported_chat_model_gives_the_answer_that_it_was_taught(start, capsys):
    lines = [{"messages": [chat.say("user", "Hi"), chat.say("assistant", "Yes")]}]
    start(chat, lines, "--steps=10", "--learning-rate=2e-2")
    assert "answers: 'Yes'" in capsys.readouterr().out


def test_only_the_assistants_tokens_are_labelled():
    tokenizer = transformers.ByT5Tokenizer(chat_template=TEMPLATE)
    turns = [chat.say(role, text) for role, text in zip(["user", "assistant"] * 2, "wxyz", strict=True)]
    _, labels = chat.encode(tokenizer, turns)
    assert tokenizer.decode(labels[labels != -100]) == "x</s>z</s>"


def test_the_merged_dpo_model_prefers_the_chosen_answer_more_than_its_base(start, tmp_path):
    start(dpo, [{"prompt": "Hi", "chosen": "Yes", "rejected": "Nah"}], "--steps=3", "--learning-rate=1e-2")

    def preference(folder):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        rows = [
            chat.encode(tokenizer, [chat.say("user", "Hi"), chat.say("assistant", text)]) for text in ("Yes", "Nah")
        ]
        chosen, rejected = (model(**chat.pad([row])).loss for row in rows)
        return rejected - chosen

    assert preference(tmp_path / "model") > preference(tmp_path / "base") + 0.5
