"""LightningCLI and Hydra configs, clean and as people type them."""

import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI

from lightning_mixedprec import FreezeConfig, FreezeParameters, FSDP2Strategy, MasterAdamW, ModuleSelector
from tests.ranks import placement
from tests.training import Task, batches, loader, make_trainer, weights

RECIPES = Path(__file__).parents[2] / "examples/recipes"
RUNNABLE = sorted(path for path in RECIPES.glob("*.yaml") if "transformer_engine" not in path.name)


def cli(*arguments, run=False):
    pytest.importorskip("jsonargparse")
    before, sys.argv = sys.argv, ["train"]
    try:
        return LightningCLI(args=[str(argument) for argument in arguments], run=run, save_config_callback=None)
    finally:
        sys.argv = before


@pytest.mark.parametrize("recipe", RUNNABLE, ids=lambda path: path.stem)
@pytest.mark.long
def test_each_recipe_trains_on_two_ranks(ranks, recipe, tmp_path):
    pytest.importorskip("jsonargparse")

    def run():
        short = {"max_steps": 6, "val_check_interval": 6, "limit_val_batches": 1, "default_root_dir": tmp_path}
        quiet = {**placement(), "enable_progress_bar": False, "enable_model_summary": False}
        flags = [f"--trainer.{name}={value}" for name, value in {**short, **quiet}.items()]
        made = cli("fit", "--config", recipe, "--model.width=16", "--data.batch_size=2", *flags, run=True)
        torch.manual_seed(0)
        start, end = weights(type(made.model)(**made.config.fit.model.init_args)), weights(made.model)
        moved = {name for name in end if not torch.equal(end[name], start[name].to(end[name].dtype))}
        trainable = {row.name for row in made.trainer.strategy.plan.rows if row.trainable}
        return moved, trainable, end["head.weight"].dtype, made.trainer.callback_metrics["loss_scale"].item()

    moved, trainable, storage, scale = ranks(2, run)[0]
    assert moved == trainable
    assert (len(moved) == 3) == (recipe.stem == "exact_freeze")
    assert storage == (torch.bfloat16 if "pattern_a" in recipe.stem else torch.float32)
    assert scale == (4096 if recipe.stem == "fp16" else 1)


EVERYTHING = """
model: {class_path: examples.small_transformer.ByteModel}
optimizer:
  class_path: lightning_mixedprec.MasterAdamW
  init_args: {lr: 3e-4, betas: [0.9, 0.95], exp_avg_dtype: BF16}
trainer:
  accelerator: cpu
  strategy:
    class_path: lightning_mixedprec.FSDP2Strategy
    init_args:
      storage_dtype: " BFloat16"
      mp_policy: {param_dtype: torch.float16, reduce_dtype: FP32, output_dtype: null, cast_forward_inputs: "False"}
      keep_fp32: head
      blocks: [Layer]
      activation_checkpointing: layers.0
      reshard_after_forward: false
      timeout: 00:05:00
      lora_dtype: null
      checkpoint_format: Full
      parts: {embedding: float32}
  plugins:
    - class_path: lightning_mixedprec.MixedPrecisionPlugin
      init_args: {precision: 16-Mixed, init_scale: 1e3, growth_interval: 10}
  callbacks:
    - class_path: lightning_mixedprec.FreezeParameters
      init_args: {freeze_modules: [{glob: "layers.*"}, norm], unfreeze_parameters: layers.0.up.bias}
    - class_path: lightning_mixedprec.MasterWeightGuard
      init_args: {action: Warn, allow: head}
    - class_path: lightning_mixedprec.GradientMonitor
      init_args: {min_scale: 1e-2, max_consecutive_skips: null}
    - class_path: lightning_mixedprec.NonFiniteTracer
    - class_path: lightning_mixedprec.PrecisionAudit
"""


def assert_is_everything(strategy, plugin, callbacks, optimizer):
    clean = FSDP2Strategy(
        storage_dtype=torch.bfloat16,
        mp_policy=torch.distributed.fsdp.MixedPrecisionPolicy(torch.float16, torch.float32, None, False),
        keep_fp32=["head"],
        blocks=["Layer"],
        parts={"embedding": torch.float32},
    )
    assert strategy.settings == clean.settings
    assert strategy.activation_checkpointing.entries == ("layers.0",)
    assert (strategy.reshard_after_forward, strategy.checkpoint_format) == (False, "full")
    assert strategy.timeout == timedelta(minutes=5)
    assert (plugin.precision, plugin.loss_scale, plugin.dynamic_scale.growth_interval) == ("16-mixed", 1000, 10)
    by_name = {type(callback).__name__: callback for callback in callbacks}
    assert by_name["FreezeParameters"].freeze_config == FreezeConfig(
        [ModuleSelector(glob="layers.*"), ModuleSelector(path="norm")], unfreeze_parameters=["layers.0.up.bias"]
    )
    assert (by_name["MasterWeightGuard"].action, by_name["MasterWeightGuard"].allow) == ("warn", ("head",))
    assert by_name["GradientMonitor"].min_scale == 0.01
    assert {"NonFiniteTracer", "PrecisionAudit"} <= by_name.keys()
    group = optimizer.param_groups[0]
    assert isinstance(optimizer, MasterAdamW)
    assert (group["lr"], tuple(group["betas"]), group["exp_avg_dtype"]) == (3e-4, (0.9, 0.95), torch.bfloat16)


def assert_cli_builds_everything(path):
    made = cli("--config", path)
    trainer = made.trainer
    assert_is_everything(
        trainer.strategy, trainer.precision_plugin, trainer.callbacks, made.model.configure_optimizers()
    )


@pytest.mark.cpu_only
def test_lightning_cli_builds_everything_and_survives_print_config(tmp_path, capsys):
    (path := tmp_path / "typed.yaml").write_text(EVERYTHING)
    assert_cli_builds_everything(path)
    with pytest.raises(SystemExit):
        cli("--config", path, "--print_config")
    (printed := tmp_path / "printed.yaml").write_text(capsys.readouterr().out)
    assert "mp_policy" in printed.read_text()
    assert_cli_builds_everything(printed)


@pytest.mark.cpu_only
def test_a_file_saved_on_windows(tmp_path):
    (path := tmp_path / "typed.yaml").write_bytes(EVERYTHING.lstrip().replace("\n", "\r\n").encode("utf-8-sig"))
    assert_cli_builds_everything(path)


@pytest.mark.cpu_only
def test_a_policy_given_by_its_class_path(tmp_path):
    config = yaml.safe_load(EVERYTHING)
    arguments = config["trainer"]["strategy"]["init_args"]
    arguments["mp_policy"] = {
        "class_path": "torch.distributed.fsdp.MixedPrecisionPolicy",
        "init_args": arguments["mp_policy"],
    }
    (path := tmp_path / "typed.yaml").write_text(yaml.safe_dump(config))
    assert_cli_builds_everything(path)


def instantiate(config, *arguments):
    hydra, omegaconf = pytest.importorskip("hydra.utils"), pytest.importorskip("omegaconf").OmegaConf
    return hydra.instantiate(omegaconf.create(omegaconf.to_yaml(config)), *arguments)


def for_hydra(node):
    if isinstance(node, list):
        return [for_hydra(item) for item in node]
    return {"_target_": node["class_path"], **node.get("init_args", {})}


@pytest.mark.parametrize("policy_target", [False, True])
@pytest.mark.cpu_only
def test_hydra_builds_everything_from_omegaconf_containers(policy_target):
    config = yaml.safe_load(EVERYTHING)
    nodes = {name: for_hydra(config["trainer"][name]) for name in ("strategy", "plugins", "callbacks")}
    if policy_target:
        nodes["strategy"]["mp_policy"]["_target_"] = "torch.distributed.fsdp.MixedPrecisionPolicy"
    made = instantiate(nodes)
    optimizer = instantiate(for_hydra(config["optimizer"]), Task().parameters())
    assert_is_everything(made.strategy, made.plugins[0], made.callbacks, optimizer)


def test_hydra_builds_a_freeze_config_that_trains():
    selector = {"_target_": "lightning_mixedprec.ModuleSelector", "glob": "*.layers.*"}
    config = {"_target_": "lightning_mixedprec.FreezeConfig", "freeze_modules": [selector]}
    callback = instantiate({"_target_": "lightning_mixedprec.FreezeParameters", "config": config})
    assert isinstance(callback, FreezeParameters)
    module = Task()
    make_trainer(callbacks=[callback]).fit(module, loader(batches(1)))
    assert {name.split(".")[1] for name, p in module.named_parameters() if p.requires_grad} == {"stem", "head"}
