"""The strategy has every wait that a GPU needs, and needs every wait that it has."""

from functools import cache

import pytest

from tests.streams.checker import Checker
from tests.streams.scenarios import ON_FOUR_RANKS, SCENARIOS
from tests.streams.waits import waits_in

pytestmark = [pytest.mark.core, pytest.mark.cpu_only]

# Functions whose wait is not there to protect memory.
OTHER_PURPOSES = {
    "seconds": "`compare` stops its clock when the GPU has finished",
    "finish_run": "a stuck collective must show while the watchdog still runs",
    "drains": "after an error, it asks whether the GPU is stuck",
}


def watch(name, folder, waits):
    with Checker(waits) as checker:
        SCENARIOS[name](folder)
    return checker.faults, checker.reached, set(checker.needed)


@pytest.fixture(scope="module")
def outcomes(ranks, tmp_path_factory):
    """For each rank, a scenario's faults, the waits that it reached and those that it needed."""

    @cache
    def run(name):
        return ranks(4 if name in ON_FOUR_RANKS else 2, watch, name, tmp_path_factory.mktemp("run"), waits_in())

    return run


@pytest.mark.parametrize("name", SCENARIOS)
def test_there_is_no_race(outcomes, name):
    for faults, _, _ in outcomes(name):
        assert not faults, "\n".join(faults)


def test_taking_out_any_one_wait_makes_a_race(outcomes):
    _, reached, needed = zip(*(outcome for name in SCENARIOS for outcome in outcomes(name)), strict=True)
    waits = {wait.name for wait in waits_in() if wait.certain}.union(*reached)
    unproven = sorted(name for name in waits.difference(*needed) if name.partition(":")[0] not in OTHER_PURPOSES)
    assert any(needed)
    assert not unproven, "Add a scenario that has a race without this wait, or delete the wait"
