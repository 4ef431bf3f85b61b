"""Runs in which the GPU is behind the host, as it is with a real model. On a CPU these check only themselves."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EMAWeightAveraging
from torch import nn

from lightning_mixedprec import MasterAdamW
from tests.device import lag
from tests.training import Task, assert_close, batches, fit, loader, plain_loop, sharded_trainer, weights

DATA = batches(3)


def trained(make, *arguments, **options):
    sharded_trainer(*arguments, **options).fit(module := make(), loader(DATA))
    return weights(module)


class LateBackward(Task):
    def on_before_backward(self, loss):
        lag()


def test_offload_waits_for_the_gradients_of_a_group_with_two_storage_dtypes(pool):
    make = partial(LateBackward, optimizer=partial(MasterAdamW, lr=1e-2, eps=1e-3))
    on_device, offloaded = (
        pool.run(trained, make, "bf16-true", {"keep_fp32": [nn.LayerNorm], "cpu_offload": offload})
        for offload in (False, True)
    )
    torch.testing.assert_close(offloaded, on_device, rtol=0, atol=5e-3)


def test_replicas_clip_by_the_norm_of_gradients_that_are_already_averaged(ranks):
    results = ranks(2, fit, LateBackward, DATA, strategy={"replicate_size": 2}, gradient_clip_val=0.1)
    assert_close(results, plain_loop(Task, DATA, clip=0.1))


class MomentumTeacher(Task):
    def __init__(self, wait=lambda: None):
        super().__init__()
        self.teacher, self.wait = copy.deepcopy(self.model).requires_grad_(False), wait

    def loss(self, x, y, index):
        query = self.model(x)
        with torch.no_grad():
            self.wait()
            for teacher, student in zip(self.teacher.layers.parameters(), self.model.layers.parameters(), strict=True):
                teacher.mul_(0.5).add_(student, alpha=0.25)
            key = self.teacher(x)
        return F.mse_loss(query, y + key)


def test_a_gather_sees_an_edit_of_the_shards_from_earlier_in_the_step(pool):
    assert_close(pool.run(trained, partial(MomentumTeacher, lag)), plain_loop(MomentumTeacher, DATA))


def test_offloaded_weights_are_not_swapped_for_their_average_while_evaluation_still_reads_them(pool):
    class LateValidation(Task):
        def validation_step(self, batch, index):
            lag()
            losses.append(self.loss(*batch, index))  # logging it would wait for the device

    def run(offload):
        losses.clear()
        trainer = sharded_trainer(strategy={"cpu_offload": offload}, callbacks=[EMAWeightAveraging(decay=0.9)])
        trainer.fit(LateValidation(), loader(DATA), loader(DATA[:2]))
        return torch.stack(losses).cpu()

    losses = []
    torch.testing.assert_close(pool.run(run, True), pool.run(run, False))


class Scaled(Task):
    def __init__(self, optimizer):
        super().__init__(optimizer=optimizer)
        self.scale = nn.Parameter(torch.ones(()))

    def loss(self, x, y, index):
        return F.mse_loss(self.model(x) * self.scale, y)


@pytest.mark.parametrize("name", ["AdamW", "SGD", "RMSprop", "NAdam"])
def test_a_foreach_optimizer_takes_a_scalar_beside_shards(pool, name):
    def make(foreach):  # True is CUDA's default, and never a CPU's
        return Scaled(partial(getattr(torch.optim, name), lr=1e-3, weight_decay=0.1, foreach=foreach))

    assert_close(pool.run(trained, partial(make, True)), plain_loop(partial(make, False), DATA))
