import json

import pytest
import torch

from lightning_mixedprec.cli import main
from tests.checkpoint.runs import Net, flip, run


@pytest.mark.parametrize("kind", ["sharded", "full"])
def test_inspect_reports_the_run_and_finds_a_flipped_bit(ranks, tmp_path, capsys, kind):
    path = tmp_path / "a"
    saved = ranks(2, run, precision="16-mixed", strategy={"checkpoint_format": kind}, save=path)[0]
    parameters = sum(parameter.numel() for parameter in Net().parameters())

    assert main(["inspect", str(path), "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["global_step"], facts["world_size"], facts["loss_scale"]) == (6, 2, saved["/scale"])
    assert facts["bytes"]["weights"] == {"fp32": 4 * (parameters + Net().table.numel())}

    assert main(["inspect", str(path), "--tensors"]) == 0
    text = capsys.readouterr().out
    assert "16-mixed" in text and "checksums match" in text
    assert "trainable: storage fp32, compute fp16, reduce fp32" in text and "blocks.1.norm.bias" in text

    file = max(path.glob("__1_*")) if path.is_dir() else path
    flip(file, file.stat().st_size // 2)
    assert main(["inspect", str(path)]) == 1
    assert str(file) in capsys.readouterr().err


def test_one_file_of_a_folder_gets_one_line(tmp_path, capsys):
    run(save=tmp_path / "a")
    assert main(["inspect", str(next((tmp_path / "a").glob("__0_*")))]) == 1
    assert "give the folder" in capsys.readouterr().err


def test_inspect_reads_a_stock_file_and_names_a_file_that_is_no_checkpoint(tmp_path, capsys):
    torch.save({"state_dict": {"w": torch.zeros(250)}, "global_step": 7, "epoch": 1}, tmp_path / "a")
    assert main(["inspect", str(tmp_path / "a")]) == 0
    text = capsys.readouterr().out
    assert "from stock Lightning" in text and "7 (epoch 1)" in text and "1.0 kB fp32" in text
    (tmp_path / "b").write_text("hello")
    assert main(["inspect", str(tmp_path / "b")]) == 1
    assert "not a checkpoint" in capsys.readouterr().err
