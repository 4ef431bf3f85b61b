"""What a model that was trained on one device can do afterwards, and what survives a new layout."""

import copy
import io

import lightning as L
import pytest
import torch
from torch import nn

from lightning_mixedprec import MasterAdamW, make_plan
from lightning_mixedprec.optim.masters import master_of
from lightning_mixedprec.precision.regions import install_regions
from tests.device import DEVICE
from tests.ranks import placement
from tests.training import WIDTH, Net, Task, batches, loader, make_trainer, weights, whole


def fitted(precision="bf16-mixed", **strategy):
    trainer = make_trainer(precision, strategy)
    trainer.fit(module := Task(optimizer=MasterAdamW), loader(batches(2)))
    return module, trainer


def pickled(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def reloaded(value):
    return torch.load(io.BytesIO(pickled(value)), weights_only=False)


def output_dtypes(net, device):
    seen = {}
    for name in ("stem", "layers.0.up", "head"):
        net.get_submodule(name).register_forward_hook(lambda _, args, out, name=name: seen.update({name: out.dtype}))
    net.to(device)(torch.ones(2, WIDTH, device=device))
    return seen


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_direct_calls_keep_their_dtypes_wherever_the_model_is(precision):
    module, _ = fitted(precision, keep_fp32="model.head")
    for device in ("cpu", DEVICE):
        expected = {"stem": torch.bfloat16, "layers.0.up": torch.bfloat16, "head": torch.float32}
        assert output_dtypes(module.model, device) == expected


def test_regions_made_for_a_gpu_act_on_a_cpu():
    net, seen = Net(), []
    net.stem.forward = lambda x: seen.append((x @ net.stem.weight).dtype) or x
    plan = make_plan(net, "bf16-mixed", keep_fp32="head", parts={"stem": {"compute_dtype": "fp16"}})
    install_regions(net, plan, "cuda")
    with torch.autocast("cpu", torch.bfloat16):
        assert net(torch.ones(2, WIDTH)).dtype == torch.float32
    assert seen == [torch.float16]


@pytest.mark.parametrize("strategy", [{"activation_checkpointing": True}, {"compile_blocks": {"backend": "eager"}}])
def test_a_layer_pickles_without_the_lightning_module(strategy):
    module, _ = fitted(**strategy)
    layer, x = module.model.layers[0], torch.randn(2, WIDTH)
    assert b"Task" not in pickled(layer)
    torch.testing.assert_close(reloaded(layer)(x), layer(x), rtol=0, atol=0)
    assert reloaded(module.model.stem)(x).dtype == torch.bfloat16


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_copy_keeps_its_autocast_until_another_strategy_takes_it(duplicate):
    twin, x = duplicate(duplicate(fitted()[0])), torch.randn(2, WIDTH)
    assert twin.model(x).dtype == torch.bfloat16
    trainer = L.Trainer(logger=False, enable_progress_bar=False, **placement())
    assert trainer.predict(twin, loader(batches(1)))[0].dtype == torch.float32


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("size", [1, 2])
def test_an_unsharded_model_scripts_and_exports_without_autocast(ranks, size):
    def run():
        module, trainer = fitted(keep_fp32="model.head", activation_checkpointing=True)
        trainer.strategy.unshard_model()
        plain, x = Net(), torch.randn(2, WIDTH)
        plain.load_state_dict(module.model.state_dict())
        assert b"lightning_mixedprec" not in pickled(module.model)
        torch.testing.assert_close(torch.export.export(module.model, (x,)).module()(x), plain(x))
        if hasattr(torch.jit, "script"):  # torch 2.16 has none
            torch.testing.assert_close(torch.jit.script(module.model)(x), plain(x))

    ranks(size, run)


def small_steps(parameters):
    return MasterAdamW(parameters, lr=1e-4)


def train_twice(between):
    module, data = Task(optimizer=small_steps), loader(batches(4))
    (trainer := make_trainer("bf16-true")).fit(module, data)
    if "unshard" in between:
        trainer.strategy.unshard_model()
    if "test" in between:
        make_trainer("bf16-true").test(module, data, verbose=False)
    if "other layout" in between:
        make_trainer("bf16-true", {"activation_checkpointing": True}).test(module, data, verbose=False)
    (trainer := make_trainer("bf16-true")).fit(module, data)
    return [whole(master_of(p, trainer.optimizers[0].state[p])) for p in module.parameters()]


@pytest.mark.parametrize("size", [1, 2])
def test_masters_survive_whatever_comes_between_two_fits(ranks, size):
    def run():
        expected = train_twice([])
        for between in (["test"], ["unshard"], ["unshard", "test"], ["other layout"]):
            torch.testing.assert_close(train_twice(between), expected, rtol=0, atol=0)

    ranks(size, run)


@pytest.mark.parametrize(("precision", "dtype"), [("32-true", torch.float32), ("16-true", torch.float16)])
def test_masters_give_the_weights_of_another_precision_but_for_those_edited_since(precision, dtype):
    module, trainer = fitted("bf16-true")
    state = trainer.optimizers[0].state
    expected = {name: whole(master_of(p, state[p])).to(dtype) for name, p in module.named_parameters()}
    trainer.strategy.unshard_model()
    nn.init.constant_(module.model.stem.weight, 2)
    expected["model.stem.weight"].fill_(2)
    make_trainer(precision).test(module, loader(batches(1)), verbose=False)
    torch.testing.assert_close(weights(module), expected, rtol=0, atol=0)
