"""`memory_budget` on a CPU, where torch's profiler sees every allocation."""

import logging
import random
import re
from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_mixedprec import FSDP2Strategy
from lightning_mixedprec.errors import SetupError
from lightning_mixedprec.memory.budget import MemoryBudget
from tests.memory.runs import DEPTH, WIDE, Sequences, Tower, sequences, train, with_peaks
from tests.ranks import rank
from tests.training import Task, assert_close, batches, loader, make_trainer, plain_loop

pytestmark = pytest.mark.cpu_only
LENGTH = 512
STEADY = sequences([LENGTH] * 6)


def recomputing(count):
    return [f"model.layers.{index}" for index in range(count)] or False


@pytest.fixture(scope="module")
def by_hand():
    """The peak for each number of recomputed blocks."""
    return [with_peaks(STEADY[:3], activation_checkpointing=recomputing(count))[2][-1] for count in range(DEPTH + 1)]


@pytest.mark.parametrize("count", [0, 2, 4])
def test_it_recomputes_no_more_than_the_best_choice_by_hand_and_forecasts_the_peak(by_hand, count):
    budget = round(by_hand[count] * 1.04)
    result, choices, peaks = with_peaks(STEADY, memory_budget=budget)
    assert choices[0].recomputed == DEPTH and choices[0].tiled and choices[0].forecast is None
    assert choices[-1].recomputed == count and not choices[-1].tiled
    assert max(peaks) <= budget
    assert choices[-1].forecast == pytest.approx(peaks[-1], rel=0.02)
    assert_close([result], plain_loop(Sequences, STEADY))


def test_it_tiles_where_recomputing_is_not_enough(by_hand):
    result, choices, peaks = with_peaks(STEADY, memory_budget=(budget := round(min(by_hand) * 0.9)))
    assert choices[-1].tiled and max(peaks) <= budget
    assert_close([result], plain_loop(Sequences, STEADY))


def test_it_recomputes_the_blocks_that_free_most():
    make = partial(Sequences, partial(Tower, (WIDE, WIDE, 16 * WIDE, WIDE, 16 * WIDE, WIDE)))
    peak = with_peaks(STEADY[:3], make=make, activation_checkpointing="model.layers.2")[2][-1]
    assert train(STEADY, make, memory_budget=round(peak * 1.04))[1][-1].recomputed == 1


@pytest.mark.parametrize("accumulate", [1, 3])
def test_batches_of_random_length_stay_under_it_and_short_ones_are_spared(by_hand, accumulate):
    lengths = [40, 50, *random.Random(0).choices(range(32, LENGTH), k=23), LENGTH, 40]  # whole windows
    budget, data = round(by_hand[4] * 1.1), sequences(lengths)
    result, choices, peaks = with_peaks(data, memory_budget=budget, accumulate_grad_batches=accumulate)
    assert max(peaks) <= budget
    assert choices[-2].recomputed >= 4 and choices[-1].recomputed == 0
    assert_close([result], plain_loop(Sequences, data, accumulate=accumulate), 1e-4)


class Stretching(Sequences):
    """Its batches look alike."""

    def loss(self, x, y, index):
        times = 8 if index in (4, 7) else 1
        return F.mse_loss(self.model(x.repeat(1, times, 1)), y.repeat(1, times, 1))


class Dropping(Tower):
    calls = 0

    def forward(self, x):
        x, self.calls = self.stem(x), self.calls + 1
        for layer in self.layers[: 2 if self.calls < 5 else None]:
            x = layer(x)
        return self.head(x)


@pytest.mark.parametrize(
    ("make", "length"), [(Stretching, LENGTH // 8), (partial(Sequences, Dropping), LENGTH)], ids=["longer", "deeper"]
)
def test_a_step_that_grows_by_itself_stays_under_it(by_hand, make, length):
    budget, data = round(by_hand[4] * 1.04), sequences([length] * 9)
    result, _, peaks = with_peaks(data, make=make, memory_budget=budget)
    assert max(peaks) <= budget
    assert_close([result], plain_loop(make, data), 1e-4)


def test_ranks_with_batches_of_different_length_take_one_layout(ranks, by_hand):
    lengths = [[64, 1024, 64, 64, 700, 64, 1024, 64], [64, 64, 1024, 64, 64, 900, 1024, 64]]

    def run(**strategy):
        data = [tuple(column[[rank(), rank()]] for column in batch) for batch in sequences(lengths[rank()])]
        return with_peaks(data, size=2, **strategy)

    plain, budget = ranks(2, run, activation_checkpointing=False), round(by_hand[3])
    results, choices, peaks = zip(*ranks(2, run, memory_budget=budget), strict=True)
    assert [choice[:5] for choice in choices[0]] == [choice[:5] for choice in choices[1]]
    assert choices[0][-2].recomputed > 0 and (choices[0][-1].recomputed, choices[0][-1].kept) == (0, DEPTH)
    assert max(map(max, peaks)) <= budget < max(plain[0][2])
    assert_close(results, plain[0][0], 1e-4)


def test_kept_copies_save_gathers_and_are_counted(ranks):
    class Counting(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            self.profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
            if index == 5:
                self.profile.start()

        def on_train_end(self, *args):
            self.profile.stop()
            self.gathers = sum(event.name.startswith("c10d::_allgather") for event in self.profile.events())

    def run(**strategy):
        make, data = partial(Sequences, partial(Tower, (64 * WIDE,) * DEPTH)), sequences([WIDE] * 6)
        result, choices = train(data, make, 2, [counting := Counting()], **strategy)
        return result, choices[-1], counting.gathers

    (expected, _, gathers), _ = ranks(2, run)
    (result, roomy, fewer), _ = ranks(2, run, memory_budget="1GB")
    (other, tight, between), _ = ranks(2, run, memory_budget=round(roomy.forecast * 0.95))
    assert roomy.kept == DEPTH > tight.kept > 0 and (gathers - fewer, gathers - between) == (DEPTH, tight.kept)
    assert_close([result], expected)
    assert_close([other], expected)


def test_it_sets_only_what_is_left_unset(ranks):
    def run(**strategy):
        return train(STEADY[:4], size=2, memory_budget="1GB", **strategy)[1]

    assert not any(choice.recomputed or choice.tiled for choice in ranks(2, run, activation_checkpointing=True)[0])
    assert not any(choice.kept for choice in ranks(2, run, reshard_after_forward=True)[0])
    assert ranks(2, run, preset="memory")[0][-1][:3] == (0, 0, DEPTH)


def test_it_prints_its_choice_and_its_forecast(by_hand, caplog):
    with caplog.at_level(logging.INFO, "lightning.pytorch.utilities.rank_zero"):
        train(STEADY, memory_budget=round(by_hand[2] * 1.04))
    assert re.search(r"recompute 2 of 6 blocks for a batch of shape \(2, 512, 4\).*a peak of \d.\d MB", caplog.text)


def test_compiled_blocks_are_compiled_once_for_all_choices(by_hand):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    strategy = {"memory_budget": round(by_hand[2] * 1.04), "compile_blocks": {"backend": backend}}
    result, choices = train(data := sequences([LENGTH] * 8), precision="32-true", **strategy)
    torch.compiler.reset()
    assert len(graphs) == 1 and 0 < choices[-1].recomputed < DEPTH
    assert_close([result], plain_loop(Sequences, data))


@pytest.mark.parametrize("size", [1, 2])
def test_where_nothing_fits_it_stops_with_a_budget_that_does(ranks, size):
    errors = ranks.errors(size, train, STEADY, Sequences, size, memory_budget="1.2MB" if size == 1 else "0.7MB")
    assert all("smallest layout" in error and "over the memory_budget" in error for error in errors)
    (enough,) = {re.search(r'memory_budget="(.*)"', error)[1] for error in errors}
    assert ranks(size, train, STEADY, Sequences, size, memory_budget=enough)[0][1][-1].tiled


def test_all_ranks_stop_before_a_late_batch_that_one_cannot_hold(ranks, by_hand):
    class Watched(Sequences):
        def training_step(self, batch, index):
            loss = super().training_step(batch, index)
            assert index < 4, "the long batch has run"
            return loss

    def run():
        train(sequences([LENGTH] * 4 + [LENGTH * (1 + 31 * rank())]), Watched, 2, memory_budget=by_hand[0])

    for error in ranks.errors(2, run):
        assert re.search(r"on rank 1 needs at least .* over the memory_budget", error), error


def test_state_that_cannot_fit_is_refused_before_the_first_step():
    with pytest.raises(SetupError, match="state of AdamW needs at least 912.4 kB.*\\n.*more ranks"):
        train(STEADY, memory_budget="500kB")


class Manual(Sequences):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(self.loss(*batch, index))
        self.optimizers().step()
        self.optimizers().zero_grad()


class OwnCheckpoints(Tower):
    def forward(self, x):
        x = self.stem(x)
        for index, layer in enumerate(self.layers):
            x = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=index == 1) if index < 2 else layer(x)
        return self.head(x)


class Distilling(Sequences):
    def __init__(self):
        super().__init__()
        self.teacher = Tower().requires_grad_(False)

    def loss(self, x, y, index):
        with torch.no_grad():
            target = self.teacher(x)
        return F.mse_loss(self.model(x[:, :200]), target[:, :200]) + F.mse_loss(self.model(x[:, 200:]), y[:, 200:])


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    "make",
    [Manual, partial(Sequences, OwnCheckpoints), Distilling, partial(Sequences, partial(nn.Linear, 4, 1))],
    ids=["manual optimization", "its own checkpoints", "a teacher and two passes", "no blocks"],
)
def test_other_kinds_of_step_train_as_a_plain_loop_within_it(ranks, by_hand, size, make):
    budget = round(by_hand[3] / size * 1.1)
    results, _, peaks = zip(*ranks(size, with_peaks, STEADY, size, make=make, memory_budget=budget), strict=True)
    assert max(map(max, peaks)) <= budget
    assert_close(results, plain_loop(make, STEADY, size=size), 1e-4)


@pytest.mark.parametrize(
    ("typed", "amount"),
    [("70GB", 70e9), (" 64 GiB", 2**36), ("500m", 5e8), (7e10, 7e10), ("0.9", 0.9), ("90 %", 0.9), (1, 1)],
)
def test_an_amount_is_read_as_people_type_it(typed, amount):
    assert FSDP2Strategy(memory_budget=typed).memory_budget.amount == pytest.approx(amount)


@pytest.mark.parametrize("typed", [70, 0, -1, True, "1.5", "150%", "70,5GB", "much", float("inf"), "9" * 5000, [1]])
def test_what_is_no_amount_is_refused(typed):
    with pytest.raises(SetupError, match="with its unit"):
        FSDP2Strategy(memory_budget=typed)


class Penalised(Sequences):
    def loss(self, x, y, index):
        (slope,) = torch.autograd.grad(self.model(x := x.clone().requires_grad_()).sum(), x, create_graph=True)
        return slope.square().mean()


def test_a_gradient_penalty_stays_under_it():
    make, data = partial(Penalised, partial(Tower, (4 * WIDE,) * 4)), sequences([WIDE] * 3)
    budget = round(with_peaks(data[:2], make=make)[2][-1] * 0.93)
    assert max(with_peaks(data, make=make, memory_budget=budget)[2]) <= budget


class Alternating(Sequences):
    """As a GAN whose generator trains in every fifth batch."""

    def __init__(self, toggles):
        super().__init__(small := partial(Tower, (4 * WIDE,) * 3))
        self.generator, self.toggles = small(), toggles

    def loss(self, x, y, index):
        self.generator.requires_grad_(index == 4 or not self.toggles)
        with torch.set_grad_enabled(index == 4 or self.toggles):
            x = x + self.generator(x)
        self.generator.requires_grad_(True)
        return F.mse_loss(self.model(x), y)


@pytest.mark.parametrize("toggles", [False, True], ids=["no_grad", "frozen"])
def test_blocks_that_get_gradients_only_in_some_steps_stay_under_it(by_hand, toggles):
    budget = round(by_hand[0] * 0.7)
    assert max(with_peaks(STEADY[:5], make=partial(Alternating, toggles), memory_budget=budget)[2]) <= budget


class Editing(nn.Module):
    """Its skip connection sees what the blocks do to their inputs."""

    def __init__(self):
        super().__init__()
        blocks = (nn.Sequential(nn.LeakyReLU(0.1, inplace=True), nn.Linear(WIDE, WIDE)) for _ in range(3))
        self.stem, self.layers, self.head = nn.Linear(4, WIDE), nn.ModuleList(blocks), nn.Linear(WIDE, 1)

    def forward(self, x):
        x = skip = self.stem(x)
        for layer in self.layers:
            x = layer(x)
        return self.head(x + skip)


class Adding(Editing):
    def __init__(self):
        super().__init__()
        for layer in self.layers:
            layer[0] = nn.Tanh()

    def forward(self, x):
        x = self.stem(x)
        for layer in self.layers:
            x += layer(x)
        return self.head(x)


@pytest.mark.parametrize("model", [Editing, Adding])
@pytest.mark.parametrize("strategy", [{"memory_budget": "1GB"}, {"activation_checkpointing": "offload"}])
def test_a_block_whose_input_is_changed_in_place_trains_as_a_plain_loop(model, strategy, monkeypatch):
    monkeypatch.setattr(MemoryBudget, "_wanted", lambda budget, *unused: len(budget.layouts) - 2)  # all are recomputed
    make, data = partial(Sequences, model), sequences([WIDE] * 3)
    assert_close([train(data, make, **strategy)[0]], plain_loop(make, data))


def test_the_last_choice_can_be_read_after_the_run():
    trainer = make_trainer(strategy={"memory_budget": "1GB"})
    trainer.fit(Task(), loader(batches(2)))
    assert trainer.strategy.memory_choice.forecast > 0
