"""Stopping a save at its n-th change to the file system, by a kill or by a full disk.

Run as a module, this kills a rank at random moments of a run that saves at every step:

    python -m tests.checkpoint.crashes 200
"""

import contextlib
import errno
import io
import itertools
import logging
import os
import random
import signal
import sys
import tempfile
import threading
import warnings
from pathlib import Path

import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.checkpoint.runs import At, Net, differences, fit, restored, state_of
from tests.ranks import DIED, Pool, RankError, rank

_CHANGES = [(os, name) for name in ("mkdir", "fsync", "replace", "remove", "unlink", "rmdir", "symlink")]


@contextlib.contextmanager
def before_each_change(action):
    """Call `action` before each change that this process makes to a file system, and before some of its writes."""

    def patched(function, period):
        calls = itertools.count()

        def call(*args, **kwargs):
            in_memory = any(isinstance(argument, io.BytesIO) for argument in args)
            if not in_memory and next(calls) % period == 0:
                action()
            return function(*args, **kwargs)

        return call

    targets = {**dict.fromkeys(_CHANGES, 1), (torch, "save"): 25}
    originals = {target: getattr(*target) for target in targets}
    for target, period in targets.items():
        setattr(*target, patched(originals[target], period))
    try:
        yield
    finally:
        for target, function in originals.items():
            setattr(*target, function)


def at_change(number, action):
    calls = itertools.count()
    return before_each_change(lambda: next(calls) == number and action())


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def fill_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def kill_a_rank(function, *args):
    """Run `function` on two new ranks until one dies, as a launcher then ends the other. Says whether one did."""
    pool = Pool(2)
    try:
        pool.run(function, *args)
    except RankError as error:
        assert DIED in error.errors.values(), error
        return True
    finally:
        pool.close()
    return False


def _train_until_killed(folder, settings, victim, delay):
    strategy, last = settings
    saver = ModelCheckpoint(folder, save_last=last, every_n_train_steps=1, enable_version_counter=False)

    def arm(trainer, module):
        if rank() == victim:
            threading.Timer(delay, die).start()

    def note(trainer, module):
        if rank() == 0:
            os.truncate(folder / "step", trainer.global_step)

    callbacks = [saver, At("on_train_batch_start", arm, 3), At("on_train_batch_start", note)]
    fit(Net(), callbacks=callbacks, strategy=strategy, max_epochs=-1)


def _states_by_step(steps):
    states = {}
    keep = At("on_train_batch_end", lambda trainer, _: states.update({trainer.global_step: state_of(trainer)}))
    fit(Net(), callbacks=[keep], max_epochs=-1, max_steps=steps)
    return states


def main(kills, seed=0):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    oracle = Pool(2)
    expected = oracle.run(_states_by_step, 40)[0]
    oracle.close()
    strategies = [{"checkpoint_format": kind, "async_save": flag} for kind in ("sharded", "full") for flag in (0, 1)]
    dice, lost, unfinished = random.Random(seed), 0, 0
    for number, settings in zip(range(kills), itertools.cycle(itertools.product(strategies, (True, "link")))):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "step").touch()
            assert kill_a_rank(_train_until_killed, folder, settings, dice.randrange(2), dice.uniform(0, 0.15))
            unfinished += any(folder.glob(".*.partial"))
            reached = (folder / "step").stat().st_size
            saver = ModelCheckpoint(folder, save_top_k=0)
            state = restored("last", callbacks=[saver], max_epochs=-1, max_steps=reached + 2)
            step = int(state["/step"])
            # A background save may be one step behind.
            if step < max(1, reached - 1) or differences(state, expected[step]):
                lost += 1
                print(f"kill {number} with {settings}: trained to step {reached}, resumed at {step}")
        if (number + 1) % 20 == 0 or number + 1 == kills:
            print(f"{number + 1} kills, {unfinished} left a save unfinished, {lost} lost a checkpoint", flush=True)
    return lost > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
