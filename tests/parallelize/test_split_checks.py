"""The gradient faults that other libraries have shipped, planted here. The check or `verify` must catch each."""

import json
import re
from collections import UserList
from contextlib import ExitStack
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_mixedprec import FSDP2Strategy
from lightning_mixedprec.cli import main
from lightning_mixedprec.cli.config.classes import ClassSpec
from lightning_mixedprec.cli.config.target import Target
from lightning_mixedprec.cli.verify.ranks import Ranks
from lightning_mixedprec.cli.verify.settings import Settings
from lightning_mixedprec.cli.verify.stages import Verification
from lightning_mixedprec.compat.patch import Patch
from lightning_mixedprec.distributed import cuts
from lightning_mixedprec.fsdp import reduction
from lightning_mixedprec.loss import cross_entropy
from lightning_mixedprec.parallelize import expert_parallel, split_check, splitting
from lightning_mixedprec.parallelize.context import attention
from lightning_mixedprec.parallelize.context.split_tensor import SplitTensor
from lightning_mixedprec.precision import grad_norm
from tests.parallelize.models import Dealt
from tests.parallelize.splitting import (
    CONTEXT,
    EXPERT,
    OWN_PLAN,
    TENSOR,
    Experts,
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
from tests.training import assert_same_training, make_trainer, weights

PLAN = {"parallel_plan": OWN_PLAN}


def around(owner, name, fault):
    stock = getattr(owner, name)
    return Patch(owner, name, lambda *args, **kwargs: fault(stock, *args, **kwargs))


def without_mask(stock, func, args, kwargs):
    return stock(func, args, {**kwargs, "attn_mask": None, "is_causal": True})


def counting_each_copy(stock, gradients, device, world, join=False):
    parts = [gradient.to_local() for gradient in gradients]
    return sum(part.float().square().sum() for part in parts) + torch.zeros((), device=device)


def counting_experts_as_copies(stock, gradients, device, world, join=False):
    return stock([gradient / 2**0.5 if gradient.ndim == 3 else gradient for gradient in gradients], device, world)


def shifting_after_the_split(stock, ctx, hidden, weight, bias, labels, *rest):
    return stock(ctx, hidden, weight, bias, torch.cat([labels[:-1], labels.new_full((1,), -1)]), *rest)


def on_routers_logits(change):
    return around(SplitTensor, "whole", lambda stock, t: change(t, stock(t)) if t.shape[1:] == (4,) else stock(t))


FAULTS = {
    "experts' gradients are not divided": lambda: around(
        expert_parallel,
        "_averaged",
        lambda stock, forward, module, plain, _, *args: stock(forward, module, plain, 1, *args),
    ),
    "the split scales gradients": lambda: around(
        cuts._FirstPart, "backward", lambda stock, ctx, gradient: stock(ctx, 2 * gradient)
    ),
    "masks are dropped": lambda: Patch(
        attention, "_RULES", {"scaled_dot_product_attention": partial(without_mask, attention._sdpa)}
    ),
    "the norm counts each copy": lambda: around(grad_norm, "_squares", counting_each_copy),
    "the norm takes experts for copies": lambda: around(grad_norm, "_squares", counting_experts_as_copies),
    "the loss is a mean of the ranks' parts": lambda: around(splitting, "summed", lambda f, *a, **k: f(*a, **k) / 2),
    "labels are shifted after the split": lambda: around(cross_entropy._InPieces, "forward", shifting_after_the_split),
    "the router's loss is dead": lambda: on_routers_logits(lambda _, whole: whole.detach()),
    "the router's loss sees one rank's tokens": lambda: on_routers_logits(lambda tensor, _: tensor.part),
    "16-bit gradients become zero": lambda: around(
        reduction, "_sum_rows", lambda stock, rows, total, n: stock(rows * (rows.itemsize > 2), total, n)
    ),
}


class Planting:
    """The fault is there while a run of ours lasts."""

    fault = None

    def setup(self, stage):
        self.patches = ExitStack()
        if self.fault and isinstance(self.trainer.strategy, FSDP2Strategy):
            self.patches.enter_context(FAULTS[self.fault]())

    def teardown(self, stage):
        self.patches.close()

    def train_dataloader(self):
        return DataLoader(TensorDataset(*map(torch.cat, zip(*texts(), strict=True))), 2)


@pytest.mark.parametrize(
    ("fault", "make", "strategy", "words"),
    [
        (
            "experts' gradients are not divided",
            Own,
            EXPERT | PLAN,
            "model.layers.0.experts.stack a gradient that is about",
        ),
        ("the split scales gradients", Own, CONTEXT, "its input a gradient that is about"),
        ("masks are dropped", partial(Talk, "llama", form="packed"), CONTEXT, "gives an output"),
        ("masks are dropped", partial(Talk, "mistral", sliding_window=5), CONTEXT, "gives an output"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_check_stops_a_fault_in_a_block(ranks, fault, make, strategy, words):
    def run():
        with FAULTS[fault]():
            return refusals(lambda _, function: function(), make, strategy)

    for said in ranks(2, run):
        assert said.startswith(f"Under {next(iter(strategy))}=2, model.") and words in said, said


@pytest.mark.core
@pytest.mark.parametrize("precision", always(1, ["bf16-mixed", "32-true"]))
def test_a_norm_for_each_head_that_misses_its_sum_is_named_with_the_fix(ranks, precision):
    plan = {name: style for name, style in OWN_PLAN.items() if "norm" not in name}
    for said in refusals(ranks, Own, TENSOR | {"parallel_plan": plan}, precision=precision):
        assert said.startswith("Under tensor_parallel_size=2, model.layers.0 (OwnBlock) gives model.layers.0.head_norm")
        assert "parallel_plan={'model.layers.*.head_norm': 'replicated_with_grad_allreduce'}" in said


SWITCH = {"step": 0}


class Stepping(Own):
    def on_train_batch_start(self, batch, index):
        SWITCH["step"] = self.global_step


class MixingHeadsLater(OwnBlock):
    def mixes(self, length):
        return SWITCH["step"] >= 2

    def attend(self, q, k, v):
        output = super().attend(q, k, v)
        return output + output.mean(1, keepdim=True) if self.mixes(q.shape[2]) else output


class MixingHeadsWhenLong(MixingHeadsLater):
    def mixes(self, length):
        return length > 28


class MixingTokens(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(8, 32), torch.nn.GELU(), torch.nn.Linear(32, 8))

    def forward(self, x):
        return super().forward(x.cumsum(-2) if SWITCH["step"] >= 2 else x)


class MixingTokensLater(OwnBlock):
    def __init__(self):
        super().__init__()
        self.mlp = MixingTokens()

    def forward(self, x):
        return super().forward(x + self.mlp(x))


@pytest.mark.parametrize(
    ("block", "strategy", "step", "words"),
    [
        (MixingHeadsLater, TENSOR | PLAN, 2, "gives an output"),
        (MixingHeadsWhenLong, TENSOR | PLAN, 0, "gives an output"),
        (MixingTokensLater, {"activation_checkpointing": "tiled"}, 2, "in tiles so far"),
        pytest.param(
            *(MixingTokensLater, CONTEXT | {"compile_blocks": {"backend": "aot_eager"}}, 2, "begun to mix tokens"),
            marks=pytest.mark.long,
        ),
    ],
)
def test_a_path_that_the_first_check_did_not_take_is_checked_before_its_update(ranks, block, strategy, step, words):
    def run():
        trainer = make_trainer(strategy=strategy)
        with pytest.raises(RuntimeError, match=words):
            trainer.fit(Stepping(block), Dealt(texts(4)))
        return trainer.global_step

    assert ranks(2, run) == [step, step]


class ReturningQueries(OwnBlock):
    def forward(self, x):
        return super().forward(x), self.q(x).square().mean()


class KeepingOutputs(Experts):
    def forward(self, *routing):
        self.kept = super().forward(*routing)
        return self.kept


@pytest.mark.parametrize(
    ("strategy", "words"),
    [(TENSOR, "the output of model.layers.0.q before"), (EXPERT, "a value from inside model.layers.0.experts")],
    ids=["tensor", "expert"],
)
def test_a_side_loss_on_one_ranks_values_is_stopped_whenever_it_begins(ranks, strategy, words):
    class Penalized(Own):
        def __init__(self):
            super().__init__(ReturningQueries)
            self.model.layers[0].experts = KeepingOutputs()

        def loss(self, tokens, labels, index):
            x, queries = self.model.layers[0](self.model.embedding(tokens))
            side = queries if "tensor_parallel_size" in strategy else self.model.layers[0].experts.kept.mean()
            return self.model.layers[1](x)[0].square().mean() + (side if index == 5 else 0)

    def run():
        trainer = make_trainer(strategy=strategy | PLAN)
        with pytest.raises(RuntimeError, match=words):
            trainer.fit(Penalized(), Dealt(texts(6, length=5)))
        return trainer.global_step

    assert ranks(2, run) == [5, 5]


@pytest.mark.long
@pytest.mark.parametrize(("begins", "words"), [(0, "No update was made"), (4, "Compilation may have hidden")])
def test_a_side_loss_from_inside_a_compiled_block_is_stopped(ranks, begins, words):
    class Penalized(Own):
        def loss(self, tokens, labels, index):
            x, queries = self.model.layers[0](self.model.embedding(tokens))
            return self.model.layers[1](x)[0].square().mean() + (queries if index >= begins else 0)

    def run():
        trainer = make_trainer(strategy=TENSOR | PLAN | {"compile_blocks": {"backend": "aot_eager"}})
        with pytest.raises(RuntimeError, match=rf"the output of model\.layers\.0\.q before.*{words}"):
            trainer.fit(Penalized(ReturningQueries), Dealt(texts(12, length=5)))
        return trainer.global_step

    assert min(steps := ranks(2, run)) == max(steps) >= begins


def test_a_later_kind_of_block_is_checked_too(ranks):
    class AcrossHeads(OwnBlock):
        def attend(self, q, k, v):
            return super().attend(q, k, v - v.mean(1, keepdim=True))

    def make():
        module = Own()
        module.model.layers.extend([AcrossHeads(), AcrossHeads()])
        return module

    for said in refusals(ranks, make, TENSOR | PLAN):
        assert "model.layers.2 (AcrossHeads) gives an output that is" in said


@exhaustive
def test_heads_that_the_size_does_not_divide_are_refused_and_may_be_left_whole(ranks):
    make = partial(Talk, "llama", hidden_size=12, num_attention_heads=3, num_key_value_heads=3)
    assert all("Choose a size that divides its heads" in said for said in refusals(ranks, make, TENSOR))
    assert_trains_as_one_process(ranks, make, TENSOR | {"parallel_plan": {"self_attn.*": "replicate"}})


@pytest.mark.parametrize("way", ["an argument", "a global"])
def test_the_check_leaves_no_trace_in_what_blocks_share(ranks, way):
    class Sharing(OwnBlock):
        def forward(self, x, shared):
            shared.append(x := super().forward(x))
            return x

    class Reading(OwnBlock):
        def forward(self, x, shared):
            return super().forward(x) + (shared[-1].mean() * len(shared) if way == "an argument" else Reading.scale)

    class Shared(UserList):
        def __init__(self, items=()):
            super().__init__([torch.zeros(1), *items])

    class Passing(Own):
        def __init__(self):
            super().__init__()
            self.model.layers = torch.nn.ModuleList([Sharing(), Sharing(), Reading(), Reading()])

        def loss(self, tokens, labels, index):
            x, shared = self.model.embedding(tokens), Shared()
            Reading.scale = self.model.head.bias.sum()
            for layer in self.model.layers:
                x = layer(x, shared)
            return x.square().mean()

    assert_trains_as_one_process(ranks, Passing, TENSOR | PLAN)


def test_a_back_end_that_needs_16_bits_does_not_stop_the_check(ranks):
    def narrow(module, query, key, value, mask, **kwargs):
        assert value.itemsize == 2
        output = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return output.transpose(1, 2), None

    def run():
        from transformers import AttentionInterface

        AttentionInterface.register("narrow", narrow)
        return train(partial(Talk, "llama", attn_implementation="narrow"), TENSOR, texts(), precision="bf16-mixed")

    make = partial(Talk, "llama")
    assert_same_training(ranks(2, run), oracle(make, TENSOR, texts()), weights(make()), share=0.2)


def test_a_large_mixture_is_checked_with_fewer_experts(ranks):
    def run():
        with Patch(split_check, "_MOST_EXPERT_ELEMENTS", 1), FAULTS["experts' gradients are not divided"]():
            return refusals(lambda _, function: function(), Talk, EXPERT)

    assert all(re.search("experts.[a-z_]+ a gradient that is about", said) for said in ranks(2, run))


class PlantedOwn(Planting, Own):
    def __init__(self, fault=None):
        super().__init__()
        self.fault = fault


class PlantedTalk(Planting, Talk):
    def __init__(self, fault=None):
        super().__init__(num_hidden_layers=2, attention_dropout=0.1 if fault is None else 0.0)
        self.fault = fault


class PlantedFusing(PlantedOwn):
    def loss(self, tokens, labels, index):
        return cross_entropy.linear_cross_entropy(self.model(tokens)[:, :-1], self.model.head.weight, labels[:, 1:])


@pytest.fixture(scope="module")
def verifiers():
    with Ranks(2, "cpu", 120, reuse=True) as ranks:
        yield ranks


@pytest.mark.long
@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("fault", "module", "strategy"),
    [
        ("the norm counts each copy", "PlantedOwn", TENSOR | PLAN),
        ("the norm counts each copy", "PlantedOwn", {"replicate_size": 2}),
        ("the norm takes experts for copies", "PlantedOwn", EXPERT | PLAN),
        ("the loss is a mean of the ranks' parts", "PlantedFusing", CONTEXT),
        ("labels are shifted after the split", "PlantedFusing", CONTEXT),
        ("the router's loss is dead", "PlantedTalk", CONTEXT),
        ("the router's loss sees one rank's tokens", "PlantedTalk", CONTEXT),
        ("16-bit gradients become zero", "PlantedOwn", EXPERT | PLAN),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_verify_finds_a_fault_outside_the_blocks(verifiers, fault, module, strategy):
    settings = Settings(strategy=strategy, trainer={"gradient_clip_val": 0.05} if "norm" in fault else {})
    for planted in (None, fault):
        target = Target(ClassSpec(f"{__name__}:{module}", {"fault": planted}))
        verification = Verification(target, verifiers, 1, str)
        if "16-bit" in fault:
            stage = verification.against_autocast(settings)
        else:
            stage = verification.against_ddp(settings.in_full_precision())
        assert (stage.error, bool(stage.differences)) == (None, planted is not None)


@exhaustive
@pytest.mark.cpu_only
def test_the_verify_command_takes_the_arguments(capsys):
    sizes = [f"--strategy-arg={kind}_parallel_size=8" for kind in ("expert", "context")]
    arguments = [f"{__name__}:PlantedOwn", f"--strategy-arg=parallel_plan={json.dumps(OWN_PLAN)}", *sizes]
    assert main(["verify", "--quiet", "--accelerator=cpu", "--steps=1", *arguments]) == 0
    assert "context_parallel_size is 2 here" in capsys.readouterr().out
