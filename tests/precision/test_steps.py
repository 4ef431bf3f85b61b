"""Scaling, clipping and skipping."""

import warnings

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_mixedprec import GradientMonitor, MasterAdamW, MixedPrecisionPlugin
from lightning_mixedprec.optim.masters import master_of
from tests.device import CUDA, DEVICE
from tests.ranks import rank
from tests.training import (
    Logged,
    Net,
    Task,
    adamw,
    assert_close,
    assert_same_training,
    batches,
    fit,
    loader,
    make_trainer,
    plain_loop,
    poisoned,
    sgd,
    weights,
    whole,
)

SIZES = pytest.mark.parametrize("size", [1, 2])
SMALL_SCALE = {"init_scale": 128}


def norm_of(module):
    return torch.cat([whole(p.grad).flatten() for p in module.parameters()]).norm().item()


@SIZES
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@pytest.mark.core
def test_fused_adamw_with_clipping_equals_unfused(ranks, size, precision):
    def run(fused):
        def make():
            return Task(optimizer=lambda parameters: adamw(parameters, fused=fused, eps=1e-2))

        return fit(make, batches(2), precision=precision, plugin=SMALL_SCALE, gradient_clip_val=0.1)

    assert_close(ranks(size, run, True), ranks(size, run, False)[0])


@SIZES
@pytest.mark.parametrize("hook", ["on_before_optimizer_step", "on_after_backward"])
def test_hooks_see_unscaled_gradients_before_clipping(ranks, size, hook):
    def run():
        seen, module = [], Task(optimizer=lambda parameters: adamw(parameters, fused=True, lr=1e-4))
        spy = L.pytorch.callbacks.LambdaCallback(**{hook: lambda *_: seen.append(norm_of(module))})
        trainer = make_trainer("16-mixed", plugin=SMALL_SCALE, gradient_clip_val=0.1, callbacks=[spy])
        trainer.fit(module, loader(batches(3)))
        return seen

    expected = []
    plain_loop(lambda: Task(optimizer=lambda p: adamw(p, lr=1e-4)), batches(3), clip=0.1, norms=expected)
    assert ranks(size, run)[0] == pytest.approx(expected, rel=1e-2)


class Manual(Task):
    def __init__(self, clip, accumulate=1):
        super().__init__()
        self.automatic_optimization, self.clip, self.accumulate = False, clip, accumulate

    def training_step(self, batch, index):
        optimizer = self.optimizers()
        self.manual_backward(self.loss(*batch, index) / self.accumulate)
        if (index + 1) % self.accumulate == 0:
            self.clip(self, optimizer)
            optimizer.step()
            optimizer.zero_grad()


@SIZES
@pytest.mark.parametrize(
    "clip",
    [
        lambda module, optimizer: module.clip_gradients(optimizer, 0.5),
        lambda module, optimizer: nn.utils.clip_grad_norm_(module.parameters(), 0.5),
    ],
    ids=["lightning", "torch"],
)
def test_manual_clipping_in_fp16_limits_true_gradients(ranks, size, clip):
    data = batches(6)
    plugin = {"init_scale": 128, "growth_interval": 1}
    results = ranks(size, fit, lambda: Manual(clip, 2), data, precision="16-mixed", plugin=plugin)
    assert_same_training(results, plain_loop(Task, data, clip=0.5, accumulate=2), weights(Task()), 0.02)


def test_an_unscaled_backward_in_fp16_is_refused():
    class Direct(Manual):
        def training_step(self, batch, index):
            self.loss(*batch, index).backward()
            self.optimizers().step()

    with pytest.raises(ValueError, match="manual_backward"):
        fit(lambda: Direct(None), batches(1), precision="16-mixed")


def test_a_step_past_the_plugin_in_fp16_is_refused():
    class Raw(Task):
        def optimizer_step(self, epoch, index, optimizer, closure):
            optimizer.optimizer.step(closure)

    with pytest.raises(ValueError, match="SGD.step was called past Lightning"):
        fit(Raw, batches(1), precision="16-mixed")


def test_clipping_in_an_optimizer_step_override_limits_true_gradients():
    class Own(Task):
        def optimizer_step(self, epoch, index, optimizer, closure):
            closure()
            nn.utils.clip_grad_norm_(self.parameters(), 0.5)
            optimizer.step()

    result = fit(Own, batches(3), precision="16-mixed", plugin=SMALL_SCALE)
    assert_same_training([result], plain_loop(Task, batches(3), clip=0.5), weights(Task()), 0.02)


class Scheduled(Task):
    def configure_optimizers(self):
        optimizer = adamw(self.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class ManuallyScheduled(Scheduled):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(*batch, index))
        self.optimizers().step()
        self.lr_schedulers().step()


@SIZES
@pytest.mark.parametrize("make", [Scheduled, ManuallyScheduled])
@pytest.mark.core
def test_a_scheduler_advances_once_for_each_applied_update(ranks, size, make):
    def run():
        trainer = make_trainer("16-mixed", plugin={"init_scale": 2**22})
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*lr_scheduler.step.*")
            trainer.fit(make(), loader(batches(14)))
        applied = int(next(iter(trainer.optimizers[0].state.values()))["step"])
        return applied, trainer.lr_scheduler_configs[0].scheduler.last_epoch, trainer.precision_plugin.counts

    for applied, advanced, counts in ranks(size, run):
        assert 0 < applied < 14
        assert advanced == applied == 14 - counts.skipped_steps


def test_the_scale_follows_grad_scaler():
    data = poisoned(batches(12), 1, 2, 7)
    logged, settings = Logged(), {"init_scale": 128.0, "growth_interval": 3}
    trainer = make_trainer("16-mixed", plugin=settings, callbacks=[GradientMonitor(), logged])
    trainer.fit(Task(), loader(data))

    module, scaler, expected = Task(), torch.amp.GradScaler("cpu", **settings), []
    optimizer = module.configure_optimizers()
    for index, batch in enumerate(data):
        expected.append(scaler.get_scale())
        optimizer.zero_grad()
        scaler.scale(module.loss(*batch, index)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert logged.column("loss_scale") == expected
    assert expected[0] == 128
    assert scaler.state_dict().items() <= trainer.precision_plugin.state_dict().items()


@SIZES
def test_fp16_storage_is_refused_without_masters_and_with_hooks(ranks, size):
    class Hooked(Task):
        def on_before_optimizer_step(self, optimizer):
            pass

    for error in ranks.errors(
        size, fit, lambda: Task(optimizer=adamw), batches(1), precision="16-true", strategy={"master_weights": False}
    ):
        assert "AdamW would update weights that are stored in fp16" in error
    for error in ranks.errors(size, fit, lambda: Hooked(optimizer=MasterAdamW), batches(1), precision="16-true"):
        assert "Hooked.on_before_optimizer_step needs true gradients" in error


@SIZES
def test_an_fp16_policy_under_the_default_precision_scales_the_loss(ranks, size):
    class Faint(Task):
        def loss(self, x, y, index):
            return super().loss(x, y, index) * 1e-8

    def make():
        return Faint(optimizer=lambda parameters: torch.optim.SGD(parameters, lr=1e6))

    results = ranks(size, fit, make, batches(2), precision=None, strategy={"mp_policy": {"param_dtype": "fp16"}})
    assert_same_training(results, plain_loop(make, batches(2)), weights(make()))


@pytest.mark.parametrize(("size", "replicas"), [(2, 1), (4, 2)])
@pytest.mark.core
def test_an_overflow_on_one_rank_skips_on_all(ranks, size, replicas):
    class Spoiled(Task):
        def on_after_backward(self):
            if rank() == size - 1 and self.global_step == 1:
                self.model.stem.weight.grad.to_local()[0, 0] = torch.inf

    def run():
        module = Spoiled(optimizer=adamw)
        trainer = make_trainer("16-mixed", {"replicate_size": replicas}, SMALL_SCALE)
        trainer.fit(module, loader(batches(2)))
        steps = {int(state["step"]) for state in trainer.optimizers[0].state.values()}
        return weights(module), trainer.precision_plugin.loss_scale, steps

    one_step = ranks(
        size, fit, lambda: Task(optimizer=adamw), batches(2)[:1],
        precision="16-mixed", strategy={"replicate_size": replicas}, plugin=SMALL_SCALE,
    )  # fmt: skip
    results = ranks(size, run)
    assert_close([result[0] for result in results], one_step[0], 0)
    assert [result[1:] for result in results] == [(64, {1})] * size


class Skipping(Task):
    def training_step(self, batch, index):
        return None if index == 1 and rank() == 0 else super().training_step(batch, index)


def test_a_step_that_returns_none_changes_nothing_on_one_rank():
    data, module = batches(3), Skipping()
    trainer = make_trainer("16-mixed", plugin={"init_scale": 128, "growth_interval": 3})
    trainer.fit(module, loader(data))
    assert_close([weights(module)], fit(Task, data[::2], precision="16-mixed", plugin=SMALL_SCALE), 0)
    assert (trainer.precision_plugin.loss_scale, trainer.precision_plugin.counts.skipped_steps) == (128, 0)


def test_a_step_that_returns_none_stops_every_rank_with_the_cause(ranks):
    for error in ranks.errors(2, fit, Skipping, batches(3)):
        assert "returning None" in error


@SIZES
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.core
def test_a_nan_feature_skips_its_step_and_the_next_is_clean(ranks, size, precision, accumulate):
    data = batches(3 * accumulate)

    def run(data):
        module, trainer = Task(), make_trainer(precision, accumulate_grad_batches=accumulate)
        trainer.fit(module, loader(data))
        return weights(module), trainer.precision_plugin.counts.skipped_steps

    results = ranks(size, run, poisoned(data, accumulate, row=1))
    without, _ = ranks(size, run, data[:accumulate] + data[2 * accumulate :])[0]
    assert_close([result for result, _ in results], without, 0)
    assert [skipped for _, skipped in results] == [1] * size


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.cpu_only)])  # ranks on one card are slow
def test_after_200_nan_batches_weights_and_statistics_are_finite_and_training_goes_on(ranks, size):
    def make():
        return Task(lambda: nn.Sequential(nn.Linear(8, 4, bias=False), nn.BatchNorm1d(4), nn.Linear(4, 1)))

    data = poisoned(batches(201), *range(200))
    results = ranks(size, fit, make, data, precision="16-mixed")
    expected = plain_loop(make, data[200:], size=size)
    trained = {name: value for name, value in expected.items() if "running" not in name and "num_" not in name}
    assert all(value.isfinite().all() for value in results[0].values())
    assert_same_training(results, trained, weights(make()))


@SIZES
@pytest.mark.core
def test_a_no_grad_call_before_a_training_call_loses_no_gradient(ranks, size):
    class Twice(Task):
        def loss(self, x, y, index):
            with torch.no_grad():
                first = self.model(x)
            return F.mse_loss(self.model(x), y + 0.1 * first)

    results = ranks(size, fit, Twice, batches(2), precision="bf16-mixed")
    assert_same_training(results, plain_loop(Twice, batches(2)), weights(Twice()))


@SIZES
def test_a_layer_called_200_times_keeps_one_16_bit_copy(ranks, size):
    class Recurrent(Task):
        def loss(self, x, y, index):
            self.copies, x = [], x.requires_grad_()

            def pack(tensor):
                if tensor.shape == (8, 8) and tensor.dtype == torch.bfloat16:
                    self.copies.append(tensor)
                return tensor

            with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
                for _ in range(200):
                    x = self.model(x)
            self.distinct = len({copy.untyped_storage().data_ptr() for copy in self.copies})
            return x.float().mean()

    def run():
        module = Recurrent(lambda: nn.Linear(8, 8))
        make_trainer("bf16-mixed").fit(module, loader(batches(1, size=4)))
        return len(module.copies), module.distinct

    assert ranks(size, run)[0] == (200, 1)


@SIZES
@pytest.mark.parametrize("manual", [False, True])
@pytest.mark.core
def test_micro_batches_sum_in_fp32_under_bf16_storage(ranks, size, manual):
    class Summing(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.automatic_optimization = nn.Linear(1, 2, bias=False), not manual

        def training_step(self, batch, index):
            gradient = 2.0**-9 if index else 1.0
            loss = self.layer(torch.ones(1, 1, device=self.device)).float().sum() * gradient
            return self.manual_backward(loss) if manual else loss * 65

        def on_train_epoch_end(self):
            self.total = whole(self.layer.weight.grad).flatten().tolist()

        def configure_optimizers(self):
            return MasterAdamW(self.parameters())

    def run():
        module = Summing()
        make_trainer("bf16-true", accumulate_grad_batches=1 if manual else 65).fit(module, loader(batches(65)))
        return module.total

    assert ranks(size, run)[0] == [1.125, 1.125]


@pytest.mark.core
def test_under_bf16_accumulation_only_a_parameter_that_no_micro_batch_used_has_no_state(ranks):
    class Sometimes(Task):
        def __init__(self):
            super().__init__(optimizer=MasterAdamW)
            self.early, self.never = nn.Linear(8, 8), nn.Linear(8, 8)

        def loss(self, x, y, index):
            return super().loss(x if index else self.early(x), y, index)

    def run():
        module, trainer = Sometimes(), make_trainer("bf16-true", accumulate_grad_batches=3)
        trainer.fit(module, loader(batches(3)))
        return ["step" in trainer.optimizers[0].state[layer.weight] for layer in (module.early, module.never)]

    assert ranks(2, run) == [[True, False]] * 2


@pytest.mark.cpu_only
def test_an_epoch_mean_of_a_bf16_constant_is_that_constant():
    class Logging(Task):
        def training_step(self, batch, index):
            self.log("constant", torch.tensor(0.75, dtype=torch.bfloat16), on_step=False, on_epoch=True)
            return super().training_step(batch, index)

    trainer = make_trainer("bf16-true")
    trainer.fit(Logging(lambda: nn.Linear(8, 1), MasterAdamW), loader(batches(1000, size=1)))
    assert trainer.callback_metrics["constant"] == 0.75


@pytest.mark.parametrize(
    ("precision", "chosen", "during"),
    [("bf16-mixed", None, "high"), ("bf16-mixed", " Highest", "highest"), ("32-true", None, "highest")],
)
def test_tf32_is_on_under_16_bits_and_put_back_afterwards(precision, chosen, during):
    class Probe(Task):
        def loss(self, x, y, index):
            self.seen = torch.get_float32_matmul_precision()
            return super().loss(x, y, index)

    module = Probe()
    make_trainer(precision, plugin={"matmul_precision": chosen}).fit(module, loader(batches(1)))
    assert (module.seen, torch.get_float32_matmul_precision()) == (during, "highest")


@pytest.mark.parametrize("manual", [False, True])
def test_only_forward_and_loss_run_under_autocast(manual):
    module, seen = Manual(lambda *_: None) if manual else Task(), []
    module.model.stem.weight.register_hook(lambda _: seen.append(torch.is_autocast_enabled(DEVICE)))
    optimizer = sgd(module.parameters())
    optimizer.register_step_pre_hook(lambda *_: seen.append(torch.is_autocast_enabled(DEVICE)))
    module.make_optimizer = lambda _: optimizer
    make_trainer("bf16-mixed").fit(module, loader(batches(1)))
    assert seen == [False, False]


@pytest.mark.parametrize(("size", "strategy"), [(1, "auto"), (2, "ddp")])
def test_the_plugin_works_alone_and_raises_a_bf16_model(ranks, size, strategy):
    def make():
        return Task(lambda: Net().bfloat16())

    def oracle():
        return make().float()

    data = poisoned(batches(4), 1, row=1)
    results = ranks(
        size, fit, make, data, precision="16-mixed", plugin=SMALL_SCALE, strategy=strategy, gradient_clip_val=0.5
    )
    assert {value.dtype for value in results[0].values()} == {torch.float32}
    assert_same_training(results, plain_loop(oracle, data, clip=0.5), weights(oracle()), 0.02)


@SIZES
@pytest.mark.core
def test_a_resumed_run_equals_the_unbroken_one_scale_included(ranks, size, tmp_path):
    data, plugin = poisoned(batches(5), 1), {"init_scale": 128, "growth_interval": 4}

    def run(epochs, resume=None):
        module, trainer = Scheduled(), make_trainer("16-mixed", plugin=plugin, max_epochs=epochs)
        trainer.fit(module, loader(data), ckpt_path=resume)
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return weights(module), trainer.precision_plugin.state_dict()

    unbroken, state = ranks(size, run, 3)[0]
    ranks(size, run, 1)
    resumed, resumed_state = ranks(size, run, 3, tmp_path / "1.ckpt")[0]
    assert_close([resumed], unbroken, 0)
    assert resumed_state == state
    assert state["skipped_steps"] == 3


def test_alone_the_plugin_resumes_fp32_weights_as_exact_masters(tmp_path):
    def make():
        return Task(optimizer=lambda parameters: MasterAdamW(parameters, lr=0))

    first = make_trainer(strategy="auto")
    first.fit(make(), loader(batches(1)))
    first.save_checkpoint(tmp_path / "saved.ckpt")
    module, trainer = make(), make_trainer("bf16-true", "auto", {}, max_epochs=2)
    trainer.fit(module, loader(batches(1)), ckpt_path=tmp_path / "saved.ckpt")
    masters = {name: master_of(p, trainer.optimizers[0].state[p]) for name, p in module.named_parameters()}
    assert_close([masters], weights(Task()), 0)


def test_auto_picks_16_bits_only_where_the_hardware_has_them():
    trainer = make_trainer("auto", plugin={})
    trainer.fit(Task(), loader(batches(1)))
    has_bf16 = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    if CUDA:
        assert trainer.precision == ("bf16-mixed" if torch.cuda.is_bf16_supported(False) else "16-mixed")
    else:
        assert trainer.precision == ("bf16-mixed" if has_bf16 else "32-true")


@pytest.mark.parametrize(
    "arguments",
    [
        {"precision": "8-mixed"},
        {"init_scale": 0},
        {"growth_factor": 1},
        {"backoff_factor": "2"},
        {"growth_interval": 0},
        {"matmul_precision": "low"},
    ],
    ids=str,
)
def test_a_bad_argument_is_named(arguments):
    with pytest.raises(L.pytorch.utilities.exceptions.MisconfigurationException, match=next(iter(arguments))):
        MixedPrecisionPlugin(**arguments)
