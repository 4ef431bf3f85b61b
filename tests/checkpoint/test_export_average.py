"""`export` writes the average or the trained weights, against a plain loop with torch's own average."""

from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from safetensors.torch import load_file
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn

from lightning_mixedprec import MasterAdamW, export
from lightning_mixedprec.checkpoint import CheckpointError
from lightning_mixedprec.cli import main
from tests.training import Task, batches, loader, make_trainer, plain_loop, weights


def run(folder, module=Task, precision="32-true", strategy=None, **averaging):
    saver = ModelCheckpoint(folder, "during", every_n_train_steps=3)
    callbacks = [EMAWeightAveraging(decay=0.5, **averaging), saver]
    trainer = make_trainer(precision, strategy, callbacks=callbacks, enable_checkpointing=True)
    trainer.fit(module(), loader(batches(3)))
    trainer.save_checkpoint(folder / "after.ckpt")


def exported(folder, *flags):
    assert main(["export", str(folder / "during.ckpt"), str(folder / "out"), "--overwrite", "--quiet", *flags]) == 0
    return load_file(next((folder / "out").glob("*.safetensors")))


def oracle(module, size):
    average = AveragedModel(model := module(), avg_fn=get_ema_avg_fn(0.5))
    for steps in (1, 2, 3):
        model.load_state_dict(plain_loop(module, batches(3)[:steps], size=size))
        average.update_parameters(model)
    return weights(average.module), weights(model)


@pytest.mark.parametrize(("size", "kind"), [(1, "full"), (2, "sharded")])
def test_either_is_written_when_asked(ranks, tmp_path, size, kind):
    ranks(size, run, tmp_path, strategy={"checkpoint_format": kind})
    average, trained = oracle(Task, size)
    for flags, expected in (([], average), (["--average"], average), (["--no-average"], trained)):
        torch.testing.assert_close(exported(tmp_path, *flags), expected)
    with pytest.raises(CheckpointError, match="when fit ends"):
        export(tmp_path / "after.ckpt", tmp_path / "late", average=False)


def test_diffusers_opens_the_average(tmp_path):
    from tests.checkpoint.test_export_diffusers import Diffusion, diffusers

    run(tmp_path, Diffusion)
    opened = diffusers.PriorTransformer.from_pretrained(export(tmp_path / "during.ckpt", tmp_path / "o", average=True))
    average, _ = oracle(Diffusion, 1)
    torch.testing.assert_close(weights(opened), {name: average[f"model.{name}"] for name in opened.state_dict()})


def test_only_the_trained_weights_take_their_masters(tmp_path):
    run(tmp_path, partial(Task, optimizer=MasterAdamW), "bf16-true")
    trained = exported(tmp_path, "--no-average", "--dtype=fp32")["model.stem.weight"]
    assert not torch.equal(trained, trained.bfloat16().float())
    assert torch.equal(exported(tmp_path, "--dtype=fp32")["model.stem.weight"], exported(tmp_path)["model.stem.weight"])


def test_an_average_that_has_not_begun_or_is_not_there_is_never_written(tmp_path):
    run(tmp_path, update_starting_at_step=10)
    torch.testing.assert_close(exported(tmp_path), plain_loop(Task, batches(3)))
    with pytest.raises(CheckpointError, match="had not begun"):
        export(tmp_path / "during.ckpt", tmp_path / "early", average=True)
    (trainer := make_trainer()).fit(Task(), loader(batches(1)))
    trainer.save_checkpoint(tmp_path / "plain")
    with pytest.raises(CheckpointError, match="has no average"):
        export(tmp_path / "plain", tmp_path / "none", average=True)
