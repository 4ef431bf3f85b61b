"""Another strategy's argument gets an answer, and it is the guide's."""

import inspect
from pathlib import Path

import lightning as L
import pytest

from lightning_mixedprec import FSDP2Strategy
from lightning_mixedprec.strategy.translation import TRANSLATIONS

GUIDE = (Path(__file__).parents[2] / "docs/guides/migrate.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("strategy", TRANSLATIONS)
def test_each_argument_is_taken_or_answered(strategy):
    theirs = inspect.signature(getattr(L.pytorch.strategies, strategy)).parameters
    for name in theirs.keys() - inspect.signature(FSDP2Strategy).parameters.keys() - {"kwargs"}:
        with pytest.raises(TypeError, match=f"no argument {name}. (For|It is) .*Strategy's"):
            FSDP2Strategy(**{name: None})
    for names, advice in TRANSLATIONS[strategy].items():
        assert f"| `{strategy}` | `{'`, `'.join(names.split())}` | {advice} |" in GUIDE


def test_a_slip_gets_the_nearest_name():
    with pytest.raises(TypeError, match="Did you mean cpu_offload"):
        FSDP2Strategy(cpu_ofload=True)


def test_fabric_is_told_that_it_is_not_supported():
    with pytest.raises(ValueError, match="Fabric is not supported"):
        L.Fabric(strategy=FSDP2Strategy(), accelerator="cpu")
