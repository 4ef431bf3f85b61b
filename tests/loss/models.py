"""Tiny transformers language models, and a module that trains on their own loss."""

import torch

from tests.training import Task

VOCABULARY, TOKENS = 200, 36
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 8,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "phi": {},  # its head has a bias
    "gemma2": {"final_logit_softcapping": 2.0, "head_dim": 4},
    "cohere": {"logit_scale": 0.5},
    "granite": {"logits_scaling": 4.0},
}


def language_model(family="llama", **lora):
    from transformers import AutoConfig, AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES, **FAMILIES[family]))
    if not lora:
        return model
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=2, init_lora_weights=False, **lora))


def texts(count, length=TOKENS):
    """Global batches of tokens and labels. Every row ignores as many labels, so ranks weigh the same."""
    tokens = torch.randint(3, VOCABULARY, (count, 4, length), generator=torch.Generator().manual_seed(0))
    return [(rows, rows.index_fill(1, torch.tensor([2, 3]), -100)) for rows in tokens]


class LanguageTask(Task):
    def __init__(self, family="llama", **lora):
        super().__init__(lambda: language_model(family, **lora))

    def output(self, tokens, labels):
        return self.model(input_ids=tokens, labels=labels, use_cache=False)

    def loss(self, tokens, labels, index):
        return self.output(tokens, labels).loss
