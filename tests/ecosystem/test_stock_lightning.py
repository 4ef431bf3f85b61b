"""Lightning's own callbacks, loggers and flags on two ranks, with DDP as the oracle."""

import csv
from functools import partial

import pytest
import torch
from lightning.pytorch import callbacks as stock
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import grad_norm
from lightning.pytorch.utilities.model_summary import summarize
from torch import nn
from torchmetrics import MeanAbsoluteError, MeanSquaredError, MetricCollection

from lightning_mixedprec import GradientMonitor, MasterAdamW, MasterWeightGuard
from tests.device import CUDA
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
    sgd,
    weights,
    whole,
)

DATA, HELD_OUT = batches(4), batches(2, seed=2)


def run_with(make_module, make_options, **options):
    module = make_module()
    trainer = make_trainer(**{"max_epochs": 3, **make_options(), **options})
    trainer.fit(module, loader(DATA), loader(HELD_OUT))
    metrics = {name: value.item() for name, value in trainer.callback_metrics.items()}
    return weights(module), metrics, trainer.global_step


def assert_same_as_ddp(ranks, make_module, make_options=dict):
    expected, metrics, steps = ranks(2, run_with, make_module, make_options, strategy="ddp")[0]
    results = ranks(2, run_with, make_module, make_options)
    assert_close([result[0] for result in results], expected)
    assert results[0][1:] == (pytest.approx(metrics, rel=1e-4), steps)
    return metrics, steps


class Thaw(stock.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.model.layers[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.model.layers[0], optimizer, initial_denom_lr=2)


def test_early_stopping(ranks):
    _, steps = assert_same_as_ddp(ranks, Task, lambda: {"callbacks": [stock.EarlyStopping("val_loss", 10, 1)]})
    assert steps == 8


def test_gradient_accumulation_scheduler(ranks):
    _, steps = assert_same_as_ddp(ranks, Task, lambda: {"callbacks": [stock.GradientAccumulationScheduler({1: 3})]})
    assert steps == 8


def test_base_finetuning(ranks):
    def make():
        return Task(optimizer=lambda parameters: sgd(p for p in parameters if p.requires_grad))

    result = ranks(2, run_with, make, lambda: {"callbacks": [Thaw()]})[0][0]
    # DDP does not sync weights that thaw after it has wrapped the model, so one device is the oracle.
    assert_close([result], run_with(make, lambda: {"callbacks": [Thaw()]}, strategy="auto")[0])


def test_fast_dev_run_and_inference_mode_off(ranks):
    _, steps = assert_same_as_ddp(ranks, Task, lambda: {"fast_dev_run": 2, "inference_mode": False})
    assert steps == 2


def test_validation_in_the_middle_of_an_accumulation_window(ranks):
    assert_same_as_ddp(ranks, Task, lambda: {"val_check_interval": 1, "accumulate_grad_batches": 2, "max_epochs": 1})


def test_metric_collections_sync_dist_and_reduce_lr_on_plateau(ranks):
    class Measured(Task):
        def __init__(self):
            super().__init__()
            self.metrics = MetricCollection([MeanSquaredError(), MeanAbsoluteError()])

        def validation_step(self, batch, index):
            self.metrics.update(self.model(batch[0]), batch[1])
            self.log_dict(self.metrics)
            self.log("lr", self.optimizers().param_groups[0]["lr"], sync_dist=True)
            super().validation_step(batch, index)

        def configure_optimizers(self):
            optimizer = sgd(self.parameters())
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.99)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val_loss"}

    metrics, _ = assert_same_as_ddp(ranks, Measured)
    assert metrics["lr"] == pytest.approx(0.005)
    assert metrics["MeanSquaredError"] == pytest.approx(metrics["val_loss"])


def test_lightnings_grad_norm_utility_in_a_hook(ranks):
    class Tracking(Task):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.tensor(1.0))

        def loss(self, x, y, index):
            return super().loss(x * self.scale, y, index)

        def on_before_optimizer_step(self, optimizer):
            self.log_dict(grad_norm(self, 2))
            self.log("largest", self.model.stem.weight.abs().max(), on_epoch=True)

    metrics, _ = assert_same_as_ddp(ranks, Tracking)
    assert metrics["grad_2.0_norm_total"] > 0


@pytest.mark.parametrize("name", ["Adagrad", "RMSprop", "NAdam", "Adadelta", "ASGD"])
def test_torch_optimizers(ranks, name):
    def make():
        return Task(optimizer=partial(getattr(torch.optim, name), lr=1e-3))

    assert_same_as_ddp(ranks, make, lambda: {"max_epochs": 1})


def test_muon_matches_to_the_rounding_of_its_bf16_iteration(ranks):
    class Wide(Task):
        def loss(self, x, y, index):
            return (self.model(x) - x.flip(1)).square().mean()

    def make():
        return Wide(lambda: nn.Linear(8, 8, bias=False), torch.optim.Muon)

    data = batches(3, size=64)
    assert_same_training(ranks(2, fit, make, data), plain_loop(make, data), weights(make()))


def test_lbfgs_searches_as_in_one_process_and_is_refused_under_fp16(ranks):
    def make():
        return Task(optimizer=partial(torch.optim.LBFGS, lr=0.1, max_iter=4, line_search_fn="strong_wolfe"))

    expected = fit(make, DATA[:2], strategy="auto")
    assert_close([fit(make, DATA[:2])], expected)
    assert_close(ranks(2, fit, make, DATA[:2]), expected, 1e-3)
    with pytest.raises(Exception, match=r"LBFGS.*fp16"):
        fit(make, DATA, precision="16-mixed")


def test_an_optimizer_that_calls_its_closure_twice(ranks):
    class Lookahead(torch.optim.SGD):
        def step(self, closure):
            for _ in range(2):
                closure()
                super().step()

    def make():
        return Task(optimizer=partial(Lookahead, lr=0.05))

    assert_same_as_ddp(ranks, make, lambda: {"max_epochs": 1, "gradient_clip_val": 0.5})


@pytest.mark.parametrize(
    ("options", "alternative"),
    [
        pytest.param(lambda: {"sync_batchnorm": True}, "needs GPUs", marks=pytest.mark.cpu_only),
        (lambda: {"callbacks": [stock.StochasticWeightAveraging(0.1)]}, "callbacks.WeightAveraging"),
        (lambda: {"callbacks": [stock.ModelPruning("l1_unstructured")]}, "Prune before fit"),
    ],
)
def test_what_cannot_work_is_refused_at_start(ranks, options, alternative):
    for error in ranks.errors(2, run_with, Task, options):
        assert alternative in error


@pytest.mark.gpu_only
def test_sync_batchnorm(ranks):
    def make():
        return Task(lambda: nn.Sequential(nn.BatchNorm1d(8), Net()))

    assert_same_as_ddp(ranks, make, lambda: {"sync_batchnorm": True, "max_epochs": 1})


AVERAGES = [stock.WeightAveraging, partial(stock.EMAWeightAveraging, decay=0.9)]


@pytest.mark.parametrize("average", AVERAGES)
def test_weight_averaging_with_validation(ranks, average):
    def make():
        return Task(lambda: nn.Sequential(nn.BatchNorm1d(8), Net()))

    # On CUDA torch's equal average cannot take an integer buffer, under any strategy.
    options = {"use_buffers": False} if CUDA and average is stock.WeightAveraging else {}
    assert_same_as_ddp(ranks, make, lambda: {"callbacks": [average(**options)], "num_sanity_val_steps": 1})


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_an_average_is_fp32_and_survives_validation_and_resume(ranks, size, precision, tmp_path):
    def run(epochs, resume=None):
        module, history = Task(optimizer=MasterAdamW), []
        record = stock.LambdaCallback(on_train_batch_end=lambda *_: history.append(whole(module.model.stem.weight)))
        saver = stock.ModelCheckpoint(tmp_path, f"{epochs}", enable_version_counter=False)
        average = stock.EMAWeightAveraging(decay=0.999)
        trainer = make_trainer(
            precision, max_epochs=epochs, callbacks=[record, average, saver], enable_checkpointing=True
        )
        trainer.fit(module, loader(DATA), loader(HELD_OUT), ckpt_path=resume)
        return whole(average._average_model.module.model.stem.weight), history

    unbroken, history = ranks(size, run, 3)[0]
    expected = history[0].double()
    for value in history[1:]:
        expected = 0.999 * expected + 0.001 * value.double()
    torch.testing.assert_close(unbroken, expected.float(), rtol=1e-6, atol=1e-7)
    ranks(size, run, 1)
    assert torch.equal(ranks(size, run, 3, tmp_path / "1.ckpt")[0][0], unbroken)


def test_model_summary_counts_whole_parameters_and_runs_the_example(ranks):
    class Described(Task):
        def forward(self, x):
            return self.model(x)

    def run():
        module = Described()
        module.example_input_array = torch.ones(3, 8)
        make_trainer("bf16-mixed", enable_model_summary=True).fit(module, loader(DATA))
        summary = summarize(module, max_depth=2)
        return summary.total_parameters, summary.trainable_parameters, summary.out_sizes[0]

    count = sum(parameter.numel() for parameter in Task().parameters())
    assert ranks(2, run) == [(count, count, [3, 1])] * 2


def test_lr_find_suggests_what_ddp_does_and_restores_the_weights(ranks, tmp_path):
    class Tunable(Task):
        lr = 0.01

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=self.lr)

    def run(strategy):
        module, trainer = Tunable(), make_trainer(strategy=strategy, default_root_dir=tmp_path)
        finder = Tuner(trainer).lr_find(module, loader(batches(20)), min_lr=1e-4, max_lr=0.1, num_training=20)
        restored = weights(module)
        trainer.fit(module, loader(DATA))
        return finder.results["loss"], module.lr, restored, weights(module)

    losses, lr, _, trained = ranks(2, run, "ddp")[0]
    ours = ranks(2, run, None)[0]
    assert ours[:2] == (pytest.approx(losses, rel=1e-4), pytest.approx(lr))
    assert_close([ours[2]], weights(Task()), 0)
    assert_close([ours[3]], trained)
    assert not list(tmp_path.glob("*.ckpt")) + list(tmp_path.glob(".*ckpt*"))


@pytest.mark.parametrize("bar", [stock.TQDMProgressBar, stock.RichProgressBar])
def test_loggers_bars_and_monitors(ranks, tmp_path, bar):
    pytest.importorskip("tensorboard")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def run():
        loggers = [CSVLogger(tmp_path, "csv", 0), TensorBoardLogger(tmp_path, "board", 0)]
        saver = stock.ModelCheckpoint(tmp_path / "saved", monitor="val_loss")
        callbacks = [bar(), stock.LearningRateMonitor("step"), saver, GradientMonitor(), MasterWeightGuard()]
        on = dict.fromkeys(("enable_progress_bar", "enable_checkpointing", "enable_model_summary"), True)
        trainer = make_trainer(logger=loggers, callbacks=callbacks, log_every_n_steps=1, **on)
        trainer.fit(Task(), loader(DATA), loader(HELD_OUT))
        best = trainer.validate(Task(seed=1), loader(HELD_OUT), ckpt_path="best", verbose=False)[0]["val_loss"]
        return best, saver.best_model_score.item()

    best, score = ranks(2, run)[0]
    assert best == score
    plain_loop(Task, DATA, norms=(norms := []))
    with open(tmp_path / "csv/version_0/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    assert [float(row["grad_norm"]) for row in rows if row["grad_norm"]] == pytest.approx(norms, rel=1e-5)
    assert {row["lr-SGD"] for row in rows} == {"", "0.05"}
    events = EventAccumulator(str(tmp_path / "board/version_0")).Reload()
    assert [event.value for event in events.Scalars("grad_norm")] == pytest.approx(norms, rel=1e-5)
