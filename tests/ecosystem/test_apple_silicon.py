"""Where torch offers MPS, Lightning refuses a parallel strategy unless it is told which accelerator to use."""

import ast
import platform
import re
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.fabric.accelerators import MPSAccelerator

from lightning_mixedprec import FSDP2Strategy
from tests.training import Task, assert_close, batches, fit, plain_loop

pytestmark = pytest.mark.cpu_only

ROOT = Path(__file__).parents[2]


@pytest.fixture
def apple_silicon(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(platform, "processor", lambda: "arm")
    MPSAccelerator.is_available.cache_clear()
    yield
    MPSAccelerator.is_available.cache_clear()


def test_the_error_says_what_to_type_and_that_works(apple_silicon):
    with pytest.raises(ValueError, match=re.escape("`strategy=FSDP2Strategy()`") + ".*`accelerator='cpu'`"):
        L.Trainer(strategy=FSDP2Strategy())
    assert_close([fit(Task, batches(2), accelerator="cpu")], plain_loop(Task, batches(2)))


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_every_example_names_its_accelerator(example):
    for node in ast.walk(ast.parse(example.read_bytes())):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("Trainer"):
            assert "accelerator" in [keyword.arg for keyword in node.keywords]
