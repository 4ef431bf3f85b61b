"""`reshard_after_forward=False`: ranks may differ, and the collectives do not."""

from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from lightning_mixedprec import make_plan
from lightning_mixedprec.distributed.collective_log import CollectiveLog
from tests.fsdp import habits
from tests.fsdp.test_modules import CheckpointedTwice, Gan, GradientPenalty, IdleHead, OwnCheckpointing, SharedBlock
from tests.ranks import rank
from tests.training import (
    Block,
    Net,
    Task,
    adamw,
    assert_close,
    batches,
    fit,
    loader,
    make_trainer,
    plain_loop,
    weights,
)

pytestmark = pytest.mark.core
RESIDENT = {"reshard_after_forward": False}


@pytest.mark.parametrize(
    "strategy",
    [{}, {"reduce_every": "step"}, {"activation_checkpointing": True, "reshard_after_forward": "Auto"}],
    ids=str,
)
def test_ranks_that_run_different_blocks_match_a_plain_loop(ranks, strategy):
    data = batches(8)
    results = ranks(2, fit, habits.Uneven, data, strategy={**RESIDENT, **strategy}, accumulate_grad_batches=2)
    assert_close(results, plain_loop(habits.Uneven, data, size=2, accumulate=2))


def test_the_error_for_ranks_that_differ_names_this_mode(ranks):
    for error in ranks.errors(2, fit, habits.Uneven, batches(2)):
        assert "reshard_after_forward=False" in error


@pytest.mark.parametrize("make", [CheckpointedTwice, OwnCheckpointing, GradientPenalty, IdleHead, SharedBlock])
def test_other_shapes_of_backward_pass(ranks, make):
    data = batches(2)
    assert_close(ranks(2, fit, make, data, strategy=RESIDENT), plain_loop(make, data, size=2))


def test_two_optimizers(ranks):
    make, data = partial(Gan, False), batches(3)
    assert_close(ranks(2, fit, make, data, strategy=RESIDENT), fit(make, data, strategy="auto"))


def collectives_of(run):
    """What the ranks announce or poll for, in order."""
    noted, stock = [], CollectiveLog.note

    def note(log, activity):
        noted.append(activity)
        stock(log, activity)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CollectiveLog, "note", note)
        run(noted)
    return noted


def test_uneven_evaluation_gathers_once_and_never_polls(ranks):
    def predict(count, noted):
        trainer = make_trainer(strategy=RESIDENT, use_distributed_sampler=False)
        outputs = trainer.predict(Task(), DataLoader(batches(3)[:count], batch_size=None))
        torch.testing.assert_close(outputs, [Task().model(x).detach() for x, _ in batches(3)[:count]])

    first, second = ranks(2, lambda: collectives_of(partial(predict, 1 + 2 * rank())))
    assert first == second
    assert sum(activity.startswith("gathering") for activity in first) == 3
    assert "evaluating" not in first


@pytest.mark.parametrize("reentrant", [False, True])
def test_reductions_overlap_and_free_in_the_order_of_use_past_a_skipped_block(ranks, reentrant):
    def train(noted):
        class Backwards(Task):
            def loss(self, x, y, index):
                x = self.model.stem(x)
                x.register_hook(self.look)
                for depth in (3, 2, 1, 0) if index == 0 else (3, 2, 0):
                    layer = self.model.layers[depth]
                    x = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=True) if reentrant else layer(x)
                return F.mse_loss(self.model.head(x), y)

            def look(self, gradient):
                groups = self.trainer.strategy._runtime.model.groups
                noted.append(f"at the stem with {sum(group.is_unsharded for group in groups)} groups")

        make_trainer(strategy=RESIDENT).fit(Backwards(partial(Net, 4)), loader(batches(2)))

    seen = [event for event in ranks(2, collectives_of, train)[0] if event.startswith(("reducing model", "at the"))]
    expected = [f"reducing model.layers.{depth}" for depth in range(4)]
    # A reentrant checkpoint is known to have ended only when the next one starts.
    expected.insert(4 - reentrant, f"at the stem with {1 + reentrant} groups")
    assert seen == expected * 2


def test_edits_in_hooks_within_a_window_are_gathered(ranks):
    class Shrinking(Task):
        def on_train_batch_end(self, *args):
            with torch.no_grad():
                torch._foreach_mul_([weight.data for weight in self.model.layers[1].parameters()], 0.9)

    data = batches(4)
    expected = fit(Shrinking, data, strategy="auto", accumulate_grad_batches=2)
    assert_close(ranks(2, fit, Shrinking, data, strategy=RESIDENT, accumulate_grad_batches=2), expected)


def test_a_save_and_a_validation_within_a_window_change_nothing(ranks, tmp_path):
    class Saving(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            if index == 0:
                trainer.save_checkpoint(tmp_path / "saved")
            if rank() == 0:
                module.state_dict()

    def run():
        options = {"strategy": RESIDENT, "accumulate_grad_batches": 3}
        trainer = make_trainer(callbacks=[Saving()], val_check_interval=2, **options)
        trainer.fit(module := Task(optimizer=adamw), loader(batches(3)), loader(batches(1)))
        return weights(module)

    assert_close(ranks(2, run), plain_loop(partial(Task, optimizer=adamw), batches(3), accumulate=3))


def test_the_budget_takes_auto_for_resident_only_where_the_copy_is_small():
    def working_copies(width):
        with torch.device("meta"):
            plan = make_plan(nn.Sequential(*(Block(width) for _ in range(8))), "bf16-mixed", ranks=8)
        return [plan.budget(reshard_after_forward=mode).working_copy for mode in (True, "auto", False)]

    resharding, auto, resident = working_copies(1024)
    assert resharding < auto == resident
    resharding, auto, resident = working_copies(16384)
    assert resharding == auto < resident


def test_wav2vec2_drops_layers_in_either_mode(ranks):
    def layers_run(reshard):
        import transformers

        sizes = {"hidden_size": 8, "num_hidden_layers": 4, "num_attention_heads": 1, "intermediate_size": 8}
        convolutions = {"conv_dim": [8], "conv_stride": [2], "conv_kernel": [2], "num_conv_pos_embedding_groups": 1}
        config = transformers.Wav2Vec2Config(layerdrop=0.5, mask_time_prob=0.0, **sizes, **convolutions)

        class Speech(Task):
            def loss(self, x, y, index):
                torch.manual_seed(2 * index + rank())
                return self.model(x).last_hidden_state.square().mean()

        module, calls = Speech(lambda: transformers.Wav2Vec2Model(config).train()), []
        for layer in module.model.encoder.layers:
            layer.register_forward_hook(lambda *unused: calls.append(1))
        if reshard is None:
            make_trainer(strategy="ddp_find_unused_parameters_true").fit(module, loader(batches(2)))
        else:
            make_trainer(strategy={"reshard_after_forward": reshard}).fit(module, loader(batches(2)))
        return len(calls)

    assert ranks(2, layers_run, False) == ranks(2, layers_run, None) == ranks(2, layers_run, True) != [8, 8]
