"""FP8 on real hardware. On a CPU torchao emulates it, and a stand-in plays Transformer Engine."""

import importlib
import importlib.util
from contextlib import nullcontext
from functools import partial

import pytest
import torch

from lightning_mixedprec import MasterWeightGuard
from tests.gpu import engine_stand_in
from tests.gpu.running import host_weights, trainer_on
from tests.scale.models import Wide
from tests.training import Task, assert_close, assert_same_training, batches, loader, plain_loop, weights

FP8 = "transformer-engine"
DELAYED = {"fp8_backend": FP8, "fp8_recipe": "delayed"}
DATA = batches(6, 40)  # no multiple of 16 on one rank or on two


def require(place, backend):
    if place.device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("FP8 needs compute capability 8.9")
    package = "torchao" if backend == "torchao" else "transformer_engine_torch" if place.device == "cuda" else "torch"
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {package}")


def train(device, plugin, build=Wide, *, precision=FP8, data=DATA, save=None, load=None, **options):
    faked = device == "cpu" and (plugin or {}).get("fp8_backend") == FP8
    with engine_stand_in.installed() if faked else nullcontext():
        module = Task(build)
        trainer = trainer_on(
            device, precision, plugin=plugin, callbacks=[MasterWeightGuard()], gradient_clip_val=1.0, **options
        )
        trainer.fit(module, loader(data), ckpt_path=load)
        if save:
            trainer.save_checkpoint(save)
        trained = {name: value for name, value in host_weights(module).items() if "_extra_state" not in name}
        return trained, trainer.precision_plugin.state_dict().get("fp8"), trainer.strategy.plan.fp8


@pytest.mark.parametrize(
    ("backend", "recipe"), [("torchao", "tensorwise"), ("torchao", "rowwise"), (FP8, "tensorwise"), (FP8, "delayed")]
)
def test_it_rounds_more_than_bf16_and_still_follows_fp32(place, backend, recipe):
    require(place, backend)
    results = [result[0] for result in place.run(train, {"fp8_backend": backend, "fp8_recipe": recipe})]
    expected, name = plain_loop(partial(Task, Wide), DATA, clip=1.0), "model.layers.0.up.weight"
    assert_same_training(results, expected, weights(Task(Wide)), share=0.3)
    in_bf16 = place.run(train, None, precision="bf16-mixed")[0][0]
    assert (results[0][name] - expected[name]).norm() > 2 * (in_bf16[name] - expected[name]).norm()


def test_the_trainers_own_precision_string_works(gpus):
    require(gpus, FP8)
    results = gpus.run(train, None)
    expected = plain_loop(partial(Task, Wide), DATA, clip=1.0)
    assert_same_training([result[0] for result in results], expected, weights(Task(Wide)), share=0.3)
    assert len(results[0][1]) == 4  # Lightning asks for delayed scaling


def with_own_layers():
    engine, net = importlib.import_module("transformer_engine.pytorch"), Wide()
    net.layers[0].up, net.head = engine.Linear(32, 64), engine.Linear(32, 16)
    return net


@pytest.mark.parametrize("build", [Wide, with_own_layers])
def test_delayed_scaling_resumes_with_its_history(place, tmp_path, build):
    require(place, FP8)
    run, path = partial(place.run, train, DELAYED, build, data=batches(3, 32)), tmp_path / "one.ckpt"
    run(save=path)
    (resumed, state, layers), (unbroken, expected, _) = run(load=path, max_epochs=2)[0], run(max_epochs=2)[0]
    assert_close([resumed], unbroken, 1e-6)
    torch.testing.assert_close(state, expected)
    assert set(state) == set(layers) and len(layers) == 4  # and not the head
    for layer in state.values():
        assert layer["scaling_fwd.amax_history"][:, 0].count_nonzero() == 6  # one entry for each step


def test_activation_checkpointing_recomputes_with_the_scales_of_the_first_run(place):
    require(place, FP8)
    recomputed = place.run(train, DELAYED, strategy={"activation_checkpointing": True})[0][0]
    assert_same_training([recomputed], place.run(train, DELAYED)[0][0], weights(Task(Wide)), share=0.02)
