"""The benchmarks that check something, at sizes that are quick. No time is judged here."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.cpu_only

ROOT = Path(__file__).parents[2]


def run(*arguments):
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.long
def test_one_rank_of_512_holds_and_receives_what_the_plan_says():
    output = run("benchmarks/fake_70b.py", "--layers=1", "--only", "B, 8 replicas")
    layer, root = 2 * 8192 * (8192 + 1024 + 1) + 3 * 8192 * 28672, 2 * 128256 * 8192 + 8192
    shard = f"{4 * (layer + root) // 64:,}"
    assert f"| weights | {shard} | {shard} |" in output


@pytest.mark.skipif(not os.environ.get("EXHAUSTIVE"), reason="starts three processes; set EXHAUSTIVE=1")
def test_the_race_times_training_evaluation_and_generation(tmp_path):
    run(
        "benchmarks/step.py",
        "--device=cpu",
        "--race",
        "llama:hand+infer",
        "llama:ours+infer",
        f"--json={tmp_path / 'race.json'}",
    )
    results = json.loads((tmp_path / "race.json").read_text())
    ours, peer = results["llama:ours+infer"], results["llama:hand+infer"]
    assert ours["loss"] == pytest.approx(peer["loss"], rel=1e-3)
    assert all(ours[stage]["median"] > 0 for stage in ("step", "evaluation", "token"))


@pytest.mark.long
def test_the_gpu_command_writes_a_report_in_which_all_contenders_reach_the_same_losses(tmp_path):
    run("benchmarks/gpu.py", "--device=cpu", "--quick", "--only=step", f"--out={tmp_path}")
    results = json.loads((tmp_path / "step.json").read_text())
    assert results["hardware"]["cpu"] in (tmp_path / "report.md").read_text()
    assert [name for name, result in results["bf16"].items() if "absent" in result] == ["Accelerate"]
    assert results["fp16"]["ours B"]["calls"] == {"gather": 5, "reduce_scatter": 3, "all_reduce": 1}
    assert results["fp16"]["ours B"]["loss_difference"] < 1e-3
