"""What a group of parameters costs, and what its gathers see."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_mixedprec import MasterAdamW
from tests.training import Net, Task, assert_close, batches, fit, loader, make_trainer, plain_loop

pytestmark = pytest.mark.core


def test_16_bit_gradients_keep_no_fp32_buffer_alive_beside_a_protected_weight(ranks):
    class Measured(Task):
        def on_after_backward(self):
            gradients = [p.grad.to_local() for p in self.model.layers.parameters()]
            storages = {gradient.untyped_storage() for gradient in gradients}
            self.held, self.needed = sum(s.nbytes() for s in storages), sum(gradient.nbytes for gradient in gradients)

    def run():
        module = Measured(optimizer=MasterAdamW)
        make_trainer("bf16-true", {"keep_fp32": [nn.LayerNorm]}).fit(module, loader(batches(1)))
        return module.held, module.needed

    for held, needed in ranks(2, run):
        assert held == needed


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_a_protected_weight_does_not_widen_the_whole_gradients_of_its_block(ranks, precision):
    class Packing(TorchDispatchMode):
        """The bytes of the whole gradients that FSDP2 copies into its reduction buffers."""

        nbytes = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "chunk_cat" in func.__name__:
                self.nbytes += sum(gradient.nbytes for gradient in args[0])
            return func(*args, **(kwargs or {}))

    def run():
        with Packing() as packing:
            trainer = make_trainer(precision, {"keep_fp32": [nn.LayerNorm]})
            trainer.fit(Task(optimizer=MasterAdamW), loader(batches(1)))
        return packing.nbytes

    sizes = {name: parameter.numel() for name, parameter in Net().named_parameters()}
    assert ranks(2, run) == [sum(size * (4 if "norm" in name else 2) for name, size in sizes.items())] * 2


def test_resharding_over_fewer_ranks_makes_its_process_groups_once(ranks):
    make, data = partial(Task, partial(Net, 5)), batches(2)

    def run():
        fit(make, data)
        before = dist.get_pg_count()
        results = [fit(make, data, strategy={"reshard_after_forward": 2}) for _ in range(2)]
        return results[1], dist.get_pg_count() - before

    results = ranks(4, run)
    assert_close([trained for trained, _ in results], plain_loop(make, data))
    assert results[0][1] <= 4  # two rows and two columns


class WithTeacher(Task):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.model).requires_grad_(False)

    def loss(self, x, y, index):
        query = self.model(x)
        with torch.no_grad():
            torch._foreach_lerp_(list(self.teacher.layers.parameters()), list(self.model.layers.parameters()), 0.5)
        return F.mse_loss(query, y + self.teacher(x))


class Shrinking(Net):
    def body(self, x):
        x = self.stem(x)
        for layer in self.layers:
            layer.up.weight.data.mul_(0.9)
            x = layer(x)
        return x


@pytest.mark.parametrize("make", [WithTeacher, partial(Task, Shrinking)], ids=["between lists", "between blocks"])
def test_a_prefetched_block_has_what_the_step_wrote_to_its_shards(ranks, make):
    data = batches(4)
    assert_close(ranks(2, fit, make, data, strategy={"prefetch": 2}), plain_loop(make, data))


@pytest.mark.parametrize("reshard", [True, False], ids=["resharding", "resident"])
@pytest.mark.parametrize("when", ["before the step", "in the step"])
def test_an_attribute_that_is_first_set_in_a_later_step_passes_between_shard_and_copy(ranks, reshard, when):
    class Marking(Task):
        def mark(self, now, index):
            if index and now == when:
                self.model.layers[0].up.weight.from_shard = index

        def on_train_batch_start(self, batch, index):
            self.mark("before the step", index)

        def loss(self, x, y, index):
            self.mark("in the step", index)
            return super().loss(x, y, index)

    def run():
        module, seen = Marking(), []

        def look(layer, args):
            seen.append(getattr(layer.weight, "from_shard", None))
            if len(seen) > 1:
                layer.bias.from_copy = len(seen)

        module.model.layers[0].up.register_forward_pre_hook(look)
        make_trainer(strategy={"reshard_after_forward": reshard}).fit(module, loader(batches(3)))
        return seen, module.model.layers[0].up.bias.from_copy

    assert ranks(2, run) == [([None, 1, 2], 3)] * 2
