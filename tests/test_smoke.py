"""Runs first, and ends the run if it fails."""

import pytest
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from tests.device import CUDA, DEVICE
from tests.training import Task, assert_close, batches, loader, plain_loop, sharded_trainer, weights


@pytest.mark.core
def test_one_sharded_step_matches_a_plain_loop(pool):
    def step():
        sharded_trainer().fit(module := Task(), loader(batches(1)))
        assert all(isinstance(weight, DTensor) and weight.device.type == DEVICE for weight in module.parameters())
        assert dist.get_backend() == ("nccl" if CUDA else "gloo")
        return weights(module)

    assert_close(pool.run(step), plain_loop(Task, batches(1)))
