"""Ranks that start different collectives are told so promptly, and a slow one is waited for."""

import contextlib
import io
import os
import re
import threading
import time
from collections import defaultdict
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from lightning_mixedprec.compat.process_groups import device_to_bind, new_host_group
from lightning_mixedprec.distributed import collective_check as collective_check
from lightning_mixedprec.distributed import watchdog
from lightning_mixedprec.distributed.abort import is_lost_contact
from lightning_mixedprec.distributed.collective_log import CollectiveLog, LogTail
from lightning_mixedprec.strategy import connection
from tests.device import CUDA
from tests.ranks import RankError, rank
from tests.training import Net, Task, assert_close, batches, fit, loader, make_trainer, plain_loop, weights

STEP = 3  # past those that every backend polls
PROMPTLY = 30  # seconds; the pool's collectives time out later


@contextlib.contextmanager
def impatient(polled=True):
    """Without polls, gloo is watched as NCCL is."""
    with pytest.MonkeyPatch.context() as patch:
        for name, seconds in {"_STALL": 0.2, "_TICK": 0.05, "_GRACE": 1}.items():
            patch.setattr(watchdog, name, seconds)
        if not polled:
            patch.setattr(collective_check, "_POLLED_BACKENDS", ())
        yield


class Straying(Task):
    """At one step, each rank runs the blocks in its entry of `paths`, and rank 0 first calls `act`."""

    def __init__(self, paths=None, act=None):
        super().__init__(lambda: Net(depth=3))
        self.paths, self.act = paths, act

    def on_train_batch_start(self, batch, index):
        if index == STEP:
            self.before = self.shards()
        return self.act(self) if index == STEP and self.act and rank() == 0 else None

    def loss(self, x, y, index):
        x = self.model.stem(x)
        for depth in self.paths[rank()] if self.paths and index == STEP else range(3):
            x = self.model.layers[depth](x)
        return F.mse_loss(self.model.head(x), y)

    def shards(self):
        return [parameter.to_local().detach().cpu().clone() for parameter in self.parameters()]


def messages(ranks, polled, **fault):
    def run():
        module, started = Straying(**fault), time.monotonic()
        with impatient(polled), pytest.raises(RuntimeError) as caught:
            make_trainer().fit(module, loader(batches(STEP + 2)))
        assert time.monotonic() - started < PROMPTLY
        assert not any(thread.name == "collective-watchdog" for thread in threading.enumerate())
        torch.testing.assert_close(module.shards(), module.before, rtol=0, atol=0)
        return str(caught.value)

    try:
        return ranks(2, run)
    finally:
        ranks.pools[2].close()


@pytest.mark.parametrize(
    ("polled", "paths", "first", "second"),
    [
        (True, [(0, 1, 2), (0, 2)], "gathering model.layers.1", "gathering model.layers.2"),
        (True, [(0, 1, 2), (0, 1, 2, 0)], "gathering model.layers.2", "gathering model.layers.0"),
        (False, [(0, 1), (0, 2)], "gathering model.layers.1", "gathering model.layers.2"),
    ],
    ids=["skipped", "repeated", "swapped"],
)
def test_ranks_that_run_different_blocks_name_both_and_make_no_update(ranks, polled, paths, first, second):
    for message in messages(ranks, polled, paths=paths):
        assert f"rank 0 was {first}; rank 1 was {second}" in message and "blocks=" in message


@pytest.mark.parametrize(
    ("polled", "act", "doing"),
    [
        (True, lambda module, path: module.trainer.strategy.barrier(), "waiting at a barrier"),
        (True, lambda module, path: dist.barrier(), "in a collective that the strategy did not start"),
        (True, lambda module, path: -1, "ending an epoch"),
        (False, lambda module, path: module.trainer.save_checkpoint(path), "saving a checkpoint"),
    ],
    ids=["barrier", "torch_barrier", "ended_epoch", "save"],
)
def test_what_one_rank_does_alone_is_named_on_both(ranks, tmp_path, polled, act, doing):
    for message in messages(ranks, polled, act=lambda module: act(module, tmp_path / "alone.ckpt")):
        assert f"rank 0 was {doing}" in message and "rank 1 was starting a training step" in message
    assert not list(tmp_path.iterdir())


@pytest.mark.cpu_only
def test_a_lone_gather_of_the_users_within_a_step_is_named_and_does_not_abort_gloo(ranks):
    class Gathering(Task):
        def on_before_backward(self, loss):
            if self.global_step == STEP and rank() == 0:
                self.model.layers[0].up.weight.full_tensor()

    def run():
        with impatient(), pytest.raises(RuntimeError) as caught:
            make_trainer().fit(Gathering(), loader(batches(STEP + 1)))
        return str(caught.value)

    try:
        for message in ranks(2, run):
            assert "rank 0 was in a collective that" in message and "rank 1 was gathering model.layers.1" in message
    finally:
        ranks.pools[2].close()


def test_ranks_that_step_different_optimizers_are_told_which(ranks):
    class Two(Task):
        automatic_optimization = False

        def training_step(self, batch, index):
            self.manual_backward(self.loss(*batch, index))
            self.optimizers()[rank()].step()

        def configure_optimizers(self):
            return [self.make_optimizer(layer.parameters()) for layer in self.model.layers]

    for error in ranks.errors(2, fit, Two, batches(1)):
        assert "the first: model.layers.0.norm.weight" in error and "the first: model.layers.1.norm.weight" in error


class Counting(Task):
    """All ranks leave out the first block at one step."""

    def loss(self, x, y, index):
        x = self.model.stem(x)
        for layer in self.model.layers[index == STEP + 1 :]:
            x = layer(x)
        return F.mse_loss(self.model.head(x), y)


@pytest.mark.core
def test_ranks_poll_at_most_once_a_step_until_they_all_take_another_path(ranks):
    def run():
        polls, stock, module = defaultdict(list), collective_check.CollectiveCheck.poll, Counting()

        def poll(check, activity, *args, **kwargs):
            polls[module.global_step].append(activity.split()[0])
            return stock(check, activity, *args, **kwargs)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(collective_check.CollectiveCheck, "poll", poll)
            make_trainer().fit(module, loader(batches(STEP + 3)))
        return weights(module), polls[STEP], polls[STEP + 1]

    results = ranks(2, run)
    assert_close([result[0] for result in results], plain_loop(Counting, batches(STEP + 3)))
    for _, ordinary, changed in results:
        assert ordinary == ([] if CUDA else ["starting"])
        assert ("gathering" in changed) != CUDA


def test_a_save_on_one_rank_after_the_run_is_an_error_that_both_survive(ranks, tmp_path):
    def run():
        (trainer := make_trainer()).fit(Task(), loader(batches(1)))
        with pytest.raises(RuntimeError, match="rank 0 was saving a checkpoint; rank 1 was waiting at a barrier"):
            trainer.save_checkpoint(tmp_path / "alone.ckpt") if rank() == 0 else trainer.strategy.barrier()
        trainer.save_checkpoint(tmp_path / "both.ckpt")

    ranks(2, run)
    assert [path.name for path in tmp_path.iterdir()] == ["both.ckpt"]


def test_a_save_between_runs_waits_for_a_late_rank_and_not_for_one_that_has_exited(ranks, tmp_path):
    def run():
        (trainer := make_trainer(strategy={"timeout": None})).fit(Task(), loader(batches(1)))
        trainer.strategy._runtime.timeout = timedelta(seconds=0.1)  # what a direct call waits
        time.sleep(0.5 * rank())
        trainer.save_checkpoint(tmp_path / "late.ckpt")
        if rank() == 1:
            os._exit(0)
        trainer.save_checkpoint(tmp_path / "alone.ckpt")

    with pytest.raises(RankError) as caught:
        ranks(2, run)
    assert "lost contact with the others at or after saving a checkpoint" in caught.value.errors[0]
    assert [path.name for path in tmp_path.iterdir()] == ["late.ckpt"]


def test_a_slow_rank_is_waited_for_and_only_a_stall_polls_or_publishes(ranks):
    class Slow(Task):
        def on_train_batch_start(self, batch, index):
            if index == STEP:
                self.patch.setattr(collective_check.CollectiveCheck, "poll", None)
                self.patch.setattr(watchdog, "_STALL", 30)
                self.store = self.trainer.strategy._connection.watchdog._store
                time.sleep(0.2)  # for the watchdog to see the new limit
                self.store.delete_key(f"tail{rank()}")
            if index == STEP + 2:
                assert not self.store.check([f"tail{rank()}"])
                self.patch.undo()
                time.sleep(1.5 * rank())

        def on_train_end(self):
            assert self.store.check(["tail0", "tail1"])

    def run():
        with impatient(polled=False), pytest.MonkeyPatch.context() as Slow.patch:
            return fit(Slow, batches(STEP + 3))

    assert_close(ranks(2, run), plain_loop(Task, batches(STEP + 3)))


@pytest.mark.not_simulated("its NCCL blocks the host, so one rank cannot run ahead of another")
def test_ranks_that_fail_in_different_blocks_all_print_why(ranks):
    def run():
        module, started = Straying(), time.monotonic()

        def fail(*unused):
            if module.global_step == STEP:
                time.sleep(0 if CUDA else 2 * rank())
                raise torch.OutOfMemoryError(f"no memory on rank {rank()}")

        # Gloo blocks in the next gather, so there rank 1 cannot get further than rank 0, but only be later.
        module.model.layers[2 * rank() if CUDA else 0].up.register_forward_hook(fail)
        with impatient(), contextlib.redirect_stderr(io.StringIO()) as printed, pytest.raises(RuntimeError):
            make_trainer().fit(module, loader(batches(STEP + 1)))
        assert time.monotonic() - started < PROMPTLY
        return printed.getvalue()

    try:
        printed = ranks(2, run)
    finally:
        ranks.pools[2].close()
    for index, text in enumerate(printed):
        assert "Traceback" in text and f"OutOfMemoryError: no memory on rank {index}" in text


def written(rank, activities, **options):
    """A log. None stands for a collective that nobody noted."""
    count = 0
    log = CollectiveLog(rank, lambda: count, **options)
    for activity in activities:
        if activity:
            log.note(activity)
        count += 1
    return log


@pytest.mark.parametrize(
    ("ahead", "behind", "found"),
    [
        ("abcd", "ab", None),
        (["a", None, "b"], ["a", None], None),
        ("abcdef", "abx", "rank 0 was c; rank 1 was x"),
        ("abcdef", "axcd", "rank 0 was b; rank 1 was x"),
        ("abc", ["a", None], "rank 0 was b; rank 1 was in a collective"),
        (["a", None, "b", "c"], "ab", "rank 0 was in a collective .*; rank 1 was b"),
        ("a" + "b" * 5000, "x" + "b" * 4000, "another path"),
    ],
    ids=range(7),
)
def test_a_host_that_ran_ahead_finds_the_first_difference_and_none_in_a_shorter_list(ahead, behind, found):
    data = written(1, behind).tail().encode()
    message = written(0, ahead, exact_gaps=True).difference(LogTail.decode(data))
    assert len(data) < 4000
    assert message is None if found is None else re.search(found, message)


def test_uneven_sends_that_the_ranks_got_past_accuse_nobody():
    log, tail = written(0, "abcd", exact_gaps=True), written(1, ["a", None, "b", "c", None]).tail()
    assert log.difference(tail) is not None
    for _ in range(2):
        log.note_update()
    assert log.difference(tail) is None


@pytest.mark.parametrize(
    ("text", "lost"),
    [
        ("NCCL communicator was aborted on rank 0.", True),
        ("NCCL communicator was aborted after a previous error", True),
        ("NCCL operation timed out", True),
        ("NCCL error: remote process exited or there was a network error\nncclRemoteError", True),
        ("NCCL error: invalid usage\nDuplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000", False),
        ("NCCL error: unhandled cuda error\nCuda failure 2 'out of memory'", False),
        ("Input tensor data type is not supported for NCCL process group: Short", False),
        ("DataLoader timed out after 5 seconds", False),
    ],
)
def test_a_ranks_own_error_is_not_taken_for_a_lost_rank(text, lost):
    assert is_lost_contact(dist.DistBackendError(text)) == lost


@pytest.mark.core
def test_nccl_is_never_left_to_guess_its_gpu():
    gpu, guesses = torch.device("cuda", 2), hasattr(dist.distributed_c10d, "_nccl2_device")
    plain, offloading = (device_to_bind(connection.default_backend(gpu, offload), gpu) for offload in (False, True))
    assert plain == gpu and offloading == (gpu if guesses else None)
    assert device_to_bind("gloo", gpu) is None


def test_gloo_that_cannot_connect_names_its_variable(ranks):
    def run():
        os.environ["GLOO_SOCKET_IFNAME"] = "missing0"
        new_host_group(None)

    for error in ranks.errors(2, run):
        assert "set GLOO_SOCKET_IFNAME" in error and "missing0" in error
