"""Weights that are used or edited outside their block, and containers that a block changes."""

import io
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.fsdp import habits
from tests.ranks import rank
from tests.training import (
    Net,
    Task,
    assert_close,
    assert_same_training,
    batches,
    fit,
    loader,
    make_trainer,
    plain_loop,
    weights,
)

pytestmark = pytest.mark.core
MODES = pytest.mark.parametrize("reshard", [True, False], ids=["resharding", "resident"])


@MODES
@pytest.mark.parametrize("make", habits.USES)
def test_a_use_outside_the_block_matches_a_plain_loop(ranks, make, reshard):
    data, strategy = batches(2), {"reshard_after_forward": reshard}
    assert_close(ranks(2, fit, make, data, strategy=strategy), plain_loop(make, data, size=2))


@pytest.mark.parametrize("make", [habits.Penalties, habits.FastWeights, habits.Containers, habits.StateObject])
def test_a_use_outside_the_block_in_bf16_with_recomputation(ranks, make):
    data, strategy = batches(2), {"activation_checkpointing": make is not habits.FastWeights}
    results = ranks(2, fit, make, data, strategy=strategy, precision="bf16-mixed")
    assert_same_training(results, plain_loop(make, data, size=2), weights(make()), 0.2)


def test_a_distance_from_a_kept_copy_is_not_rounded_and_is_saved_as_a_plain_tensor(ranks):
    def run():
        make_trainer("bf16-mixed").fit(module := habits.Anchored(), loader(batches(1)))
        torch.save(module.drift.detach(), file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True).item()

    assert ranks(2, run) == [0, 0]


@MODES
def test_what_is_computed_from_a_weight_may_be_written_to_a_shard(ranks, reshard):
    class Decaying(Task):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, index):
            penalty = self.model.layers[1].up.weight.sum()
            with torch.no_grad():
                self.model.stem.weight.mul_(0.9)
            self.manual_backward(self.loss(*batch, index) + 0.01 * penalty)
            for weight in self.parameters():
                weight.grad = weight.grad + 0.1 * weight.sign()
                weight.grad.add_(weight, alpha=0.1)
                weight.grad += 0.1 * weight
            self.optimizers().step()
            self.optimizers().zero_grad()

    results = ranks(2, fit, Decaying, batches(2), strategy={"reshard_after_forward": reshard})
    assert_close(results, fit(Decaying, batches(2), strategy="auto"))


def test_a_protected_block_gets_the_callers_containers(ranks):
    make, data = habits.Containers, batches(2)
    results = ranks(2, fit, make, data, strategy={"keep_fp32": "model.layers.1"}, precision="bf16-mixed")
    assert_same_training(results, plain_loop(make, data, size=2), weights(make()), 0.2)


def test_reads_under_no_grad_and_of_dtypes_gather_nothing(ranks):
    class Logging(Task):
        def loss(self, x, y, index):
            loss = super().loss(x.to(self.model.layers[0].up.weight), y, index)
            with torch.no_grad():
                self.norm = sum(weight.norm() for weight in self.model.layers.parameters()).item()
            self.held = len(self.trainer.strategy._runtime.state.held)
            return loss

    def run():
        make_trainer("bf16-mixed").fit(module := Logging(), loader(batches(1)))
        return module.norm, module.held

    exact = sum(weight.norm() for weight in Task().model.layers.parameters()).item()
    assert ranks(2, run) == [(pytest.approx(exact), 0)] * 2


@MODES
def test_uneven_evaluation_may_use_a_blocks_weight(ranks, reshard):
    class Probing(Task):
        def predict_step(self, batch, index):
            return (self.model.stem(batch[0]) @ self.model.layers[1].up.weight.T).cpu()

    def run():
        trainer = make_trainer(strategy={"reshard_after_forward": reshard}, use_distributed_sampler=False)
        return trainer.predict(Probing(), torch.utils.data.DataLoader(batches(2)[: 1 + rank()], batch_size=None))

    torch.testing.assert_close(ranks(2, run)[1], [Probing().predict_step(batch, 0) for batch in batches(2)])


@MODES
def test_edits_in_forward_reach_the_masters(ranks, reshard):
    make, data, strategy = habits.EditsInForward, batches(3), {"reshard_after_forward": reshard}
    expected = plain_loop(make, data)
    assert_close(ranks(2, fit, make, data, strategy=strategy), expected)
    assert_same_training(
        ranks(2, fit, make, data, strategy=strategy, precision="bf16-mixed"), expected, weights(make())
    )


@MODES
@pytest.mark.parametrize("update", [habits.by_assignment, habits.in_place, habits.all_at_once])
def test_a_momentum_update_within_a_step_is_not_rounded(ranks, update, reshard):
    make, data = partial(habits.Momentum, update), batches(4)
    strategy = {"reshard_after_forward": reshard, "lower_frozen": False}
    results = ranks(2, fit, make, data, strategy=strategy, precision="bf16-mixed", accumulate_grad_batches=2)
    expected, start = plain_loop(make, data, accumulate=2), weights(make())
    assert_same_training(results, expected, start)


def test_a_compiled_block_may_edit_its_weights(ranks):
    make, data, strategy = habits.EditsInForward, batches(3), {"compile_blocks": {"backend": "aot_eager"}}
    results = ranks(2, fit, make, data, strategy=strategy, precision="bf16-mixed")
    assert_same_training(results, plain_loop(make, data), weights(make()), 0.2)


def test_an_edit_by_a_kernel_keeps_the_precision_of_the_rows_that_it_leaves(ranks):
    class Lookup(Task):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(4, 8, max_norm=1.0)

        def loss(self, x, y, index):
            return super().loss(x + self.table(torch.tensor([0, 3], device=x.device)).detach().sum(0), y, index)

    table = ranks(2, fit, Lookup, batches(2), precision="bf16-mixed")[0]["table.weight"]
    assert torch.equal(table[1:3], Lookup().table.weight[1:3])
    assert table[[0, 3]].norm(dim=1).tolist() == pytest.approx([1, 1], abs=0.01)


class EditingAhead(Net):
    def body(self, x):
        x = self.layers[0](self.stem(x))
        with torch.no_grad():
            torch._foreach_mul_(list(self.layers[1].parameters()), 0.9)
        return self.layers[1](x)


@MODES
def test_a_multi_tensor_edit_reaches_a_block_that_was_gathered_ahead(ranks, reshard):
    make, data = partial(Task, EditingAhead), batches(2)
    strategy = {"prefetch": 1, "reshard_after_forward": reshard}
    assert_close(ranks(2, fit, make, data, strategy=strategy), plain_loop(make, data))


def test_an_edit_between_forward_and_backward_is_kept_when_resharding_over_fewer_ranks(ranks):
    class Shrinking(Task):
        def loss(self, x, y, index):
            loss = super().loss(x, y, index)
            self.model.layers[1].down.weight.data.mul_(0.5)
            return loss

    data = batches(2)
    assert_close(ranks(4, fit, Shrinking, data, strategy={"reshard_after_forward": 2}), plain_loop(Shrinking, data))


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="this torch has no fused loss")
def test_torchs_fused_loss_comes_out_in_fp32(ranks):
    class Fused(Task):
        def loss(self, x, y, index):
            labels, options = x.argmax(1), nn.LinearCrossEntropyOptions()
            self.last = F.linear_cross_entropy(self.model.body(x), self.model.stem.weight, labels, options=options)
            return self.last

    def run():
        make_trainer("bf16-mixed").fit(module := Fused(), loader(batches(1)))
        return module.last.detach().cpu()

    x, y = batches(1)[0]
    torch.testing.assert_close(ranks(2, run)[0], Fused().loss(x[::2], y, 0).detach(), rtol=5e-3, atol=0)
