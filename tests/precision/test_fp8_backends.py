"""Both FP8 back ends. On a CPU torchao emulates FP8, and a stand-in plays Transformer Engine."""

import importlib
import importlib.util
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn

from lightning_mixedprec import MasterWeightGuard
from tests.device import CUDA
from tests.parallelize.models import Wide
from tests.precision import engine_stand_in
from tests.ranks import RankError, rank
from tests.training import (
    Task,
    assert_close,
    assert_same_training,
    batches,
    loader,
    plain_loop,
    sharded_trainer,
    weights,
)

FP8 = "transformer-engine"
DELAYED = {"fp8_backend": FP8, "fp8_recipe": "delayed"}
DATA = batches(6, 40)  # no multiple of 16 on one rank or on two


def require(backend):
    if CUDA and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("FP8 needs compute capability 8.9")
    package = backend.replace("-", "_")
    if (CUDA or backend != FP8) and importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {package}")


def train(plugin, build=Wide, *, precision=FP8, data=DATA, save=None, load=None, **options):
    faked = not CUDA and (plugin or {}).get("fp8_backend") == FP8
    with engine_stand_in.installed() if faked else nullcontext():
        module = Task(build)
        trainer = sharded_trainer(
            precision, plugin=plugin, callbacks=[MasterWeightGuard()], gradient_clip_val=1.0, **options
        )
        trainer.fit(module, loader(data), ckpt_path=load)
        if save:
            trainer.save_checkpoint(save)
        trained = {name: value for name, value in weights(module).items() if "_extra_state" not in name}
        return trained, trainer.precision_plugin.state_dict().get("fp8"), trainer.strategy.plan.fp8


@pytest.mark.parametrize(
    ("backend", "recipe"), [("torchao", "tensorwise"), ("torchao", "rowwise"), (FP8, "tensorwise"), (FP8, "delayed")]
)
def test_it_rounds_more_than_bf16_and_still_follows_fp32(pool, backend, recipe):
    require(backend)
    results = [result[0] for result in pool.run(train, {"fp8_backend": backend, "fp8_recipe": recipe})]
    expected, name = plain_loop(partial(Task, Wide), DATA, clip=1.0), "model.layers.0.up.weight"
    assert_same_training(results, expected, weights(Task(Wide)), share=0.3)
    in_bf16 = pool.run(train, None, precision="bf16-mixed")[0][0]
    assert (results[0][name] - expected[name]).norm() > 2 * (in_bf16[name] - expected[name]).norm()


@pytest.mark.gpu_only
def test_the_trainers_own_precision_string_works(pool):
    require(FP8)
    results = pool.run(train, None)
    expected = plain_loop(partial(Task, Wide), DATA, clip=1.0)
    assert_same_training([result[0] for result in results], expected, weights(Task(Wide)), share=0.3)
    assert len(results[0][1]) == 4  # Lightning asks for delayed scaling


def with_own_layers():
    engine, net = importlib.import_module("transformer_engine.pytorch"), Wide()
    net.layers[0].up, net.head = engine.Linear(32, 64), engine.Linear(32, 16)
    return net


@pytest.mark.parametrize("build", [Wide, with_own_layers])
def test_delayed_scaling_resumes_with_its_history(pool, tmp_path, build):
    require(FP8)
    run, path = partial(pool.run, train, DELAYED, build, data=batches(3, 32)), tmp_path / "one.ckpt"
    run(save=path)
    (resumed, state, layers), (unbroken, expected, _) = run(load=path, max_epochs=2)[0], run(max_epochs=2)[0]
    assert_close([resumed], unbroken, 1e-6)
    torch.testing.assert_close(state, expected)
    assert set(state) == set(layers) and len(layers) == 4  # and not the head
    for layer in state.values():
        for direction in ("fwd", "bwd"):
            assert layer[f"scaling_{direction}.amax_history"][:, 0].count_nonzero() == 6  # one entry for each step


def test_activation_checkpointing_recomputes_with_the_scales_of_the_first_run(pool):
    require(FP8)
    recomputed = pool.run(train, DELAYED, strategy={"activation_checkpointing": True})[0][0]
    assert_same_training([recomputed], pool.run(train, DELAYED)[0][0], weights(Task(Wide)), share=0.02)


class IdleExperts(nn.Module):
    """Each expert gets one rank's rows, times its own gain, and no rows on the other rank."""

    def __init__(self, owners):
        super().__init__()
        self.owners, self.head = owners, nn.Linear(16, 1)
        self.small, self.large = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        hidden = x
        for expert, gain, owner in zip((self.small, self.large), (1, 64), self.owners, strict=True):
            output = expert(gain * x[: len(x) if rank() == owner else 0])
            hidden = hidden + (output / gain if len(output) else output.sum())
        return self.head(hidden)


@pytest.mark.parametrize("owners", [(0, 1), (0, 0)], ids=["one each", "none on rank 1"])
def test_delayed_scaling_gives_each_layer_its_own_maxima_when_experts_are_idle(ranks, owners):
    require(FP8)
    data = batches(3, 32, (16,))
    first, second = (state for _, state, _ in ranks(2, train, DELAYED, partial(IdleExperts, owners), data=data))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for name, gain, owner in zip(("model.small", "model.large"), (1, 64), owners, strict=True):
        expected = torch.stack([gain * x[owner::2].bfloat16().abs().max().float() for x, _ in data])
        torch.testing.assert_close(first[name]["scaling_fwd.amax_history"][-3:, 0], expected)
        assert first[name]["scaling_bwd.amax_history"][-3:, 0].all()


def test_a_recipe_that_the_gpu_lacks_is_refused_at_set_up(alone):
    require(FP8)
    if CUDA and torch.cuda.get_device_capability() >= (10, 0):
        pytest.skip("this GPU may have MXFP8")
    with pytest.raises(RankError, match=r'cannot run MXFP8BlockScaling here: .+ Use fp8_recipe="tensorwise"'):
        alone.run(train, {"fp8_backend": FP8, "fp8_recipe": "mxfp8"})
