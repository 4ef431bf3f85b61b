"""What DDP does beside averaging gradients. Each module trains under DDP and on shards, and the results are equal."""

import abc
import collections
import functools
import gc
import types
import typing
import weakref

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from tests.ranks import RankError, rank
from tests.training import (
    WIDTH,
    Block,
    Net,
    Task,
    assert_close,
    batches,
    fit,
    loader,
    make_trainer,
    plain_loop,
    weights,
)

MODES = {"resharding": {}, "resident": {"reshard_after_forward": False}}
in_both_modes = pytest.mark.parametrize("strategy", MODES.values(), ids=MODES)


def trained(make, strategy, steps=4, validate=False, **options):
    module, data = make(), loader(batches(steps))
    callbacks = options.pop("callbacks", list)()
    make_trainer(strategy=strategy, callbacks=callbacks, **options).fit(module, data, data if validate else None)
    return {name: value for name, value in weights(module).items() if "running" not in name}, getattr(
        module, "seen", []
    )


def assert_as_ddp(ranks, make, strategy=None, oracle=None, tolerance=1e-5, **options):
    expected = ranks(2, trained, oracle or make, "ddp", **options)
    for ours, of_ddp in zip(ranks(2, trained, make, strategy or {}, **options), expected, strict=True):
        torch.testing.assert_close(ours, of_ddp, rtol=tolerance, atol=tolerance)


# Whoever holds a parameter.

Pair = collections.namedtuple("Pair", "first second")


class Locked(dict):
    def __setitem__(self, key, value):
        raise TypeError("read-only")


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


def with_default(parameter):
    return lambda held=parameter: held


# How to hold a parameter, and how to get it back.
HOLDERS = {
    "dict subclass": (lambda p: Locked(key=p), lambda held: held["key"]),
    "key of a Counter": (lambda p: collections.Counter([p]), lambda held: next(iter(held))),
    "OrderedDict": (lambda p: collections.OrderedDict({p: 1, 2: 3}), lambda held: next(iter(held))),
    "namedtuple in a tuple": (lambda p: (Pair(0, p),), lambda held: held[0].second),
    "deque": (lambda p: collections.deque([p], maxlen=3), lambda held: held[0]),
    "list subclass": (lambda p: type("Own", (list,), {})([p]), lambda held: held[0]),
    "slots": (Slotted, lambda held: held.value),
    "class attribute": (lambda p: type("Own", (), {"value": p}), lambda held: held.value),
    "partial": (lambda p: functools.partial(lambda held: held, p), lambda held: held()),
    "default": (with_default, lambda held: held()),
    "mapping proxy": (lambda p: types.MappingProxyType({0: p}), lambda held: held[0]),
    "weak reference": (weakref.ref, lambda held: held()),
    "WeakSet": (lambda p: weakref.WeakSet([p]), lambda held: next(iter(held))),
    "WeakValueDictionary": (lambda p: weakref.WeakValueDictionary({0: p}), lambda held: held[0]),
    "WeakIdKeyDictionary": (lambda p: WeakIdKeyDictionary({p: 1}), lambda held: next(iter(held))),
}


@pytest.mark.parametrize("frozen", [False, True])
def test_any_holder_of_a_parameter_has_its_shard(ranks, frozen):
    def lost():
        module = Task(lambda: Net(depth=3))
        parameters = dict(zip(HOLDERS, module.parameters(), strict=False))
        module.held = {name: hold(parameters[name]) for name, (hold, _) in HOLDERS.items()}
        module.ids = types.SimpleNamespace(undecayed={id(p) for p in module.parameters() if p.ndim == 1})
        del parameters
        if frozen:
            gc.freeze()
        try:
            make_trainer().fit(module, loader(batches(1)))
        finally:
            gc.unfreeze()
        assert module.ids.undecayed == {id(p) for p in module.parameters() if p.ndim == 1}
        shards = dict(zip(HOLDERS, module.parameters(), strict=False))
        return [name for name, (_, get) in HOLDERS.items() if get(module.held[name]) is not shards[name]]

    assert ranks(2, lost) == [[], []]


def test_a_holder_that_the_collector_cannot_see_still_uses_the_shard(ranks):
    class InArray(Task):
        def __init__(self):
            super().__init__()
            self.array = np.empty(1, dtype=object)
            self.array[0] = self.model.layers[0].up.weight

        def on_before_optimizer_step(self, optimizer):
            self.array[0].grad.mul_(3)

    assert_as_ddp(ranks, InArray)


# Buffers.


class Centred(Block):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.statistics = kind, nn.BatchNorm1d(WIDTH)
        self.register_buffer("centre", None if kind == "made late" else torch.zeros(WIDTH), persistent=False)

    def forward(self, x):
        if self.centre is None:
            self.centre = x.new_zeros(WIDTH)
        output = super().forward(
            self.statistics(x) - self.centre.view(-1, WIDTH).mean(0) + self.statistics.running_mean
        )
        if self.training and self.kind == "grows":
            self.centre = torch.cat([self.centre, x.detach().mean(0)])
        elif self.training:
            self.centre = self.centre.lerp(x.detach().mean(0), 0.5)
        return output


class WithBuffers(Task):
    def __init__(self, kind):
        super().__init__(lambda: nn.Sequential(Centred(kind), Centred(kind), nn.Linear(WIDTH, 1)))
        self.automatic_optimization, self.seen = kind != "manual", []
        if kind == "ignored":
            self._ddp_params_and_buffers_to_ignore = ["model.0.centre"]

    def training_step(self, batch, index):
        loss = self.loss(*batch, index)
        if self.automatic_optimization:
            return loss
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()
        return None

    def validation_step(self, batch, index):
        self.seen.append(self.loss(*batch, index).item())


@pytest.mark.parametrize("kind", ["plain", "made late", "grows", "ignored", "manual"])
def test_buffers_are_shared_when_ddp_shares_them(ranks, kind):
    options = {} if kind == "manual" else {"accumulate_grad_batches": 2}
    assert_as_ddp(ranks, lambda: WithBuffers(kind), validate=True, max_epochs=2, **options)


def test_a_cache_that_grows_on_one_rank_is_left_alone(ranks):
    class Cached(Task):
        def __init__(self, as_buffer=True):
            super().__init__()
            if as_buffer:
                self.register_buffer("table", None, persistent=False)
            self.table = torch.arange(2.0)

        def loss(self, x, y, index):
            if len(self.table) < (needed := 2 + index * rank()):
                self.table = torch.arange(float(needed), device=x.device)
            return super().loss(x, y, index) * (1 + self.table[needed - 1].to(x.device))

    assert_as_ddp(ranks, Cached, oracle=lambda: Cached(as_buffer=False))


# Custom autograd Functions.


class Euler(torch.autograd.Function):
    """The adjoint method: it runs the blocks again in its backward pass, and differentiates them there."""

    @staticmethod
    def forward(ctx, field, state, *parameters):
        ctx.field, ctx.state = field, state
        ctx.save_for_backward(*parameters)
        return state + 0.2 * field(state)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            state = ctx.state.detach().requires_grad_()
            slope = ctx.field(state)
        to_state, *others = torch.autograd.grad(slope, (state, *ctx.saved_tensors), 0.2 * gradient)
        return None, gradient + to_state, *others


@in_both_modes
def test_a_function_that_is_given_a_blocks_weights_loses_no_gradient(ranks, strategy):
    class Adjoint(Task):
        def loss(self, x, y, index):
            x = self.model.stem(x)
            for layer in self.model.layers:
                x = Euler.apply(layer, x, *layer.parameters())
            return F.mse_loss(self.model.head(x), y)

    assert_as_ddp(ranks, Adjoint, strategy)


@in_both_modes
def test_reformers_reversible_layers_train(ranks, strategy):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 32, "hidden_size": 16, "feed_forward_size": 16, "attention_head_size": 8}
    no_dropout = {"hidden_dropout_prob": 0.0, "local_attention_probs_dropout_prob": 0.0}
    config = transformers.ReformerConfig(
        attn_layers=["local"] * 2, axial_pos_embds=False, is_decoder=True, num_attention_heads=2, **sizes, **no_dropout
    )

    class Reversible(Task):
        def __init__(self):
            super().__init__(lambda: transformers.ReformerModelWithLMHead(config))

        def loss(self, x, y, index):
            tokens = (x.abs() * 8).long().clamp(max=31)
            return self.model(tokens, labels=tokens).loss

    # DDP itself refuses this model, which has parameters that it never uses.
    assert_close(ranks(2, fit, Reversible, batches(3), strategy=strategy), plain_loop(Reversible, batches(3), size=2))


@in_both_modes
def test_a_weight_that_the_step_gathers_by_hand_gets_the_mean_of_the_ranks_gradients(ranks, strategy):
    class ByHand(Task):
        def loss(self, x, y, index):
            weight = self.model.layers[0].up.weight
            weight = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
            return super().loss(x, y, index) + F.linear(x, weight).square().mean()

    assert_as_ddp(ranks, ByHand, strategy)


# A rank's own gradients.


class SharpnessAware(Task):
    def __init__(self, blocker="block_backward_sync", undo=True):
        super().__init__()
        self.automatic_optimization, self.blocker, self.undo, self.seen = False, blocker, undo, []

    def training_step(self, batch, index):
        owner = self.trainer.model if self.blocker == "no_sync" else self.trainer.strategy
        with getattr(owner, self.blocker)():
            self.manual_backward(self.loss(*batch, index))
        with torch.no_grad():
            norm = torch.stack([p.grad.norm() for p in self.parameters()]).norm()
            climbs = {p: 0.5 * p.grad / norm for p in self.parameters()}
            for parameter, climb in climbs.items():
                parameter.add_(climb)
        self.seen.append(norm.item())
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(*batch, index))
        for parameter, climb in climbs.items() if self.undo else ():
            parameter.data.sub_(climb)
        self.optimizers().step()
        self.optimizers().zero_grad()


@in_both_modes
@pytest.mark.parametrize("blocker", ["block_backward_sync", "no_sync"])
def test_while_their_sync_is_blocked_gradients_are_this_ranks_own(ranks, strategy, blocker):
    assert_as_ddp(ranks, lambda: SharpnessAware(blocker), strategy)


def test_unsynced_gradients_that_were_edited_count_in_the_next_sync(ranks):
    class ClipsEach(SharpnessAware):
        def training_step(self, batch, index):
            with self.trainer.strategy.block_backward_sync():
                self.manual_backward(self.loss(*batch, index))
            nn.utils.clip_grad_norm_(self.parameters(), 0.1)
            self.manual_backward(0.1 * self.loss(batch[0].flip(1), batch[1], index))
            self.optimizers().step()
            self.optimizers().zero_grad()

    assert_as_ddp(ranks, ClipsEach)


def test_weights_that_the_ranks_leave_different_stop_the_run(ranks):
    with pytest.raises(RankError, match="left different values") as raised:
        ranks(2, trained, lambda: SharpnessAware(undo=False), {})
    assert len(raised.value.errors) == 2


# The user's classes.


@pytest.mark.parametrize("first", [typing.Generic[typing.TypeVar("T")], abc.ABC], ids=["Generic", "ABC"])
def test_any_first_base_class_trains_and_is_itself_again_afterwards(ranks, first):
    def make():
        block = types.new_class("OwnBlock", (first, Block))
        return types.new_class("OwnTask", (first, Task))(lambda: nn.Sequential(block(), block(), nn.Linear(WIDTH, 1)))

    def classes():
        module, trainer = make(), make_trainer()
        before = list(map(type, module.modules()))
        trainer.fit(module, loader(batches(1)))
        name = type(module).__name__
        trainer.strategy.unshard_model()
        return name, list(map(type, module.modules())) == before

    assert_as_ddp(ranks, make)
    assert ranks(2, classes) == [("OwnTask", True)] * 2


@pytest.mark.parametrize("swaps", [False, True])
def test_an_override_of_weight_averaging_runs(ranks, swaps):
    class Own(L.pytorch.callbacks.WeightAveraging):
        def _swap_models(self, pl_module):
            pl_module.seen.append(-1.0)
            if swaps:
                super()._swap_models(pl_module)

    class Validated(Task):
        def __init__(self):
            super().__init__()
            self.seen = []

        def validation_step(self, batch, index):
            self.seen.append(self.loss(*batch, index).item())

    assert_as_ddp(ranks, Validated, validate=True, max_epochs=2, callbacks=lambda: [Own()])


def test_overrides_of_linking_and_flattening_run(ranks, tmp_path):
    def calls():
        seen = []

        class Linking(L.pytorch.callbacks.ModelCheckpoint):
            def _link_checkpoint(self, trainer, filepath, linkpath):
                seen.append("link")
                super()._link_checkpoint(trainer, filepath, linkpath)

        class Recurrent(nn.GRU):
            def flatten_parameters(self):
                seen.append("flatten")
                super().flatten_parameters()

            def forward(self, x):
                self.flatten_parameters()
                return super().forward(x[:, None])[0][:, 0, :1]

        module = Task(lambda: Recurrent(WIDTH, WIDTH, batch_first=True))
        module.on_train_start = seen.clear
        saver = Linking(tmp_path, save_last="link")
        make_trainer(callbacks=[saver], enable_checkpointing=True).fit(module, loader(batches(1)))
        return set(seen)

    assert ranks(2, calls) == [{"link", "flatten"}] * 2
    assert (tmp_path / "last.ckpt").is_symlink() and (tmp_path / "last.ckpt").is_dir()
