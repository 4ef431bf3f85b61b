"""What commit fcf4e68 pickled still opens, and computes the same."""

import pytest
import torch

import lightning_mixedprec as mp
from lightning_mixedprec.optim import transformer_engine_adam
from tests.released.make import RUNS, STORED, callbacks, freeze_config
from tests.released.models import Zoo, features, fit, tokens, trace

pytestmark = pytest.mark.cpu_only


def assert_same(found, expected):
    """The same dtypes, and the same values but for another processor's rounding."""
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert found[name].dtype == value.dtype, name
        assert (found[name].float() - value.float()).norm() <= 0.05 * value.float().norm() + 1e-3, name


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize(("part", "inputs"), [("module", tokens), ("layer", features)])
def test_a_pickle_from_a_one_device_fit_computes_the_same(run, part, inputs):
    module = torch.load(STORED / f"{run}_{part}.pt", weights_only=False)
    assert_same(trace(module, inputs()), torch.load(STORED / f"{run}_expected.pt")[part])


def test_a_pickled_module_follows_the_plan_of_its_next_fit():
    module, twin = torch.load(STORED / "mixed_module.pt", weights_only=False), Zoo(optimizer=mp.MasterAdamW)
    twin.load_state_dict(module.state_dict())
    for each in (module, twin):
        fit(each, strategy=mp.FSDP2Strategy())
    torch.testing.assert_close(module(tokens()), twin(tokens()), rtol=0, atol=0)


def test_pickled_hyperparameters_open():
    saved = Zoo.load_from_checkpoint(STORED / "hyperparameters.ckpt", weights_only=False).hparams
    assert saved["optimizer"] is mp.MasterAdamW
    assert saved["engine_adam"] is transformer_engine_adam
    assert saved["freeze"] == freeze_config()
    assert len(saved["public"]) == 15
    assert all(value is getattr(mp, name) for name, value in saved["public"].items())
    assert saved["plugin"].loss_scale == 128
    assert [saved["plan"][name].storage for name in ("0.weight", "1.weight")] == [torch.bfloat16, torch.float32]
    assert "bf16" in saved["plan"].summary()


def test_a_pickled_plugin_and_pickled_callbacks_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved = torch.load(STORED / "hyperparameters.ckpt", weights_only=False)["hyper_parameters"]
    module = Zoo(optimizer=mp.MasterAdamW)
    trainer = fit(module, strategy=mp.FSDP2Strategy(), plugins=[saved["plugin"]], callbacks=saved["callbacks"])
    assert trainer.callback_metrics["loss_scale"] == 128
    assert not module.head.weight.requires_grad


def test_a_checkpoint_with_pickled_hyperparameters_resumes():
    module = Zoo(optimizer=mp.MasterAdamW)
    path = STORED / "hyperparameters.ckpt"
    fit(module, 4, path, precision="bf16-true", strategy=mp.FSDP2Strategy(), callbacks=callbacks())
    assert_same(module.state_dict(), torch.load(STORED / "two_steps_later.pt"))
