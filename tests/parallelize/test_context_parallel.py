"""Whatever a block does with its tokens, context parallelism gives one process's result, and splits what it can."""

import re
from collections import Counter
from functools import partial
from itertools import islice, repeat

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

from lightning_mixedprec import linear_cross_entropy
from lightning_mixedprec.compat.patch import Patch
from lightning_mixedprec.distributed.cuts import Cut
from lightning_mixedprec.loss import cross_entropy
from lightning_mixedprec.parallelize.context.attention import teach_split_tensors
from lightning_mixedprec.parallelize.context.rules import _pointwise
from lightning_mixedprec.parallelize.context.split_tensor import SplitTensor, is_split, split, whole_of
from tests.device import DEVICE
from tests.parallelize.splitting import (
    CONTEXT,
    TOKENS,
    Own,
    OwnBlock,
    Talk,
    always,
    assert_trains_as_one_process,
    exhaustive,
    oracle,
    refusals,
    texts,
    train,
)
from tests.training import assert_close

HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "shared_expert_intermediate_size": 8,
    **{f"linear_{name}": 4 for name in ("key_head_dim", "value_head_dim")},
    **{f"linear_num_{name}_heads": 2 for name in ("key", "value")},
}


def counting_tokens(make, path):
    """That layer must get only this rank's tokens."""

    def run():
        module, seen = make(), []
        layer = module.get_submodule(path)
        layer.register_forward_pre_hook(lambda _, args: seen.append(is_split(args[0]) or args[0].shape[1] < TOKENS))
        found = train(lambda: module, CONTEXT, texts())
        assert seen and all(seen)
        return found

    return run


@pytest.mark.parametrize(
    "make",
    always(
        2,
        [
            partial(Talk, "llama", form="padded", use_cache=True),
            partial(Talk, "mistral", form="packed", sliding_window=5, num_key_value_heads=1),
            partial(Talk, "llama", hidden_size=12, num_attention_heads=3, num_key_value_heads=3),
            partial(Talk, "gemma2", form="packed", sliding_window=5, attn_implementation="eager"),
            partial(Talk, "qwen3_next", **HYBRID),
        ],
    ),
    ids=["padded, with a cache", "packed, a window, one key head", "three heads", "eager", "hybrid"],
)
def test_masks_windows_and_other_mixers_are_exact(ranks, make):
    found = ranks(2, counting_tokens(make, "model.model.layers.1.self_attn.o_proj"))
    assert_close(found, oracle(make, CONTEXT, texts()), 2e-6)


def by_documents(module, query, key, value, mask, *, scaling, position_ids, **kwargs):
    """As FlashAttention, it needs plain tensors, and finds the documents by their positions."""
    assert type(query) is torch.Tensor and query.shape[2] == position_ids.shape[1]
    by_documents.heads = query.shape[1]
    key, value = (tensor.repeat_interleave(module.num_key_value_groups, 1) for tensor in (key, value))
    lengths = (position_ids[0] == 0).cumsum(0).unique_consecutive(return_counts=True)[1].tolist()
    documents = zip(*(tensor.split(lengths, 2) for tensor in (query, key, value)), strict=True)
    outputs = [F.scaled_dot_product_attention(*each, is_causal=True, scale=scaling) for each in documents]
    return torch.cat(outputs, 2).transpose(1, 2), None


def test_another_back_end_of_transformers_gets_all_tokens_and_some_heads(ranks):
    def run():
        from transformers import AttentionInterface

        AttentionInterface.register("by_documents", by_documents)
        make = partial(Talk, "llama", form="packed", num_key_value_heads=1, attn_implementation="by_documents")
        return train(make, CONTEXT, texts()), by_documents.heads

    found, heads = zip(*ranks(2, run), strict=True)
    expected = oracle(partial(Talk, "llama", form="packed", num_key_value_heads=1), CONTEXT, texts())
    assert_close(found, expected, 2e-6)
    assert heads == (2, 2)


@exhaustive
@pytest.mark.gpu_only
@pytest.mark.not_simulated("it cannot compute the values of a compiled flex attention")
def test_flex_attention(ranks):
    sizes = {"form": "packed", "hidden_size": 64, "head_dim": 16, "num_hidden_layers": 1}
    found = ranks(2, train, partial(Talk, "llama", attn_implementation="flex_attention", **sizes), CONTEXT, texts())
    assert_close(found, oracle(partial(Talk, "llama", **sizes), CONTEXT, texts()), 1e-4)


@pytest.mark.parametrize("reentrant", always(0, [False, True]))
def test_transformers_own_recomputation(ranks, reentrant):
    def make():
        module = Talk("llama")
        module.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return module

    assert_trains_as_one_process(ranks, make, CONTEXT)


class Encoder(nn.TransformerEncoderLayer):
    def __init__(self):
        super().__init__(8, 2, 16, 0.0, batch_first=True)


class TokensFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.after = nn.MultiheadAttention(8, 2), nn.Linear(8, 8)

    def forward(self, x):
        mask, y = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1), x.transpose(0, 1)
        return x + self.after(self.attention(y, y, y, attn_mask=mask)[0].transpose(0, 1))


@pytest.mark.parametrize(("block", "layer"), always(1, [(Encoder, "linear1"), (TokensFirst, "after")]))
def test_torchs_multihead_attention_is_split(ranks, block, layer):
    found = ranks(2, counting_tokens(make := partial(Own, block), f"model.layers.1.{layer}"))
    assert_close(found, oracle(make, CONTEXT, texts()), 2e-6)


class Running(torch.autograd.Function):
    """Only its backward pass reads `gate`."""

    @staticmethod
    def forward(ctx, x, weight, gate):
        ctx.save_for_backward(x, weight, gate)
        return x.cumsum(1) * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight, gate = ctx.saved_tensors
        return (gradient * weight).flip(1).cumsum(1).flip(1), (gradient * x.cumsum(1)).sum((0, 1)), gradient * gate


class Late(nn.Module):
    """It mixes tokens only beyond the length that the check sees."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return self.linear(x.roll(1, 1) if x.shape[1] > 28 else x)


class Keeping(nn.Linear):
    def forward(self, x):
        self.kept = super().forward(x)
        return self.kept.tanh()


def edited(block, x):
    y = block.linear(x)
    alias = y[..., :4]
    y[:, 20] = 1
    y[:, 2:18].mul_(2)
    y[..., 4:] = y[..., 4:] + 1
    return y + alias.sum(-1, keepdim=True)


def viewed(block, x):
    y = block.linear(x)
    stretch, turned = y[:, 3:20], y.mT
    y.mul_(2)
    y.transpose(0, 1)[5] = 0
    stretch[:, 2] += 1
    y.data.clamp_(-1, 1)
    with torch.inference_mode():
        z = x * 2
        scale = z.mean().item() + z.add_(1).mean().item()
    (w := x * 2).transpose(0, 1)[5].zero_()
    return turned.mT * scale + stretch.sum(1, keepdim=True) / 9 + w


def viewed_before_an_edit(block, x):
    y = block.linear(x)
    stretch = y[:, 3:20]
    y.mT.mul_(2)
    return viewed(block, x) + y * stretch.mean(1, keepdim=True)


HABITS = {
    "views and edits": viewed_before_an_edit,
    "a custom function": lambda block, x: Running.apply(x.tanh(), block.linear.bias, block.linear(x)).sin() / 9,
    "edits in place": edited,
    "a recurrence": lambda block, x: block.recurrence(x)[0],
    "a late mixer": lambda block, x: block.late(x),
    "a kept activation": lambda block, x: block.keeping(x) + block.keeping.kept.mean(1, keepdim=True),
    "batch norm": lambda block, x: block.batch_norm(x.mT).mT,
    "positions": lambda block, x: block.linear(x) * torch.arange(x.shape[1], device=x.device)[:, None].cos(),
    "tiles": lambda block, x: torch.cat([checkpoint(block.linear, t, use_reentrant=False) for t in x.chunk(3, 1)], 1),
    "einsum": lambda block, x: torch.einsum("...qk,...kd->...qd", torch.einsum("bqd,bkd->bqk", x, x).softmax(-1), x),
}


@pytest.mark.parametrize("habit", always(6, HABITS))
@pytest.mark.parametrize("recomputes", [False, pytest.param(True, marks=exhaustive)], ids=["", "recomputed"])
def test_whatever_mixes_tokens_gets_the_whole_sequence(ranks, habit, recomputes):
    class Habitual(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.late, self.keeping = nn.Linear(8, 8), Late(), Keeping(8, 8)
            self.recurrence, self.batch_norm = nn.GRU(8, 8, batch_first=True), nn.BatchNorm1d(8)

        def forward(self, x):
            return x + HABITS[habit](self, x)

    assert_trains_as_one_process(ranks, partial(Own, Habitual), CONTEXT | {"activation_checkpointing": recomputes})


def test_edits_through_two_slicings_of_one_tensor_are_refused(ranks):
    class Twice(nn.Linear):
        def forward(self, x):
            first = (y := super().forward(x))[:, 0]
            y.transpose(0, 1)[0].zero_()
            return y + first[:, None]

    for said in refusals(ranks, partial(Own, partial(Twice, 8, 8)), CONTEXT | {"blocks": ["Twice"]}):
        assert "edited in place, and another view" in said


class Warming(nn.Linear):
    """It begins to mix tokens after the check has seen it."""

    def __init__(self):
        super().__init__(8, 8)
        self.register_buffer("calls", torch.zeros(()))
        self.is_warm = False

    def mixes(self):
        return {"a global": lambda: Warming.index > 0, "a flag": lambda: self.is_warm}.get(Warming.by, self.counted)()

    def counted(self):
        return self.calls.add_(1) > 1

    def forward(self, x):
        return super().forward(x.roll(1, 1) if self.mixes() else x)


@pytest.mark.parametrize("by", always(1, ["a global", "a flag", "a buffer"]))
def test_a_layer_may_begin_to_mix_tokens_later(ranks, by):
    class Warmed(Own):
        def __init__(self):
            super().__init__(lambda: nn.Sequential(Warming(), nn.Tanh()))

        def loss(self, tokens, labels, index):
            Warming.by, Warming.index = by, index
            for layer in self.model.layers:
                layer[0].is_warm = index > 0
            return super().loss(tokens, labels, index)

    compiling = {} if by == "a global" else {"compile_blocks": {"backend": "aot_eager"}}
    assert_trains_as_one_process(ranks, Warmed, CONTEXT | compiling | {"blocks": ["Sequential"]})


def test_a_penalty_on_the_inputs_gradient_and_on_hooked_activations(ranks):
    class Linear(nn.Module):
        def __init__(self):
            super().__init__()
            self.mlp = nn.Sequential(nn.Linear(8, 8), nn.Tanh())

        def forward(self, x):
            return x + self.mlp(x) * x.mean(1, keepdim=True)

    class Penalized(Own):
        def loss(self, tokens, labels, index):
            seen = []
            with self.model.layers[0].mlp[0].register_forward_hook(lambda *call: seen.append(call[2])):
                start = self.model.embedding(tokens)
                end = self.model.layers[1](self.model.layers[0](start))
            (slope,) = torch.autograd.grad(end.square().mean(), start, create_graph=True)
            return end.square().mean() + 50 * slope.square().sum() + seen[0].std()

    assert_trains_as_one_process(ranks, partial(Penalized, Linear), CONTEXT)


def test_dropout_differs_between_the_ranks_stretches_and_is_the_same_when_recomputed(ranks):
    class Dropping(OwnBlock):
        def forward(self, x):
            Dropping.masks.append(mask := F.dropout(torch.ones_like(x), 0.5, self.training))
            return super().forward(x * mask)

    def run():
        found = []
        for recomputes in (False, True):
            Dropping.masks = []
            make = partial(Own, Dropping)
            found.append(train(make, CONTEXT | {"activation_checkpointing": recomputes}, texts(length=8)))
        return found, Dropping.masks[-1].part.cpu()

    found, (first, second) = zip(*ranks(2, run), strict=True)
    assert_close([plain for plain, _ in found], found[0][1], 1e-6)
    assert not torch.equal(first, second)


class Fusing(Own):
    def loss(self, tokens, labels, index):
        head = self.model.head
        return linear_cross_entropy(self.model(tokens)[:, :-1], head.weight, labels[:, 1:], head.bias)


@pytest.mark.parametrize(
    ("make", "plain"), always(1, [(Fusing, Own), (partial(Talk, "llama"),) * 2]), ids=["called", "lazy"]
)
def test_the_fused_loss_takes_each_ranks_own_tokens(ranks, make, plain):
    def run():
        scored, stock = [], cross_entropy._InPieces.forward

        def noting(ctx, hidden, *args):
            scored.append(len(hidden))
            return stock(ctx, hidden, *args)

        with Patch(cross_entropy._InPieces, "forward", staticmethod(noting)):
            return train(make, CONTEXT | {"fused_loss": True}, texts(), gradient_clip_val=None), scored[-1]

    found, scored = zip(*ranks(2, run), strict=True)
    assert_close(found, oracle(plain, CONTEXT, texts(), clip=None), 2e-6)
    assert all(60 <= count <= 62 for count in scored)


def on_samples():
    """Torch's own, of the operators that have a rule, with each dimension of the first operand cut in turn."""
    from torch.testing._internal.common_methods_invocations import op_db

    teach_split_tensors()
    rules = [
        (op, SplitTensor.rule_for(getattr(op.op, "__name__", "")) or SplitTensor.rule_for(op.name)) for op in op_db
    ]
    rules = [(op, rule) for op, rule in rules if rule and not re.search("empty|dropout|attention|jiterator", op.name)]
    pointwise, special = ([op for op, rule in rules if (rule is _pointwise) == wanted] for wanted in (True, False))
    counts, wrong = Counter(), []
    for operator, samples in [*zip(special, repeat(12)), *zip(pointwise, repeat(3))]:
        if torch.float32 not in operator.supported_dtypes(DEVICE):
            continue
        torch.manual_seed(0)
        for sample in islice(operator.sample_inputs(DEVICE, torch.float32), samples):
            call = sample.input, sample.args, sample.kwargs
            first = next((leaf for leaf in tree_leaves(call) if isinstance(leaf, torch.Tensor)), torch.zeros(()))
            for dim in (dim for dim, size in enumerate(first.shape) if size > 1 and first.layout == torch.strided):
                cut = Cut(dist.group.WORLD, dim, first.shape[dim])
                own = tree_map_only(torch.Tensor, lambda t: split(cut.part(t), cut) if t is first else t, call)  # noqa: B023
                expected = operator.op(sample.input, *sample.args, **sample.kwargs)
                try:
                    found = operator.op(own[0], *own[1], **own[2])
                    counts[any(map(is_split, tree_leaves(found)))] += 1
                    torch.testing.assert_close(
                        tree_map_only(torch.Tensor, whole_of, found), expected, equal_nan=True, rtol=1e-4, atol=1e-4
                    )
                except Exception as error:
                    wrong.append(f"{operator.name} of {tuple(first.shape)}, cut along {dim}, {str(error)[:80]}")
    return counts, wrong


@exhaustive
@pytest.mark.cpu_only
def test_each_rule_gives_what_the_whole_tensor_does(ranks):
    for counts, wrong in ranks(2, on_samples):
        assert not wrong, "\n".join(wrong[:30])
        assert counts[True] > counts[False] > 0
