import pytest
import torch
from safetensors.torch import load_file

from lightning_mixedprec.cli import main
from tests.checkpoint.runs import run


def test_export_writes_the_weights_and_shows_progress(tmp_path, capsys):
    saved = run(save=tmp_path / "a")
    assert main(["export", str(tmp_path / "a"), str(tmp_path / "out"), "--dtype", "BF16", "--prefix", "head"]) == 0
    assert torch.equal(load_file(tmp_path / "out/model.safetensors")["weight"], saved["head.weight"].bfloat16())
    shown = capsys.readouterr()
    assert "Exporting: 100%" in shown.err and str(tmp_path / "out") in shown.out


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "There is no checkpoint at"),
        (["--dtype", "int4"], "not a floating-point"),
        (["--max-shard-size", "x"], "5GB"),
    ],
)
def test_bad_input_gives_one_line_and_a_failing_status(tmp_path, capsys, options, cause):
    assert main(["export", str(tmp_path / "a"), str(tmp_path / "out"), *options]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and not list(tmp_path.iterdir())
