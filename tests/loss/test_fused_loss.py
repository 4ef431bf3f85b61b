"""`fused_loss=True` against a plain loop over the unchanged model."""

import logging
import pickle
import warnings
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.counting import Collectives, tensors_in
from lightning_mixedprec import linear_cross_entropy
from tests.device import DEVICE
from tests.loss.models import FAMILIES, TOKENS, VOCABULARY, LanguageTask, texts
from tests.ranks import world
from tests.training import (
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

FUSED = {"fused_loss": True}
LORA = {"target_modules": ["q_proj"]}


class Largest(TorchDispatchMode):
    """The most elements in a tensor that an operation made."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.elements = max([self.elements, *(t.numel() for t in tensors_in(result) if not t.is_meta)])
        return result


@contextmanager
def messages():
    found, handler = [], logging.Handler()
    handler.emit = lambda record: found.append(record.getMessage())
    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    logger.removeHandler(handler)
    logger.setLevel(level)
    found[:] = [text for text in (*found, *(str(w.message) for w in caught)) if "fused" in text]


def train(make, precision="32-true", strategy=FUSED, **options):
    """The weights, the largest tensor as a share of a rank's logits, and what was said."""
    module = make()
    with messages() as said, Largest() as largest:
        make_trainer(precision, strategy, **options).fit(module, loader(texts(2)))
    return weights(module), largest.elements / (4 // world() * TOKENS * VOCABULARY), said


@pytest.mark.parametrize(
    "make",
    [
        *(partial(LanguageTask, family) for family in FAMILIES),
        partial(LanguageTask, **LORA),
        partial(LanguageTask, "phi", **LORA, modules_to_save=["lm_head"]),
    ],
    ids=[*FAMILIES, "frozen head", "peft's copy of the head"],
)
def test_a_model_trains_as_it_does_unfused_and_no_tensor_holds_over_half_of_the_logits(make):
    trained, largest, said = train(make)
    assert_close([trained], plain_loop(make, texts(2)))
    assert largest <= 0.5 and not said


def test_the_measure_sees_whole_logits():
    assert train(LanguageTask, strategy={})[1] == 1


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_shards_under_accumulation(pool, precision):
    sharded, options = {"shard_single_device": True}, {"accumulate_grad_batches": 2, "plugin": {"init_scale": 1024}}
    results = pool.run(train, LanguageTask, precision, {**FUSED, **sharded}, **options)
    expected = plain_loop(LanguageTask, texts(2), accumulate=2)
    if precision == "bf16-mixed":  # the blocks' own rounding would hide an error of the loss
        expected = pool.run(train, LanguageTask, precision, sharded, **options)[0][0]
    share = {"32-true": 1e-4, "bf16-mixed": 0.05, "16-mixed": 0.02}[precision]
    assert_same_training([trained for trained, *_ in results], expected, weights(LanguageTask()), share)
    assert results[0][1] <= 0.5 and not results[0][2]


def test_the_head_is_gathered_once(ranks):
    class Counting(LanguageTask):
        def on_train_batch_start(self, *unused):
            self.collectives = Collectives().__enter__()

        def on_train_batch_end(self, *unused):
            self.collectives.__exit__(None, None, None)

    def run():
        make_trainer(strategy=FUSED).fit(module := Counting(), loader(texts(3)))
        return module.collectives.calls["gather"]

    assert ranks(2, run) == [1 + 2 * 2] * 2  # the root, and each block for forward and for backward


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        ctx.save_for_backward(logits)
        return logits.square().mean()

    @staticmethod
    def backward(ctx, gradient):
        (logits,) = ctx.saved_tensors
        return 2 * logits * gradient / logits.numel()


def with_z_loss(output):
    with torch.inference_mode():
        output.logits.argmax(-1)
    return output.loss + output.logits.logsumexp(-1).mean()


@pytest.mark.parametrize("use", [with_z_loss, lambda output: output.loss + Squared.apply(output.logits)])
def test_code_that_reads_the_logits_gets_them_and_their_gradient_with_one_warning(use):
    class Reading(LanguageTask):
        def __init__(self):
            super().__init__("gemma2")

        def loss(self, tokens, labels, index):
            return use(self.output(tokens, labels))

    trained, _, said = train(Reading)
    assert_close([trained], plain_loop(Reading, texts(2)))
    assert len(said) == 1 and "were read" in said[0]


@pytest.mark.parametrize("edited", ["view", "whole", "whole after a copy"])
def test_views_of_the_logits_see_each_others_edits_and_copies_do_not(edited):
    class Editing(LanguageTask):
        def loss(self, tokens, labels, index):
            whole = self.output(tokens, None).logits
            view = (2 * whole if "copy" in edited else whole).view(-1, VOCABULARY)
            (view if edited == "view" else whole).div_(4)
            return F.cross_entropy(whole.flatten(0, 1) if edited == "view" else view, labels.flatten())

    assert_close([train(Editing)[0]], plain_loop(Editing, texts(2)))


@pytest.mark.parametrize("ask", [torch.Tensor.retain_grad, lambda logits: logits.register_hook(print)])
def test_asking_for_the_gradient_of_logits_that_the_loss_bypassed_is_an_error(ask):
    class Asking(LanguageTask):
        def loss(self, tokens, labels, index):
            ask((output := self.output(tokens, labels)).logits)
            return output.loss

    with pytest.raises(RuntimeError, match="gives them no gradient"):
        train(Asking)


def test_logits_that_are_read_after_the_update_are_those_from_before_it(pool):
    class Returning(LanguageTask):
        def training_step(self, batch, index):
            return self.output(*batch)

        def on_train_batch_end(self, output, batch, index):
            self.was_lazy, self.seen = output["logits"].computed is None, output["logits"].detach().cpu()
            self.tokens = batch[0].cpu()

    def run():
        make_trainer(strategy={**FUSED, "shard_single_device": True}).fit(module := Returning(), loader(texts(1)))
        assert module.was_lazy
        torch.testing.assert_close(module.seen, LanguageTask().output(module.tokens, None).logits, atol=1e-4, rtol=0)

    pool.run(run)


def test_a_loss_that_the_module_takes_from_the_logits_is_fused_too():
    class Shifting(LanguageTask):
        def loss(self, tokens, labels, index):
            logits = self.output(tokens, None).logits[..., :-1, :].contiguous()
            return F.cross_entropy(logits.view(-1, logits.size(-1)), labels[:, 1:].flatten())

    trained, largest, said = train(Shifting)
    assert_close([trained], plain_loop(Shifting, texts(2)))
    assert largest <= 0.5 and not said


def smoothed():
    module = LanguageTask()
    module.model.loss_function = lambda logits, labels, **_: F.cross_entropy(
        logits.flatten(0, 1), labels.flatten(), label_smoothing=0.1
    )
    return module


@pytest.mark.parametrize("make", [smoothed, partial(LanguageTask, "phi", target_modules=["lm_head"])])
def test_a_loss_that_cannot_run_in_pieces_runs_unfused_with_one_line(make):
    trained, _, said = train(make)
    assert_close([trained], plain_loop(make, texts(2)))
    assert len(said) == 1 and "runs unfused" in said[0]


def test_evaluation_gives_the_same_loss_and_generation_is_left_alone():
    module, (batch,) = LanguageTask(), texts(1)
    expected = module.loss(*batch, 0).item(), module.model.generate(batch[0], max_new_tokens=2)
    with messages() as said, Largest() as largest:
        (result,) = make_trainer(strategy=FUSED).validate(module, loader([batch]), verbose=False)
        generated = module.model.generate(batch[0], max_new_tokens=2)
    assert result["val_loss"] == pytest.approx(expected[0], rel=1e-5)
    assert torch.equal(generated, expected[1])
    assert largest.elements <= batch[0].numel() * VOCABULARY / 2 and not said


def test_a_copy_of_a_whole_model_still_fuses_its_own_loss():
    make_trainer(strategy=FUSED).fit(module := LanguageTask(), loader(texts(1)))
    twin, (batch,) = pickle.loads(pickle.dumps(module.model)), texts(1)
    with Largest() as largest:
        twin(batch[0], labels=batch[1]).loss.backward()
    assert largest.elements <= batch[0].numel() * VOCABULARY / 2
    assert twin.lm_head.weight.grad.any()


def test_a_model_of_ones_own_calls_the_function(pool):
    class Classifying(Task):
        fused = False

        def loss(self, x, y, index):
            hidden, head, labels = self.model.body(x), self.model.stem, (y[:, 0] > 0).long().to(DEVICE)
            if self.fused:
                return linear_cross_entropy(hidden, head.weight, labels, head.bias)
            return F.cross_entropy(head(hidden), labels)

    def run():
        module = Classifying()
        module.fused = True
        with messages() as said:
            make_trainer(strategy={**FUSED, "shard_single_device": True}).fit(module, loader(batches(3)))
        return weights(module), said

    results = pool.run(run)
    assert_close([trained for trained, _ in results], plain_loop(Classifying, batches(3)))
    assert "call lightning_mixedprec.linear_cross_entropy" in results[0][1][0]


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("fills", [False, True])
def test_a_chat_batch_scores_only_its_labels_unless_the_model_adds_some(ranks, size, fills):
    from lightning_mixedprec.loss import cross_entropy

    class Chat(LanguageTask):
        def __init__(self):
            super().__init__()
            if fills:
                stock = self.model.loss_function
                self.model.loss_function = lambda logits, labels, **more: stock(logits, labels.clamp(min=0), **more)

    data = [(tokens, tokens.index_fill(1, torch.arange(32), -100)) for tokens, _ in texts(4)]

    def run():
        scored, stock = [], cross_entropy._InPieces.apply
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cross_entropy._InPieces, "apply", lambda *args: scored.append(len(args[0])) or stock(*args))
            return fit(Chat, data, strategy={"fused_loss": True}), scored[-1]

    results = ranks(size, run)
    assert_close([found for found, _ in results], plain_loop(Chat, data, size=size), 1e-4)
    assert results[0][1] == (4 * 36 if fills else 16) // size
