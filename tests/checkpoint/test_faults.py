"""Kills, full disks and damaged files."""

import contextlib
import functools
import itertools
import os
import pickle
import random
import resource
import shutil
import zlib

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_mixedprec.checkpoint import CheckpointError, consolidate
from tests.checkpoint.crashes import at_change, before_each_change, die, fill_disk, kill_a_rank
from tests.checkpoint.runs import At, Net, differences, fit, flip, refusal, restored, run, state_of, weights
from tests.ranks import rank

FORMATS = ["sharded", "full"]
SHORT = {"limit_train_batches": 1}


def last_in(folder):
    """The state that `ckpt_path="last"` resumes with."""
    return restored("last", callbacks=[ModelCheckpoint(folder, save_top_k=0)], max_epochs=9, max_steps=9, **SHORT)


def which(state, **candidates):
    return next((name for name, candidate in candidates.items() if not differences(state, candidate)), "a mix")


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.cpu_only  # it starts new ranks for each stage
@pytest.mark.long
def test_a_rank_killed_at_any_stage_of_a_save_leaves_the_old_checkpoint_or_the_new(ranks, tmp_path, victim):
    old = ranks(2, run, seed=1, save=tmp_path / "old", **SHORT)[0]
    new = ranks(2, run, **SHORT)[0]

    def save(path, stage):
        trainer = fit(**SHORT)
        with at_change(stage if rank() == victim else -1, die):
            trainer.save_checkpoint(path)

    outcomes = []
    for stage in itertools.count():
        path = shutil.copytree(tmp_path / "old", tmp_path / str(stage) / "last.ckpt")
        if not kill_a_rank(save, path, stage):
            break
        outcomes.append(which(last_in(path.parent), old=old, new=new))
        fit(save=path, **SHORT)
        assert os.listdir(path.parent) == ["last.ckpt"] and len(os.listdir(path)) == 2
    # Only rank 0 has anything to do once the files are written.
    assert [name for name, _ in itertools.groupby(outcomes)] == [["old", "new"], ["old"]][victim]


def photographs(folder):
    """Copies `folder` before each change, which is what a kill at that moment would leave."""
    copies, busy = [], []

    def copy():
        if not busy:
            busy.append(True)
            copies.append(shutil.copytree(folder, f"{folder}-{len(copies)}", symlinks=True))
            busy.clear()

    return copies, before_each_change(copy)


@pytest.mark.parametrize(("before", "after"), [*itertools.product([None, *FORMATS], FORMATS)])
def test_no_moment_of_a_first_save_or_a_change_of_format_shows_an_unfinished_checkpoint(tmp_path, before, after):
    folder = tmp_path / "run"
    folder.mkdir()
    path = folder / "last.ckpt"
    old = run(seed=1, strategy={"checkpoint_format": before}, save=path, **SHORT) if before else last_in(folder)
    trainer = fit(strategy={"checkpoint_format": after}, **SHORT)
    copies, watching = photographs(folder)
    with watching:
        trainer.save_checkpoint(path)
    outcomes = [which(last_in(copy), old=old, new=state_of(trainer)) for copy in copies]
    assert [name for name, _ in itertools.groupby(outcomes)] == ["old", "new"]


@pytest.mark.parametrize("background", [False, True])
def test_a_link_to_the_last_checkpoint_never_leads_nowhere(tmp_path, background):
    folder, steps = tmp_path / "run", []

    def look():
        # Lightning's own replacement of the link, between two system calls, is beyond our reach.
        if os.path.islink(folder / "last.ckpt"):
            steps.append([path.resolve().name for path in folder.glob("last*.ckpt") if path.exists()])

    with contextlib.ExitStack() as stack:

        def watch(trainer, module):
            trainer.strategy.wait_for_checkpoint()
            stack.enter_context(before_each_change(look))

        saver = ModelCheckpoint(folder, "{step}", save_last="link", every_n_train_steps=1)
        fit(callbacks=[saver, At("on_train_batch_start", watch, 2)], strategy={"async_save": background})
    assert len(steps) > 20 and all(steps)
    assert sorted(os.listdir(folder)) == ["last.ckpt", "step=6.ckpt"]


@pytest.mark.parametrize("kind", FORMATS)
def test_a_disk_that_fills_at_any_stage_is_an_error_on_every_rank_and_loses_nothing(ranks, tmp_path, kind):
    path = tmp_path / "last.ckpt"

    def story():
        trainers = [fit(seed=seed, strategy={"checkpoint_format": kind}, **SHORT) for seed in (1, 2)]
        old, new = (weights(state_of(trainer)) for trainer in trainers)
        outcomes = []
        for victim, stage in [*itertools.product([0], range(16)), *itertools.product([1], range(3))]:
            trainers[0].save_checkpoint(path)
            error = None
            try:
                with at_change(stage if rank() == victim else -1, fill_disk):
                    trainers[1].save_checkpoint(path)
            except CheckpointError as raised:
                error = "No space left on device" in str(raised)
            read = torch.load(consolidate(path, tmp_path / f"read-{rank()}"))["state_dict"]
            outcomes.append((error, which(read, old=old, new=new)))
            trainers[0].strategy.barrier()
        return outcomes

    first, second = ranks(2, story)
    assert first == second and set(first) == {(True, "old"), (True, "new"), (None, "new")}


@contextlib.contextmanager
def file_size_limit(limit):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("kind", FORMATS)
def test_a_write_that_the_kernel_cuts_short_stops_the_run_and_keeps_the_last_good_save(
    ranks, tmp_path, kind, background
):
    def story():
        with contextlib.ExitStack() as stack:

            def limit(trainer, module):
                trainer.strategy.wait_for_checkpoint()
                stack.enter_context(file_size_limit(10_000))

            callbacks = [ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2), At("on_train_batch_end", limit, 3)]
            return refusal(fit, callbacks=callbacks, strategy={"checkpoint_format": kind, "async_save": background})

    assert all("step=4.ckpt failed" in error and "File too large" in error for error in ranks(2, story))
    assert os.listdir(tmp_path) == ["step=2.ckpt"]
    assert restored(tmp_path / "step=2.ckpt")["/step"] == 2


def files_of(path):
    return sorted(path.iterdir()) if path.is_dir() else [path]


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.cpu_only
def test_every_flipped_bit_is_found(ranks, tmp_path, kind):
    ranks(2, run, strategy={"checkpoint_format": kind}, save=tmp_path / "a")
    dice = random.Random(0)
    for file in files_of(tmp_path / "a"):
        size = file.stat().st_size
        for position in [*dice.sample(range(size), 40), 0, *range(size - 60, size)]:
            bit = dice.randrange(8)
            flip(file, position, bit)
            with pytest.raises(CheckpointError, match=str(file)):
                consolidate(tmp_path / "a", tmp_path / "b")
            flip(file, position, bit)
    consolidate(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize("kind", FORMATS)
def test_a_damaged_file_is_named_on_every_rank_before_any_weight_changes(ranks, tmp_path, kind):
    ranks(2, run, strategy={"checkpoint_format": kind}, save=tmp_path / "a")

    def resume():
        module = Net(seed=5)
        error = refusal(fit, module, ckpt_path=tmp_path / "a", max_epochs=2)
        return error, differences(weights(state_of(module.trainer)), Net(seed=5).state_dict())

    for file in files_of(tmp_path / "a"):
        good = file.read_bytes()
        for damage in (
            os.remove,
            functools.partial(os.truncate, length=500),
            lambda f: flip(f, f.stat().st_size - 900),
        ):
            damage(file)
            for error, changed in ranks(2, resume):
                assert error.startswith("Checkpoint") and str(file) in error and changed == []
            file.write_bytes(good)


def test_a_rank_that_reads_part_of_a_chunk_checks_all_of_it(ranks, tmp_path):
    saved = run(save=tmp_path / "a")
    (file,) = (tmp_path / "a").glob("*.distcp")
    flip(file, file.read_bytes().index(saved["unused.weight"].numpy().tobytes()))
    assert all(str(file) in error for error in ranks(2, refusal, restored, tmp_path / "a"))


def test_a_flipped_bit_in_a_large_tensor_is_found(tmp_path):
    module = Net()
    module.register_buffer("large", torch.zeros(1 << 20))
    fit(module, save=tmp_path / "a", **SHORT)
    (file,) = (tmp_path / "a").glob("*.distcp")
    assert not torch.load(consolidate(tmp_path / "a", tmp_path / "b"))["state_dict"]["large"].any()
    flip(file, file.stat().st_size // 2)
    with pytest.raises(CheckpointError, match=file.name):
        consolidate(tmp_path / "a", tmp_path / "b")


def test_a_flipped_weight_in_a_stock_file_is_found(tmp_path):
    torch.save({"state_dict": {"weight": torch.full((100,), 3.0)}}, tmp_path / "a")
    flip(tmp_path / "a", (tmp_path / "a").read_bytes().index(torch.full((100,), 3.0).numpy().tobytes()))
    with pytest.raises(CheckpointError, match="does not match its checksum"):
        consolidate(tmp_path / "a", tmp_path / "b")


def test_a_newer_format_is_refused(tmp_path):
    fit(save=tmp_path / "a")
    data = (tmp_path / "a/.metadata").read_bytes().replace(b'mixedprec_format":1', b'mixedprec_format":2')
    (tmp_path / "a/.metadata").write_bytes(data[:-9] + b"%08x\n" % zlib.crc32(data[:-43]))
    torch.save({"state_dict": {}, "lightning_mixedprec": {"format": 2}}, tmp_path / "b")
    for name in "ab":
        assert "has checkpoint format 2" in (error := refusal(restored, tmp_path / name)) and "Upgrade" in error


class Marker:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.makedirs, (self.path, 0o777, True)


@pytest.mark.parametrize("kind", FORMATS)
def test_weights_only_is_honoured(ranks, tmp_path, kind):
    class Odd(Net):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["odd"] = Marker(tmp_path / "ran")

    ranks(2, lambda: run(Odd(), strategy={"checkpoint_format": kind}, save=tmp_path / "a"))
    for weights_only in (True, None):
        errors = ranks(2, refusal, restored, tmp_path / "a", weights_only=weights_only)
        assert all("weights_only=False" in error for error in errors)
    assert not (tmp_path / "ran").exists()
    ranks(2, restored, tmp_path / "a", weights_only=False)
    assert (tmp_path / "ran").exists()


def test_a_foreign_metadata_pickle_runs_no_code(tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Marker(tmp_path / "ran")))
    assert "cannot be read safely" in refusal(restored, tmp_path)
    assert not (tmp_path / "ran").exists()
