"""Hook code that leans on who shares a weight's memory gives DDP's result, or an error with the fix."""

import copy

import numpy as np
import pytest
import torch

from tests.training import Task, assert_close, batches, fit


class Lookahead(Task):
    def on_train_start(self):
        self.slow = [weight.data.clone() for weight in self.parameters()]

    def on_train_batch_end(self, *unused):
        for weight, slow in zip(self.parameters(), self.slow, strict=True):
            weight.data = slow.add_(weight.data - slow, alpha=0.5)


class KeepsViews(Task):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.model).requires_grad_(False)
        self.sources, self.targets = (list(model.state_dict().values()) for model in (self.model, self.teacher))

    def on_train_batch_end(self, *unused):
        for source, target in zip(self.sources, self.targets, strict=True):
            target.lerp_(source, 0.5)


class ByAddress(Task):
    def configure_optimizers(self):
        return self.make_optimizer({weight.data_ptr(): weight for weight in self.parameters()}.values())


class Exports(Task):
    def on_train_batch_end(self, *unused):
        weight = self.model.stem.weight.data
        size = np.mean([weight.norm().cpu(), self.model.head.weight.data.norm().cpu()])
        shared = self.trainer.strategy.broadcast(weight.clone()).to(weight.device)
        weight.copy_((torch.from_dlpack(weight) + shared) / (1 + size))


@pytest.mark.parametrize("make", [Lookahead, KeepsViews, ByAddress, Exports])
def test_it_trains_as_under_ddp(ranks, make):
    def under_ddp():
        from lightning.pytorch.strategies import DDPStrategy

        return fit(make, batches(3), strategy=DDPStrategy(process_group_backend=torch.distributed.get_backend()))

    assert_close(ranks(2, fit, make, batches(3)), ranks(2, under_ddp)[0])


def test_an_ordinary_tensor_refuses_a_shard_as_its_data(ranks):
    class Assigns(Task):
        def on_train_batch_end(self, *unused):
            weight = self.model.stem.weight
            torch.zeros(weight.shape, device=self.device).data = weight.data.clone()

    assert all("tensor.data.copy_(value)" in error for error in ranks.errors(2, fit, Assigns, batches(1)))
