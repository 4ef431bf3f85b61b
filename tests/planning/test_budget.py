"""The budget against what real runs hold and send."""

from collections import Counter
from functools import partial

import lightning as L
import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_mixedprec import FreezeParameters, MasterAdamW, MasterWeightGuard, make_plan
from lightning_mixedprec.optim.safety import find_rounding_risks
from lightning_mixedprec.planning.optimizer_state import STRATEGYS_MASTERS
from tests.device import DEVICE
from tests.ranks import world
from tests.training import WIDTH, Block, Net, Task, batches, loader, make_trainer

BF16_MOMENTS = {"exp_avg_dtype": "bf16", "exp_avg_sq_dtype": "bf16"}
PATTERNS = {
    "B": ("bf16-mixed", torch.optim.AdamW, {}, {}),
    "B in fp16": ("16-mixed", torch.optim.AdamW, {}, {}),
    "B with SGD": ("bf16-mixed", torch.optim.SGD, {"momentum": 0.9}, {}),
    "B, frozen": ("bf16-mixed", torch.optim.AdamW, {}, {"freeze": {"freeze_modules": ["model.layers.0"]}}),
    "A": ("bf16-true", MasterAdamW, {}, {}),
    "A, full masters": ("bf16-true", MasterAdamW, {"store_param_remainders": False}, {}),
    "A, bf16 moments": ("bf16-true", MasterAdamW, BF16_MOMENTS, {}),
    "A, accumulating": ("bf16-true", MasterAdamW, {}, {"accumulate": 2}),
    "A, torch's AdamW": ("bf16-true", torch.optim.AdamW, {}, {}),
}


def wide_net():
    """Odd sizes, so that shards are padded."""
    model = Net()
    model.stem, model.head = nn.Linear(WIDTH, 47), nn.Linear(47, 1)
    model.layers = nn.ModuleList(Block(47) for _ in range(3))
    return model


def held(tensors):
    shards = [tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in tensors]
    storages = [shard.untyped_storage() for shard in shards]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def planned_and_held(precision, kind, options, run):
    freeze, accumulate = run.get("freeze"), run.get("accumulate", 1)
    seen = {}

    def look(optimizer, args, kwargs):
        state = [(name, value) for entry in optimizer.state.values() for name, value in entry.items()]
        seen["weights"] = held(module.parameters())
        seen["gradients"] = held(p.grad for p in module.parameters() if p.grad is not None)
        seen["master"] = held(value for name, value in state if name == "master_param")
        seen["moments"] = held(value for name, value in state if name != "master_param")

    def build(parameters):
        optimizer = kind(parameters, lr=1e-3, **options)
        optimizer.register_step_post_hook(look)
        return optimizer

    class Summing(Task):
        def backward(self, loss):
            super().backward(loss)
            seen["accumulator"] = held(self.trainer.precision_plugin._updater._accumulation._sums.values())

    module = Summing(wide_net, build)
    plan = make_plan(module, precision, ranks=world(), freeze=freeze)
    budget = plan.budget(kind, accumulate_grad_batches=accumulate, **options)
    callbacks = [FreezeParameters(freeze), MasterWeightGuard("warn")]
    plugin = {"init_scale": 8} if precision == "16-mixed" else None
    trainer = make_trainer(precision, plugin=plugin, callbacks=callbacks, accumulate_grad_batches=accumulate)
    trainer.fit(module, loader(batches(2)))
    return budget, seen


@pytest.mark.filterwarnings("ignore:AdamW is updating")
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_resident_bytes_are_within_two_percent_of_a_real_run(ranks, size, pattern):
    budget, seen = ranks(size, planned_and_held, *PATTERNS[pattern])[0]
    assert budget.resident == pytest.approx(sum(seen.values()), rel=0.02)
    assert {part: getattr(budget, part) for part in seen} == pytest.approx(seen, rel=0.02)
    assert budget.pattern == pattern.split()[0].strip(",")


class Received(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.bytes = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d" and func.__name__.startswith("_allgather_base"):
            self.bytes["gather"] += args[0].nbytes - args[1].nbytes
        if func.namespace == "c10d" and func.__name__.startswith("alltoall_base"):
            self.bytes["reduce_scatter"] += args[1].nbytes // 2
        if func.namespace == "c10d" and func.__name__.startswith("_reduce_scatter_base"):
            self.bytes["reduce_scatter"] += args[1].nbytes - args[0].nbytes
        return func(*args, **(kwargs or {}))


def planned_and_sent(strategy, accumulate):
    module, received, gathered, copies = Task(wide_net), Received(), [], set()
    budget = make_plan(module, "bf16-mixed", ranks=2, exchanges=DEVICE == "cpu").budget(
        accumulate_grad_batches=accumulate, **strategy
    )

    class Counting(L.Callback):
        def on_train_start(self, *args):
            received.__enter__()

        def on_train_end(self, *args):
            received.__exit__(None, None, None)

    def look(*args):
        copies.update(p for p in module.parameters() if not isinstance(p, DTensor))
        gathered.append(held(copies))

    for layer in module.model.layers:
        layer.down.register_forward_hook(look)
    trainer = make_trainer("bf16-mixed", strategy, callbacks=[Counting()], accumulate_grad_batches=accumulate)
    trainer.fit(module, loader(batches(accumulate)))
    return budget, dict(received.bytes), max(gathered)


@pytest.mark.parametrize(
    ("strategy", "accumulate"), [({}, 1), ({}, 2), ({"reshard_after_forward": False}, 2), ({"reduce_every": "step"}, 2)]
)
def test_traffic_and_working_copy_are_those_of_a_real_step(ranks, strategy, accumulate):
    budget, received, gathered = ranks(2, planned_and_sent, strategy, accumulate)[0]
    assert received == {"gather": budget.traffic.gather, "reduce_scatter": budget.traffic.reduce_scatter}
    prefetched = (budget.working_copy - gathered) / 2  # in elements
    one_block = sum(p.numel() for p in Block(47).parameters())
    assert prefetched == (0 if "reshard_after_forward" in strategy else pytest.approx(one_block, rel=0.02))


def test_1_3_billion_parameters_under_pattern_b_hold_20_8_gb():
    budget = make_plan(nn.Linear(50_000, 26_000, bias=False, device="meta"), "bf16-mixed").budget()
    assert (budget.pattern, budget.resident, budget.working_copy) == ("B", 20.8e9, 2.6e9)


def optimi(parameters, **options):
    return pytest.importorskip("optimi").AdamW(parameters, lr=1e-3, **options)


@pytest.mark.parametrize(
    "build",
    [torch.optim.AdamW, torch.optim.Adafactor, MasterAdamW, partial(MasterAdamW, master_weights=False), optimi],
    ids=["torch", "factored", "masters", "stochastic", "kahan"],
)
def test_an_optimizer_instance_is_judged_as_the_guard_judges_it(build):
    model = nn.Linear(256, 96, dtype=torch.bfloat16)
    optimizer = build(model.parameters())
    budget = make_plan(model, "bf16-true").budget(optimizer, **{STRATEGYS_MASTERS: False})
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    state = [value for entry in optimizer.state.values() for value in entry.values() if value.numel() > 1]
    assert budget.master + budget.moments == held(state)
    assert budget.safe == all(found.what != "weight" for found in find_rounding_risks(optimizer))


def test_transformer_engine_is_planned_by_name_and_is_risky_without_masters():
    plan = make_plan(nn.Linear(10, 10, bias=False), "bf16-true")
    name = "transformer_engine.pytorch.optimizers.FusedAdam"
    assert "no fp32 master" in plan.budget(name, **{STRATEGYS_MASTERS: False}).problem
    assert plan.budget(name).safe
    assert plan.budget(name, master_weights="True", store_param_remainders="yes").resident == 1400


@pytest.mark.parametrize(
    ("optimizer", "options", "message"),
    [
        ("AdamX", {}, "Nearest names: Adam"),
        ("MasterAdamW", {"master_weight": False}, "no option 'master_weight'"),
        ("adamw", {"momentum": 0.9}, "momentum"),
        ("adamw", {"accumulate_grad_batches": 0}, "whole number"),
    ],
)
def test_bad_arguments_are_refused(optimizer, options, message):
    with pytest.raises(ValueError, match=message):
        make_plan(nn.Linear(2, 2)).budget(optimizer, **options)


def test_whole_state_and_given_masters_are_counted():
    plan = make_plan(nn.Linear(16, 16, bias=False), "bf16-true", ranks=4)
    assert plan.budget("Rprop").moments == 256 * 2 * 4
    assert plan.budget("Rprop", shard_optimizer=True, master_weights=False).moments == 64 * 2 * 2
    budget = plan.budget("AdamW", master_weights=True)
    assert (budget.master, budget.moments, budget.pattern) == (64 * 2, 64 * 8, "A")
