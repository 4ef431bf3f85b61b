"""Faults are planted at known places, and runs with the tracer are held against runs without it."""

import math
import random
from collections import Counter
from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torchmetrics import CatMetric, MeanMetric

from lightning_mixedprec import GradientMonitor, MasterWeightGuard, NonFiniteTracer, PrecisionAudit
from tests.device import DEVICE
from tests.ranks import rank, world
from tests.training import WIDTH, Block, Logged, Net, Task, adamw, batches, loader, make_trainer, poisoned, weights

pytestmark = pytest.mark.filterwarnings("ignore:NonFiniteTracer")

BAD_BATCH, AT = 1, "model.layers.1.extra"


class Extra(nn.Module):
    """Applies `fault` on the last rank in one batch, inside a dict and a tuple."""

    def __init__(self, fault):
        super().__init__()
        self.fault, self.armed = fault, False

    def forward(self, inputs):
        return {"out": (self.fault(inputs["x"]) if self.armed else inputs["x"] * 1, None)}


class Planted(Block):
    def __init__(self, fault):
        super().__init__()
        self.extra = Extra(fault)

    def forward(self, x):
        return x + self.down(self.extra({"x": F.gelu(self.up(self.norm(x)))})["out"][0])


class Faulty(Task):
    def __init__(self, fault):
        super().__init__()
        self.model.layers = nn.ModuleList([Planted(None), Planted(fault)])

    def loss(self, x, y, index):
        self.model.layers[1].extra.armed = index == BAD_BATCH and rank() == world() - 1
        return super().loss(x, y, index)


def overflow(x):
    return (x * 0 + 300) * 300


def sqrt_of_zero(x):
    return (x - x.detach()).sqrt()


def nan_in_the_unused_branch(x):
    return torch.where(x > 0, x.sqrt(), x)


def attend(x, rows_masked):
    mask = torch.zeros_like(x)
    mask[:, : x.shape[1] if rows_masked else 3] = -math.inf
    return (x + mask).softmax(-1)


def traced(make_module, data=None, precision="32-true", tracer=None, **options):
    tracer = NonFiniteTracer(**(tracer or {}))
    if options.get("strategy") == "ddp":
        options["strategy"] = DDPStrategy() if world() > 1 else "auto"
    make_trainer(precision, callbacks=[tracer], **options).fit(make_module(), loader(data or batches(3)))
    return tracer.culprits


def only(results):
    assert all(str(list(map(str, result))) == str(list(map(str, results[0]))) for result in results)
    (culprit,) = results[0]
    return culprit


FP16 = {"precision": "16-mixed", "plugin": {"init_scale": 64}}
SETUPS = {
    "one rank": (1, {}),
    "one rank, watching, checkpointed": (
        1,
        {"tracer": {"watch": "yes"}, "strategy": {"activation_checkpointing": True}},
    ),
    "sharded, checkpointed": (2, {"strategy": {"activation_checkpointing": True}}),
    "sharded, watching": (2, {"tracer": {"watch": True}}),
    "ddp": (2, {"strategy": "ddp"}),
}


@pytest.mark.parametrize("setup", SETUPS)
def test_a_forward_overflow_is_named_with_its_numbers(ranks, setup):
    size, options = SETUPS[setup]
    culprit = only(ranks(size, traced, partial(Faulty, overflow), **FP16, **options))
    assert (culprit.cause, culprit.phase, culprit.module, culprit.module_class) == ("layer", "forward", AT, "Extra")
    assert (culprit.rank, culprit.step, culprit.batch_idx, culprit.dtype) == (size - 1, 1, 1, torch.float16)
    assert 0.1 < culprit.largest_input < 5 and culprit.largest_output == math.inf
    assert culprit.line == f"test_non_finite_tracer.py:{overflow.__code__.co_firstlineno + 1}"
    assert AT in culprit.keep_fp32 and f'"{AT}"' in str(culprit)


@pytest.mark.parametrize("setup", SETUPS)
def test_a_backward_fault_is_named_though_the_loss_is_finite_and_scaled(ranks, setup):
    size, options = SETUPS[setup]
    culprit = only(ranks(size, traced, partial(Faulty, sqrt_of_zero), **FP16, **options))
    assert (culprit.phase, culprit.module, culprit.rank) == ("backward", AT, size - 1)
    assert "SqrtBackward" in culprit.operation


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_nan_that_only_reaches_the_gradient_is_traced_to_its_forward_source(checkpointed):
    strategy = {"activation_checkpointing": checkpointed}
    (culprit,) = traced(partial(Faulty, nan_in_the_unused_branch), strategy=strategy)
    assert (culprit.phase, culprit.module, culprit.operation) == ("forward", AT, "sqrt")


def test_under_tensor_parallelism_the_rank_that_only_received_the_fault_is_not_blamed(ranks):
    class Parallel(Faulty):
        def configure_model(self):
            styles = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            for layer in self.model.layers:
                parallelize_module(layer, self.device_mesh["tensor_parallel"], styles)

    def run():
        tracer = NonFiniteTracer()
        trainer = make_trainer(**FP16, strategy={"tensor_parallel_size": 2}, callbacks=[tracer])
        trainer.fit(Parallel(overflow), DataLoader(batches(3), batch_size=None))
        return tracer.culprits

    culprit = only(ranks(2, run))
    assert (culprit.module, culprit.rank) == (AT, 1)


def test_a_fault_under_reentrant_checkpointing_is_named():
    class Reentrant(Net):
        def body(self, x):
            return checkpoint(nn.Sequential(*self.layers), self.stem(x), use_reentrant=True)

    def build():
        module = Faulty(sqrt_of_zero)
        module.model.__class__ = Reentrant
        return module

    (culprit,) = traced(build)
    assert (culprit.phase, culprit.module) == ("backward", AT)


@pytest.mark.parametrize(("size", "precision"), [(1, "bf16-mixed"), (2, "bf16-mixed"), (1, "32-true")])
def test_bad_data_inside_an_accumulation_window_is_told_from_a_bad_layer_and_saved(ranks, tmp_path, size, precision):
    data = poisoned(batches(6), 4, row=1)
    options = {"tracer": {"save_dir": tmp_path}, "accumulate_grad_batches": 3}
    culprit = only(ranks(size, traced, Task, data, precision, **options))
    assert (culprit.cause, culprit.tensor, culprit.module) == ("data", "batch[0]", "model.stem")
    assert (culprit.rank, culprit.step, culprit.batch_idx) == (size - 1, 1, 4)
    saved = torch.load(culprit.saved_batch, "cpu")["batch"]
    torch.testing.assert_close(saved[0], data[4][0][size - 1 :: size], equal_nan=True)


@pytest.mark.parametrize("size", [1, 2])
def test_a_bad_weight_is_named(ranks, size):
    def build():
        module = Task()
        module.model.layers[1].up.bias.data[0] = math.nan
        return module

    culprit = only(ranks(size, traced, build, precision="bf16-mixed", tracer={"max_reports": 1}))
    assert (culprit.cause, culprit.tensor, culprit.module) == ("weight", "model.layers.1.up.bias", "model.layers.1.up")


@pytest.mark.parametrize("watch", [False, True])
def test_a_mask_is_no_fault_until_it_hides_a_whole_row(watch):
    run = partial(traced, tracer={"watch": watch})
    assert run(partial(Faulty, partial(attend, rows_masked=False))) == []
    (later,) = run(partial(Faulty, lambda x: (attend(x, False) - 1).log()))
    assert (later.operation, later.after_mask) == ("log", False)
    (hidden,) = run(partial(Faulty, partial(attend, rows_masked=True)))
    assert (hidden.module, hidden.operation, hidden.after_mask) == (AT, "_softmax", True)


def test_a_transformers_model_with_padding_is_traced_past_its_mask():
    transformers = pytest.importorskip("transformers")

    class Language(L.LightningModule):
        def __init__(self):
            super().__init__()
            config = transformers.GPT2Config(vocab_size=32, n_embd=8, n_layer=2, n_head=1, attn_implementation="eager")
            self.model = transformers.GPT2LMHeadModel(config)
            self.model.transformer.h[1].mlp.c_fc.weight.data[0] = 6e4
            self.model.transformer.h[1].ln_2.bias.data[0] = 10

        def training_step(self, batch, index):
            ids = batch.pop("ids")
            return self.model(ids, labels=ids, **batch)

        def configure_optimizers(self):
            return adamw(self.parameters())

    tracer = NonFiniteTracer()
    data = [{"ids": torch.arange(6), "attention_mask": torch.tensor([1, 1, 1, 1, 0, 0])}]
    make_trainer("16-mixed", callbacks=[tracer]).fit(Language(), DataLoader(data))
    assert [(c.module, c.module_class) for c in tracer.culprits] == [("model.transformer.h.1.mlp.c_fc", "Conv1D")]


@pytest.mark.parametrize("watch", [False, True])
@pytest.mark.parametrize("size", [1, 2])
def test_routine_fp16_skips_are_no_fault(ranks, size, watch):
    def run():
        tracer = NonFiniteTracer(watch, "error")
        trainer = make_trainer("16-mixed", plugin={"init_scale": 2**20}, callbacks=[tracer])
        trainer.fit(Task(), loader(batches(3)))
        return trainer.precision_plugin.counts.skipped_steps, tracer.culprits

    assert ranks(size, run) == [(3, [])] * size


def test_the_replay_has_the_random_state_the_step_count_and_the_batch_of_the_first_run():
    class Chancy(Task):
        def training_step(self, batch, index):
            x, y = batch
            draw = (self.global_step, torch.rand((), device=x.device).item(), random.random(), x.add_(1).sum().item())
            draws.append(draw)
            return self.loss(x, y, index) * (math.nan if self.global_step == 2 else 1)

    draws = []
    (culprit,) = traced(Chancy)
    assert draws[3:] == [draws[2], draws[2], draws[0]]  # traced, then in fp32, then the first batch again
    assert (culprit.module, culprit.module_class) == ("", "Chancy")


class Stateful(Task):
    """A step with every kind of side effect."""

    def __init__(self, manual):
        super().__init__(optimizer=adamw)
        self.automatic_optimization, self.calls, self.history = not manual, 0, []
        self.noise, self.mean, self.all = (
            nn.Sequential(nn.Dropout(0.2), nn.BatchNorm1d(WIDTH)),
            MeanMetric(),
            CatMetric(),
        )
        self.unused = nn.Linear(2, 2)
        self.register_buffer("seen", torch.zeros(()))

    def training_step(self, batch, index):
        loss = self.loss(self.noise(batch[0]), batch[1] + random.random(), index)
        self.calls += 1
        self.seen += 1
        self.history.append(index)
        self.mean(index), self.all(index)
        self.log("index", float(index), on_step=True, on_epoch=True, batch_size=1)
        if self.automatic_optimization:
            return loss
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(loss)
        self.clip_gradients(optimizer, 0.5)
        optimizer.step()
        self.lr_schedulers().step()
        return None

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]


def outcome(tracer, manual, strategy):
    random.seed(0)
    module, logged = Stateful(manual), Logged()
    tracers = [] if tracer is None else [NonFiniteTracer(**tracer)]
    strategy = DDPStrategy(find_unused_parameters=True) if strategy == "ddp" else strategy
    options = {**FP16, "strategy": strategy, "accumulate_grad_batches": 1 if manual else 2}
    trainer = make_trainer(callbacks=[*tracers, GradientMonitor(), logged], **options)
    trainer.fit(module, loader(poisoned(batches(6), 3)))
    assert [len(found.culprits) for found in tracers] == [1] * len(tracers)
    plain = [module.calls, module.history, logged.rows, trainer.precision_plugin.state_dict(), random.random()]
    plain += [trainer.optimizers[0].param_groups[0]["lr"], float(trainer.callback_metrics["index_epoch"])]
    return plain, [
        weights(module),
        module.mean.weight.cpu(),
        len(module.all.value),
        torch.rand(4),
        torch.rand(4, device=DEVICE).cpu(),
    ]


@pytest.mark.parametrize(
    ("size", "manual", "strategy"),
    [
        (1, False, None),
        (1, True, None),
        (2, False, {"activation_checkpointing": True}),
        (2, True, None),
        (2, False, "ddp"),
    ],
)
def test_the_run_is_the_same_to_the_bit_with_and_without_the_tracer(ranks, size, manual, strategy):
    without = ranks(size, outcome, None, manual, strategy)
    for tracer in ({}, {"watch": True}):
        for (plain, tensors), expected in zip(ranks(size, outcome, tracer, manual, strategy), without, strict=True):
            assert plain == expected[0]
            torch.testing.assert_close(tensors, expected[1], rtol=0, atol=0)


def test_a_weight_that_the_step_edits_in_place_is_put_back():
    class Decaying(Task):
        def training_step(self, batch, index):
            self.model.head.bias.data.mul_(0.5)
            self.model.stem.bias.data = self.model.stem.bias.data * 0.5
            return super().training_step(batch, index)

    modules = Decaying(), Decaying()
    for module, callbacks in zip(modules, ([], [NonFiniteTracer()]), strict=True):
        make_trainer(callbacks=callbacks).fit(module, loader(poisoned(batches(3), 1)))
    torch.testing.assert_close(weights(modules[1]), weights(modules[0]), rtol=0, atol=0)


def test_an_ordinary_step_runs_no_more_kernels_with_the_diagnostics_on(ranks):
    class Count(TorchDispatchMode, L.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            if index == 3:
                self.calls = Counter()
                self.__enter__()

        def on_train_epoch_end(self, *args):
            self.__exit__(None, None, None)

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.calls[func.__name__.partition(".")[0]] += 1
            return func(*args, **(kwargs or {}))

    def run(diagnostics):
        count = Count()
        extra = [NonFiniteTracer(), PrecisionAudit(steps=0, save_dir=None)] if diagnostics else []
        callbacks = [count, MasterWeightGuard(), GradientMonitor(), *extra]
        make_trainer("bf16-mixed", callbacks=callbacks, gradient_clip_val=1.0).fit(Task(), loader(batches(4)))
        del count.calls["lift_fresh"]  # wraps the host's random state
        return count.calls

    counted = ranks(2, run, True)
    assert counted == ranks(2, run, False) and counted[0]["allreduce_"] == 1


@pytest.mark.parametrize("size", [1, 2])
def test_under_a_stock_plugin_the_fault_is_found_before_it_spoils_the_weights(ranks, size):
    options = {"strategy": "ddp", "tracer": {"action": "ERROR"}}
    for error in ranks.errors(size, traced, partial(Faulty, sqrt_of_zero), precision="bf16-mixed", **options):
        assert error.startswith("FloatingPointError") and f"{AT} (Extra)" in error and "backward" in error


def test_a_fault_outside_the_model_is_not_put_on_a_module():
    class Spoiling(Task):
        def on_after_backward(self):
            self.model.head.bias.grad.fill_(math.nan)

    with pytest.warns(UserWarning, match="a hook changed them"):
        assert traced(Spoiling, batches(1)) == []


def test_a_step_that_fetches_its_own_batches_needs_watching():
    class Fetching(Task):
        def training_step(self, dataloader_iter):
            return self.loss(*next(dataloader_iter)[0], 0)

    with pytest.raises(ValueError, match=r"watch=True"):
        traced(Fetching)
    # Lightning does not move the batches of such a step.
    data = [(x.to(DEVICE), y.to(DEVICE)) for x, y in poisoned(batches(2), 1)]
    (culprit,) = traced(Fetching, data, tracer={"watch": True})
    assert culprit.step == 1 and "outside the step" in culprit.operation and "when it arrived" in culprit.fix


@pytest.mark.parametrize("options", [{"watch": "often"}, {"action": "stop"}, {"max_reports": 0}, {"save_dir": 3}])
def test_bad_arguments_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        NonFiniteTracer(**options)
