"""Checkpoints in format 1, which every version must resume. Never write them again; add a folder for a new format."""

import json
import re
import zlib
from pathlib import Path

import lightning as L
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

from lightning_mixedprec import MasterAdamW, export
from tests.checkpoint.runs import differences, restored, run, state_of, weights
from tests.device import CUDA

FOLDER = Path(__file__).parent / "format1"


class Fixed(L.LightningModule):
    """The module in the saved files, which were written on two ranks after the second of three batches."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.25), nn.Linear(3, 3), nn.Linear(3, 1))
        self.layers[2].weight = self.layers[0].weight

    def training_step(self, batch):
        return self.layers(batch).float().square().mean()

    def configure_optimizers(self):
        return MasterAdamW(self.parameters(), lr=0.01, exp_avg_dtype="bf16")


OPTIONS = {"precision": "16-mixed", "data": lambda: DataLoader(torch.arange(36.0).view(12, 3) / 36, batch_size=2)}


def saved_state():
    """Taken from the live run, not through the checkpoint code."""
    return load_file(FOLDER / "state.safetensors")


@pytest.mark.parametrize("name", ["sharded", "full.ckpt"])
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.core
def test_a_format_1_checkpoint_resumes(ranks, size, name):
    def story():
        module = Fixed()
        return restored(FOLDER / name, module, weights_only=True, max_epochs=1, **OPTIONS), state_of(module.trainer)

    start, end = ranks(size, story)[0]
    assert differences(start, saved_state()) == [] and end["/step"] > 2
    if size == 2 and not CUDA:  # the masks are those of the CPU's generator
        # Close rather than equal, since kernels differ between machines. Another dropout mask would be far off.
        torch.testing.assert_close(weights(end), load_file(FOLDER / "next.safetensors"), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["sharded", "full.ckpt"])
def test_a_format_1_checkpoint_exports(tmp_path, name):
    out = export(FOLDER / name, tmp_path / "out")
    assert differences(load_file(f"{out}/model.safetensors"), weights(saved_state())) == []


def test_the_documented_layout_is_enough_to_read_a_new_checkpoint(tmp_path):
    saved = run(Fixed(), save=tmp_path / "a", **OPTIONS)
    data = (tmp_path / "a/.metadata").read_bytes()
    length, crc = (int(field, 16) for field in re.fullmatch(rb"\nmixedprec-index (\w+) (\w+)\n", data[-43:]).groups())
    index = json.loads(data[-43 - length : -43])
    assert zlib.crc32(data[:-43]) == crc and index["lightning_mixedprec_format"] == 1
    ((_, _, file, _, _, start, values_crc, _),) = index["items"]["state_dict.layers.0.weight"]["chunks"]
    values = (tmp_path / "a" / list(index["files"])[file]).read_bytes()[start : start + 36]
    assert values == saved["layers.0.weight"].numpy().tobytes() and zlib.crc32(values) == values_crc

    run(Fixed(), save=tmp_path / "b", strategy={"checkpoint_format": "full"}, **OPTIONS)
    data = (tmp_path / "b").read_bytes()
    assert data[-36:] == b"mixedprec-format 0001 crc32 %08x" % zlib.crc32(data[:-8])
