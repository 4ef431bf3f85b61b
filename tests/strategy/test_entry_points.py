"""`fit`, `validate`, `test` and `predict`, and calls from outside them."""

import copy
import io
import time

import pytest
import torch
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchmetrics import MeanMetric

from lightning_mixedprec import FSDP2Strategy, MasterAdamW
from tests.device import DEVICE
from tests.ranks import COLLECTIVE_TIMEOUT, rank
from tests.training import (
    Net,
    Task,
    assert_close,
    batches,
    fit,
    loader,
    make_trainer,
    plain_loop,
    weights,
    whole,
)

pytestmark = pytest.mark.core

SIZES = pytest.mark.parametrize("size", [1, 2])


class Stream(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return iter(self.data)


def stream(data):
    return DataLoader(Stream(data), batch_size=None)


def mean_loss(module, data):
    return torch.stack([module.loss(*batch, 0) for batch in data]).mean().item()


def loaded(state):
    module = Task()
    module.load_state_dict(state)
    return module


@SIZES
def test_entry_points_work_in_any_order_on_one_trainer_and_shard_once(ranks, size, tmp_path):
    data = batches(3)

    def run():
        module, trainer = Task(), make_trainer(num_sanity_val_steps=2)
        before = trainer.validate(module, loader(data), verbose=False)[0]["val_loss"]
        parameters = [id(parameter) for parameter in module.parameters()]
        trainer.fit(module, loader(data), loader(data))
        after = trainer.test(module, loader(data), verbose=False)[0]["test_loss"]
        predicted = torch.cat(trainer.predict(module, loader(data)))
        trainer.save_checkpoint(tmp_path / "saved")
        trainer.fit_loop.max_epochs = 2
        trainer.fit(module, loader(data))
        assert parameters == [id(parameter) for parameter in module.parameters()]
        return before, after, predicted, weights(module)

    once = plain_loop(Task, data)
    results = ranks(size, run)
    for index, (before, after, predicted, _) in enumerate(results):
        assert (before, after) == pytest.approx((mean_loss(Task(), data), mean_loss(loaded(once), data)), rel=1e-5)
        torch.testing.assert_close(predicted, loaded(once).model(torch.cat([x for x, _ in data]))[index::size])
    assert_close([result[-1] for result in results], plain_loop(lambda: loaded(once), data))


@SIZES
def test_a_new_trainer_with_another_precision_takes_over_with_no_bit_of_the_master_lost(ranks, size):
    def run():
        module = Task(optimizer=lambda parameters: MasterAdamW(parameters, lr=0, weight_decay=0))
        make_trainer("bf16-true").fit(module, loader(batches(1)))
        make_trainer("bf16-true").fit(module, loader(batches(1)))
        loss = make_trainer("32-true").test(module, loader(batches(2)), verbose=False)[0]["test_loss"]
        return loss, weights(module)

    loss, result = ranks(size, run)[0]
    assert_close([result], weights(Task()), 0)
    assert loss == pytest.approx(mean_loss(Task(), batches(2)))


def test_each_rank_gets_its_own_rows_and_predict_finishes_on_uneven_ones(ranks):
    rows = torch.randn(9, 8, generator=torch.Generator().manual_seed(0))

    def run():
        return torch.cat(make_trainer().predict(Task(), DataLoader(TensorDataset(rows), batch_size=4)))

    for index, predicted in enumerate(ranks(2, run)):
        torch.testing.assert_close(predicted, Task().model(rows[index::2]))


def test_evaluation_allows_uneven_batch_counts_and_uneven_work(ranks):
    class Uneven(Task):
        def __init__(self):
            super().__init__()
            self.mean = MeanMetric()

        def validation_step(self, batch, index, dataloader_idx=0):
            x, y = batch
            for _ in range(index + rank()):
                self.model.layers[1](x)
            self.mean.update(self.loss(x, y, index))
            self.log("synced", 1.0, sync_dist=True, batch_size=1)

        def on_validation_epoch_end(self):
            self.log("mean", self.mean)

    shares = [batches(1, seed=3), batches(3, seed=4)]

    def run():
        module, trainer = Uneven(), make_trainer()
        trainer.fit(module, loader(batches(2)), [stream(shares[rank()]), stream(shares[1 - rank()])])
        return trainer.callback_metrics["mean"].item()

    expected = mean_loss(loaded(plain_loop(Task, batches(2))), shares[0] + shares[1])
    assert ranks(2, run) == pytest.approx([expected] * 2, rel=1e-5)


def test_uneven_training_batches_stop_every_rank_with_the_cause(ranks):
    def run():
        make_trainer(use_distributed_sampler=False).fit(Task(), DataLoader(batches(2 + rank()), batch_size=None))

    for error in ranks.errors(2, run):
        assert "different numbers of training batches" in error


def test_a_forward_on_rank_0_alone_fails_promptly_with_the_cause(ranks):
    class Sampling(Task):
        def on_train_epoch_end(self):
            if rank() == 0:
                self.model(torch.ones(1, 8, device=self.device))

    def run():
        trainer = make_trainer(strategy={"timeout": 3}, max_epochs=2)
        trainer.fit(Sampling(), loader(batches(1)))

    assert "Rank 0 called the sharded model outside a step" in ranks.errors(2, run)[0]


@SIZES
def test_direct_calls_between_steps_change_nothing(ranks, size):
    class Peeking(Task):
        def on_before_backward(self, loss):
            with torch.no_grad():
                self.model(torch.ones(1, 8, device=self.device))

        def on_train_batch_end(self, *args):
            with torch.inference_mode():
                self.model(torch.ones(1, 8, device=self.device))
            x = torch.ones(1, 8, device=self.device, requires_grad=True)
            (self.saliency,) = torch.autograd.grad(self.model(x).sum(), x)

    def run():
        module = Peeking()
        make_trainer(accumulate_grad_batches=2).fit(module, loader(batches(4)))
        assert all(isinstance(parameter, DTensor) == (size > 1) for parameter in module.parameters())
        return weights(module), module.saliency.cpu()

    result, saliency = ranks(size, run)[0]
    expected, x = plain_loop(Task, batches(4), accumulate=2), torch.ones(1, 8, requires_grad=True)
    assert_close([result], expected)
    torch.testing.assert_close(saliency, torch.autograd.grad(loaded(expected).model(x).sum(), x)[0])


def test_training_follows_a_first_gather_under_inference_mode(ranks):
    class Inferring(Task):
        def validation_step(self, batch, index):
            with torch.inference_mode():
                self.loss(*batch, index)

    def run():
        module = Inferring()
        make_trainer(num_sanity_val_steps=1).fit(module, loader(batches(2)), loader(batches(1)))
        return weights(module)

    assert_close(ranks(2, run), plain_loop(Task, batches(2)))


def test_one_ranks_error_reaches_the_other_promptly(ranks):
    class Failing(Task):
        def loss(self, x, y, index):
            if index == 3 and rank() == 1:
                raise KeyError("a missing column")
            return super().loss(x, y, index)

    started = time.monotonic()
    errors = ranks.errors(2, fit, Failing, batches(5))
    assert "Rank 1 failed with KeyError: 'a missing column'" in errors[0]
    assert time.monotonic() - started < COLLECTIVE_TIMEOUT.total_seconds() - 5


def test_a_step_may_return_a_view_of_a_weight(ranks):
    class Prototypes(Task):
        def predict_step(self, batch, index):
            return {"row": self.model.stem.weight[index]}

    rows = ranks(2, lambda: [output["row"] for output in make_trainer().predict(Prototypes(), loader(batches(2)))])
    assert_close(rows, list(Task().model.stem.weight.detach()[:2]), 0)


def test_a_metrics_own_network_stays_whole_and_runs_on_one_rank(ranks):
    class Features(MeanMetric):
        def __init__(self):
            super().__init__(sync_on_compute=False)
            self.network = Net().requires_grad_(False)

        def update(self, x):
            super().update(self.network(x))

    def run():
        module = Task()
        module.metric = Features()
        x = torch.ones(1, 8, device=DEVICE)
        expected = copy.deepcopy(module.metric.network).to(DEVICE)(x).item()
        make_trainer("bf16-mixed").fit(module, loader(batches(1)))
        return rank() or module.metric(x).item() == expected

    assert ranks(2, run)[0]


class Wrapping(Task):
    def __init__(self, backbone):
        super().__init__(lambda: backbone)
        self.save_hyperparameters()


def test_a_module_among_the_hyperparameters_saves_and_loads(ranks, tmp_path):
    def run():
        module, trainer = Wrapping(Task().model), make_trainer(strategy={"checkpoint_format": "full"})
        trainer.fit(module, loader(batches(2)))
        trainer.save_checkpoint(tmp_path / "saved.ckpt")

    ranks(2, run)
    restored = Wrapping.load_from_checkpoint(tmp_path / "saved.ckpt", weights_only=False)
    assert_close([weights(restored)], plain_loop(Task, batches(2)))


class WithCriterion(Task):
    def __init__(self, criterion):
        super().__init__()
        self.save_hyperparameters("criterion")
        self.criterion = criterion


def test_a_loss_among_the_hyperparameters_is_saved_with_nothing_of_ours_on_it(ranks, tmp_path):
    def run():
        trainer = make_trainer(strategy={"checkpoint_format": "full"})
        trainer.fit(WithCriterion(torch.nn.MSELoss()), loader(batches(1)))
        trainer.save_checkpoint(tmp_path / "saved.ckpt")

    ranks(2, run)
    assert torch.serialization.get_unsafe_globals_in_checkpoint(tmp_path / "saved.ckpt") == [
        "torch.nn.modules.loss.MSELoss"
    ]


class WithCallbacks(Task):
    def __init__(self, callbacks):
        super().__init__()
        self.save_hyperparameters("callbacks")


def test_callbacks_among_the_hyperparameters_are_saved_without_the_module_that_they_log_to(ranks, tmp_path):
    def run():
        callbacks = [Timer()]
        trainer = make_trainer(strategy={"checkpoint_format": "full"}, callbacks=callbacks)
        trainer.fit(WithCallbacks(callbacks), loader(batches(1)))
        trainer.save_checkpoint(tmp_path / "saved.ckpt")

    ranks(2, run)
    restored = WithCallbacks.load_from_checkpoint(tmp_path / "saved.ckpt", weights_only=False)
    assert [type(callback).__name__ for callback in restored.hparams.callbacks] == ["Timer"]
    assert_close([weights(restored)], plain_loop(Task, batches(1)))


def test_a_sharded_module_keeps_the_name_of_its_class(ranks):
    def run():
        module, trainer = Task(), make_trainer()
        trainer.fit(module, loader(batches(1)))
        name = type(module).__name__
        trainer.strategy.unshard_model()
        return name, type(module) is Task

    assert ranks(2, run) == [("Task", True)] * 2


def test_safetensors_saves_a_model_that_was_unevenly_sharded(ranks, tmp_path):
    def run():
        from safetensors.torch import save_model

        module, trainer = Task(), make_trainer()
        trainer.fit(module, loader(batches(1)))
        trainer.strategy.unshard_model()
        save_model(module, tmp_path / f"{trainer.global_rank}.safetensors")

    ranks(2, run)
    saved = pytest.importorskip("safetensors.torch").load_file(tmp_path / "0.safetensors")
    assert_close([saved], plain_loop(Task, batches(1)))


def test_whole_tensors_load_into_a_sharded_model(ranks):
    def run():
        module, trainer = Task(seed=3), make_trainer()
        trainer.validate(module, loader(batches(1)), verbose=False)
        module.model.load_state_dict(Task().model.state_dict())
        trainer.fit(module, loader(batches(2)))
        return weights(module)

    assert_close(ranks(2, run), plain_loop(Task, batches(2)))


def test_copies_of_a_sharded_model_name_the_call_that_works(ranks):
    def run():
        module, trainer = Task(), make_trainer("bf16-mixed")
        trainer.fit(module, loader(batches(1)))
        for part in (module, module.model, module.model.head, module.model.layers[0].up):
            with pytest.raises(RuntimeError, match="unshard_model"):
                copy.deepcopy(part)

        sharded = weights(module)
        trainer.strategy.unshard_model()
        assert type(module) is Task
        torch.save(module.model, saved := io.BytesIO())
        again = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
        torch.testing.assert_close(again(torch.ones(1, 8)), loaded(sharded).model(torch.ones(1, 8)), rtol=0, atol=0)
        return True

    assert ranks(2, run) == [True, True]


def test_a_model_on_one_device_can_be_copied_and_handed_to_a_stock_trainer():
    module = Task()
    make_trainer("bf16-mixed", {"keep_fp32": nn.LayerNorm, "activation_checkpointing": True}).fit(
        module, loader(batches(1))
    )
    twin, x = copy.deepcopy(module), torch.ones(1, 8)
    expected = module.model(x)
    nn.init.zeros_(module.model.layers[0].up.weight)
    assert torch.equal(twin.model(x), expected)
    assert make_trainer(strategy="auto").predict(twin, loader(batches(1)))[0].dtype == torch.float32


def test_save_pretrained_after_fit_writes_the_whole_model(ranks, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    class Language(Task):
        def loss(self, x, y, index):
            return self.model((tokens := (x > 0).long()), labels=tokens).loss

    def run():
        module = Language(
            lambda: GPT2LMHeadModel(GPT2Config(n_layer=2, n_head=1, n_embd=8, vocab_size=9, n_positions=8))
        )
        make_trainer().fit(module, loader(batches(1)))
        module.model.save_pretrained(tmp_path)
        return weights(module.model)

    trained = ranks(2, run)
    assert_close(trained, weights(GPT2LMHeadModel.from_pretrained(tmp_path)), 0)


def test_the_registered_name_builds_the_strategy():
    trainer = make_trainer("bf16-mixed", "mixedprec_fsdp2")
    module = Task()
    trainer.fit(module, loader(batches(1)))
    assert isinstance(trainer.strategy, FSDP2Strategy)
    assert not torch.equal(whole(module.model.head.weight), Task().model.head.weight)


@pytest.mark.parametrize(
    "arguments",
    [
        {"storage_dtype": "int8"},
        {"mp_policy": {"param": "bf16"}},
        {"keep_fp32": 3},
        {"keep_fp32": "model.stemm"},
        {"blocks": "Blok"},
        {"reshard_after_forward": 1.5},
        {"replicate_size": 2},
        {"checkpoint_format": "zip"},
        {"timeout": "soon"},
        {"reduce_every": "epoch"},
        {"cpu_offload": "maybe"},
    ],
    ids=str,
)
def test_a_bad_argument_is_named(arguments):
    with pytest.raises(MisconfigurationException, match=next(iter(arguments))):
        fit(Task, batches(1), strategy=arguments)
