"""What prefetching, resharding, the choice of when to reduce and compiling do to a step, by count."""

from contextlib import ExitStack

import lightning as L
import pytest
import torch

from benchmarks.counting import Collectives, HostReads
from lightning_mixedprec import FSDP2Strategy, GradientMonitor, MasterAdamW, MasterWeightGuard
from tests.training import Net, Task, adamw, assert_close, batches, fit, loader, make_trainer, plain_loop, weights

pytestmark = pytest.mark.core


class Count(L.Callback):
    """Counts over optimizer step 3, from the start of its first batch to the start of the next step's."""

    def __init__(self):
        self.stack, self.collectives, self.reads = ExitStack(), None, None

    def on_train_batch_start(self, trainer, module, *unused):
        if trainer.global_step == 3 and self.collectives is None:
            self.collectives = self.stack.enter_context(Collectives())
            self.reads = self.stack.enter_context(HostReads(list(module.parameters())))
        elif trainer.global_step == 4:
            self.stack.close()


def counted(module, callbacks=(), accumulate=1, **options):
    count = Count()
    options = {"gradient_clip_val": 0.1, "accumulate_grad_batches": accumulate, **options}
    make_trainer(callbacks=[count, *callbacks], **options).fit(module, loader(batches(5 * accumulate)))
    return dict(count.collectives.calls), count.reads.count


@pytest.mark.parametrize(
    ("precision", "optimizer"),
    [("16-mixed", adamw), ("bf16-mixed", lambda p: adamw(p, fused=True)), ("bf16-true", MasterAdamW)],
)
def test_a_step_adds_one_all_reduce_and_one_host_read_with_all_callbacks_on(ranks, tmp_path, precision, optimizer):
    def run():
        from lightning_mixedprec import FreezeParameters, NonFiniteTracer, PrecisionAudit

        callbacks = [MasterWeightGuard(), GradientMonitor(), NonFiniteTracer(), PrecisionAudit()]
        callbacks.append(FreezeParameters(freeze_parameters=["model.stem.bias"]))
        options = {"precision": precision, "plugin": {"init_scale": 8}, "default_root_dir": tmp_path}
        return counted(Task(optimizer=optimizer), callbacks, **options)

    # FSDP2's own: the root and two blocks are gathered and reduced, and the blocks are gathered again for backward.
    assert ranks(2, run) == [({"gather": 5, "reduce_scatter": 3, "all_reduce": 1}, 1)] * 2


def test_the_count_sees_a_read_and_a_collective_that_a_module_adds(ranks):
    class Chatty(Task):
        def training_step(self, batch, index):
            loss = super().training_step(batch, index)
            torch.distributed.all_reduce(total := loss.detach().clone())
            total.item()
            return loss

    assert ranks(2, lambda: counted(Chatty()))[0] == ({"gather": 5, "reduce_scatter": 3, "all_reduce": 2}, 2)


@pytest.mark.parametrize(
    ("strategy", "gathers", "reductions"),
    [
        ({}, 15, 9),
        ({"reduce_every": "step"}, 15, 3),
        ({"reshard_after_forward": False}, 3, 9),
        ({"reshard_after_forward": False, "reduce_every": "step"}, 3, 3),
        ({"prefetch": 2}, 15, 9),
    ],
    ids=str,
)
def test_traffic_under_accumulation_follows_the_options(ranks, strategy, gathers, reductions):
    calls, _ = ranks(2, lambda: counted(Task(), accumulate=3, strategy=strategy))[0]
    assert calls == {"gather": gathers, "reduce_scatter": reductions, "all_reduce": 1}


@pytest.mark.parametrize("reduce_every", ["microbatch", "step"])
def test_a_window_whose_last_batch_returns_none_keeps_its_other_gradients(alone, reduce_every):
    class Resting(Task):
        def loss(self, x, y, index):
            return super().loss(x, y, index) * (index != 1)

        def training_step(self, batch, index):
            return None if index == 1 else super().training_step(batch, index)

    # On several ranks Lightning refuses None.
    data, strategy = batches(4), {"reduce_every": reduce_every, "shard_single_device": True}
    results = alone.run(fit, Resting, data, strategy=strategy, accumulate_grad_batches=2)
    assert_close(results, plain_loop(Resting, data, accumulate=2))


@pytest.mark.parametrize("depth", [0, 1, 2])
def test_prefetch_has_gathered_that_many_more_blocks_when_the_first_runs(ranks, depth):
    data = batches(4)

    def make():
        return Task(lambda: Net(depth=4))

    def run():
        module, count, seen = make(), Count(), []
        block = module.model.layers[0].up
        block.register_forward_hook(lambda *_: seen.append(count.collectives and count.collectives.calls["gather"]))
        trainer = make_trainer(strategy={"prefetch": depth}, callbacks=[count])
        with count.stack:
            trainer.fit(module, loader(data))
        trainer.validate(module, loader(data[: 1 + trainer.global_rank]), verbose=False)
        return weights(module), seen[3]

    results = ranks(2, run)
    assert_close([trained for trained, _ in results], plain_loop(make, data))
    assert results[0][1] == 2 + depth


@pytest.mark.parametrize(
    ("size", "precision", "options"),
    [(2, "32-true", {}), (2, "bf16-mixed", {"activation_checkpointing": True}), (1, "bf16-mixed", {})],
    ids=str,
)
def test_blocks_compile_to_one_graph_that_all_of_them_share_at_every_step(ranks, size, precision, options):
    data = batches(5)

    def run(compile_blocks):
        from torch._dynamo.utils import counters

        torch.compiler.reset()
        counters.clear()
        module = Task(lambda: Net(depth=3))
        make_trainer(precision, {"compile_blocks": compile_blocks, **options}).fit(module, loader(data))
        return weights(module), counters["stats"]["unique_graphs"], dict(counters["graph_break"])

    trained, graphs, breaks = ranks(size, run, {"backend": "aot_eager", "fullgraph": True})[0]
    assert (graphs, breaks) == (1, {})
    assert_close([trained], ranks(size, run, False)[0][0], 1e-5 if precision == "32-true" else 2e-3)


def test_compile_options_are_read_as_people_type_them_or_refused():
    typed = {" Backend": "AOT_eager ", "fullgraph": "False", "dynamic": "null"}
    assert FSDP2Strategy(compile_blocks=typed).compile_blocks == {"backend": "aot_eager", "fullgraph": False}
    with pytest.raises(ValueError, match="no field 'full_graph'.*fullgraph"):
        FSDP2Strategy(compile_blocks={"full_graph": True})


@pytest.mark.parametrize("case", ["plain", "edits in backward", "trains a part"])
def test_the_norm_that_is_summed_during_backward_is_that_of_the_gradients_in_the_update(ranks, case):
    class Halving(Task):
        def backward(self, loss):
            super().backward(loss)
            for parameter in self.model.layers[1].parameters():
                parameter.grad.mul_(0.5)

    def part(parameters):
        return adamw(list(parameters)[::2])

    data = batches(1)

    def run():
        module = {"plain": Task, "edits in backward": Halving, "trains a part": lambda: Task(optimizer=part)}[case]()
        trainer = make_trainer()
        trainer.fit(module, loader(data))
        return trainer.precision_plugin.records[0].norm

    oracle = Task()
    oracle.loss(*data[0], 0).backward()
    for parameter in oracle.model.layers[1].parameters() if case == "edits in backward" else ():
        parameter.grad.mul_(0.5)
    gradients = [parameter.grad.flatten() for parameter in oracle.parameters()][:: 2 if case == "trains a part" else 1]
    assert ranks(2, run) == pytest.approx([torch.cat(gradients).norm().item()] * 2, rel=1e-5)
