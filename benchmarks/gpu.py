"""Run the tests on the GPU and every benchmark that needs no network, and write the figures down with the hardware.

    python benchmarks/gpu.py                        # everything
    python benchmarks/gpu.py --only race_speed      # one part, in ten minutes at most

It uses all the GPUs that it sees. On one GPU the strategy still takes its sharded path. A smoke test comes first, and
ends the run if it fails. Another part that fails does not stop the rest, and makes the exit code 1. What needs a
missing library is skipped, with a line. Parts that ran earlier into the same folder stay in the report.
"""

import argparse
import os
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT))  # the project need not be installed

from machine import describe, hardware  # noqa: E402
from race import HEATS, entries_of  # noqa: E402

SMOKE_SECONDS = 90
# Folders of tests, by part. The last takes all the others.
TESTS = {
    "tests_strategy": ("strategy", "fsdp", "parallelize", "memory", "distributed"),
    "tests_precision": ("precision", "optim", "loss", "callbacks"),
    "tests_checkpoints": ("checkpoint", "weights", "released"),
}
TEST_LIBRARIES = ("pytest", "pytest_timeout", "xdist", "hypothesis", "cloudpickle")
LIBRARIES = {
    "checkpoint_export": ("transformers", "safetensors"),
    "loading": ("transformers", "peft", "torchao"),
    "memory_budget": ("transformers", "peft", "diffusers"),
    "parallel": ("transformers",),
}


def parts(folder, device, quick):
    """Each part's arguments to Python, the most telling first."""
    on, step = ["--device", device], ["benchmarks/step.py", "--device", device]
    small = ["--model=tiny", "--rounds=2", "--tokens=16", "--measure=time"] if quick else []
    # Each worker keeps up to three processes on the GPU.
    workers = min(8, max(1, len(os.sched_getaffinity(0)) // 2))
    pytest = [
        "-m",
        "pytest",
        *on,
        "-q",
        "--tb=short",
        "--skip-missing",
        "--long",
        "-n",
        workers,
        *(["-m", "core"] * quick),
    ]
    tests = {name: [f"tests/{folder}" for folder in folders] for name, folders in TESTS.items()}
    others = [f"--ignore={path}" for paths in tests.values() for path in paths]
    racing = [*step, *(["--model=tiny"] * quick), "--race"]
    on_gpu_only = {
        "memory_budget": ["benchmarks/memory_budget.py", *(["--only=ViT", "--layers=1"] if quick else [])],
        "parallel": ["benchmarks/parallel.py", *(["--layers=2"] if quick else [])],
    }
    return {
        **{name: [*pytest, *paths] for name, paths in (tests | {"tests_others": others}).items()},
        **{
            f"race_{name}": [*racing, *entries_of(heat), "--json", folder / f"race_{name}.json"]
            for name, heat in HEATS.items()
        },
        "loss": ["benchmarks/loss.py", *on, *(["--tokens=64", "--rounds=2"] if quick else [])],
        "step": [*step, *small, "--json", folder / "step.json"],
        "variants": [*step, *small, "--variants", "--json", folder / "variants.json"],
        "optimizer": ["benchmarks/optimizer.py", *on, *(["--model=distilgpt2", "--repeats=2"] if quick else [])],
        "setup_scaling": ["benchmarks/setup_scaling.py", *on, *(["--tensors", "30", "90"] if quick else [])],
        "convergence": [
            *("benchmarks/convergence.py", *on, "--results", folder / "convergence.json"),
            *(["--steps=20"] if quick else ["--steps=500"]),
        ],
        "fake_70b": ["benchmarks/fake_70b.py", "--only=B", *(["--layers=1"] if quick else [])],
        **(on_gpu_only if device == "cuda" else {}),
        "checkpoint": ["benchmarks/checkpoint.py"],
        "checkpoint_export": ["benchmarks/checkpoint_export.py"],
        "loading": ["benchmarks/loading.py"],
    }


def missing_libraries(part):
    needed = TEST_LIBRARIES if part.startswith("tests_") else LIBRARIES.get(part, ())
    return [name for name in needed if find_spec(name) is None]


def run(arguments, log, limit):
    """How the command ended: "passed", or why not."""
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with log.open("w") as output, log.with_suffix(".err").open("w") as errors:
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=ROOT, env=environment, stdout=output, stderr=errors
        )
        try:
            return "passed" if process.wait(limit) == 0 else f"FAILED with exit code {process.returncode}"
        except subprocess.TimeoutExpired:
            return f"FAILED: stopped after {limit} s"
        finally:
            if process.poll() is None:  # its ranks would keep the GPUs
                for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                    member.kill()


def run_part(name, arguments, folder, limit):
    """Writes the part's section of the report. Returns whether it failed."""
    log, started, arguments = folder / f"{name}.log", time.monotonic(), list(map(str, arguments))
    missing = missing_libraries(name)
    outcome = f"skipped: {', '.join(missing)} not installed" if missing else run(arguments, log, limit)
    print(heading := f"{name}: {outcome} ({time.monotonic() - started:.0f} s)", flush=True)
    lines = [f"## {heading}", f"{time.strftime('%Y-%m-%d')}; {describe(hardware())}", f"`python {' '.join(arguments)}`"]
    lines += [] if missing else [log.read_text().strip()]
    if failed := outcome.startswith("FAILED"):
        lines.append(f"```\n{log.with_suffix('.err').read_text()[-4000:]}\n```")
    log.with_suffix(".md").write_text("\n\n".join(lines) + "\n")
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"), help="the folder for report.md and the logs")
    parser.add_argument("--only", nargs="+", choices=["smoke", *parts(ROOT, "cuda", False)])
    parser.add_argument("--limit", type=int, default=500, help="seconds for each part after the smoke test")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu tries this command out")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, whose figures mean nothing")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("Torch sees no CUDA device. To try this command without one, add --device cpu --quick.")
    folder = options.out.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    commands = {"smoke": ["benchmarks/smoke.py", options.device], **parts(folder, options.device, options.quick)}
    report, failed = folder / "report.md", []
    for name, arguments in commands.items():
        if name != "smoke" and options.only and name not in options.only:
            continue
        if run_part(name, arguments, folder, SMOKE_SECONDS if name == "smoke" else options.limit):
            failed.append(name)
        sections = [path.read_text() for part in commands if (path := folder / f"{part}.md").exists()]
        report.write_text("\n".join([f"# Tests and benchmarks on {options.device}\n", *sections]))
        if failed == ["smoke"]:
            break
    print(f"Wrote {report}")
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
