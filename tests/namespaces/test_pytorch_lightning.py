"""`lightning_mixedprec.pytorch_lightning`, against DDP and against the main namespace."""

import inspect
import pickle
import pkgutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

import lightning as L
import pytest
import torch

import lightning_mixedprec as main
from lightning_mixedprec import cli
from tests.device import DEVICE
from tests.namespaces.programs import QUIET, NewRegression, OldRegression, pl, trainer_of, twin
from tests.ranks import placement
from tests.training import assert_close, weights

pytestmark = pytest.mark.core

SIDES = {"lightning": (L, main, NewRegression), "pytorch_lightning": (pl, twin, OldRegression)}
CALLBACKS = [name for name in main.__all__ if L.Callback in getattr(getattr(main, name), "__mro__", ())]


def guarded_and_under_ddp(folder):
    callbacks = [
        twin.MasterWeightGuard(),
        twin.GradientMonitor(),
        twin.FreezeParameters(freeze_modules="model.stem"),
        twin.NonFiniteTracer(),
        twin.PrecisionAudit(),
    ]
    module, oracle = OldRegression(), OldRegression()
    oracle.model.stem.requires_grad_(False)
    options = {"gradient_clip_val": 0.1, "default_root_dir": folder}
    trainer = trainer_of(pl, strategy="mixedprec_fsdp2", callbacks=callbacks, **options)
    trainer.fit(module)
    trainer_of(pl, strategy="ddp" if trainer.world_size > 1 else "auto", **options).fit(oracle)
    assert trainer.callback_metrics["grad_norm"] > 0.1
    assert trainer.strategy.mesh_shape.sharded == (trainer.world_size > 1)
    return weights(module), weights(oracle)


@pytest.mark.parametrize("size", [1, 2])
def test_a_guarded_run_equals_ddp(ranks, tmp_path, size):
    ours, oracles = zip(*ranks(size, guarded_and_under_ddp, tmp_path), strict=True)
    assert_close(ours, oracles[0])


def train(side, epochs, checkpoint_format, save=None, resume=None):
    namespace, package, kind = SIDES[side]
    trainer = trainer_of(
        namespace,
        strategy=package.FSDP2Strategy(checkpoint_format=checkpoint_format),
        plugins=package.MixedPrecisionPlugin("16-mixed", init_scale=4.0, growth_interval=2),
        callbacks=[package.GradientMonitor()],
        max_epochs=epochs,
    )
    trainer.fit(module := kind(), ckpt_path=resume)
    if save:
        trainer.save_checkpoint(save)
    return {**weights(module), "scale": torch.tensor(trainer.precision_plugin.loss_scale)}


@pytest.mark.parametrize("checkpoint_format", ["sharded", "full"])
def test_a_checkpoint_goes_there_and_back_bit_for_bit(ranks, tmp_path, checkpoint_format):
    there, back = tmp_path / "there.ckpt", tmp_path / "back.ckpt"
    ranks(2, train, "lightning", 1, checkpoint_format, save=there)
    saved = ranks(2, train, "pytorch_lightning", 2, checkpoint_format, save=back, resume=there)
    del saved[0]["scale"]
    assert_close([weights(OldRegression.load_from_checkpoint(back))], saved[0], 0)
    resumed = ranks(2, train, "lightning", 3, checkpoint_format, resume=back)
    assert_close(resumed, ranks(2, train, "lightning", 3, checkpoint_format)[0], 0)


def compiled_and_not():
    graphs, results = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    for options in ({"backend": backend}, False):
        trainer_of(pl, strategy=twin.FSDP2Strategy(compile_blocks=options)).fit(module := OldRegression())
        results.append(weights(module))
    assert graphs
    return results


def test_blocks_compile():
    compiled, eager = compiled_and_not()
    assert_close([compiled], eager)


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize(
    ("name", "argument", "wrap"),
    [
        ("FSDP2Strategy", "strategy", False),
        ("MixedPrecisionPlugin", "plugins", False),
        *((name, "callbacks", wrap) for name in CALLBACKS for wrap in (False, True)),
    ],
)
def test_mixing_names_the_right_import(side, name, argument, wrap):
    namespace, right, kind = SIDES[side]
    given = getattr(twin if right is main else main, name)()
    with pytest.raises(Exception, match=f"`from {right.__name__} import {name}`"):
        trainer_of(namespace, **{argument: [given] if wrap else given}).fit(kind())


@pytest.mark.cpu_only
def test_a_bad_argument_raises_this_namespaces_exception():
    with pytest.raises(pl.utilities.exceptions.MisconfigurationException, match="checkpoint_format"):
        twin.FSDP2Strategy(checkpoint_format="zip")


@pytest.mark.cpu_only
def test_the_names_are_the_same_and_what_needs_no_lightning_exists_once():
    assert twin.__all__ == main.__all__
    for name in main.__all__:
        ours, theirs = (list(inspect.signature(getattr(package, name)).parameters) for package in (main, twin))
        assert ours == theirs
    for name in ("MasterAdamW", "FreezeConfig", "make_plan", "full_precision"):
        assert getattr(twin, name) is getattr(main, name)
    assert import_module(f"{twin.__name__}.checkpoint").CheckpointError is main.checkpoint.CheckpointError
    assert import_module(f"{twin.__name__}.fsdp.runtime") is import_module("lightning_mixedprec.fsdp.runtime")


@pytest.mark.cpu_only
def test_no_twin_holds_anything_of_the_other_namespace():
    """An import of a form that is not followed would show here."""
    for name in twin.__all__:
        getattr(twin, name)
    import_module(f"{twin.__name__}.cli")
    twins = {name: module for name, module in sys.modules.items() if name.startswith(f"{twin.__name__}.")}
    twins = {name: module for name, module in twins.items() if module.__name__ == name}
    originals = {name.replace(twin.__name__, main.__name__) for name in twins if not hasattr(twins[name], "__path__")}
    assert "lightning_mixedprec.strategy.fsdp2" in originals
    for module in twins.values():
        for name, value in vars(module).items():
            home = value.__name__ if isinstance(value, ModuleType) else str(getattr(value, "__module__", ""))
            assert home.partition(".")[0] != "lightning" and home not in originals, f"{module.__name__}.{name}"


def from_lightning_cli():
    from pytorch_lightning.cli import LightningCLI

    flags = [f"--trainer.{name}={value}" for name, value in {**placement(), **QUIET, "max_epochs": 1}.items()]
    flags += [f"--trainer.strategy={twin.__name__}.FSDP2Strategy", "--trainer.strategy.keep_fp32=model.head"]
    flags += [f"--trainer.callbacks+={twin.__name__}.GradientMonitor", "--trainer.precision=bf16-mixed"]
    made = LightningCLI(OldRegression, args=flags, run=False, save_config_callback=None)
    made.trainer.fit(made.model)
    return made


def test_lightning_cli_builds_it_and_writes_a_path_that_leads_back(monkeypatch):
    pytest.importorskip("jsonargparse")
    monkeypatch.setattr(sys, "argv", ["train"])
    made = from_lightning_cli()
    assert [row.name for row in made.trainer.strategy.plan.rows if row.protected and "head" in row.name]
    assert pkgutil.resolve_name(made.config.trainer.strategy.class_path) is twin.FSDP2Strategy


@pytest.mark.cpu_only
def test_the_commands_follow_the_models_namespace(capsys, tmp_path):
    assert cli.main(["plan", "tests.namespaces.programs:BuiltLate"]) == 0
    printed = capsys.readouterr().out
    assert "late" in printed and "SGD" in printed
    flags = ["--accelerator", DEVICE, "--steps", "3", "--warmup", "2", "--out", str(tmp_path / "page.html")]
    assert cli.main(["compare", "tests.namespaces.programs:OldRegression", *flags]) == 0
    assert (tmp_path / "page.html").exists()


@pytest.mark.cpu_only
def test_a_new_process_unpickles_it_as_a_spawned_rank_does():
    objects = [twin.FSDP2Strategy(precision_plugin=twin.MixedPrecisionPlugin()), twin.GradientMonitor()]
    program = """if True:
        import pickle, sys
        strategy, callback = pickle.load(sys.stdin.buffer)
        import pytorch_lightning as pl
        pl.Trainer(strategy=strategy, callbacks=callback, accelerator="cpu", logger=False)
        assert "lightning_mixedprec.strategy.fsdp2" not in sys.modules
    """
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", program], input=pickle.dumps(objects), cwd=root, check=True, timeout=200)


@pytest.mark.parametrize("side", SIDES)
def test_the_name_for_full_checkpoints_gives_files_that_torch_loads(side, tmp_path):
    namespace, _, kind = SIDES[side]
    trainer = trainer_of(namespace, strategy="mixedprec_fsdp2_full_checkpoints")
    trainer.fit(module := kind())
    trainer.save_checkpoint(tmp_path / "saved.ckpt")
    assert_close([torch.load(tmp_path / "saved.ckpt", map_location="cpu")["state_dict"]], weights(module), 0)
