"""What a save holds, who can read it, and Lightning's ways to ask for one."""

import argparse
import os
import threading
import time

import fsspec
import lightning as L
import pytest
import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from lightning_mixedprec import FreezeParameters, FSDP2Strategy
from lightning_mixedprec.checkpoint import consolidate
from tests.checkpoint.runs import (
    QUIET,
    At,
    Net,
    differences,
    fit,
    is_shard,
    loader,
    make_trainer,
    refusal,
    restored,
    run,
    state_of,
    weights,
)
from tests.device import DEVICE
from tests.ranks import placement, rank

FORMATS = ["sharded", "full"]


def test_torchs_own_tools_read_a_sharded_checkpoint(ranks, tmp_path):
    saved = ranks(2, run, save=tmp_path / "a")[0]
    dcp_to_torch_save(tmp_path / "a", tmp_path / "whole.pt")
    read = torch.load(tmp_path / "whole.pt")
    assert differences(read["state_dict"], weights(saved)) == []
    assert torch.equal(read["optimizer_states"][0]["state"]["head.weight"]["exp_avg"], saved["head.weight/exp_avg"])

    state = {"state_dict": Net(seed=1).state_dict()}
    dcp.load(state, checkpoint_id=tmp_path / "a", no_dist=True)
    assert differences(state["state_dict"], weights(saved)) == []


def test_stock_lightning_resumes_a_full_checkpoint_that_needs_nothing_of_ours(ranks, tmp_path):
    saved = ranks(2, run, strategy={"checkpoint_format": " Full "}, save=tmp_path / "a.ckpt")[0]
    assert torch.serialization.get_unsafe_globals_in_checkpoint(tmp_path / "a.ckpt") == []
    assert differences(Net.load_from_checkpoint(tmp_path / "a.ckpt", seed=1).state_dict(), weights(saved)) == []
    trainer = L.Trainer(max_epochs=1, enable_checkpointing=False, **QUIET, **placement())
    trainer.fit(Net(seed=1), loader(), ckpt_path=tmp_path / "a.ckpt", weights_only=True)
    assert differences(state_of(trainer), saved) == []
    stored = torch.load(tmp_path / "a.ckpt")["state_dict"]
    assert stored["first.weight"].data_ptr() == stored["last.weight"].data_ptr()


def test_load_from_checkpoint_opens_a_sharded_folder(ranks, tmp_path):
    saved = ranks(2, run, save=tmp_path / "a")[0]
    for path in (tmp_path / "a", consolidate(tmp_path / "a", tmp_path / "whole.ckpt")):
        assert differences(Net.load_from_checkpoint(path, seed=1).state_dict(), weights(saved)) == []
    assert Net.load_from_checkpoint(tmp_path / "a", map_location=DEVICE).device.type == DEVICE
    with pytest.raises(OSError):
        Net.load_from_checkpoint(tmp_path)


def test_a_file_from_before_the_zip_format_resumes_and_deepspeeds_folder_is_told_its_converter(tmp_path):
    saved = run(strategy={"checkpoint_format": "full"}, save=tmp_path / "a", limit_train_batches=1)
    torch.save(torch.load(tmp_path / "a"), tmp_path / "old", _use_new_zipfile_serialization=False)
    # From 2.16 torch opens such a file only if it is trusted.
    assert differences(restored(tmp_path / "old", limit_train_batches=1, weights_only=False), saved) == []
    (tmp_path / "zero/checkpoint").mkdir(parents=True)
    (tmp_path / "zero/checkpoint/mp_rank_00_model_states.pt").touch()
    assert "lightning-mixedprec import" in refusal(restored, tmp_path / "zero")


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(("kind", "last"), [("sharded", True), ("sharded", "link"), ("full", "link")])
def test_top_k_best_and_last_work(ranks, tmp_path, kind, last, background):
    class Scored(Net):
        def on_train_epoch_end(self):
            self.log("score", [3.0, 0.0, 2.0, 1.0, 9.0][self.current_epoch])

    def story():
        def options():
            saver = ModelCheckpoint(tmp_path, "{epoch}", monitor="score", save_top_k=2, save_last=last)
            return {"callbacks": [saver], "strategy": {"checkpoint_format": kind, "async_save": background}}

        states, first = [], options()
        first["callbacks"].append(At("on_train_epoch_end", lambda trainer, _: states.append(state_of(trainer))))
        trainer = fit(Scored(), max_epochs=4, limit_train_batches=2, **first)
        names = sorted(os.listdir(tmp_path))
        trainer.test(dataloaders=loader(), ckpt_path="best", verbose=False)
        best = differences(weights(state_of(trainer)), weights(states[1]))
        return names, best, differences(restored("last", Scored(seed=1), max_epochs=5, **options()), states[3])

    assert ranks(2, story)[0] == (["epoch=1.ckpt", "epoch=3.ckpt", "last.ckpt"], [], [])


@pytest.mark.parametrize("kind", FORMATS)
def test_a_weights_only_checkpoint_evaluates(ranks, tmp_path, kind):
    def story():
        saver = ModelCheckpoint(tmp_path, "a", save_weights_only=True)
        saved = run(callbacks=[saver], strategy={"checkpoint_format": kind})
        trainer = make_trainer()
        trainer.validate(Net(seed=1), loader(), ckpt_path=tmp_path / "a.ckpt", verbose=False)
        return differences(weights(state_of(trainer)), weights(saved))

    assert ranks(2, story) == [[], []]
    assert "optimizer_states" not in torch.load(consolidate(tmp_path / "a.ckpt", tmp_path / "whole.ckpt"))


def test_saving_over_a_checkpoint_of_either_format_leaves_only_the_new_one(ranks, tmp_path):
    for seed, (size, kind) in enumerate([(2, "sharded"), (1, "sharded"), (2, "full"), (1, "full"), (1, "sharded")]):
        saved = ranks(size, run, seed=seed, strategy={"checkpoint_format": kind}, save=tmp_path / "a.ckpt")[0]
        assert differences(restored(tmp_path / "a.ckpt"), saved) == []
        assert os.listdir(tmp_path) == ["a.ckpt"]
        assert kind == "full" or len(os.listdir(tmp_path / "a.ckpt")) == size + 1


@pytest.mark.parametrize("kind", FORMATS)
def test_a_folder_of_other_files_is_never_replaced(ranks, tmp_path, kind):
    (tmp_path / "notes.txt").write_text("mine")
    for error in ranks(2, refusal, run, strategy={"checkpoint_format": kind}, save=tmp_path):
        assert "holds other files" in error
    assert os.listdir(tmp_path) == ["notes.txt"]


def test_an_fsspec_url_reaches_its_file_system(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    memory, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}/x.ckpt"
    for seed, kind in enumerate(["sharded", "sharded", "full", "full", "sharded"]):
        trainer = fit(seed=seed, strategy={"checkpoint_format": kind}, save=url)
        assert len(memory.find(tmp_path.name)) == (2 if kind == "sharded" else 1)
        assert differences(restored(url), state_of(trainer)) == []
    trainer.strategy.remove_checkpoint(url)
    assert memory.find(tmp_path.name) == [] and os.listdir(tmp_path) == []


def test_storage_that_the_ranks_do_not_share_is_an_error(ranks):
    for error in ranks(2, refusal, run, save="memory://unshared/x.ckpt"):
        assert "do not all see the same" in error and 'checkpoint_format="full"' in error


class Headless(Net):
    def __init__(self):
        super().__init__()
        self.strict_loading = False
        self.blocks.requires_grad_(False)

    def on_save_checkpoint(self, checkpoint):
        for key in [key for key in checkpoint["state_dict"] if key.startswith("blocks.")]:
            del checkpoint["state_dict"][key]


@pytest.mark.parametrize("kind", FORMATS)
def test_a_hook_may_drop_the_frozen_base(ranks, tmp_path, kind):
    def story():
        saved = run(Headless(), strategy={"checkpoint_format": kind}, save=tmp_path / "a")
        return differences(restored(tmp_path / "a", Headless()), saved), refusal(restored, tmp_path / "a")

    changed, strict_error = ranks(2, story)[0]
    assert changed == [] and "blocks.0.linear.weight" in strict_error
    assert "blocks.0.linear.weight" not in torch.load(consolidate(tmp_path / "a", tmp_path / "b"))["state_dict"]


@pytest.mark.parametrize("kind", FORMATS)
def test_hooks_see_and_edit_the_state(ranks, tmp_path, kind):
    class Editing(Net):
        def on_save_checkpoint(self, checkpoint):
            state = checkpoint["state_dict"]
            state["old.weight"] = state.pop("unused.weight") * 2
            checkpoint["extra"] = {"copies": (state["first.bias"].clone(),), "text": "kept"}

        def on_load_checkpoint(self, checkpoint):
            state = checkpoint["state_dict"]
            self.saw = checkpoint["extra"]["text"], is_shard(state["old.weight"])
            state["unused.weight"] = state.pop("old.weight") * 2
            state["head.weight"] = torch.ones(1, 5)
            state["first.bias"] = checkpoint["extra"]["copies"][0] * 8

    def story():
        saved, module = run(Editing(), strategy={"checkpoint_format": kind}, save=tmp_path / "a"), Editing(seed=1)
        return saved, restored(tmp_path / "a", module), module.saw

    saved, state, saw = ranks(2, story)[0]
    edits = {"unused.weight": saved["unused.weight"] * 4, "first.bias": saved["first.bias"] * 8}
    assert differences(state, {**saved, **edits, "head.weight": torch.ones(1, 5)}) == []
    assert saw == ("kept", kind == "sharded")


@pytest.mark.parametrize("kind", FORMATS)
def test_a_save_that_would_hold_half_a_tensor_is_refused_on_every_rank(ranks, tmp_path, kind):
    class OneRankDrops(Net):
        def on_save_checkpoint(self, checkpoint):
            if rank() == 0:
                del checkpoint["state_dict"]["unused.weight"]

    class Hides(Net):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["hidden"] = argparse.Namespace(weight=checkpoint["state_dict"]["unused.weight"])

    def story(make):
        return refusal(run, make(), strategy={"checkpoint_format": kind}, save=tmp_path / "a")

    assert all("on every rank" in error for error in ranks(2, story, OneRankDrops))
    assert all("inside an object" in error for error in ranks(2, story, Hides))
    assert os.listdir(tmp_path) == []


def test_a_hook_may_reshape_the_model_from_a_single_file_and_is_told_so_from_a_folder(ranks, tmp_path):
    class Growing(Net):
        def on_load_checkpoint(self, checkpoint):
            self.unused = torch.nn.Linear(5, len(checkpoint["state_dict"]["unused.bias"]))

    def story():
        module = Net()
        module.unused = torch.nn.Linear(5, 4)
        saved = run(module, save=tmp_path / "a")
        whole = consolidate(tmp_path / "a", tmp_path / f"whole-{rank()}")
        return differences(restored(whole, Growing()), saved), refusal(restored, tmp_path / "a", Growing())

    for changed, error in ranks(2, story):
        assert changed == [] and "consolidate(path, file)" in error


def test_the_learning_rate_finder_puts_the_weights_back(tmp_path):
    module, trainer = Net(), make_trainer(default_root_dir=tmp_path)
    module.lr = 0.01
    Tuner(trainer).lr_find(module, loader(), num_training=3, update_attr=False)
    assert differences(module.state_dict(), Net().state_dict()) == [] and os.listdir(tmp_path) == []


def test_a_trainable_only_checkpoint_leaves_out_just_what_a_new_run_rebuilds(ranks, tmp_path):
    def options():
        return {"precision": "bf16-mixed", "callbacks": [FreezeParameters(freeze_modules=[{"path": "blocks"}])]}

    def teacher():
        module = Net()
        module.unused.requires_grad_(False)
        return module

    def story():
        first = options()
        first["callbacks"].append(At("on_train_epoch_end", lambda _, module: module.unused.weight.data.mul_(0.5)))
        saved = run(teacher(), strategy={"save_trainable_only": "yes"}, save=tmp_path / "a", **first)
        assert differences(restored(tmp_path / "a", teacher(), **options()), saved) == []
        return saved, refusal(restored, tmp_path / "a", Net(seed=1), **options())

    saved, error = ranks(2, story)[0]
    kept = set(torch.load(consolidate(tmp_path / "a", tmp_path / "b"))["state_dict"])
    assert kept == {key for key in weights(saved) if not key.startswith("blocks.")} - {"unused.bias"}
    assert "differ from those that it was trained with" in error and "blocks.0.linear.weight" in error
    on_one_rank = restored(tmp_path / "a", teacher(), **options())
    assert all(key.startswith("blocks.") for key in differences(on_one_rank, saved))


@pytest.mark.parametrize("kind", FORMATS)
def test_a_background_save_holds_the_state_at_its_call_while_training_goes_on(ranks, tmp_path, kind):
    def story():
        release, seen, fsync = threading.Event(), {}, os.fsync

        def save(trainer, module):
            seen["state"] = state_of(trainer)
            trainer.save_checkpoint(tmp_path / "a")
            trainer.save_checkpoint(tmp_path / "b")

        def finish(trainer, module):
            seen["early"] = os.path.exists(tmp_path / "a")
            trainer.strategy.barrier()
            release.set()

        # A disk that stalls until training is over.
        os.fsync = lambda descriptor: release.wait(20) and fsync(descriptor)
        try:
            callbacks = [At("on_train_batch_end", save, 2), At("on_train_epoch_end", finish)]
            fit(callbacks=callbacks, strategy={"checkpoint_format": kind, "async_save": True})
        finally:
            os.fsync = fsync
        return seen["early"], [differences(restored(tmp_path / name), seen["state"]) for name in "ab"]

    assert ranks(2, story) == [(False, [[], []])] * 2


def test_a_fixed_file_name_is_still_numbered_with_background_saves(tmp_path):
    saver = ModelCheckpoint(tmp_path, "a", monitor="step", save_top_k=-1, every_n_train_steps=2)
    fit(callbacks=[saver], strategy={"async_save": True})
    assert sorted(os.listdir(tmp_path)) == ["a-v1.ckpt", "a-v2.ckpt", "a.ckpt"]


def test_a_name_that_repeats_within_an_epoch_keeps_the_top_k_with_background_saves(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: time.sleep(0.05))
    saver = ModelCheckpoint(tmp_path, "{epoch}", monitor="step", mode="max", save_top_k=2, every_n_train_steps=3)
    fit(callbacks=[saver], strategy={"async_save": True})
    assert sorted(os.listdir(tmp_path)) == ["epoch=0-v1.ckpt", "epoch=0.ckpt"]


def test_a_checkpoint_io_plugin_is_used_or_refused(ranks, tmp_path):
    class Renaming(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            super().save_checkpoint(checkpoint, f"{path}.mine")

        def load_checkpoint(self, path, **options):
            return super().load_checkpoint(f"{path}.mine", **options)

    def story():
        options = {"strategy": {"checkpoint_format": "full"}, "plugins": [Renaming()]}
        saved = run(save=tmp_path / "a", **options)
        return differences(restored(tmp_path / "a", **options), saved)

    assert ranks(2, story) == [[], []] and os.listdir(tmp_path) == ["a.mine"]
    assert 'checkpoint_format="full"' in refusal(fit, plugins=[Renaming()])
    assert "storage_options" in refusal(fit().save_checkpoint, tmp_path / "b", storage_options={})


def test_an_unknown_format_is_refused():
    with pytest.raises(MisconfigurationException, match="sharded, full"):
        FSDP2Strategy(checkpoint_format="zip")


def test_a_module_saves_before_it_was_ever_set_up(tmp_path):
    trainer, module = make_trainer(), Net()
    trainer.strategy.connect(module)
    trainer.save_checkpoint(tmp_path / "a")
    assert differences(torch.load(consolidate(tmp_path / "a", tmp_path / "b"))["state_dict"], module.state_dict()) == []
