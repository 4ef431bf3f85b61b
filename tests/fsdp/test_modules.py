"""Modules as people write them, against a plain loop."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor
from torchmetrics import MeanSquaredError

from lightning_mixedprec import MasterAdamW
from tests.ranks import rank
from tests.training import (
    Block,
    Net,
    Task,
    adamw,
    assert_close,
    assert_same_training,
    batches,
    device_of,
    fit,
    loader,
    make_trainer,
    plain_loop,
    sgd,
    weights,
    whole,
)

SIZES = pytest.mark.parametrize("size", [1, 2])


def share(module):
    """The rank, or the rank whose share the plain loop is working on."""
    return getattr(module, "share", rank())


class BareParameters(Task):
    def __init__(self):
        super().__init__()
        self.gain, self.temperature = nn.Parameter(torch.ones(8)), nn.Parameter(torch.tensor(0.5))
        self.model.layers[0].unused_scalar = nn.Parameter(torch.tensor(1.0))

    def loss(self, x, y, index):
        return F.mse_loss(self.model.head(self.model.body(x * self.gain)) * self.temperature.exp(), y)


class ReachesIntoBlocks(Task):
    def loss(self, x, y, index):
        first, second = self.model.layers
        return F.mse_loss(self.model.head(second.forward(first.down(first.up(x).relu_()))), y)


class Tied(Task):
    def __init__(self):
        super().__init__(lambda: Net(3))
        self.model.layers[1].up.weight = self.model.layers[0].up.weight
        self.out = nn.Linear(8, 8)
        self.out.weight = self.model.stem.weight

    def loss(self, x, y, index):
        return super().loss(self.out(x), y, index)


class SharedBlock(Task):
    def __init__(self):
        super().__init__()
        self.model.layers.append(self.model.layers[0])


class IdleHead(Task):
    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(8, 1)
        self.spare_blocks = nn.Sequential(Block(), Block())
        self.model.layers[0].spare = nn.Linear(8, 1)


class HeadByRank(Task):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(8, 1) for _ in range(3))

    def loss(self, x, y, index):
        return F.mse_loss(self.heads[(share(self) + index) % 3](self.model.body(x)), y)


class BranchInBlock(Task):
    class Branching(Block):
        def __init__(self):
            super().__init__()
            self.other = nn.Linear(8, 16)

        def forward(self, x, which):
            return x + self.down((self.up, self.other)[which](x))

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([self.Branching(), self.Branching()])

    def loss(self, x, y, index):
        return super().loss(self.layers[1](self.layers[0](x, share(self)), 0), y, index)


class EarlyGroups(Task):
    def __init__(self):
        super().__init__()
        self.groups = [{"params": list(self.model.layers.parameters()), "lr": 0.01}]
        self.outside = (*self.model.stem.parameters(), *self.model.head.parameters())
        self.model.head.weight.role = "output"
        self.model.layers[0].up.weight.register_hook(lambda gradient: gradient * torch.arange(8.0).to(gradient))

    def configure_optimizers(self):
        assert self.model.head.weight.role == "output"
        return sgd([*self.groups, {"params": self.outside}])


class EarlyOptimizer(Task):
    def __init__(self):
        super().__init__()
        self.optimizer = sgd(self.parameters())

    def configure_optimizers(self):
        return self.optimizer


class GradientPenalty(Task):
    def loss(self, x, y, index):
        output = self.model(x := x.clone().requires_grad_())
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        return F.mse_loss(self.model(x), y) + (slope.norm(dim=1) - 1).square().mean()


class Adversarial(Task):
    def loss(self, x, y, index):
        super().loss(x := x.clone().requires_grad_(), y, index).backward(inputs=[x])
        return super().loss((x + 0.1 * x.grad.tanh()).detach(), y, index)


class OwnCheckpointing(Task):
    def loss(self, x, y, index):
        x = self.model.stem(x)
        for reentrant, layer in enumerate(self.model.layers):
            x = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=bool(reentrant))
        return F.mse_loss(self.model.head(x), y)


class CheckpointedTwice(Task):
    def loss(self, x, y, index):
        x = self.model.stem(x)
        for depth in (0, 1, 0):
            x = torch.utils.checkpoint.checkpoint(self.model.layers[depth], x, use_reentrant=True)
        return F.mse_loss(self.model.head(x), y)


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.net = nn.Parameter(torch.randn(5, dtype=torch.complex64)), Net()

    def forward(self, x):
        return self.net(torch.fft.irfft(torch.fft.rfft(x) * self.mix))


def sequential(*makers):
    return lambda: Task(lambda: nn.Sequential(*(make() for make in makers)))


def linear(inputs=8, outputs=8):
    return lambda: nn.Linear(inputs, outputs)


def convolutional(**to):
    def build():
        layers = nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 4, 2), nn.GroupNorm(1, 4), nn.Flatten(), nn.Linear(4, 1)
        return nn.Sequential(*layers).to(**to)

    return lambda: Task(build)


MODULES = {
    "bare_parameters": BareParameters,
    "reaches_into_blocks": ReachesIntoBlocks,
    "tied": Tied,
    "shared_block": SharedBlock,
    "idle_head": IdleHead,
    "head_by_rank": HeadByRank,
    "branch_in_block": BranchInBlock,
    "early_groups": EarlyGroups,
    "early_optimizer": EarlyOptimizer,
    "gradient_penalty": GradientPenalty,
    "adversarial": Adversarial,
    "own_checkpointing": OwnCheckpointing,
    "checkpointed_twice": CheckpointedTwice,
    "complex": lambda: Task(Spectral),
    "norm_first": sequential(lambda: nn.LayerNorm(8), linear(8, 1)),
    "convolution_first": convolutional(device="cpu"),
    "channels_last": convolutional(memory_format=torch.channels_last),
    "in_place_after_block": sequential(
        lambda: nn.Unflatten(1, (1, 8)), linear(), lambda: nn.SiLU(inplace=True), linear(8, 1), nn.Flatten
    ),
    "weight_norm": sequential(lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)), linear(8, 1)),
}


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.core
def test_two_ranks_match_a_plain_loop(ranks, name):
    data = batches(4)
    results = ranks(2, fit, MODULES[name], data, gradient_clip_val=1.0)
    assert_close(results, plain_loop(MODULES[name], data, size=2, clip=1.0))


@SIZES
@pytest.mark.parametrize("name", MODULES)
def test_bf16_matches_a_plain_loop_to_its_rounding(ranks, name, size):
    make, data = MODULES[name], batches(2)
    results = ranks(size, fit, make, data, precision="bf16-mixed")
    assert_same_training(results, plain_loop(make, data, size=size), weights(make()), 0.2)


WITH_BUFFERS = {
    "batch_norm": sequential(lambda: nn.BatchNorm1d(8), linear(), lambda: nn.BatchNorm1d(8), linear(8, 1)),
    "spectral_norm": sequential(lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)), linear(8, 1)),
    "old_spectral_norm": sequential(lambda: nn.utils.spectral_norm(nn.Linear(8, 8)), linear(8, 1)),
}


@SIZES
@pytest.mark.parametrize("name", WITH_BUFFERS)
@pytest.mark.parametrize("recompute", [False, "model"])
def test_modules_with_buffers_match_lightnings_own_strategies(ranks, name, size, recompute):
    make, data, ours = WITH_BUFFERS[name], batches(3, size=16), {"activation_checkpointing": recompute}
    expected = ranks(size, fit, make, data, strategy="ddp" if size > 1 else "auto")[0]
    assert_close(ranks(size, fit, make, data, strategy=ours), expected)
    in_bf16 = ranks(size, fit, make, data, strategy=ours, precision="bf16-mixed")
    assert_close(in_bf16, expected, 0.02)
    assert {name: value.dtype for name, value in in_bf16[0].items()} == {n: v.dtype for n, v in expected.items()}


@SIZES
def test_batch_norm_trains_under_bf16_storage_with_fp32_statistics(ranks, size):
    def make():
        return Task(lambda: nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 1)), MasterAdamW)

    result = ranks(size, fit, make, batches(2), precision="bf16-true")[0]
    first_share = batches(2)[0][0][::size].mean(0) * 0.09 + batches(2)[1][0][::size].mean(0) * 0.1
    torch.testing.assert_close(result["model.0.running_mean"], first_share)
    assert result["model.0.bias"].dtype == torch.bfloat16
    assert result["model.0.bias"].any()


@SIZES
def test_a_model_built_in_configure_model(ranks, size):
    class Late(Task):
        def __init__(self):
            super().__init__(lambda: None)

        def configure_model(self):
            if self.model is None:
                self.model = Net()

    assert_close(ranks(size, fit, Late, batches(3)), plain_loop(Task, batches(3)))


def test_ranks_that_build_from_different_seeds_start_from_rank_0(ranks):
    def make():
        module = Task(seed=rank())
        module.register_buffer("noise", torch.randn(3))
        module.scalar = nn.Parameter(torch.randn(()))
        return module

    assert_close(ranks(2, fit, make, batches(2)), plain_loop(make, batches(2)))


def test_ranks_that_build_different_models_are_told_where(ranks):
    for error in ranks.errors(2, fit, lambda: Task(lambda: Net(2 + rank())), batches(1)):
        assert "built different models" in error
        assert "model.layers.2" in error


@pytest.mark.parametrize(("from_step", "skipped"), [(0, (0, 1)), (0, (0, None)), (1, (0, 1))])
def test_ranks_that_skip_different_blocks_stop_before_any_update(ranks, from_step, skipped):
    class Dropping(Task):
        def loss(self, x, y, index):
            x = self.model.stem(x)
            for depth, layer in enumerate(self.model.layers):
                x = x if index >= from_step and depth == skipped[rank()] else layer(x)
            return F.mse_loss(self.model.head(x), y)

    def run():
        module = Dropping()
        with pytest.raises(RuntimeError, match="ran different parts of the model"):
            make_trainer().fit(module, loader(batches(5)))
        return weights(module)

    assert_close(ranks(2, run), plain_loop(Task, batches(5)[:from_step]))


@pytest.mark.cpu_only  # on NCCL the host does not wait in a gather
def test_a_later_mismatch_ends_at_the_timeout_and_names_the_group(ranks):
    class Stalling(Task):
        def loss(self, x, y, index):
            if index == 3 and rank() == 1:
                torch.distributed.barrier(self.trainer.strategy.cpu_group)
            return super().loss(x, y, index)

    errors = ranks.errors(2, fit, Stalling, batches(5), strategy={"timeout": "2s"})
    assert "gathering the root group" in errors[0]


class Gan(L.LightningModule):
    def __init__(self, toggle=True):
        super().__init__()
        torch.manual_seed(0)
        self.generator, self.critic, self.toggle = nn.Sequential(Block(), Block(), nn.Linear(8, 8)), Net(), toggle
        self.offset = nn.Parameter(torch.zeros(8))
        self.automatic_optimization = False

    def training_step(self, batch, index):
        real, (for_generator, for_critic) = batch[0], self.optimizers()
        fake = self.generator(real.flip(1)) + self.offset
        if self.toggle:
            self.toggle_optimizer(for_critic)
        loss = F.softplus(-self.critic(real)).mean() + F.softplus(self.critic(fake.detach())).mean()
        self.critic.zero_grad()
        self.manual_backward(loss)
        for_critic.step()
        for parameter in self.critic.parameters():
            parameter.data.clamp_(-0.3, 0.3)
        if self.toggle:
            self.untoggle_optimizer(for_critic)
            self.toggle_optimizer(for_generator)
            fake = self.offset + self.generator(real.flip(1))
        for_generator.zero_grad()
        self.manual_backward(F.softplus(-self.critic(fake)).mean())
        for_generator.step()
        if self.toggle:
            self.untoggle_optimizer(for_generator)

    def configure_optimizers(self):
        return sgd([self.offset, *self.generator.parameters()]), sgd(self.critic.parameters())


@pytest.mark.parametrize("toggle", [True, False])
@pytest.mark.core
def test_two_optimizers_match_one_device_without_us(ranks, toggle):
    def make():
        return Gan(toggle)

    data = batches(4)
    expected = fit(make, data, strategy="auto")
    assert_close(ranks(2, fit, make, data), expected)
    for size in (1, 2):
        results = ranks(size, fit, make, data, precision="16-mixed", plugin={"init_scale": 1024, "growth_interval": 3})
        assert_same_training(results, expected, weights(make()), 0.03)


def test_a_weight_with_one_row_trains_clips_and_saves(ranks, tmp_path):
    def run():
        module, trainer = Task(optimizer=adamw), make_trainer(gradient_clip_val=0.1)
        trainer.fit(module, loader(batches(2)))
        trainer.save_checkpoint(tmp_path / "saved")
        fresh = Task(seed=5)
        make_trainer().validate(fresh, loader(batches(1)), ckpt_path=tmp_path / "saved", verbose=False)
        return weights(fresh), len(module.model.head.weight.to_local())

    results = ranks(2, run)
    assert [rows for _, rows in results] == [1, 0]
    assert_close([result for result, _ in results], plain_loop(lambda: Task(optimizer=adamw), batches(2), clip=0.1))


@SIZES
def test_a_metric_keeps_fp32_state_and_each_ranks_own_under_bf16_storage(ranks, size):
    class Measured(Task):
        def __init__(self):
            super().__init__(optimizer=MasterAdamW)
            self.error = MeanSquaredError()

        def loss(self, x, y, index):
            self.error.update(y + 1000.25, y * 0)
            return super().loss(x, y, index)

    def run():
        module = Measured()
        make_trainer("bf16-true").fit(module, loader(batches(3)))
        return module.error.compute().cpu()

    expected = (torch.cat([y for _, y in batches(3)]) + 1000.25).square().mean()
    torch.testing.assert_close(ranks(size, run)[0], expected)


@SIZES
def test_edits_in_hooks_reach_the_real_weights(ranks, size):
    class Clamped(Task):
        def on_train_epoch_end(self):
            first, *others = self.parameters()
            first.data = first.data.clamp(-0.01, 0.01)
            with torch.no_grad():
                for parameter in others:
                    parameter.clamp_(-0.01, 0.01)

    def run():
        module = Clamped()
        trainer = make_trainer("bf16-mixed")
        trainer.fit(module, loader(batches(2)), loader(batches(1)))
        assert all(isinstance(p, DTensor) == (size > 1) for p in module.parameters())
        output = module.model(torch.ones(1, 8, device=device_of(module)))
        return max(whole(p).abs().max().item() for p in module.parameters()), output.item()

    largest, output = ranks(size, run)[0]
    assert largest == pytest.approx(0.01)
    assert abs(output) < 0.03


class MaxNorm(Task):
    def loss(self, x, y, index):
        self.model.stem.weight.data.clamp_(-0.2, 0.2)
        return super().loss(x, y, index)


def test_an_edit_inside_a_step_is_kept(ranks):
    data = batches(3)
    assert_close(ranks(2, fit, MaxNorm, data), plain_loop(MaxNorm, data))
    for strategy in ({}, {"keep_fp32": "model.stem"}):
        results = ranks(2, fit, MaxNorm, data, precision="bf16-mixed", strategy=strategy)
        assert_same_training(results, plain_loop(MaxNorm, data), weights(MaxNorm()))


@pytest.mark.parametrize("strategy", [{}, {"blocks": []}], ids=str)
@pytest.mark.parametrize(
    "read", [lambda module: module.parameters(), lambda module: [module.model.layers[0].up.weight]]
)
def test_a_loss_may_read_block_weights(ranks, read, strategy):
    class Penalised(Task):
        def loss(self, x, y, index):
            return 0.01 * sum(weight.square().sum() for weight in read(self)) + super().loss(x, y, index)

    assert_close(ranks(2, fit, Penalised, batches(2), strategy=strategy), plain_loop(Penalised, batches(2)))
