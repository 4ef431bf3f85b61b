"""Signals at any moment, to any of the ranks, against the run that got none."""

import os
import random
import signal
import sys

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException

from tests.checkpoint.runs import At, Net, differences, fit, loader, make_trainer, restored, run, state_of
from tests.ranks import rank, world

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
TRIALS = 100 if "EXHAUSTIVE" in os.environ else 4
OPTIONS = {"validate": True, "max_epochs": 2, "limit_train_batches": 3, "limit_val_batches": 1}
SETUPS = [
    {"accumulate_grad_batches": 2, "val_check_interval": 1},
    {"precision": "16-mixed", "strategy": {"async_save": True, "checkpoint_format": "full"}},
]


def enter_job(folder):
    """This rank's SLURM variables, and an `scontrol` that notes its arguments and the checkpoints that exist."""
    if rank() == 0:
        (folder / "bin").mkdir(parents=True, exist_ok=True)
        (folder / "bin/scontrol").write_text(f'#!/bin/sh\necho "$@" $(ls "{folder}" | grep hpc) >> "{folder}/calls"\n')
        (folder / "bin/scontrol").chmod(0o755)
    nodes = world() if os.environ.get("NCCL_HOSTID") else 1
    place = {"PROCID": rank(), "LOCALID": os.environ.get("LOCAL_RANK", 0), "NODEID": os.environ.get("NODE_RANK", 0)}
    job = {"JOB_ID": 7, "JOB_NAME": "job", "NTASKS": world(), "NTASKS_PER_NODE": world() // nodes, "NNODES": nodes}
    os.environ.update({f"SLURM_{name}": str(value) for name, value in {**place, **job}.items()})
    os.environ["PATH"] = f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
    return {"default_root_dir": folder, "plugins": [SLURMEnvironment()]}


def calls(folder):
    return (folder / "calls").read_text().splitlines() if (folder / "calls").exists() else []


class Interrupter:
    """Counts the Python calls of training and validation, and sends this process a signal at one of them."""

    def __init__(self, moment=None, number=None):
        self.moment, self.number, self.calls = moment, number, 0
        start = At("on_train_epoch_start", lambda *_: sys.settrace(self.trace), 1)
        self.callbacks = [start, At("on_train_epoch_end", lambda *_: self.send(), OPTIONS["max_epochs"])]

    def trace(self, frame, event, argument):
        self.calls += 1
        if self.calls == self.moment:
            self.send()

    def send(self):
        sys.settrace(None)
        if self.number is not None:
            number, self.number = self.number, None
            signal.raise_signal(number)


def trials(folder, setup, seeds):
    """For each trial, what went wrong."""
    counter = Interrupter()
    unbroken = run(callbacks=counter.callbacks, **OPTIONS, **setup)
    environment, faults = dict(os.environ), []
    for seed in seeds:
        dice, here = random.Random(seed), folder / str(seed)
        number = signal.SIGTERM if seed % 4 >= 2 else signal.SIGUSR1
        chosen = dice.sample(range(world()), dice.randint(1, world()))
        moment = 1 + int([dice.random() for _ in range(world())][rank()] * counter.calls)
        interrupter = Interrupter(moment, number if rank() in chosen else None)
        saves = []
        callbacks = [*interrupter.callbacks, At("on_save_checkpoint", lambda *_, saves=saves: saves.append(1))]
        if number == signal.SIGUSR1:
            went_on = run(callbacks=callbacks, **enter_job(here), **OPTIONS, **setup)
            found = differences(went_on, unbroken)
            found += [] if calls(here) == ["requeue 7 hpc_ckpt_1.ckpt"] else [f"scontrol: {calls(here)}"]
            resumed = fit(Net(seed=1), seed=5, **enter_job(here), **OPTIONS, **setup)
        else:
            with pytest.raises(SIGTERMException):
                fit(callbacks=[ModelCheckpoint(here, save_top_k=0), *callbacks], **OPTIONS, **setup)
            sys.settrace(None)  # another rank may have ended the run before this one's moment
            found, saver = [], ModelCheckpoint(here, save_top_k=0)
            resumed = fit(callbacks=[saver], ckpt_path="last", **OPTIONS, **setup)
        found += differences(state_of(resumed), unbroken) + ([] if saves == [1] else [f"{len(saves)} saves"])
        faults.append(found and (seed, found))
        os.environ.clear()
        os.environ.update(environment)
    return faults


@pytest.mark.parametrize("setup", range(len(SETUPS)))
@pytest.mark.parametrize("first", range(0, TRIALS, 20))
@pytest.mark.core
def test_a_signal_at_a_random_moment_leads_to_one_save_that_resumes_exactly(ranks, tmp_path, first, setup):
    seeds = range(first + setup, min(first + 20, TRIALS), len(SETUPS))
    assert ranks(2, trials, tmp_path, SETUPS[setup], seeds) == [[[]] * len(seeds)] * 2


def test_one_device_waits_for_the_end_of_the_batch_too(tmp_path):
    assert trials(tmp_path, SETUPS[0], [0, 2]) == [[], []]


def test_a_sigterm_to_one_rank_in_validation_leaves_the_save_to_save_on_exception(ranks, tmp_path):
    def story():
        send = At("on_validation_batch_start", lambda *_: rank() == 1 and signal.raise_signal(signal.SIGTERM), 1)
        saver = ModelCheckpoint(tmp_path, "{step}", save_on_exception=True, every_n_epochs=0)
        with pytest.raises(SIGTERMException):
            fit(callbacks=[send, saver], num_sanity_val_steps=0, val_check_interval=2, **OPTIONS)
        return os.listdir(tmp_path)

    assert ranks(2, story) == [["step=2.ckpt"]] * 2


def test_an_evaluation_finishes_and_then_requeues(ranks, tmp_path):
    def story():
        send = At("on_validation_batch_start", lambda *_: rank() == 1 and signal.raise_signal(signal.SIGUSR1), 1)
        return make_trainer(callbacks=[send], **enter_job(tmp_path)).validate(Net(), loader(), verbose=False)

    first, second = ranks(2, story)
    assert first == second and calls(tmp_path) == ["requeue 7 hpc_ckpt_1.ckpt"]


def test_what_a_killed_requeue_save_leaves_does_not_confuse_the_next_start(tmp_path):
    saved = run(save=tmp_path / "hpc_ckpt_1.ckpt", limit_train_batches=1)
    (tmp_path / ".hpc_ckpt_2.ckpt.5f0c1e9ab3d2.partial").mkdir()
    (tmp_path / "hpc_ckpt_3.ckpt").mkdir()
    assert differences(restored(None, limit_train_batches=1, **enter_job(tmp_path)), saved) == []


def test_last_finds_the_requeue_save_of_its_own_run_only(ranks, tmp_path):
    def options(name, *callbacks):
        saver = ModelCheckpoint(tmp_path / name, save_last=True)
        return {"callbacks": [saver, *callbacks], "limit_train_batches": 2, "max_epochs": 2, **enter_job(tmp_path)}

    def story():
        send = At("on_train_batch_start", lambda *_: signal.raise_signal(signal.SIGUSR1), 3)
        end_job = At("on_train_batch_start", lambda *_: sys.exit(), 4)
        with pytest.raises(SystemExit):
            fit(**options("ours", send, end_job))
        return [restored("last", **options(name))["/step"].item() for name in ("ours", "another")]

    assert ranks(2, story) == [[3, 0]] * 2
