import csv

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

from lightning_mixedprec import GradientMonitor, NonFiniteTracer
from tests.device import DEVICE
from tests.training import Logged, Task, adamw, batches, loader, make_trainer, plain_loop, poisoned

SIZES = pytest.mark.parametrize("size", [1, 2])


def monitored(data, precision="32-true", monitor=None, make=Task, **options):
    logged = Logged()
    make_trainer(precision, callbacks=[GradientMonitor(**(monitor or {})), logged], **options).fit(make(), loader(data))
    return logged


@SIZES
def test_it_logs_the_true_norm_the_scale_and_the_skips(ranks, size):
    data, norms = poisoned(batches(4), 1), []
    plain_loop(Task, data, clip=0.1, norms=norms)
    logged = ranks(size, monitored, data, "16-mixed", plugin={"init_scale": 128}, gradient_clip_val=0.1)[0]
    assert logged.column("grad_norm") == pytest.approx([norms[0], norms[0], *norms[2:]], rel=1e-2)
    assert logged.column("loss_scale") == [128, 128, 64, 64]
    assert logged.column("skipped_steps") == [0, 1, 1, 1]
    assert logged.column("skip_rate") == pytest.approx([0, 1 / 2, 1 / 3, 1 / 4])


@SIZES
def test_a_collapsing_scale_stops_the_run_and_names_the_parameters(ranks, size):
    class Steep(Task):
        def loss(self, x, y, index):
            return super().loss(x, y, index) + 1e6 * self.model.stem(x).float().sum()

    for error in ranks.errors(size, monitored, batches(9), "16-mixed", make=Steep, plugin={"init_scale": 8}):
        assert "at step 4: the loss scale would fall to 0.5" in error
        assert "2 of 16 parameters: model.stem.weight, model.stem.bias" in error


def test_a_lower_min_scale_lets_the_scale_go_below_1():
    data = poisoned(batches(4), 0, 1, 2)
    logged = monitored(data, "16-mixed", {"min_scale": "1e-2"}, plugin={"init_scale": 1})
    assert logged.column("loss_scale") == [1, 0.5, 0.25, 0.125]


@SIZES
def test_skips_in_a_row_stop_the_run(ranks, size):
    data = poisoned(batches(8), 0, 1, 3, 4, 5)
    for error in ranks.errors(size, monitored, data, monitor={"max_consecutive_skips": 3}):
        assert "at step 6: 3 steps in a row were skipped" in error


def test_a_spike_warns_and_a_steady_run_does_not(recwarn):
    data = batches(14)
    monitored(data)
    assert not [warning for warning in recwarn if "spiked" in str(warning.message)]
    with pytest.warns(UserWarning, match="spiked .* at step 13"):
        monitored([*data[:12], (data[12][0], data[12][1] * 1000)])


def test_counts_and_the_rate_go_on_after_a_resume(tmp_path):
    trainer = make_trainer(callbacks=[GradientMonitor()])
    trainer.fit(Task(), loader(poisoned(batches(3), 0)))
    trainer.save_checkpoint(tmp_path / "saved")
    logged = Logged()
    trainer = make_trainer(callbacks=[GradientMonitor(), logged], max_epochs=2)
    trainer.fit(Task(), loader(batches(3)), ckpt_path=tmp_path / "saved")
    assert (logged.rows[-1]["skipped_steps"], logged.rows[-1]["skip_rate"]) == (1, pytest.approx(1 / 6))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("size", "strategy"), [(1, "auto"), (2, "ddp")])
def test_it_works_with_lightnings_own_plugin_and_scaler(ranks, size, strategy, fused):
    from lightning.pytorch.plugins import MixedPrecision

    def make():
        return Task(optimizer=lambda parameters: adamw(parameters, lr=1e-4, fused=fused))

    def run():
        plugin = MixedPrecision("16-mixed", DEVICE, torch.amp.GradScaler(DEVICE, init_scale=128))
        return monitored(data, None, make=make, strategy=strategy, plugins=[plugin])

    data, norms = poisoned(batches(3), 0), []
    plain_loop(make, data, norms=norms)
    logged = ranks(size, run)[0]
    assert logged.column("grad_norm")[1:] == pytest.approx(norms[1:], rel=1e-2)
    assert logged.column("loss_scale") == [128, 64, 64]
    assert logged.column("skipped_steps") == [1, 1, 1]


def test_it_stops_a_nan_update_that_a_stock_plugin_would_apply():
    with pytest.raises(RuntimeError, match="only MixedPrecisionPlugin skips"):
        monitored(poisoned(batches(1), 0), strategy="auto")


def test_values_that_stay_the_same_reach_the_logger_at_every_step(tmp_path):
    options = {"max_epochs": 2, "val_check_interval": 2, "log_every_n_steps": 1}
    trainer = make_trainer(callbacks=[GradientMonitor()], logger=CSVLogger(tmp_path, "", ""), **options)
    trainer.fit(Task(), loader(batches(4)), loader(batches(1)))
    with open(tmp_path / "metrics.csv") as file:
        rows = [row for row in csv.DictReader(file) if row["grad_norm"]]
    assert [(row["loss_scale"], row["skipped_steps"], row["skip_rate"]) for row in rows] == [("1.0", "0.0", "0.0")] * 8


def test_a_skipped_step_sends_the_logger_no_norm(tmp_path):
    trainer = make_trainer(callbacks=[GradientMonitor()], logger=CSVLogger(tmp_path, "", ""), log_every_n_steps=1)
    trainer.fit(Task(), loader(poisoned(batches(3), 1)))
    with open(tmp_path / "metrics.csv") as file:
        assert [bool(row["grad_norm"]) for row in csv.DictReader(file)] == [True, False, True]


@pytest.mark.parametrize("traced", [False, True])
def test_it_advises_the_tracer_only_where_there_is_none(traced):
    callbacks = [GradientMonitor(max_consecutive_skips=1), *([NonFiniteTracer()] if traced else [])]
    with pytest.raises(RuntimeError, match="GradientMonitor stopped") as caught:
        make_trainer(callbacks=callbacks).fit(Task(), loader(poisoned(batches(1), 0)))
    assert ("Add the NonFiniteTracer" in str(caught.value)) != traced
