"""A program written against commit fcf4e68 finds every name that it used."""

import json
import re

import pytest
import torch
from lightning.pytorch.strategies import StrategyRegistry
from lightning.pytorch.utilities.exceptions import MisconfigurationException

import lightning_mixedprec as mp
from tests.released.make import STORED, callbacks
from tests.released.models import Zoo, fit, tokens
from tests.released.surface import find, foreign_bases, parameters

pytestmark = pytest.mark.cpu_only
LEFT_TO_PRESETS = "activation_checkpointing|cpu_offload|compile_blocks|prefetch|reshard_after_forward"
RELEASED = json.loads((STORED / "surface.json").read_text())


@pytest.mark.parametrize("path", RELEASED)
def test_a_released_name_takes_the_same_calls(path):
    then, now = RELEASED[path]["parameters"], parameters(find(path))
    # Left out, a preset's arguments do what they did. transformers itself takes its old word for `dtype`.
    then = [re.sub(rf"^({LEFT_TO_PRESETS}) (\w+) .*", r"\1 \2 None", p) for p in then if "torch_dtype" not in p]
    assert set(then) <= set(now)
    positional = [parameter for parameter in then if "POSITIONAL" in parameter]
    assert now[: len(positional)] == positional
    assert not [added for added in set(now) - set(then) if added.endswith("required") and "VAR_" not in added]
    assert set(RELEASED[path]["bases"]) <= set(foreign_bases(find(path)))
    assert not path.startswith(":") or path[1:] in mp.__all__


def test_errors_keep_their_classes(tmp_path):
    with pytest.raises(find("errors:SetupError")) as caught:
        mp.FSDP2Strategy(reduce_every="never")
    assert isinstance(caught.value, MisconfigurationException)
    with pytest.raises(find("checkpoint:CheckpointError")) as caught:
        mp.consolidate(tmp_path / "missing", tmp_path / "out")
    assert isinstance(caught.value, FileNotFoundError)


def test_the_strategy_keeps_its_name_and_attributes():
    assert type(StrategyRegistry.get("mixedprec_fsdp2")) is mp.FSDP2Strategy
    given = {
        "activation_checkpointing": True,
        "reshard_after_forward": False,
        "cpu_offload": False,
        "prefetch": 2,
        "reduce_every": "step",
        "checkpoint_format": "full",
        "async_save": True,
        "save_trainable_only": True,
        "compile_blocks": {"backend": "eager"},
    }
    strategy = mp.FSDP2Strategy(**given, timeout=90)
    assert {name: getattr(strategy, name) for name in given} == given
    assert strategy.timeout.total_seconds() == 90
    assert strategy.strategy_name == "mixedprec_fsdp2"
    assert strategy.plan is None and strategy.device_mesh is None


def test_a_run_keeps_its_logged_names_and_state_keys():
    module = Zoo(optimizer=mp.MasterAdamW)
    trainer = fit(module, precision="bf16-true", strategy=mp.FSDP2Strategy(), callbacks=callbacks())
    assert {"grad_norm", "loss_scale", "skipped_steps", "skip_rate"} <= trainer.callback_metrics.keys()
    keys = {callback.state_key for callback in trainer.callbacks}
    assert {"FreezeParameters", "MasterWeightGuard", "GradientMonitor", "NonFiniteTracer"} <= keys
    assert trainer.precision_plugin.loss_scale == 1
    assert trainer.strategy.plan["embedding.weight"].storage == torch.bfloat16
    trainer.strategy.wait_for_checkpoint()
    trainer.strategy.unshard_model()
    assert trainer.strategy.plan is None


class TwoOptimizers(Zoo):
    automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(self(tokens()).square().mean())
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=0.1) for part in (self.layers, self.head)]


def test_each_optimizer_keeps_its_logged_norm():
    trainer = fit(TwoOptimizers(), strategy=mp.FSDP2Strategy(), callbacks=[mp.GradientMonitor()])
    assert {"grad_norm/optimizer_0", "grad_norm/optimizer_1"} <= trainer.callback_metrics.keys()
