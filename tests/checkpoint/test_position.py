"""Which samples a resumed epoch trains on."""

import lightning as L
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.checkpoint.runs import At, fit, saving, told
from tests.ranks import rank, world

ROWS = 24


class Rows(L.LightningModule):
    """Notes the rows of each batch. The weight ends as minus the sum, over the steps, of their rows' mean."""

    def __init__(self):
        super().__init__()
        self.line, self.seen, self.validations = torch.nn.Linear(1, 2, bias=False), [], 0
        torch.nn.init.zeros_(self.line.weight)

    def training_step(self, batch):
        batch = torch.cat(batch) if isinstance(batch, list) else torch.as_tensor(batch, device=self.device)
        self.seen += batch.flatten().tolist()
        return self.line(batch.view(-1, 1).float())[:, 0].mean()

    def validation_step(self, batch):
        self.validations += not self.trainer.sanity_checking

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


def train(folder, make, name=None, save_at=None, start=None, accumulate=1, **options):
    """The rows that this rank saw, and the last step. With `save_at`, the rows up to that batch."""
    module, before = Rows(), []
    callbacks = list(options.pop("callbacks", []))
    if save_at is not None:
        callbacks.append(saving(folder / name, "on_train_batch_end", save_at))
        callbacks.append(At("on_train_batch_end", lambda *_: before.extend(module.seen), save_at))
    options.update(data=make, callbacks=callbacks, accumulate_grad_batches=accumulate)
    trainer, text = told(fit, module, ckpt_path=start and folder / start, **options)
    return {"all": module.seen, "before": before, "step": trainer.global_step, "text": text}


def joined(results, key="all"):
    return sorted(row for result in results for row in result[key])


def shuffled(batch_size=1, rows=ROWS, kind=DataLoader, **options):
    return lambda: kind(range(rows), batch_size, shuffle=True, **options)


def as_released(path):
    """Without the facts that the first release did not record."""
    checkpoint = torch.load(path)
    first = ("rng", "epoch", "stage", "loaders", "datamodule", "replay", "plateau")
    record = checkpoint["lightning_mixedprec"]
    record["ranks"] = [{key: state[key] for key in first} for state in record["ranks"]]
    for state in record["ranks"]:
        state["replay"] = {key: state["replay"][key] for key in ("number", "lengths", "at_iter", "at_first_batch")}
    torch.save(checkpoint, path)


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize(("first", "second"), [(2, 1), (1, 2)])
def test_another_number_of_ranks_trains_each_row_once_and_ends_at_the_same_step(
    ranks, tmp_path, first, second, released
):
    options = {"max_epochs": 2, "strategy": {"checkpoint_format": "full"}}
    per_rank, accumulate = 12 // first, 4 // first
    # Into the second epoch, by one step and a half.
    save_at = per_rank + accumulate * 3 // 2
    saved = ranks(first, train, tmp_path, shuffled(rows=12), "a", save_at, accumulate=accumulate, **options)
    if released:
        as_released(tmp_path / "a")
    resumed = ranks(second, train, tmp_path, shuffled(rows=12), start="a", accumulate=4 // second, **options)
    stepped = [row for result in saved for row in result["before"][per_rank : per_rank + accumulate]]
    assert sorted(stepped + joined(resumed)) == list(range(12))
    assert resumed[0]["step"] == saved[0]["step"] == 6 and "schedule" not in resumed[0]["text"]


def test_a_chain_of_resumes_in_one_epoch_loses_no_row_and_warns_of_the_schedule(ranks, tmp_path):
    first = ranks(2, train, tmp_path, shuffled(2), "a", 1)
    second = ranks(1, train, tmp_path, shuffled(3), "b", 1, start="a")
    third = ranks(2, train, tmp_path, shuffled(2), "c", 1, start="b", accumulate=2, max_epochs=2)
    earlier = joined(first, "before") + joined(second, "before")
    rest = [row for result in third for row in result["all"][: -ROWS // 2]]
    assert len(earlier) == 7 and set(earlier + rest) == set(range(ROWS)) and len(earlier + rest) == ROWS + 1
    assert sorted(row for result in third for row in result["all"][-ROWS // 2 :]) == list(range(ROWS))
    assert "A step had 4 samples in the saved run and has 3 now" in second[0]["text"]
    # With the same layout again, the open window is kept and the run is the same.
    fourth = ranks(2, train, tmp_path, shuffled(2), start="c", accumulate=2, max_epochs=2)
    assert [result["all"] for result in fourth] == [result["all"][2:] for result in third]
    assert fourth[0]["step"] == third[0]["step"]


def test_another_accumulation_inside_a_window_weighs_every_row_rightly_and_still_validates(tmp_path):
    def rows():
        return DataLoader(range(9))

    train(tmp_path, rows, "a", 5, accumulate=3)
    module = Rows()
    fit(module, data=rows, ckpt_path=tmp_path / "a", accumulate_grad_batches=2, validate=True)
    assert module.seen == [3, 4, 5, 6, 7, 8] and module.validations == 2
    assert module.line.weight[0].item() == pytest.approx(-(1 + 3.5 + 5.5 + 7.5))


def own_generator():
    return torch.Generator().manual_seed(5)


WORKER = {"num_workers": 1, "multiprocessing_context": "fork"}
SAMPLERS = {
    "subset": lambda size: DataLoader(range(40), size, sampler=SubsetRandomSampler(range(10, 22))),
    "weighted": lambda size: DataLoader(range(40), size, sampler=WeightedRandomSampler([1.0] * 40, 12)),
    "own generator": lambda size: DataLoader(range(12), size, shuffle=True, generator=own_generator()),
    "worker": lambda size: DataLoader(range(12), size, shuffle=True, **WORKER),
    "stateful": lambda size: StatefulDataLoader(range(12), size, shuffle=True, **WORKER),
}


@pytest.mark.parametrize(("name", "first"), [*((name, 1) for name in SAMPLERS), ("weighted", 2)])
def test_each_of_torchs_samplers_goes_on_with_what_it_had_drawn(ranks, tmp_path, name, first):
    saved = ranks(first, train, tmp_path, lambda: SAMPLERS[name](2), "a", 2)
    resumed = train(tmp_path, lambda: SAMPLERS[name](3), start="a")
    assert sorted(joined(saved, "before") + resumed["all"]) == joined(saved)


def test_an_epoch_that_was_validating_stays_over_on_fewer_ranks(ranks, tmp_path):
    saver = [saving(tmp_path / "a", "on_validation_end", 2)]
    ranks(2, train, tmp_path, shuffled(6), validate=True, callbacks=saver)
    assert joined([train(tmp_path, shuffled(6), start="a", validate=True, max_epochs=2)]) == list(range(ROWS))


class Stream(IterableDataset):
    def __init__(self, length=5):
        self.length, self.next = length, 0

    def __iter__(self):
        while self.next < self.length:
            self.next += 1
            yield (self.next - 1) * world() + rank()
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class WithStatistics(L.LightningDataModule):
    def train_dataloader(self):
        return shuffled(rows=5 * world())()

    def state_dict(self):
        return {"mean": 0.5}


EXACT = {
    "stateful": lambda: StatefulDataLoader(range(5 * world()), shuffle=True),
    "stateful stream": lambda: StatefulDataLoader(Stream()),
    "unrelated state": WithStatistics,
    "persistent": shuffled(rows=5, persistent_workers=True, **WORKER),
}


@pytest.mark.parametrize(("name", "size"), [*((name, 1) for name in EXACT), ("stateful", 2)])
def test_the_rows_are_those_of_the_unbroken_run(ranks, tmp_path, name, size):
    def story():
        moments = (2, 5, 7)
        savers = [saving(tmp_path / str(batch), "on_train_batch_end", batch) for batch in moments]
        unbroken = train(tmp_path, EXACT[name], callbacks=savers, max_epochs=2)["all"]
        resumed = {batch: train(tmp_path, EXACT[name], start=str(batch), max_epochs=2) for batch in moments}
        assert ("persistent workers start anew" in resumed[7]["text"]) == (name == "persistent")
        return [resumed[batch]["all"] for batch in moments], [unbroken[batch:] for batch in moments]

    for resumed, expected in ranks(size, story):
        assert resumed == expected


def test_another_global_seed_keeps_the_order_and_a_stateful_loader_changes_ranks(ranks, tmp_path):
    def seeded(seed, **options):
        L.seed_everything(seed, verbose=False)
        return train(tmp_path, shuffled(4, kind=StatefulDataLoader), **options)

    saved = ranks(2, seeded, 1, name="a", save_at=1, max_epochs=2)
    resumed = ranks(2, seeded, 2, start="a", max_epochs=2)
    assert [result["all"] for result in resumed] == [result["all"][4:] for result in saved]
    first_epoch = sorted(row for result in saved for row in result["all"][: ROWS // 2])
    assert sorted(joined(saved, "before") + seeded(3, start="a")["all"]) == first_epoch


def test_a_combined_loader_that_had_wrapped_goes_on_in_its_order(tmp_path):
    def both():
        return CombinedLoader([shuffled(rows=9)(), shuffled(rows=4)()], "max_size_cycle")

    unbroken = train(tmp_path, both, "a", 6)
    assert unbroken["before"] + train(tmp_path, both, start="a")["all"] == unbroken["all"]
