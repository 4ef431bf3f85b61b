"""The sharded path on one device and on two: placement, the fp16 scaler, TF32, waits and offload."""

import gc
import warnings
from functools import partial
from unittest.mock import patch

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from lightning_mixedprec import GradientMonitor, MasterAdamW, MasterWeightGuard
from tests.device import DEVICE
from tests.training import (
    Logged,
    Net,
    Task,
    adamw,
    assert_close,
    assert_same_training,
    batches,
    loader,
    plain_loop,
    poisoned,
    sharded_trainer,
    weights,
)


def train(make, data, *, save=None, load=None, **options):
    module, trainer = make(), sharded_trainer(gradient_clip_val=0.5, **options)
    trainer.fit(module, loader(data), ckpt_path=load)
    if save:
        trainer.save_checkpoint(save)
    assert all(isinstance(parameter, DTensor) for parameter in module.parameters())
    assert dist.get_backend() == {"cuda": "nccl", "cpu": "gloo"}[DEVICE]
    return weights(module)


@pytest.mark.parametrize(
    "strategy",
    [{}, {"cpu_offload": True}, {"prefetch": 2}, {"reduce_every": "step"}, {"activation_checkpointing": True}],
    ids=str,
)
def test_fp32_matches_a_plain_loop(pool, strategy):
    data, make = poisoned(batches(12), 4), partial(Task, partial(Net, 4), partial(adamw, lr=1e-3, fused=True))
    results = pool.run(train, make, data, strategy=strategy, accumulate_grad_batches=2)
    assert_close(results, plain_loop(make, data, accumulate=2, clip=0.5), 1e-4)


@pytest.mark.parametrize(
    ("precision", "strategy"),
    [("bf16-mixed", {}), ("16-mixed", {}), ("bf16-true", {}), ("16-true", {}), ("bf16-true", {"cpu_offload": True})],
    ids=str,
)
def test_16_bits_follow_fp32(pool, precision, strategy):
    data, options = batches(8), {"precision": precision, "strategy": strategy, "plugin": {"init_scale": 256}}
    results = pool.run(train, partial(Task, optimizer=partial(MasterAdamW, lr=1e-2, eps=1e-2)), data, **options)
    expected = plain_loop(partial(Task, optimizer=partial(adamw, eps=1e-2)), data, clip=0.5)
    assert_same_training(results, expected, weights(Task()), share=0.25)


@pytest.mark.gpu_only
def test_compiled_blocks_match_a_plain_loop(pool):
    data = batches(6)
    results = pool.run(train, Task, data, strategy={"compile_blocks": {"fullgraph": True}})
    assert_close(results, plain_loop(Task, data, clip=0.5), 1e-4)


def test_the_fp16_scale_falls_until_nothing_overflows_and_those_steps_change_nothing(pool):
    data = batches(1) * 20

    def run():
        module, logged = Task(), Logged()
        trainer = sharded_trainer("16-mixed", plugin={"init_scale": 2.0**24}, callbacks=[GradientMonitor(), logged])
        trainer.fit(module, loader(data))
        return weights(module), logged.column("loss_scale"), trainer.precision_plugin.counts.skipped_steps

    results = pool.run(run)
    _, scales, skipped = results[0]
    assert 0 < skipped < 15 and scales[-1] == 2.0 ** (24 - skipped)
    assert_same_training([result[0] for result in results], plain_loop(Task, data[skipped:]), weights(Task()))


@pytest.mark.parametrize("strategy", [{}, {"cpu_offload": True}, {"shard_single_device": False}], ids=str)
@pytest.mark.core
def test_the_module_knows_its_device_and_its_buffers_and_logs_are_there(pool, strategy):
    class Placed(Task):
        def __init__(self):
            super().__init__()
            self.register_buffer("offset", torch.zeros(1))

        def loss(self, x, y, index):
            assert self.device == x.device == self.offset.device == self.trainer.strategy.root_device
            return super().loss(x + torch.zeros(1, device=self.device), y + self.offset, index)

    data = batches(2)

    def run():
        module = Placed()
        trainer = sharded_trainer(strategy=strategy, num_sanity_val_steps=1)
        trainer.fit(module, loader(data), loader(data))
        stored_on = module.model.stem.weight.device.type
        return trainer.test(module, loader(data[:1]), verbose=False)[0]["test_loss"], stored_on

    trained = Task()
    trained.load_state_dict(plain_loop(Task, data))
    for loss, stored_on in pool.run(run):
        assert loss == pytest.approx(trained.loss(*data[0], 0).item(), rel=1e-4)
        assert stored_on == "cpu" or "cpu_offload" not in strategy


@pytest.mark.parametrize(
    "strategy", [{"async_save": True}, {"checkpoint_format": "full"}, {"cpu_offload": True}], ids=str
)
def test_a_resume_continues_as_the_unbroken_run(pool, tmp_path, strategy):
    data, path = batches(3), tmp_path / "one.ckpt"
    run = partial(pool.run, train, partial(Task, optimizer=MasterAdamW), data, precision="bf16-true", strategy=strategy)
    run(save=path)
    assert_close(run(load=path, max_epochs=2), run(max_epochs=2)[0], 0)


@pytest.mark.gpu_only
def test_tf32_is_on_beside_16_bits_and_off_in_fp32(pool):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("TF32 needs compute capability 8.0")

    class Probe(L.Callback):
        def on_train_batch_end(self, trainer, module, *unused):
            matrix = torch.randn(512, 512, device=module.device)
            exact = matrix.double() @ matrix.double()
            self.error = ((matrix @ matrix - exact).norm() / exact.norm()).item()

    def error(precision):
        sharded_trainer(precision, callbacks=[probe := Probe()]).fit(Task(), loader(batches(1)))
        return probe.error

    assert pool.run(error, "bf16-mixed")[0] > 5e-5
    assert pool.run(error, "32-true")[0] < 5e-6


@pytest.mark.parametrize(
    ("precision", "optimizer"),
    [("16-mixed", MasterAdamW), ("bf16-true", MasterAdamW), ("bf16-mixed", partial(adamw, fused=True))],
)
@pytest.mark.parametrize("sharded", [True, False])
@pytest.mark.gpu_only
def test_a_step_waits_for_one_event_and_never_for_the_stream(pool, precision, optimizer, sharded):
    class Watch(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            torch.cuda.set_sync_debug_mode("warn" if index in (4, 5) else "default")
            if index == 4:
                torch.ones(1, device=DEVICE).item()  # shows that a wait would be seen

    def waits():
        events, synchronize = [], torch.cuda.Event.synchronize

        def counted(event):
            events.append(torch.cuda.get_sync_debug_mode())
            synchronize(event)

        callbacks = [Watch(), MasterWeightGuard(), GradientMonitor()]
        options = {"callbacks": callbacks, "gradient_clip_val": 0.1, "use_distributed_sampler": False}
        trainer = sharded_trainer(precision, {"shard_single_device": sharded}, plugin={"init_scale": 8}, **options)
        # Already on the device, because a copy from pageable memory is a wait too.
        data = torch.utils.data.DataLoader([(x.cuda(), y.cuda()) for x, y in batches(7)], batch_size=None)
        with warnings.catch_warnings(record=True) as caught, patch.object(torch.cuda.Event, "synchronize", counted):
            warnings.simplefilter("always")
            trainer.fit(Task(optimizer=optimizer), data)
        places = [f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)]
        return places, sum(events)

    for places, events in pool.run(waits):
        assert len(places) == 1, places  # the one that `Watch` makes
        assert events == 2


@pytest.mark.gpu_only
def test_offload_keeps_the_shards_and_their_state_off_the_device(pool):
    def resident(offload):
        gc.collect()
        before = torch.cuda.memory_allocated()
        module = Task(
            lambda: nn.Sequential(nn.Linear(8, 2048), *(nn.Linear(2048, 2048) for _ in range(8)), nn.Linear(2048, 1))
        )
        trainer = sharded_trainer(strategy={"cpu_offload": offload})
        trainer.fit(module, loader(batches(2)))
        return torch.cuda.memory_allocated() - before

    pool.run(resident, True)  # cuBLAS takes its workspaces
    assert pool.run(resident, True)[0] < pool.run(resident, False)[0] / 10
