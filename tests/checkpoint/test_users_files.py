"""Nothing of the user's is deleted, left out or mixed up."""

import os

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_mixedprec import consolidate
from lightning_mixedprec.checkpoint import CheckpointError
from lightning_mixedprec.checkpoint.exporting.reader import opened
from lightning_mixedprec.cli import main
from tests.checkpoint.runs import At, Net, differences, fit, flip, refusal, restored, run, state_of, told, weights
from tests.ranks import rank

SHORT = {"limit_train_batches": 1}
TRAINABLE = {"strategy": {"save_trainable_only": True}, **SHORT}


def test_files_beside_a_checkpoints_own_outlive_every_save_and_removal(tmp_path):
    trainer, path = fit(save=tmp_path / "a", **SHORT), tmp_path / "a"
    (path / "eval").mkdir()
    for name in ("meta.pt", "eval/results.csv"):
        (path / name).write_text("mine")
    with pytest.raises(CheckpointError, match="holds other files"):
        consolidate(path, path)
    trainer.save_checkpoint(path)
    assert len(os.listdir(path)) == 4
    trainer.strategy.remove_checkpoint(path)
    assert sorted(os.listdir(path)) == ["eval", "meta.pt"] and (path / "eval/results.csv").exists()
    (path / ".metadata").mkdir()
    assert "holds other files" in refusal(trainer.save_checkpoint, path)


@pytest.mark.parametrize("name", ["a::b.ckpt", "n" * 250 + ".ckpt"], ids=["colons", "long"])
def test_an_odd_name_is_only_a_name(tmp_path, name):
    for kind in ("sharded", "full"):
        saved = run(strategy={"checkpoint_format": kind}, save=tmp_path / name, **SHORT)
    assert os.listdir(tmp_path) == [name] and differences(restored(tmp_path / name, **SHORT), saved) == []


@pytest.mark.parametrize("background", [False, True])
def test_the_link_leads_to_a_whole_checkpoint_in_a_subfolder_after_every_change(tmp_path, monkeypatch, background):
    replace, found = os.replace, []

    def watched(source, target):
        replace(source, target)
        if found or (tmp_path / "last.ckpt").is_symlink():
            found.append((tmp_path / "last.ckpt/.metadata").is_file())

    monkeypatch.setattr(os, "replace", watched)
    saver = ModelCheckpoint(tmp_path, "{step}-{val/loss:.0f}", save_last="link", every_n_train_steps=1)
    fit(callbacks=[saver], strategy={"async_save": background}, limit_train_batches=3)
    assert len(found) > 6 and all(found) and "step=3" in os.readlink(tmp_path / "last.ckpt")


def test_each_rank_checks_its_own_copy_of_a_single_file(ranks, tmp_path):
    for number in (0, 1):
        run(seed=number, strategy={"checkpoint_format": "full"}, save=tmp_path / str(number) / "a.ckpt", **SHORT)

    def resume():
        before = os.getcwd()
        os.chdir(tmp_path / str(rank()))
        try:
            return refusal(restored, "a.ckpt")
        finally:
            os.chdir(before)

    assert all("Rank 1 found another checkpoint" in error for error in ranks(2, resume))
    flip(tmp_path / "1/a.ckpt", 2000)
    assert all("is corrupt" in error and "rank 1" in error for error in ranks(2, resume))


def test_a_checkpoint_that_is_replaced_while_it_is_read_stays_readable(tmp_path):
    saved = run(save=tmp_path / "a", **SHORT)
    with opened(tmp_path / "a", True) as source:
        fit(seed=1, save=tmp_path / "a", **SHORT)
        assert torch.equal(source.reader.whole(source.weights()["head.weight"]), saved["head.weight"].cpu())


def test_a_resume_names_the_checkpoints_that_top_k_has_lost_track_of(tmp_path):
    def savers():
        return [ModelCheckpoint(tmp_path, "{step}", save_last=True)]

    fit(callbacks=savers(), save=tmp_path / "step=2.ckpt", **SHORT)
    assert "does not know: step=2.ckpt" in told(fit, callbacks=savers(), ckpt_path="last", **SHORT)[1]


def test_inspect_spells_out_control_characters(tmp_path, capsys):
    module = Net()
    module.register_buffer("\x1b[2J", torch.zeros(1))
    fit(module, save=tmp_path / "a", **SHORT)
    assert main(["inspect", str(tmp_path / "a"), "--tensors"]) == 0
    assert "\\x1b[2J" in (text := capsys.readouterr().out) and "\x1b" not in text


def with_frozen_base():
    module = Net()
    module.blocks.requires_grad_(False)
    return module


def test_a_weight_that_an_earlier_trainer_trained_is_kept(pool, tmp_path):
    def story():
        module = with_frozen_base()
        fit(module, **SHORT)
        module.head.requires_grad_(False)
        saved = run(module, save=tmp_path / "a", **TRAINABLE)
        fresh = with_frozen_base()
        fresh.head.requires_grad_(False)
        return differences(weights(restored(tmp_path / "a", fresh, **SHORT)), weights(saved))

    assert not any(pool.run(story))
    kept = torch.load(consolidate(tmp_path / "a", tmp_path / "b"))["state_dict"]
    assert "head.weight" in kept and "blocks.0.linear.weight" not in kept


def test_a_base_that_loads_in_a_late_hook_resumes_and_one_with_its_rows_reversed_does_not(tmp_path):
    def load(reverse=False):
        base = torch.arange(25.0).view(5, 5).div(100)
        base = base.flip(0) if reverse else base
        return [At("on_train_start", lambda _, module: module.blocks[0].linear.weight.data.copy_(base))]

    saved = run(with_frozen_base(), callbacks=load(), save=tmp_path / "a", **TRAINABLE)
    resumed = fit(with_frozen_base(), callbacks=load(), ckpt_path=tmp_path / "a", max_epochs=2, **TRAINABLE)
    unbroken = run(with_frozen_base(), callbacks=load(), max_epochs=2, **TRAINABLE)
    assert differences(state_of(resumed), unbroken) == [] != differences(saved, unbroken)
    for epochs in (1, 2):
        error = refusal(fit, with_frozen_base(), callbacks=load(True), ckpt_path=tmp_path / "a", max_epochs=epochs)
        assert "differ from those that it was trained with (blocks.0.linear.weight)" in error


def test_an_error_in_one_ranks_save_hook_is_named_on_the_other(ranks, tmp_path):
    def fail(trainer, module):
        if rank() == 1:
            raise KeyError("no such metric")

    callbacks = [ModelCheckpoint(tmp_path), At("on_save_checkpoint", fail)]
    assert all("no such metric" in error for error in ranks.errors(2, fit, callbacks=callbacks, **SHORT))
