"""Every sample is trained on once, and a resume goes on as the unbroken run does."""

import itertools
import random

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Sampler
from torchmetrics import MeanMetric

from lightning_mixedprec import TokenWeightedLoss
from lightning_mixedprec.distributed.collective_check import CollectiveCheck
from tests.ranks import rank, world
from tests.training import WIDTH, Task, assert_close, batches, loader, make_trainer, plain_loop, weights


def sample(number):
    return torch.full((WIDTH,), number / 10).sin(), torch.tensor([float(number)])


class Noting(Task):
    def __init__(self):
        super().__init__()
        self.seen, self.mean, self.events = [], MeanMetric(), []
        self.register_buffer("ended", torch.zeros(()))

    def training_step(self, batch, index):
        self.seen += batch[1].flatten().tolist()
        self.mean.update(batch[1])
        self.log("number", batch[1].mean(), on_step=True, on_epoch=True, sync_dist=True)
        self.log("largest", -batch[1].mean(), on_step=False, on_epoch=True, reduce_fx="max")
        self.log("metric", self.mean, on_step=False, on_epoch=True)
        return self.loss(batch[0] + 0.01 * torch.rand(()), batch[1] / 100, index)

    def on_train_batch_end(self, *unused):
        self.ended += 1

    def on_validation_end(self):
        self.events.append(("validated", self.global_step))

    def on_train_epoch_end(self):
        logged = self.trainer.callback_metrics
        self.events.append(
            (self.global_step, *(round(float(logged[n]), 4) for n in ("number_epoch", "largest", "metric")))
        )


class Stream(IterableDataset):
    def __init__(self, counts=(6, 6), shuffles=False):
        self.counts, self.shuffles = counts, shuffles

    def __iter__(self):
        numbers = [100 * rank() + number for number in range(self.counts[rank()])]
        if self.shuffles:
            random.shuffle(numbers)
        return map(sample, numbers)


class Backwards(Sampler):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 12 // world()

    def __iter__(self):
        return iter([(5 * self.epoch - number) % 12 for number in range(rank(), 12, world())])


class Listed:
    def __init__(self, items):
        self.items = list(items)

    def __len__(self):
        return len(self.items)

    def __iter__(self):
        return iter(self.items)


class Subclass(DistributedSampler):
    pass


ROWS = [sample(number) for number in range(12)]
LOADERS = {
    "stream": lambda: DataLoader(Stream()),
    "shuffled stream": lambda: DataLoader(Stream(shuffles=True)),
    "uneven streams": lambda: DataLoader(Stream((6, 2))),
    "own sampler": lambda: DataLoader(ROWS, sampler=Backwards()),
    "subclass": lambda: DataLoader(ROWS, sampler=Subclass(ROWS, world(), rank())),
    "list": lambda: Listed(DataLoader(ROWS[rank() :: 2])),
}


def run(make_loader, folder, step=None, resume=False, make=Noting, validates=False, **options):
    """With `step`, the run saves there. It goes on to its end either way."""
    L.seed_everything(7 if resume else 0, verbose=False)
    saver = ModelCheckpoint(folder, filename="{step}", every_n_train_steps=1, save_top_k=-1)
    module = make()
    trainer = make_trainer(
        max_epochs=2, callbacks=[saver], enable_checkpointing=True, use_distributed_sampler=False, **options
    )
    validation = loader(batches(1)) if validates else None
    trainer.fit(module, make_loader(), validation, ckpt_path=folder / f"step={step}.ckpt" if resume else None)
    return module.seen, module.events, weights(module), trainer.optimizers[0].param_groups[0]["lr"]


@pytest.mark.parametrize("name", LOADERS)
def test_any_loader_resumes_at_the_right_batch_with_the_epochs_means(ranks, tmp_path, name):
    unbroken = ranks(2, run, LOADERS[name], tmp_path)
    for step in (3, 6, 8):
        for (seen, events, trained, _), expected in zip(
            ranks(2, run, LOADERS[name], tmp_path, step, True), unbroken, strict=True
        ):
            if name != "uneven streams":  # there a rank that has run out may repeat another batch
                assert seen == expected[0][step:]
            assert events == [event for event in expected[1] if event[0] >= step]
            torch.testing.assert_close(trained, expected[2], rtol=0, atol=0)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("step", [3, 6])
def test_a_resume_runs_the_validation_hooks_and_plateau_step_that_its_save_came_before(ranks, tmp_path, size, step):
    class Plateau(Noting):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            halving = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=1e9)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": halving, "monitor": "val_loss"}}

    def rows():
        return DataLoader(ROWS[:6])

    options = {"make": Plateau, "validates": True, "val_check_interval": 3}
    _, events, trained, rate = ranks(size, run, rows, tmp_path, **options)[0]
    _, resumed_events, resumed, resumed_rate = ranks(size, run, rows, tmp_path, step, True, **options)[0]
    assert resumed_events == events[events.index(("validated", step)) :] and resumed_rate == rate < 0.05
    torch.testing.assert_close(resumed, trained, rtol=0, atol=0)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("stop", [{"max_steps": 2}, {"max_epochs": 1}], ids=["within an epoch", "between epochs"])
def test_no_batch_of_a_queue_is_lost_to_a_resume(ranks, tmp_path, size, stop):
    def seen():
        source = itertools.count()

        class Queue(IterableDataset):
            def __iter__(self):
                return map(sample, itertools.islice(source, 6))

        (trainer := make_trainer(**stop)).fit(first := Noting(), DataLoader(Queue()))
        trainer.save_checkpoint(tmp_path / "a.ckpt")
        make_trainer(max_epochs=2).fit(second := Noting(), DataLoader(Queue()), ckpt_path=tmp_path / "a.ckpt")
        return first.seen + second.seen, next(source)

    for numbers, taken in ranks(size, seen):
        assert numbers == list(range(taken)) and taken >= 12


@pytest.mark.parametrize(
    ("counts", "options"),
    [
        ((7, 2), {}),
        ((2, 7), {"accumulate_grad_batches": 3}),
        ((7, 0), {}),
        ((0, 7), {"limit_train_batches": 20, "strategy": {"reshard_after_forward": False}}),
        ((9, 2), {"limit_train_batches": 7}),
        ((7, 7), {"accumulate_grad_batches": 2}),
    ],
    ids=str,
)
def test_uneven_streams_run_to_the_end_of_the_longest(ranks, counts, options):
    class Masked(Task):
        def loss(self, x, y, index):
            return super().loss(x, y, index) * (index < counts[self.share])

    class Logging(Task):
        def training_step(self, batch, index):
            self.log("mean", torch.tensor(float(index)), on_step=False, on_epoch=True, sync_dist=True)
            self.lasts = [*getattr(self, "lasts", []), self.trainer.is_last_batch]
            return super().training_step(batch, index)

    data = batches(9, size=2)

    class Own(IterableDataset):
        def __iter__(self):
            return ((x[rank()], y[rank()]) for x, y in data[: counts[rank()]])

    def train():
        (trainer := make_trainer(**options)).fit(module := Logging(), DataLoader(Own()))
        return weights(module), float(trainer.callback_metrics["mean"]), module.lasts

    results = ranks(2, train)
    expected = plain_loop(Masked, data[:7], size=2, accumulate=options.get("accumulate_grad_batches", 1))
    assert_close([trained for trained, *_ in results], expected)
    real = [index for count in counts for index in range(min(count, 7))]
    assert results[0][1] == pytest.approx(sum(real) / len(real))
    assert results[0][2] == results[1][2] == [False] * 6 + [True]


def test_a_rank_that_has_run_out_has_no_tokens(ranks):
    data = batches(4, size=2)

    class Own(IterableDataset):
        def __iter__(self):
            return ((x[rank()], y[rank()]) for x, y in data[: 4 - 3 * rank()])

    def train():
        make_trainer(callbacks=[TokenWeightedLoss(count=lambda batch: 1)]).fit(module := Task(), DataLoader(Own()))
        return weights(module)

    assert_close(ranks(2, train), plain_loop(Task, [data[0], *((x[:1], y[:1]) for x, y in data[1:])]))


@pytest.mark.parametrize("accumulate", [1, 3])
def test_the_polls_for_a_stream_do_not_grow_with_its_length(ranks, accumulate):
    def polls(count):
        made, stock = [], CollectiveCheck.poll
        CollectiveCheck.poll = lambda check, activity, *a, **k: made.append(activity) or stock(check, activity, *a, **k)
        try:
            make_trainer(accumulate_grad_batches=accumulate).fit(Noting(), DataLoader(Stream((count, 3))))
        finally:
            CollectiveCheck.poll = stock
        return sum("stream" in activity for activity in made)

    assert ranks(2, polls, 12) == ranks(2, polls, 24) == [2, 2]


@pytest.mark.parametrize("size", [1, 2])
def test_an_average_with_save_trainable_only_resumes_and_holds_no_frozen_weight(ranks, tmp_path, size):
    def train(epochs, resume=None):
        module, average = Task(), EMAWeightAveraging(decay=0.5)
        module.model.stem.requires_grad_(False)
        saver = ModelCheckpoint(tmp_path, filename="{epoch}", save_top_k=-1)
        options = {"max_epochs": epochs, "callbacks": [average, saver], "enable_checkpointing": True}
        make_trainer(strategy={"save_trainable_only": True, "checkpoint_format": "full"}, **options).fit(
            module, loader(batches(2)), loader(batches(1)), ckpt_path=resume
        )
        assert average._average_model.module.model.stem.weight is module.model.stem.weight
        return weights(module)

    unbroken = ranks(size, train, 2)[0]
    saved = torch.load(tmp_path / "epoch=0.ckpt", weights_only=False)
    assert not [name for key in ("state_dict", "current_model_state") for name in saved[key] if "stem" in name]
    assert_close(ranks(size, train, 2, tmp_path / "epoch=0.ckpt"), unbroken, 0)


@pytest.mark.parametrize("ckpt_path", [None, "last"])
def test_a_restarted_job_takes_the_newest_save_whoever_made_it(tmp_path, monkeypatch, ckpt_path):
    def trainer(steps, **saving):
        saver = ModelCheckpoint(tmp_path / "saves", **saving)
        return make_trainer(
            max_steps=steps, max_epochs=9, default_root_dir=tmp_path, callbacks=[saver], enable_checkpointing=True
        )

    def begins_at():
        (module := Task()).on_train_start = lambda: steps.append(module.global_step)
        steps = []
        trainer(20, save_top_k=0).fit(module, loader(batches(30)), ckpt_path=ckpt_path)
        return steps[0]

    for steps, name in ((2, "hpc_ckpt_1.ckpt"), (5, "saves/last-sigterm.ckpt")):
        (earlier := trainer(steps, save_top_k=0)).fit(Task(), loader(batches(30)))
        earlier.save_checkpoint(tmp_path / name)
    job = {"SLURM_NTASKS": "1", "SLURM_JOB_NAME": "job", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}
    with monkeypatch.context() as under_slurm:
        for name, value in job.items():
            under_slurm.setenv(name, value)
        assert begins_at() == 5
        trainer(9, every_n_train_steps=9).fit(Task(), loader(batches(30)), ckpt_path=ckpt_path)
        assert begins_at() == 9
