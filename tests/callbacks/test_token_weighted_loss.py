"""The oracle is a plain loop that takes each step's rows as one batch."""

from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from lightning_mixedprec import GradientMonitor, TokenWeightedLoss
from lightning_mixedprec.callbacks.token_weighted_loss import count_tokens
from tests.device import DEVICE
from tests.precision.test_update import events_of_steps
from tests.ranks import rank, world
from tests.training import Block, Logged, Task, assert_close, assert_same_training, make_trainer, weights

WORDS, LENGTH = 16, 12
fused_sgd = partial(torch.optim.SGD, lr=0.1, momentum=0.9, fused=True)


class Tagger(Task):
    def __init__(self):
        super().__init__(
            lambda: nn.Sequential(nn.Embedding(WORDS, 8), Block(), Block(), nn.Linear(8, WORDS)), fused_sgd
        )
        self.temperature = nn.Parameter(torch.ones(()))  # not sharded

    def training_step(self, batch, index):
        logits, labels = self.model(batch["input_ids"]).float() * self.temperature, batch["labels"]
        losses, mask = F.cross_entropy(logits.mT, labels.clamp(min=0), reduction="none"), labels != -100
        return (losses * mask).sum() / mask.sum()


class Regressing(Tagger):
    def training_step(self, batch, index):
        return self.model(batch["input_ids"]).norm()


class ClipsInHook(Tagger):
    def on_before_optimizer_step(self, optimizer):
        nn.utils.clip_grad_norm_(self.parameters(), 0.3)


class ClipsInStep(Tagger):
    def optimizer_step(self, epoch, index, optimizer, closure):
        closure()
        nn.utils.clip_grad_norm_(self.parameters(), 0.3)
        optimizer.step()


class Causal(Task):
    def __init__(self):
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        super().__init__(lambda: LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, **sizes)), fused_sgd)

    def training_step(self, batch, index):
        return self.model(**batch).loss


class Unshifted(Causal):
    """A causal model's class, and a loss that uses each row's first label too."""

    def training_step(self, batch, index):
        return F.cross_entropy(self.model(batch["input_ids"]).logits.mT, batch["labels"])


class MaskedByHand(Tagger):
    """It ignores some labels that the batch does not mark."""

    def training_step(self, batch, index):
        logits, labels = self.model(batch["input_ids"]) * self.temperature, batch["labels"]
        losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(labels)
        mask = (labels >= 0) & ((labels % 3 > 0) | (torch.arange(LENGTH, device=labels.device) == LENGTH - 1))
        return torch.where(mask, losses, 0).sum(1).sum() / mask.sum()


class Weighted(Tagger):
    def training_step(self, batch, index):
        labels = batch["labels"]
        losses = F.cross_entropy(self.model(batch["input_ids"]).mT, labels, reduction="none")
        weights = (labels >= 0) * (1 + labels / 4)
        return (losses * weights).sum() / weights.sum()


class Gathering(Tagger):
    """No cross-entropy of torch's, and labels that it shifts itself."""

    def training_step(self, batch, index):
        labels, scores = batch["labels"][:, 1:], self.model(batch["input_ids"])[:, :-1].log_softmax(-1)
        return -scores.gather(2, labels.clamp(min=0)[..., None])[labels >= 0].mean()


class InChunks(Tagger):
    def training_step(self, batch, index):
        logits, labels = self.model(batch["input_ids"]).flatten(0, 1), batch["labels"].flatten()
        chunks = [(rows, own) for rows, own in zip(logits.split(5), labels.split(5), strict=True) if (own >= 0).any()]
        sums = [F.cross_entropy(rows, own) * (own >= 0).sum() for rows, own in chunks or [(logits, labels)]]
        return sum(sums) / (labels >= 0).sum()


class Injecting(Tagger):
    """A gradient that enters beside the loss, as a router's does in Megatron."""

    def training_step(self, batch, index):
        class Inject(torch.autograd.Function):
            forward = staticmethod(lambda ctx, output, side: output.clone())
            backward = staticmethod(lambda ctx, gradient: (gradient, gradient.new_full((), scale)))

        scale = 1 / self.trainer.accumulate_grad_batches if self._trainer else 1.0
        side = self.model[1].up.weight.square().sum()
        return F.cross_entropy(Inject.apply(self.model(batch["input_ids"]), side).mT, batch["labels"])


# Steps of four rows: unequal, with empty rows, with no token at all, and a last one that is short.
ANSWERS = [2, 12, 5, 1, 0, 9, 3, 0, 0, 0, 0, 0, 12, 0, 1, 1, 7, 2]


def rows(answers=ANSWERS):
    ids = torch.randint(WORDS, (len(answers), LENGTH), generator=torch.Generator().manual_seed(0))
    labels = ids.roll(1, 1).masked_fill(torch.arange(LENGTH) < LENGTH - torch.tensor(answers)[:, None], -100)
    return [{"input_ids": row, "labels": answer} for row, answer in zip(ids, labels, strict=True)]


def whole_batches(make, clip=None):
    module, norms = make().to(DEVICE), []
    optimizer = module.configure_optimizers()
    for batch in DataLoader(rows(), batch_size=4):
        if (batch["labels"] != -100).any():
            module.training_step({name: value.to(DEVICE) for name, value in batch.items()}, 0).backward()
            norms.append(nn.utils.clip_grad_norm_(module.parameters(), clip or torch.inf).item())
            optimizer.step()
            optimizer.zero_grad()
    return weights(module), norms


def train(make=Tagger, callbacks=None, resume=None, data=None, **options):
    module, logged = make(), Logged()
    callbacks = [TokenWeightedLoss()] if callbacks is None else callbacks
    options = {"accumulate_grad_batches": 4 // world(), "use_distributed_sampler": False, **options}
    trainer = make_trainer(callbacks=[*callbacks, GradientMonitor(), logged], **options)
    trainer.fit(module, DataLoader((data or rows())[rank() :: world()]), ckpt_path=resume)
    norms = [norm for norm in dict.fromkeys(logged.column("grad_norm")) if norm is not None]
    return weights(module), norms


@pytest.mark.parametrize(
    ("size", "make", "options"),
    [
        (1, Tagger, {}),
        (2, Tagger, {"gradient_clip_val": 0.3}),
        (2, Tagger, {"strategy": {"reduce_every": "step"}}),
        (2, Tagger, {"strategy": "ddp", "plugin": {}, "gradient_clip_val": 0.3}),
        (2, Causal, {}),
        (1, Unshifted, {}),
        (2, MaskedByHand, {}),
        (1, Injecting, {}),
        (1, Weighted, {}),
        (1, InChunks, {}),
        (1, Gathering, {}),
    ],
    ids=str,
)
def test_a_step_equals_one_whole_batch(ranks, size, make, options):
    expected, norms = whole_batches(make, options.get("gradient_clip_val"))
    results = ranks(size, train, make, **options)
    assert_close([result for result, _ in results], expected, 1e-6)
    assert results[0][1] == pytest.approx(norms, rel=1e-5)


def test_without_the_callback_it_does_not():
    with pytest.raises(AssertionError):
        assert_close([train(callbacks=[])[0]], whole_batches(Tagger)[0], 1e-2)


@pytest.mark.parametrize("make", [ClipsInHook, ClipsInStep])
def test_the_users_own_clipping_sees_the_whole_batchs_gradient(ranks, make):
    assert_close([result for result, _ in ranks(2, train, make)], whole_batches(Tagger, 0.3)[0], 1e-6)


@pytest.mark.parametrize("tokens_per_label", [1, 1000])
def test_fp16_neither_overflows_nor_loses_the_gradient(ranks, tokens_per_label):
    def run():
        callback = TokenWeightedLoss(lambda batch: tokens_per_label * (batch["labels"] != -100).sum().item())
        return train(callbacks=[callback], precision="16-mixed", plugin={"init_scale": 1024}, gradient_clip_val=0.3)

    expected, norms = whole_batches(Tagger, 0.3)
    results = ranks(2, run)
    assert results[0][1] == pytest.approx(norms, rel=1e-2)
    assert_same_training([result for result, _ in results], expected, weights(Tagger()), 0.02)


def test_a_resume_inside_a_window_equals_the_unbroken_run(ranks, tmp_path):
    class Saving(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            if index == 6:
                trainer.save_checkpoint(tmp_path / "saved")

    options = {"precision": "16-mixed", "plugin": {"init_scale": 1024}}
    unbroken, _ = ranks(2, lambda: train(callbacks=[TokenWeightedLoss(), Saving()], **options))[0]
    assert_close([result for result, _ in ranks(2, train, resume=tmp_path / "saved", **options)], unbroken, 0)


@pytest.mark.parametrize("strategy", [None, "ddp"])
def test_it_costs_ddp_one_all_reduce_and_the_strategy_none(ranks, strategy):
    def run(callbacks):
        return events_of_steps(Task(optimizer=fused_sgd), strategy=strategy, plugin={}, callbacks=callbacks)[-1]

    without, counted = ranks(2, run, [])[0], ranks(2, run, [TokenWeightedLoss(len)])[0]
    assert counted.count("all-reduce") - without.count("all-reduce") == (strategy == "ddp")
    assert counted[-2:] == ["update", "read"] and counted.count("read") == 1


def test_a_run_with_no_token_says_that_it_learned_nothing():
    with pytest.warns(UserWarning, match="LEARNED NOTHING: all 2 .* No batch had a token"):
        assert_close([train(data=rows([0] * 8))[0]], weights(Tagger()), 0)


def test_only_a_causal_models_labels_are_shifted():
    from transformers import T5Config, T5ForConditionalGeneration

    labels = torch.tensor([[1, 2, -100], [-100, 3, 4]])
    t5 = T5ForConditionalGeneration(T5Config(vocab_size=8, d_model=4, d_kv=2, d_ff=4, num_layers=1, num_heads=1))
    assert [count_tokens(module, {"labels": labels}) for module in (Causal(), t5, Tagger())] == [3, 4, 4]
    assert count_tokens(Causal(), {"labels": labels, "shift_labels": labels}) == 4
    assert count_tokens(Causal(), [labels]) is None


def captioner():
    from transformers import BertConfig, EncoderDecoderConfig, EncoderDecoderModel

    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    parts = [BertConfig(vocab_size=WORDS, **sizes) for _ in range(2)]
    config = EncoderDecoderConfig.from_encoder_decoder_configs(*parts, decoder_start_token_id=0, pad_token_id=0)
    return EncoderDecoderModel(config)


def prompted(kind):
    import peft

    return peft.get_peft_model(Causal().model, getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=2))


@pytest.mark.parametrize(
    "make", [captioner, partial(prompted, "PromptTuningConfig"), partial(prompted, "PrefixTuningConfig")]
)
def test_the_count_is_the_number_of_positions_that_the_loss_reaches(make):
    model, ids = make(), torch.tensor([[1, 2, 3, 4]])
    output = model(input_ids=ids, labels=ids, attention_mask=torch.ones_like(ids))
    (gradient,) = torch.autograd.grad(output.loss, output.logits)
    assert count_tokens(nn.Sequential(model), {"labels": ids}) == gradient.any(-1).sum()


class Fetching(Tagger):
    def training_step(self, dataloader_iter):
        return super().training_step(*next(dataloader_iter)[:2])


def manual():
    module = Tagger()
    module.automatic_optimization = False
    return module


@pytest.mark.parametrize(
    ("count", "options", "message"),
    [
        ("labels", {}, "not a function"),
        (None, {"make": Regressing, "data": [{"input_ids": torch.ones(2, dtype=torch.int64)}]}, 'no integer "labels"'),
        (lambda batch: batch["labels"], {}, r"shape \(1, 12\)"),
        (lambda batch: -1, {}, "counted -1 tokens"),
        (None, {"strategy": "auto"}, "MixedPrecisionPlugin"),
        (None, {"make": manual, "accumulate_grad_batches": 1}, "automatic optimization"),
        (None, {"make": Fetching}, "dataloader_iter"),
    ],
)
def test_a_bad_set_up_is_refused(count, options, message):
    with pytest.raises(ValueError, match=message):
        train(callbacks=[TokenWeightedLoss(count)], **options)
