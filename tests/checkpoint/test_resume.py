"""A resumed run against the run that was never stopped."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from lightning_mixedprec import MasterAdamW
from tests.checkpoint.runs import (
    BATCHES,
    At,
    Net,
    differences,
    fit,
    loader,
    restored,
    rows,
    run,
    saving,
    state_of,
    told,
)
from tests.ranks import rank

FORMATS = ["sharded", "full"]
HARD = {"precision": "16-mixed", "accumulate_grad_batches": 2, "gradient_clip_val": 1.0, "max_epochs": 3}
MOMENTS = {
    "before_training": ("on_train_start", 1),
    "first_epoch": ("on_train_batch_end", 2),
    "mid_epoch": ("on_train_batch_end", BATCHES + 4),
    "mid_accumulation": ("on_train_batch_end", BATCHES + 3),
    "last_batch": ("on_train_batch_end", BATCHES),
    "validation_end": ("on_validation_end", 2),
    "epoch_end": ("on_train_epoch_end", 1),
}


def resumes(folder, moments=MOMENTS, **options):
    """For each moment, how a run resumed from there differs from the unbroken one."""
    unbroken = run(**options)
    savers = [saving(folder / name, *moment) for name, moment in moments.items()]
    found = {"saving": differences(run(callbacks=savers, **options), unbroken)}
    found |= {name: differences(run(ckpt_path=folder / name, **options), unbroken) for name in moments}
    return {name: keys for name, keys in found.items() if keys}


@pytest.mark.parametrize(
    ("size", "kind", "limit"),
    [(1, "full", {}), (2, "sharded", {}), (2, "full", {"max_epochs": -1, "max_steps": 8})],
)
def test_a_run_saved_at_any_moment_resumes_bit_for_bit_and_saving_changes_nothing(ranks, tmp_path, size, kind, limit):
    found = ranks(size, resumes, tmp_path, strategy={"checkpoint_format": kind}, validate=True, **{**HARD, **limit})
    assert found == [{}] * size


@pytest.mark.parametrize("strategy", [{}, {"reduce_every": "step"}], ids=["microbatch", "step"])
@pytest.mark.core
def test_an_open_accumulation_window_keeps_its_fp32_sums_of_bf16_gradients(ranks, tmp_path, strategy):
    def story():
        def options():
            module = Net(optimizer=lambda m: MasterAdamW(m.parameters(), lr=0.01))
            return {"module": module, "precision": "bf16-true", "accumulate_grad_batches": 4, "strategy": strategy}

        unbroken = run(callbacks=[saving(tmp_path / "a", "on_train_batch_end", 3)], **options())
        return differences(run(ckpt_path=tmp_path / "a", **options()), unbroken)

    assert ranks(2, story) == [[], []]


def test_the_next_epochs_start_hook_runs_after_a_resume_from_the_last_batch(tmp_path):
    epochs = []
    fit(callbacks=[saving(tmp_path / "a", *MOMENTS["last_batch"])])
    note = At("on_train_epoch_start", lambda trainer, _: epochs.append(trainer.current_epoch))
    fit(ckpt_path=tmp_path / "a", callbacks=[note], max_epochs=3)
    assert epochs == [1, 2]


def test_the_unbroken_run_depends_on_its_random_numbers():
    assert "head.weight" in differences(run(Net(), seed=0), run(Net(), seed=1))


class Augmented(Dataset):
    def __init__(self):
        self.rows = rows()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        x, y = self.rows[index]
        return x + torch.randn(5), y


@pytest.mark.parametrize(
    "options",
    [
        {"data": lambda: DataLoader(Augmented(), batch_size=2, shuffle=True)},
        {"data": lambda: DataLoader(Augmented(), 2, shuffle=True, num_workers=1, multiprocessing_context="fork")},
        {"data": lambda: loader(generator=torch.Generator().manual_seed(5))},
        {"reload_dataloaders_every_n_epochs": 1},
        {"val_check_interval": 2, "validate": True},
        {"limit_train_batches": 5},
    ],
    ids=["augmented", "worker", "own_generator", "reloaded", "mid_epoch_validation", "limited"],
)
def test_other_ways_to_load_data_resume_bit_for_bit(tmp_path, options):
    moments = {name: MOMENTS[name] for name in ("mid_epoch", "epoch_end")}
    if "validate" in options:
        moments["validation_end"] = MOMENTS["validation_end"]
    assert resumes(tmp_path, moments, max_epochs=2, **options) == {}


@pytest.mark.parametrize("size", [1, 2])
def test_samplers_that_lightning_wraps_or_that_have_their_own_generator_resume_bit_for_bit(ranks, tmp_path, size):
    def subset():
        return loader(shuffle=False, sampler=SubsetRandomSampler(range(len(rows()))))

    def weighted():
        sampler = WeightedRandomSampler([1.0] * len(rows()), len(rows()), generator=torch.Generator().manual_seed(5))
        # Lightning cannot distribute a plain batch sampler.
        batches = {"batch_sampler": BatchSampler(sampler, 2, False)} if size == 1 else {"sampler": sampler}
        return DataLoader(rows(), **batches)

    for data in (subset, weighted):
        assert ranks(size, resumes, tmp_path, {"a": MOMENTS["mid_epoch"]}, data=data, max_epochs=2) == [{}] * size


def test_an_epoch_that_max_steps_cut_short_is_finished_on_another_world_size(ranks, tmp_path):
    ranks(2, run, max_steps=2, save=tmp_path / "a")
    epochs = []
    note = At("on_train_batch_start", lambda trainer, _: epochs.append(trainer.current_epoch))
    fit(ckpt_path=tmp_path / "a", callbacks=[note], max_epochs=2)
    assert epochs == [0] * (BATCHES - 2) + [1] * BATCHES


class Plateauing(Net):
    def on_validation_epoch_end(self):
        self.log("rising", float(self.current_epoch))

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "rising"}}


@pytest.mark.parametrize(
    "options",
    [{"max_epochs": 3}, {"max_epochs": -1, "max_steps": 3 * BATCHES}, {"max_epochs": 3, "val_check_interval": 4}],
)
def test_reduce_on_plateau_misses_no_step(tmp_path, options):
    moments = {
        "late_in_epoch": ("on_train_batch_end", BATCHES + 5),
        "validation_end": ("on_validation_end", 3),
        "epoch_end": ("on_train_epoch_end", 2),
    }
    savers = [saving(tmp_path / name, *moment) for name, moment in moments.items()]
    unbroken = run(Plateauing(), callbacks=savers, validate=True, **options)
    found = {name: run(Plateauing(), ckpt_path=tmp_path / name, validate=True, **options) for name in moments}
    assert [name for name, state in found.items() if differences(state, unbroken)] == []


class Resumable:
    """Each rank is at a place of its own."""

    def __init__(self):
        self.rows, self.next = rows(), rank() * 5

    def __iter__(self):
        while True:
            self.next += 1 + rank()
            yield self.rows[[self.next % len(self.rows)]]

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class Sized(Resumable):
    def __len__(self):
        return 100


def test_each_rank_gets_its_own_loader_state_back(ranks, tmp_path):
    moments = {"mid_epoch": ("on_train_batch_end", 3)}
    assert ranks(2, resumes, tmp_path, moments, data=Sized, max_steps=6) == [{}, {}]


def test_a_loader_that_does_not_repeat_itself_is_named(tmp_path):
    class Stream(IterableDataset):
        def __init__(self, start):
            self.start = start

        def __iter__(self):
            return iter(list(rows())[self.start :])

    fit(data=lambda: DataLoader(Stream(0), batch_size=2), callbacks=[saving(tmp_path / "a", "on_train_batch_end", 2)])
    _, text = told(fit, data=lambda: DataLoader(Stream(1), batch_size=2), ckpt_path=tmp_path / "a")
    assert "goes on from where it stands" in text


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.core
def test_a_chain_of_three_resumes_equals_the_unbroken_run(ranks, tmp_path, size):
    def chain():
        options, path = {**HARD, "max_epochs": -1}, None
        for steps, kind in [(2, "sharded"), (3, "full"), (7, "sharded")]:
            saver = ModelCheckpoint(tmp_path / str(steps), save_last=True, save_top_k=0, every_n_train_steps=1)
            callbacks = [saver] if kind == "full" else []
            save = None if callbacks else tmp_path / f"{steps}.ckpt"
            strategy = {"checkpoint_format": kind}
            fit(ckpt_path=path, max_steps=steps, save=save, callbacks=callbacks, strategy=strategy, **options)
            path = save or saver.last_model_path
        return differences(run(ckpt_path=path, max_steps=11, **options), run(max_steps=11, **options))

    assert ranks(size, chain) == [[]] * size


@pytest.mark.parametrize("kind", FORMATS)
def test_another_world_size_gets_the_same_weights_moments_and_scale(ranks, tmp_path, kind):
    saved = {
        size: ranks(size, run, precision="16-mixed", strategy={"checkpoint_format": kind}, save=tmp_path / str(size))[0]
        for size in (1, 2)
    }
    assert saved[2]["/scale"] > 64 and "head.weight/exp_avg" in saved[2]
    for before, after in [(2, 1), (1, 2), (2, 3)]:
        for state in ranks(after, restored, tmp_path / str(before), precision="16-mixed"):
            assert differences(state, saved[before]) == []


def test_replicas_write_each_shard_once_and_resume_without_them(ranks, tmp_path):
    saved = ranks(2, run, strategy={"replicate_size": 2}, save=tmp_path / "a")[0]
    assert min(file.stat().st_size for file in (tmp_path / "a").glob("*.distcp")) == 0
    assert differences(ranks(2, restored, tmp_path / "a")[0], saved) == []


class Split(Net):
    def __init__(self, parallel, seed=0):
        super().__init__(noisy=False, seed=seed)
        self.parallel = parallel
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(5, 10), nn.Linear(10, 5)) for _ in range(2)))

    def configure_model(self):
        for block in self.blocks if self.parallel else ():
            styles = {"0": ColwiseParallel(), "1": RowwiseParallel()}
            parallelize_module(block, self.device_mesh["tensor_parallel"], styles)


def test_tensor_parallel_shards_resume_on_one_rank_and_back(ranks, tmp_path):
    options = {"strategy": {"tensor_parallel_size": 2}, "limit_train_batches": 1}
    saved = ranks(4, lambda: run(Split(True), save=tmp_path / "four", **options))[0]
    assert differences(restored(tmp_path / "four", Split(False, seed=1)), saved) == []
    saved = run(Split(False), save=tmp_path / "one")
    assert differences(ranks(4, lambda: restored(tmp_path / "one", Split(True, seed=1), **options))[0], saved) == []


def wrapped(how):
    module = Net()
    if how == "compile":
        module.blocks[0] = torch.compile(module.blocks[0], backend="eager")
    elif how == "checkpoint":
        module.blocks[1] = checkpoint_wrapper(module.blocks[1])
    return module


@pytest.mark.parametrize("kind", FORMATS)
def test_compile_and_activation_checkpointing_can_be_switched(ranks, tmp_path, kind):
    def switch():
        found = []
        with torch.compiler.set_stance("force_eager"):
            for before, after in [("compile", None), (None, "compile"), ("checkpoint", "compile")]:
                saved = run(wrapped(before), strategy={"checkpoint_format": kind}, save=tmp_path / "a")
                found += differences(restored(tmp_path / "a", wrapped(after)), saved)
        return found + differences(restored(tmp_path / "a", strategy={"activation_checkpointing": True}), saved)

    assert ranks(2, switch) == [[], []]


@pytest.mark.parametrize("kind", FORMATS)
def test_a_layer_that_never_had_a_gradient_resumes_with_no_state(ranks, tmp_path, kind):
    ranks(2, run, strategy={"checkpoint_format": kind}, save=tmp_path / "a")
    state = ranks(2, restored, tmp_path / "a")[0]
    assert "head.weight/step" in state
    assert [key for key in state if key.startswith("unused.")] == ["unused.weight", "unused.bias"]


def test_a_layer_frozen_before_the_save_has_its_moments_when_it_thaws(ranks, tmp_path):
    def freeze(flag):
        return lambda trainer, module: module.head.requires_grad_(flag)

    def story():
        saved = run(callbacks=[At("on_train_batch_end", freeze(False), 3)], save=tmp_path / "a")
        module = Net()
        module.head.requires_grad_(False)
        thaw = At("on_train_start", freeze(True))
        return saved, restored(tmp_path / "a", module, [thaw]), state_of(module.trainer)

    saved, resumed, final = ranks(2, story)[0]
    assert saved["head.weight/step"] == 3 and differences(resumed, saved) == []
    assert final["head.weight/step"] == 3 + BATCHES


def test_parameters_are_matched_by_name_when_the_optimizer_lists_them_in_another_order(tmp_path):
    saved = run(save=tmp_path / "a")
    module = Net(optimizer=lambda m: torch.optim.AdamW(list(m.parameters())[::-1]))
    assert differences(restored(tmp_path / "a", module), saved) == []


def test_two_optimizers_resume_bit_for_bit(ranks, tmp_path):
    class Two(Net):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch):
            for optimizer in self.optimizers():
                self.zero_grad()
                self.manual_backward(super().training_step(batch))
                optimizer.step()

        def configure_optimizers(self):
            return torch.optim.Adam(self.blocks.parameters()), torch.optim.SGD(self.head.parameters(), 0.01, 0.9)

    def story():
        fit(Two(), save=tmp_path / "a")
        return differences(run(Two(), ckpt_path=tmp_path / "a", max_epochs=2), run(Two(), max_epochs=2))

    assert ranks(2, story) == [[], []]


def test_a_data_module_gets_its_own_ranks_state(ranks, tmp_path):
    class Data(L.LightningDataModule):
        place = None

        def train_dataloader(self):
            return loader()

        def state_dict(self):
            return {"place": 10 + rank()}

        def load_state_dict(self, state):
            self.place = state["place"]

    def story():
        fit(data=Data, save=tmp_path / "a")
        return fit(data=Data, ckpt_path=tmp_path / "a", max_epochs=2).datamodule.place

    assert ranks(2, story) == [10, 11]
