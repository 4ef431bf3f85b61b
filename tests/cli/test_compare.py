"""The `compare` command, against plain loops and against sums worked out by hand."""

import io
import json
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch

from lightning_mixedprec.cli import main
from lightning_mixedprec.diagnostics.compare.results import Comparison, Outcome
from tests.cli.programs import Regression
from tests.device import CUDA, DEVICE, shares_a_card
from tests.training import WIDTH, batches

MODEL, DATA = "tests.cli.programs:Regression", "tests.cli.programs:Data"


def compare(out, *arguments):
    with redirect_stdout(printed := io.StringIO()):
        status = main(["compare", "--accelerator", DEVICE, "--warmup", "2", "--out", str(out), *map(str, arguments)])
    assert status == 0
    return printed.getvalue()


def by_mode(printed):
    return {outcome["mode"]: outcome for outcome in json.loads(printed)["outcomes"]}


def plain_losses(dtype, steps):
    torch.manual_seed(0)
    module, losses = Regression().to(DEVICE), []
    optimizer = module.configure_optimizers()
    for batch in (batches(3) * steps)[:steps]:
        with torch.autocast(DEVICE, dtype, enabled=dtype is not None):
            loss = module.training_step([column.to(DEVICE) for column in batch], 0)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("size", [1, 2])
def test_each_curve_is_that_of_a_plain_loop_from_the_same_seed(ranks, tmp_path, size):
    if shares_a_card(size):
        pytest.skip("needs two GPUs")
    arguments = [MODEL, "--data", "tests.cli.programs:data", "--steps", 5, "--devices", size, "--json"]
    first, *others = ranks(size, compare, tmp_path / "page.html", *arguments)
    modes, exact = by_mode(first), plain_losses(None, 5)
    assert others == [""] * (size - 1)
    assert modes["fp32"]["losses"] == pytest.approx(exact, rel=1e-5)
    assert modes["bf16"]["losses"] == pytest.approx(plain_losses(torch.bfloat16, 5), rel=1e-6 if size == 1 else 5e-3)
    gap = sum(abs(a - b) for a, b in zip(modes["bf16"]["losses"], exact, strict=True)) / sum(exact)
    assert gap > 1e-5 and modes["bf16"]["loss_gap"] == pytest.approx(gap, abs=1e-6)
    assert 0 < abs(modes["fp16"]["losses"][0] - exact[0]) < 1e-3 * exact[0]
    tf32 = CUDA and torch.cuda.get_device_capability() >= (8, 0)
    assert (modes["tf32"]["status"], modes["tf32"]["step_seconds"] is None) == (
        "native" if tf32 else "unavailable",
        not tf32,
    )
    assert (tmp_path / "page.html").read_text().count("<polyline") == (8 if tf32 else 6)


@pytest.mark.cpu_only
def test_memory_is_what_the_tensors_of_a_step_take(tmp_path):
    rows, width = 512, 256
    sizes = ["--arg", f"width={width}", "--data", DATA, "--data-arg", f"size={rows}"]
    modes = by_mode(compare(tmp_path / "page.html", MODEL, *sizes, "--modes", "FP32,bf16", "--steps", 3, "--json"))
    # The input and tanh's output, then the prediction and the target, which the loss keeps in fp32.
    assert modes["fp32"]["saved_activation_bytes"] == rows * (4 * (WIDTH + width) + 8)
    assert modes["bf16"]["saved_activation_bytes"] == rows * (2 * (WIDTH + width) + 8)
    # At the peak tanh's output is alive, with the gradients on both sides of it.
    resident = 3 * 4 * sum(parameter.numel() for parameter in Regression(width).parameters())
    assert modes["fp32"]["peak_bytes"] == pytest.approx(resident + 3 * 4 * rows * width, rel=0.03)


@pytest.mark.cpu_only
def test_a_step_is_all_of_its_batches_and_a_config_file_is_followed(tmp_path, capsys):
    config = Path(__file__).with_name("run.yaml")
    arguments = [config, "--devices", 1, "--steps", 3, "--modes", "fp32,tf32", "--arg", "pause=0.02"]
    lines = compare(tmp_path / "page.html", *arguments).splitlines()
    assert "seed 7" in lines[0] and "not run: no hardware" in lines[3]
    assert float(lines[2].split()[1].replace(",", "")) >= 2 * 20  # two batches, each of which sleeps
    assert "Every mode stores weights in fp32" in lines[4]
    assert "3/3" in capsys.readouterr().err


@pytest.mark.parametrize("setting", ["autocast_dtype=bf16", "mp_policy={param_dtype: bf16, reduce_dtype: fp32}"])
def test_the_mode_wins_over_a_compute_dtype_in_the_strategy(tmp_path, setting):
    arguments = [MODEL, "--data", "tests.cli.programs:data", "--steps", 3, "--modes", "fp32", "--strategy-arg", setting]
    printed = compare(tmp_path / "page.html", *arguments)
    assert f"{plain_losses(None, 3)[-1]:.5g}" in printed and "Each mode sets its own compute dtype" in printed


@pytest.mark.parametrize("size", [1, 2])
def test_a_mode_that_raises_costs_only_its_own_row(ranks, tmp_path, capfd, size):
    if shares_a_card(size):
        pytest.skip("needs two GPUs")
    arguments = ["--data", "tests.cli.programs:data", "--steps", 3, "--devices", size, "--modes", "fp32,fp16,bf16"]
    modes = by_mode(ranks(size, compare, tmp_path / "page.html", "tests.cli.programs:Masking", *arguments, "--json")[0])
    assert [len(mode["losses"]) for mode in modes.values()] == [3, 0, 3]
    assert "overflow" in modes["fp16"]["warning"] and "(programs.py:" in modes["fp16"]["warning"]
    assert "failed: RuntimeError" in (tmp_path / "page.html").read_text()
    assert "unknown size" not in capfd.readouterr().err


def test_a_mode_that_skipped_its_steps_or_lost_accuracy_is_flagged_and_claims_no_gain():
    runs = {"fp32": (0, 1.0), "tf32": (0, 1.001), "bf16": (0, 1.48), "fp16": (4, 1.0)}
    outcomes = [Outcome(mode, "native", 1.0, 999, 1, skips, [loss] * 4) for mode, (skips, loss) in runs.items()]
    *_, close, far, skipping = str(Comparison("CPU", 1, 0, 1, outcomes)).splitlines()
    assert "finds" not in close and "lost accuracy" in far
    assert "skipped 4 of 4" in skipping and "1.00x" not in skipping and "999" not in skipping


def test_a_loss_that_is_not_finite_is_pointed_out():
    outcomes = [Outcome(mode, "native", 1.0, 1, 1, 0, [1.0, last]) for mode, last in (("fp32", 1), ("fp16", torch.inf))]
    *_, healthy, broken = str(Comparison("CPU", 1, 0, 1, outcomes)).splitlines()
    assert "NonFiniteTracer" in broken and "%" not in broken and "NonFiniteTracer" not in healthy


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([MODEL], "Pass --data"),
        ([MODEL, "--modes", "fp8"], "Use one of: fp32, tf32, bf16, fp16"),
        ([MODEL, "--steps", "5"], "--steps='5' must be a whole number, 6 or more"),
        (["gpt2"], "has no training_step"),
        ([DATA], "not a LightningModule"),
    ],
)
def test_bad_input_is_refused_with_the_cause(tmp_path, capsys, arguments, message):
    assert main(["compare", *arguments, "--accelerator", "cpu", "--out", str(tmp_path / "page.html")]) == 1
    assert message in capsys.readouterr().err
