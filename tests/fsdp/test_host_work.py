"""Work that an ordinary step must not do. No time is judged here."""

import random
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

import lightning_mixedprec
from lightning_mixedprec import GradientMonitor, MasterWeightGuard
from lightning_mixedprec.fsdp import schedule
from tests.device import CUDA
from tests.fsdp import habits
from tests.fsdp.test_resident import collectives_of
from tests.parallelize.test_options import counted
from tests.ranks import rank
from tests.training import WIDTH, Net, Task, assert_close, batches, fit, loader, make_trainer, plain_loop, weights

pytestmark = pytest.mark.core
SHARDED = {"shard_single_device": True}


def test_the_search_for_schedule_stays_on_the_residual_stream(ranks):
    def run():
        visited, stock = [], schedule.earliest_first

        def noting(loss):
            for found in stock(loss):
                visited.append(found[1].name())
                yield found

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(schedule, "earliest_first", noting)
            fit(lambda: Task(lambda: Net(depth=6)), batches(1), strategy=SHARDED)
        return visited

    (visited,) = ranks(1, run)
    assert visited.count("AddBackward0") == 6
    assert not any("Gelu" in name or "Norm" in name for name in visited)


def test_one_rank_casts_a_weight_as_it_copies_it(ranks):
    class Casts(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten._to_copy.default and args[0].shape == (2 * WIDTH * WIDTH,):
                self.steps.append(self.module.global_step)
            return func(*args, **(kwargs or {}))

    def run():
        mode = Casts()
        mode.module, mode.steps = Task(), []
        trainer = make_trainer(precision="bf16-mixed", strategy=SHARDED)
        stock = trainer.strategy.training_step

        def watched(*args):
            with mode:
                return stock(*args)

        trainer.strategy.training_step = watched
        trainer.fit(mode.module, loader(batches(2)))
        return mode.steps

    assert set(ranks(1, run)[0]) <= {0}


def test_fsdp2_labels_its_ranges_for_a_profiler_only(ranks):
    def run():
        labels, stock = [], torch.profiler.record_function.__enter__

        def noting(label):
            labels.append(label.name)
            return stock(label)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.profiler.record_function, "__enter__", noting)
            fit(Task, batches(1))
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            fit(Task, batches(1))
        return labels, [event.name for event in profiler.events()]

    for unprofiled, profiled in ranks(2, run):
        for label in ("FSDP::all_gather (model.layers.0)", "FSDP::post_backward_reduce (model.layers.0)"):
            assert label in profiled and label not in unprofiled


@pytest.mark.skipif(CUDA, reason="a GPU's backward pass runs in another thread")
def test_the_calls_of_ours_in_a_step(ranks):
    from benchmarks.llama import SHAPES, Llama, Pretraining

    def calls(layers):
        made, home = [], str(Path(lightning_mixedprec.__file__).parent)

        def note(frame, event, argument):
            if event == "call" and frame.f_code.co_filename.startswith(home):
                made.append(frame.f_code.co_name)

        counting = L.Callback()
        counting.on_train_batch_start = lambda trainer, module, batch, index: sys.setprofile(
            note if index == 4 else None
        )
        callbacks = [MasterWeightGuard(), GradientMonitor(), counting]
        trainer = make_trainer("bf16-mixed", callbacks=callbacks, gradient_clip_val=1.0, use_distributed_sampler=False)
        module = Pretraining(Llama(replace(SHAPES["tiny"], layers=layers)), torch.optim.AdamW)
        trainer.fit(module, DataLoader(torch.zeros(6, 1, 5, dtype=torch.int64), None))
        return len(made)

    two, four = (ranks(2, calls, layers)[0] for layers in (2, 4))
    print((four - two) / 2, 2 * two - four)
    # From 2.15 FSDP2 asks each working copy for its gradient four times, not once.
    for_block, besides = (276, 650) if torch.__version__ < "2.15" else (300, 680)
    assert 0 < (four - two) / 2 <= for_block and 2 * two - four <= besides


def polls_and_outputs(make, counts):
    trainer, module = make_trainer(use_distributed_sampler=False), make()
    data, outputs = batches(max(counts))[: counts[rank()]], []
    noted = collectives_of(lambda _: outputs.extend(trainer.predict(module, DataLoader(data, None))))
    plain = make()
    torch.testing.assert_close(outputs, [plain.predict_step(batch, at).detach() for at, batch in enumerate(data)])
    return noted.count("evaluating")


def test_a_pass_of_evaluation_takes_one_poll_whatever_its_depth(ranks):
    def further_polls(depth):
        few, many = (ranks(2, polls_and_outputs, partial(Task, partial(Net, depth)), [n, n])[0] for n in (2, 5))
        return many - few

    assert further_polls(2) == further_polls(6) == 3


@pytest.mark.parametrize("seed", range(3))
def test_ranks_may_leave_the_gathers_that_they_foresaw(ranks, seed):
    class Wandering(Task):
        def predict_step(self, batch, index):
            choose, x = random.Random(100 * seed + 10 * index + rank()), self.model.stem(batch[0])
            for _ in range(choose.randint(1, 3)):
                for layer in self.model.layers[choose.choice([0, 0, 1]) : choose.choice([2, 5, 5])]:
                    x = layer(x)
            return x

    ranks(2, polls_and_outputs, partial(Wandering, partial(Net, 5)), [6, 4])


HOOKS = {
    "reads": (lambda gradient: gradient.to_local().norm(), 1),
    "edits": (lambda gradient: gradient.mul_(3), 2),
    "edits .data": (lambda gradient: gradient.data.mul_(3), 2),
    "edits many": (lambda gradient: torch._foreach_mul_([gradient], 3), 2),
    "edits unseen": (lambda gradient: gradient._local_tensor.data.mul_(3), 2),
}


@pytest.mark.parametrize("name", HOOKS)
def test_only_a_hook_that_has_edited_costs_a_second_all_reduce(ranks, name):
    hook, all_reduces = HOOKS[name]

    class Hooked(Task):
        def on_before_optimizer_step(self, optimizer):
            hook(self.model.stem.weight.grad)

    def oracle():
        module = Task()
        if name != "reads":
            module.model.stem.weight.register_hook(lambda gradient: 3 * gradient)
        return module

    def run():
        return counted(module := Hooked())[0]["all_reduce"], weights(module)

    counts, found = zip(*ranks(2, run), strict=True)
    assert counts == (all_reduces,) * 2
    assert_close(found, plain_loop(oracle, batches(5), size=2, clip=0.1))


def test_resident_mode_walks_no_graph(ranks):
    def run():
        called = set()
        sys.setprofile(lambda frame, event, argument: called.add(frame.f_code.co_name))
        try:
            fit(Task, batches(2), strategy={"reshard_after_forward": False})
        finally:
            sys.setprofile(None)
        return called & {"reachable_nodes", "earliest_first", "begin_backward"}

    assert ranks(2, run) == [{"begin_backward"}] * 2


@pytest.mark.parametrize("make", [Task, habits.EditsInForward, habits.Uneven, habits.Penalties])
@pytest.mark.parametrize("strategy", [{}, {"reduce_every": "step"}], ids=str)
def test_resident_mode_on_one_rank_holds_no_second_copy(ranks, make, strategy):
    def run():
        module, seen = make(), set()
        layer = module.model.layers[0].up
        layer.register_forward_hook(lambda *unused: seen.add(layer.weight.data_ptr()))
        trainer = make_trainer(
            strategy=SHARDED | strategy | {"reshard_after_forward": False}, accumulate_grad_batches=2
        )
        trainer.fit(module, loader(batches(4)))
        assert seen == {layer.weight.to_local().data_ptr()}
        return weights(module)

    assert_close(ranks(1, run), plain_loop(make, batches(4), accumulate=2))
