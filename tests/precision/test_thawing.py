"""Weights that start frozen and train later, or follow another model's."""

import copy
import warnings

import pytest
import torch
from lightning.pytorch.callbacks import BaseFinetuning

from lightning_mixedprec import FreezeParameters, MasterAdamW
from lightning_mixedprec.optim.masters import master_of
from tests.training import (
    Net,
    Task,
    assert_close,
    assert_same_training,
    batches,
    loader,
    make_trainer,
    sgd,
    weights,
    whole,
)

DATA = batches(3)


def varied():
    """`BaseFinetuning` tells parameters apart by their values, so no two norms may be equal."""
    net = Net()
    for parameter in net.parameters():
        parameter.data += torch.randn_like(parameter) / 10
    return net


class Gradual(Task):
    def __init__(self, optimizer=sgd):
        super().__init__(varied, optimizer)
        self.model.head.requires_grad_(False)

    def configure_optimizers(self):
        return self.make_optimizer([p for p in self.parameters() if p.requires_grad])

    def on_validation_end(self):
        if self.current_epoch == 0:
            self.model.head.requires_grad_(True)
            self.trainer.optimizers[0].add_param_group({"params": list(self.model.head.parameters())})


class ThawBlock(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.model.layers[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.model.layers[0], optimizer, initial_denom_lr=1)


def thawing_loop(make_optimizer):
    module = Task(varied)
    late = [*module.model.layers[0].parameters(), *module.model.head.parameters()]
    optimizer = make_optimizer(module.parameters())
    for epoch in range(2):
        for parameter in late:
            parameter.requires_grad_(epoch == 1)
        for index, batch in enumerate(DATA):
            optimizer.zero_grad()
            module.loss(*batch, index).backward()
            optimizer.step()
    return weights(module)


def thawed(optimizer=sgd, callbacks=(), **options):
    module, trainer = Gradual(optimizer), make_trainer(max_epochs=2, callbacks=[*callbacks, ThawBlock()], **options)
    trainer.fit(module, loader(DATA), loader(DATA))
    if optimizer is sgd:
        assert {p.dtype for p in module.parameters()} == {torch.float32}
        return weights(module)
    return {name: whole(master_of(p, trainer.optimizers[0].state[p])) for name, p in module.named_parameters()}


@pytest.mark.parametrize("size", [1, 2])
def test_a_block_thawed_by_callback_and_a_head_thawed_by_hand_train(ranks, size):
    expected = thawing_loop(sgd)
    assert_close(ranks(size, thawed), expected)
    assert_same_training(ranks(size, thawed, precision="bf16-mixed"), expected, weights(Task(varied)))


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("strategy", [{}, {"storage_dtype": "bf16"}], ids=str)
def test_thawed_weights_start_from_their_fp32_values_under_bf16_storage(ranks, size, strategy):
    # Steps far below bf16's spacing: only an exact master can follow them.
    results = ranks(size, thawed, lambda p: MasterAdamW(p, lr=1e-6), precision="bf16-true", strategy=strategy)
    start = weights(Task(varied))
    for name, value in results[0].items():
        assert 0 < (value - start[name]).abs().max() < 1e-5, name


@pytest.mark.parametrize("size", [1, 2])
def test_a_weight_that_arrived_in_16_bits_gets_a_master_when_it_thaws(ranks, size):
    def run():
        module, trainer = Gradual().bfloat16(), make_trainer("bf16-mixed", max_epochs=2)
        trainer.fit(module, loader(DATA), loader(DATA))
        return whole(trainer.optimizers[0].state[module.model.head.weight]["master_param"]).any().item()

    assert ranks(size, run) == [True] * size


def test_weights_that_are_not_lowered_thaw_in_fp32(ranks):
    freeze = FreezeParameters(freeze_modules="model.layers.0")
    results = ranks(2, thawed, callbacks=[freeze], precision="bf16-mixed", strategy={"lower_frozen": False})
    assert_same_training(results, thawing_loop(sgd), weights(Task(varied)))


class Distilling(Task):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.model).requires_grad_(False)

    def loss(self, x, y, index):
        return super().loss(x, (y + self.teacher(x).float()) / 2, index)

    @torch.no_grad()
    def on_train_batch_end(self, *args):
        for average, weight in zip(self.teacher.parameters(), self.model.parameters(), strict=True):
            average.mul_(0.999).add_(weight, alpha=0.001)


@pytest.mark.parametrize("size", [1, 2])
def test_an_ema_teacher_keeps_fp32_and_follows_the_student(ranks, size):
    data, oracle = batches(6), Distilling()
    optimizer = oracle.configure_optimizers()
    for index, batch in enumerate(data):
        optimizer.zero_grad()
        oracle.loss(*batch, index).backward()
        optimizer.step()
        oracle.on_train_batch_end()

    def run():
        make_trainer("bf16-mixed").fit(module := Distilling(), loader(data))
        return weights(module)

    results = ranks(size, run)
    assert_same_training(results, weights(oracle), weights(Distilling()))
    assert not torch.equal(results[0]["teacher.head.weight"], Distilling().teacher.head.weight)


@pytest.mark.parametrize("size", [1, 2])
def test_a_moving_average_in_16_bits_is_reported_and_a_resting_weight_is_not(ranks, size):
    def run():
        module = Distilling()
        module.resting = copy.deepcopy(module.teacher)
        module.loss = lambda x, y, index: Distilling.loss(module, x, y + module.resting(x), index)
        module.bfloat16()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            make_trainer("bf16-mixed").fit(module, loader(batches(4)))
        return [str(warning.message) for warning in caught if "changed in place" in str(warning.message)]

    [message] = ranks(size, run)[0]
    assert message.startswith("teacher.") and f"{len(list(Task().parameters())) - 4} more" in message
