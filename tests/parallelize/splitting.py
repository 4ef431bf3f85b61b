"""Unchanged models for the three kinds of parallelism, and one process as their oracle."""

import os
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.parallelize.models import Dealt
from tests.training import Task, assert_close, make_trainer, plain_loop, weights

TENSOR, EXPERT, CONTEXT = ({f"{kind}_parallel_size": 2} for kind in ("tensor", "expert", "context"))
exhaustive = pytest.mark.skipif("EXHAUSTIVE" not in os.environ, reason="set EXHAUSTIVE=1")
TOKENS = 31  # odd, and longer than the check's input
SIZES = {
    "vocab_size": 64,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "use_cache": False,
}
MIXTURE = {
    "moe_intermediate_size": 8,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "output_router_logits": True,
    "router_aux_loss_coef": 0.5,
}


def always(count, cases):
    """The others of `cases` run under EXHAUSTIVE=1."""
    rest = (case if type(case) is tuple else (case,) for case in list(cases)[count:])
    return [*list(cases)[:count], *(pytest.param(*case, marks=exhaustive) for case in rest)]


def language_model(family="qwen3_moe", lora=None, **config):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = SIZES | (MIXTURE if family in ("qwen3_moe", "qwen3_next") else {}) | config
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes))
    if lora is None:
        return model
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=2, init_lora_weights=False, **lora))


class Talk(Task):
    def __init__(self, family="qwen3_moe", *, form=None, build=None, optimizer=None, **config):
        super().__init__(build or partial(language_model, family, **config), *filter(None, [optimizer]))
        self.form = form

    def loss(self, tokens, labels, index):
        places, inputs = torch.arange(tokens.shape[1], device=tokens.device), {}
        if self.form == "packed":  # the second document lies across the ranks
            inputs["position_ids"] = (places - 9 * (places >= 9) - 17 * (places >= 26)).expand_as(tokens)
        elif self.form == "padded":
            inputs["attention_mask"] = (places < 5 + tokens[:, :1] % 26).long()
        return self.model(input_ids=tokens, labels=labels, **inputs).loss


def texts(count=2, rows=4, length=TOKENS):
    tokens = torch.randint(3, 64, (count, rows, length), generator=torch.Generator().manual_seed(0))
    return [(each, each.clone()) for each in tokens]


def train(make, strategy, data, *, save=None, load=None, **options):
    """Two micro-batches for each step, with clipping."""
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5, **options}
    module, trainer = make(), make_trainer(strategy=strategy, **options)
    trainer.fit(module, Dealt(data), ckpt_path=load)
    if save:
        trainer.save_checkpoint(save)
    return weights(module)


def batches_at_once(strategy, size=2):
    return size // strategy.get("tensor_parallel_size", 1) // strategy.get("context_parallel_size", 1)


def oracle(make, strategy, data, size=2, **options):
    return plain_loop(make, data, size=batches_at_once(strategy, size), **{"accumulate": 2, "clip": 0.5, **options})


def assert_trains_as_one_process(ranks, make, strategy, data=None, size=2, **options):
    data = data or texts()
    assert_close(ranks(size, train, make, strategy, data, **options), oracle(make, strategy, data, size), 2e-6)


def refusals(ranks, make, strategy, data=None, **options):
    """Of a run that stops before its first update."""

    def run():
        trainer = make_trainer(strategy=strategy, **options)
        try:
            trainer.fit(make(), Dealt(data or texts()))
        except Exception as error:
            assert trainer.global_step == 0
            return str(error)
        raise AssertionError("it trained")

    return ranks(2, run)


# A model that is not transformers'.


class Experts(nn.Module):
    def __init__(self, count=4, width=8):
        super().__init__()
        self.stack = nn.Parameter(torch.randn(count, width, width) / 3)

    def forward(self, tokens, choices, scales):
        return (torch.einsum("nw,nkwv->nkv", tokens, self.stack[choices]).tanh() * scales[..., None]).sum(1)


class OwnBlock(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.norm, self.head_norm = nn.LayerNorm(width), nn.RMSNorm(2)
        self.router, self.experts = nn.Linear(width, 4), Experts()

    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    def forward(self, x):
        q, k, v = (layer(self.norm(x)).unflatten(-1, (-1, 2)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        x = x + self.out(self.attend(self.head_norm(q), k, v).transpose(1, 2).flatten(2))
        scales, choices = self.router(x.flatten(0, 1)).softmax(-1).topk(2)
        return x + self.experts(x.flatten(0, 1), choices, scales).view_as(x)


OWN_PLAN = {
    **{f"layers.*.{name}": "colwise" for name in "qkv"},
    "layers.*.out": "rowwise",
    "layers.*.head_norm": "replicated_with_grad_allreduce",
    "layers.*.experts": "ep_dispatch_experts",
}


class OwnModel(nn.Module):
    def __init__(self, block=OwnBlock):
        super().__init__()
        self.embedding, self.head = nn.Embedding(64, 8, padding_idx=3), nn.Linear(8, 64)
        self.layers = nn.ModuleList([block(), block()])

    def forward(self, tokens):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x)
        return x


class Own(Task):
    def __init__(self, block=OwnBlock, **options):
        super().__init__(partial(OwnModel, block), **options)

    def loss(self, tokens, labels, index):
        return F.cross_entropy(self.model.head(self.model(tokens))[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
