"""Optimizers that need whole tensors, masters or blocks of their own, with DDP and plain loops as oracles."""

import os
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import BaseFinetuning
from safetensors.torch import load_file
from torch import nn
from torch.distributed.tensor import DTensor

from lightning_mixedprec import ChainedOptimizer, MasterWeightGuard, export, make_plan
from lightning_mixedprec.optim.masters import master_of
from tests.checkpoint.runs import refusal, saving, told
from tests.device import DEVICE
from tests.optim.zoo import (
    ADAFACTOR,
    ADAMW_8_BIT,
    DATA,
    PRODIGY,
    ZOO,
    Scheduled,
    Shapes,
    fitted,
    installed,
    muon_and,
    named,
    trained,
)
from tests.training import (
    Task,
    adamw,
    assert_close,
    assert_same_training,
    batches,
    loader,
    make_trainer,
    plain_loop,
    poisoned,
    weights,
    whole,
)

MASTERS = {"precision": "bf16-true", "strategy": {"master_weights": True}}
TWO = DATA[:2]
LEFT_OUT = (
    () if os.environ.get("EXHAUSTIVE") else ("timm MARS", "timm AdamP", "torchao AdamW4bit", "bitsandbytes Lion8bit")
)


def unscheduled(make, seed=0):
    return Task(Shapes, make, seed)


def unbroken_and_resumed(make, path, data=TWO, **options):
    unbroken = trained(make, data, max_epochs=2, callbacks=[saving(path, "on_train_epoch_end", 1)], **options)
    return unbroken, trained(make, data, max_epochs=2, resume=path, **options)


OWN_KERNELS = pytest.mark.not_simulated("bitsandbytes launches kernels of its own")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[OWN_KERNELS] if "bitsandbytes" in n else []) for n in ZOO if n not in LEFT_OUT]
)
def test_an_optimizer_gives_ddps_result_and_resumes_exactly(ranks, name, tmp_path):
    make = installed(ZOO[name])
    expected = ranks(2, trained, make, TWO, max_epochs=2, strategy="ddp")[0]
    formats = ["sharded", "full"]
    for chosen in formats if os.environ.get("EXHAUSTIVE") else [formats[len(name) % 2]]:
        results = ranks(2, unbroken_and_resumed, make, tmp_path / chosen, strategy={"checkpoint_format": chosen})
        assert_close([unbroken for unbroken, _ in results], expected, 1e-6)
        assert_close([resumed for _, resumed in results], results[0][0], 0)


def test_the_line_gives_the_cost_and_the_argument_overrides_it(ranks):
    class Normalized(torch.optim.SGD):
        @torch.no_grad()
        def step(self, closure=None):
            closure and closure()
            for weight in self.param_groups[0]["params"]:
                self.state[weight]["last"] = weight.grad.clone()
                weight.data.sub_(weight.grad, alpha=0.1 / weight.grad.norm().item())

    def run(make, shard):
        trainer, lines = told(fitted, make, TWO, kind=unscheduled, strategy={"shard_optimizer": shard})
        module = trainer.lightning_module
        state = trainer.optimizers[0].state[module.model.wide.weight]
        return weights(module), lines, any(isinstance(value, DTensor) for value in state.values())

    size = sum(p.nbytes for p in Shapes().parameters() if p.ndim) / 1024
    for make, shard, on_shards in [(Normalized, None, False), (Normalized, True, True), (adamw, False, False)]:
        result, lines, sharded = ranks(2, run, make, shard)[0]
        assert_close([result], plain_loop(partial(unscheduled, make), TWO, size=2))
        assert sharded == on_shards
        assert ("shard_optimizer=True" in lines and f"{size:.1f} KiB" in lines) == (shard is None)
    assert ranks(2, run, adamw, None)[0][2]


@pytest.mark.parametrize(
    "options",
    [{"strategy": {"cpu_offload": True}}, {"precision": "16-mixed", "plugin": {"init_scale": 64}}],
    ids=["offload", "fp16"],
)
def test_clipping_accumulation_and_a_skip_on_whole_tensors(ranks, options):
    data, make = poisoned([*DATA, *TWO], 0), installed(ZOO["timm Lamb"])
    results = ranks(
        2, trained, make, data, kind=unscheduled, gradient_clip_val=0.1, accumulate_grad_batches=2, **options
    )
    build, half = partial(unscheduled, make), torch.float16 if "plugin" in options else None
    expected = plain_loop(build, data, size=2, accumulate=2, clip=0.1, autocast=half)
    assert_same_training(results, expected, weights(build()), 0.1 if half else 1e-3)


@pytest.mark.parametrize("make", [ADAFACTOR, adamw], ids=["whole", "shards"])
def test_a_raw_step_hooks_and_a_group_added_later(ranks, make):
    class Manual(Task):
        def __init__(self, make, seed):
            super().__init__(Shapes, make, seed)
            self.automatic_optimization = False
            self.register_buffer("seen", torch.zeros(()))

        def configure_optimizers(self):
            optimizer = self.make_optimizer(p for p in self.parameters() if p.requires_grad)
            optimizer.register_step_post_hook(lambda *_: self.seen.add_(self.model.wide.weight.norm().item()))
            return optimizer

        def training_step(self, batch, index):
            optimizer = self.optimizers(use_pl_optimizer=index % 2 == 0)
            optimizer.zero_grad()
            self.manual_backward(self.loss(*batch, index))
            optimizer.step()

    class Thaw(BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.model.head)

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.model.head, optimizer)

    def run(**options):
        return trained(make, TWO, kind=Manual, max_epochs=2, callbacks=[Thaw()], **options)

    # DDP never reduces a weight that was frozen at set-up, so one process takes the whole batch.
    assert_close(ranks(2, run), run(strategy="auto"), 1e-4)


def test_what_a_constructor_keeps_follows_the_weights(ranks):
    class Helper:
        def __init__(self, weight):
            self.data, self.start = weight.data, weight.detach().clone()

    class Anchored(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {"lr": 0.1})
            self.helpers = {id(weight): Helper(weight) for weight in self.param_groups[0]["params"]}

        def step(self, closure=None):
            closure and closure()
            for weight in self.param_groups[0]["params"]:
                helper = self.helpers[id(weight)]
                helper.data -= 0.1 * weight.grad / (1 + (helper.data - helper.start).abs().max().item())

    assert_close(
        ranks(2, trained, Anchored, kind=unscheduled), plain_loop(partial(unscheduled, Anchored), DATA, size=2)
    )


def test_an_optimizer_that_goes_round_its_groups_is_refused_with_a_fix_that_works(ranks):
    class Round(Task):
        def __init__(self, make, seed=0):
            super().__init__(Shapes, make, seed)

        def configure_optimizers(module):
            class Direct(torch.optim.SGD):
                @torch.no_grad()
                def step(self, closure=None):
                    closure and closure()
                    for weight in module.parameters():
                        weight.sub_(weight.grad, alpha=0.1)

            return Direct(module.parameters())

    assert all("shard_optimizer=True" in error for error in ranks(2, refusal, trained, None, kind=Round))
    results = ranks(2, trained, None, kind=Round, strategy={"shard_optimizer": True})
    assert_close(results, plain_loop(partial(Round, None), DATA, size=2))


def test_a_wrapper_that_steps_its_inner_optimizer_from_other_methods(ranks):
    class Sharpness(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {})
            self.base = torch.optim.Adafactor(self.param_groups)
            self.param_groups = self.base.param_groups

        def finish(self):
            self.base.step()
            self.zero_grad()

    class Manual(Task):
        def __init__(self, make, seed):
            super().__init__(Shapes, make, seed)
            self.automatic_optimization = False

        def training_step(self, batch, index):
            self.manual_backward(self.loss(*batch, index))
            self.optimizers().finish()

    results = ranks(2, trained, Sharpness, TWO, kind=Manual)
    assert_close(results, plain_loop(partial(unscheduled, torch.optim.Adafactor), TWO, size=2))


def test_state_in_a_form_of_its_own_resumes(ranks, tmp_path):
    class Own(torch.optim.Adafactor):
        def state_dict(self):
            return {"inner": [super().state_dict()]}

        def load_state_dict(self, saved):
            super().load_state_dict(saved["inner"][0])

    for unbroken, resumed in ranks(2, unbroken_and_resumed, Own, tmp_path / "own", **MASTERS):
        assert_close([resumed], unbroken, 0)


def test_muon_with_adamw_under_automatic_optimization(ranks, tmp_path):
    class Wide(Task):
        """Gradients of full rank: Muon magnifies the rounding of its bf16 iteration along small singular values."""

        def __init__(self, make, seed=0):
            super().__init__(lambda: nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 1)]), make, seed)

        def loss(self, x, y, index):
            return (self.model[0](x) - x.flip(1)).square().mean() + (self.model[1](x) - y).square().mean()

    make, data = muon_and(adamw), batches(2, size=64)
    results = ranks(2, unbroken_and_resumed, make, tmp_path / "chain", data, kind=Wide, gradient_clip_val=0.5)
    module = Wide(make)
    start, pair = weights(module), module.configure_optimizers().optimizers
    for batch in [*data, *data]:
        module.zero_grad()
        module.loss(*batch, 0).backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 0.5)
        for optimizer in pair:
            optimizer.step()
    assert_same_training([unbroken for unbroken, _ in results], weights(module), start)
    assert_close([resumed for _, resumed in results], results[0][0], 0)


def test_a_chain_refuses_a_parameter_twice():
    weight = torch.nn.Parameter(torch.ones(2, 2))
    with pytest.raises(ValueError, match="twice"):
        ChainedOptimizer(adamw([weight]), torch.optim.Muon([weight]))
    chain = ChainedOptimizer(torch.optim.Muon([weight]), adamw([torch.nn.Parameter(torch.ones(2))]))
    with pytest.raises(ValueError, match="twice"):
        chain.add_param_group({"params": [weight]})
    assert len(chain.param_groups) == 2


def masters(trainer):
    state = trainer.optimizers[0].state
    return {name: whole(master_of(p, state.get(p))) for name, p in trainer.lightning_module.named_parameters()}


class Recording(Scheduled):
    def on_fit_start(self):
        self.gradients = []

    def on_before_optimizer_step(self, optimizer):
        self.gradients.append([whole(p.grad).float() for p in self.parameters()])


@pytest.mark.parametrize(
    ("make", "size"),
    [
        (partial(adamw, lr=1e-5), 1),
        (partial(adamw, lr=1e-5, fused=True), 2),
        (named("torch.optim.Adagrad", lr=1e-5), 2),
        (PRODIGY, 2),
        (ADAMW_8_BIT, 2),
        (lambda parameters: ChainedOptimizer(*map(ADAFACTOR, ([next(parameters)], parameters))), 2),
    ],
    ids=["AdamW", "fused", "Adagrad", "Prodigy", "8-bit", "chain"],
)
def test_masters_are_the_weights_of_an_fp32_optimizer_given_the_same_gradients(ranks, make, size, tmp_path):
    def run():
        options = {"max_epochs": 2, **MASTERS}
        callbacks = [MasterWeightGuard(), saving(tmp_path / "first", "on_train_epoch_end", 1)]
        trainer = fitted(make, TWO, kind=Recording, callbacks=callbacks, **options)
        assert trainer.lightning_module.model.wide.weight.dtype == torch.bfloat16
        resumed = fitted(make, TWO, resume=tmp_path / "first", **options)
        return masters(trainer), masters(resumed), trainer.lightning_module.gradients

    installed(make)
    result, resumed, gradients = ranks(size, run)[0]
    module = Scheduled(make).to(DEVICE)
    config = module.configure_optimizers()
    for step in gradients:
        for parameter, gradient in zip(module.parameters(), step, strict=True):
            parameter.grad = gradient.to(DEVICE)
        torch.set_float32_matmul_precision("high")  # as in the run, for Adafactor's matmul
        try:
            with torch.compiler.set_stance("force_eager"):
                config["optimizer"].step()
        finally:
            torch.set_float32_matmul_precision("highest")
        config["lr_scheduler"]["scheduler"].step()
    assert_close([result, resumed], weights(module), 1e-6)


def test_a_second_fit_starts_from_the_masters(ranks):
    def run():
        first = fitted(ADAFACTOR, TWO, **MASTERS)
        before, module = masters(first), first.lightning_module
        module.make_optimizer = partial(adamw, lr=0)
        second = make_trainer(**MASTERS)
        second.fit(module, loader(TWO))
        return before, masters(second)

    before, after = ranks(2, run)[0]
    assert_close([after], before, 0)


@pytest.mark.skipif(not os.environ.get("EXHAUSTIVE"), reason="starts four ranks")
@pytest.mark.parametrize("strategy", [{}, {"replicate_size": 2}], ids=["4 shards", "2 x 2"])
@pytest.mark.parametrize("name", ["torchao AdamW8bit", "Prodigy"])
def test_four_ranks(ranks, name, strategy, tmp_path):
    make = installed(ZOO[name])
    # The same row on every rank, so that the order of a sum cannot tip an 8-bit rounding.
    data = [tuple(column[:1].repeat(4, 1) for column in batch) for batch in TWO]
    results = ranks(4, unbroken_and_resumed, make, tmp_path / "saved", data, strategy=strategy)
    expected = ranks(4, trained, make, data, max_epochs=2, strategy="ddp")[0]
    assert_close([result for pair in results for result in pair], expected)


def test_the_guards_error_names_the_argument():
    error = refusal(
        fitted, ADAFACTOR, precision="bf16-true", strategy={"master_weights": False}, callbacks=[MasterWeightGuard()]
    )
    assert "master_weights=False" in error


def test_masters_convert_to_fp32_weights_and_back_and_are_never_dropped(tmp_path):
    make, wide, narrow = ZOO["transformers Adafactor"], tmp_path / "wide", tmp_path / "narrow"
    expected = trained(make, TWO, save=wide)
    assert_close([masters(fitted(make, TWO, resume=wide, save=narrow, **MASTERS))], expected, 0)
    assert_close([trained(make, TWO, resume=narrow)], expected, 0)
    export(narrow, tmp_path / "out", dtype="float32")
    assert_close([load_file(next((tmp_path / "out").glob("*.safetensors")))], expected, 0)
    assert "would lose bits" in refusal(
        fitted, make, TWO, resume=narrow, precision="bf16-true", strategy={"master_weights": False}
    )


def moments(trainer):
    """The weights whose state has 8 bits, and the bytes of all state on this rank."""
    state = trainer.optimizers[0].state
    tensors = [value for entry in state.values() for name, value in entry.items() if name != "step"]
    held = sum(t.codes.nbytes + t.scale.nbytes if hasattr(t, "codes") else t.nbytes for t in tensors)
    named_weights = trainer.lightning_module.named_parameters()
    return {name for name, p in named_weights if hasattr(state[p]["exp_avg"], "codes")}, held


def test_8_bit_state_is_sharded_as_planned_and_resumes_on_any_number_of_ranks(ranks, tmp_path):
    make = installed(ADAMW_8_BIT)
    # Every row of a batch is the same, so that its gradient does not depend on how it is dealt out.
    data = [tuple(column[:1] for column in batch) for batch in TWO]

    def run(**options):
        size = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        trainer = fitted(make, [tuple(column.repeat(size, 1) for column in batch) for batch in data], **options)
        return weights(trainer.lightning_module), moments(trainer)

    expected, (quantized, unsharded) = run(max_epochs=3)
    assert quantized == {"model.even.weight", "model.wide.weight", "model.uneven.weight"}
    run(save=tmp_path / "one")
    two = ranks(2, run, resume=tmp_path / "one", save=tmp_path / "two", max_epochs=2)
    assert all(names == quantized and held < 0.53 * unsharded for _, (names, held) in two)
    planned = make_plan(Shapes(), "32-true", ranks=2).budget("torchao.optim.AdamW8bit").moments
    assert planned == pytest.approx(two[0][1][1], rel=0.02)
    for size in (1, 2, 4) if os.environ.get("EXHAUSTIVE") else (1,):
        results = ranks(size, run, resume=tmp_path / "two", max_epochs=3)
        assert_close([result for result, _ in results], expected, 1e-6)


def torchs(name, **settings):
    return named(f"torch.optim.{name}", **settings)


class Renamed(torch.optim.RAdam):
    pass


@pytest.mark.parametrize("strategy", [None, "auto"], ids=["ours", "stock"])
def test_a_change_of_optimizer_is_converted_or_refused(strategy, tmp_path):
    changes = {
        torchs("AdamW"): [torchs("RAdam"), torchs("NAdam"), torchs("Adam"), torchs("SGD"), muon_and(adamw)],
        torchs("Adam", weight_decay=0.1): [torchs("AdamW"), torchs("Adamax")],
        torchs("RAdam"): [torchs("AdamW"), torchs("Adamax")],
        torchs("ASGD"): [torchs("Rprop")],
        ZOO["transformers Adafactor"]: [ADAFACTOR],
        muon_and(adamw): [muon_and(torchs("RAdam")), torchs("AdamW")],
    }
    for number, (saved, others) in enumerate(changes.items()):
        fitted(saved, DATA[:1], save=(path := tmp_path / str(number)), strategy=strategy)
        for other in others:
            error = refusal(fitted, other, DATA[:1], resume=path, max_epochs=2)
            assert error.startswith("CheckpointError") and "cannot continue" in error, error


@pytest.mark.parametrize(("saved", "other"), [(torchs("Adam"), adamw), (torchs("RAdam"), Renamed)])
def test_the_same_algorithm_under_another_name_continues_with_a_line(saved, other, tmp_path):
    fitted(saved, TWO, save=tmp_path / "saved")
    result, lines = told(trained, other, TWO, resume=tmp_path / "saved", max_epochs=2)
    assert "continues from the state of" in lines
    assert_close([result], trained(saved, TWO, max_epochs=2), 0)
