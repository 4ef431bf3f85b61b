"""Tiny transformers models with random weights, their batches, and a task that trains any of them."""

import lightning as L
import pytest
import torch
import transformers as hf
from peft import LoraConfig, get_peft_model

from tests.training import sgd

VOCAB = 23  # odd, so that shards are uneven
_SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = {**_SIZES, **_TEXT, "num_key_value_heads": 1, "initializer_range": 0.1}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.1}
_GPT2 = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16, "initializer_range": 0.1}

# The class, its configuration, what LoRA adapts, and the module that a partial freeze freezes.
ZOO = {
    "llama": (hf.LlamaForCausalLM, _DECODER, ["q_proj", "v_proj"], "model.layers.0"),
    "gpt2": (
        hf.GPT2LMHeadModel,
        {**_GPT2, **_TEXT, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
        ["c_attn"],
        "lm_head",
    ),
    "t5": (
        hf.T5ForConditionalGeneration,
        {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}
        | {**_TEXT, "decoder_start_token_id": 0, "feed_forward_proj": "gated-gelu"},
        ["q", "wo"],
        "encoder.block.0",
    ),
    "bert": (
        hf.BertForMaskedLM,
        {**_SIZES, **_TEXT, **_NO_DROPOUT, "max_position_embeddings": 16},
        ["query", "value"],
        "bert.encoder.layer.0.attention",
    ),
    "mixtral": (
        hf.MixtralForCausalLM,
        {**_DECODER, "num_local_experts": 3, "num_experts_per_tok": 2},
        ["q_proj", "v_proj"],
        "model.layers.0",
    ),
    "vit": (
        hf.ViTForImageClassification,
        {**_SIZES, **_NO_DROPOUT, "image_size": 16, "patch_size": 8, "num_labels": 3},
        ["q_proj", "v_proj"],
        "vit.embeddings",
    ),
    "resnet": (
        hf.ResNetForImageClassification,
        {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [2, 1], "layer_type": "basic", "num_labels": 3}
        | {"hidden_act": "silu"},
        ["convolution"],
        "resnet.encoder.stages.0",
    ),
}


def build(name, **overrides):
    kind, settings, *_ = ZOO[name]
    torch.manual_seed(0)
    return kind(kind.config_class(**{**settings, **overrides}))


def with_lora(model, name="llama", **options):
    torch.manual_seed(1)
    settings = {"r": 2, "target_modules": ZOO[name][2], "fan_in_fan_out": name == "gpt2"}
    return get_peft_model(model, LoraConfig(**{**settings, **options}))


def batches_for(name, count, size=4):
    generator = torch.Generator().manual_seed(2)
    if name in ("vit", "resnet"):
        images = torch.randn(count, size, 3, 16, 16, generator=generator)
        return list(zip(images, torch.randint(3, (count, size), generator=generator), strict=True))
    return [(tokens, tokens) for tokens in torch.randint(3, VOCAB, (count, size, 6), generator=generator)]


def error_of(function, *args, **kwargs):
    """For errors that all ranks raise together. `Ranks.errors` would restart them, and transformers imports slowly."""
    with pytest.raises(ValueError) as raised:
        function(*args, **kwargs)
    return str(raised.value)


class FineTune(L.LightningModule):
    def __init__(self, build, optimizer=sgd):
        super().__init__()
        self.build, self.make_optimizer, self.model = build, optimizer, None

    def configure_model(self):
        if self.model is None:
            self.model = self.build()

    def loss(self, x, y, index):
        return self.model(x, labels=y.contiguous()).loss

    def training_step(self, batch, index):
        return self.loss(*batch, index)

    def configure_optimizers(self):
        if self.model is None:  # in the plain loop
            self.model = self.build().to(self.device)
        return self.make_optimizer(self.parameters())
