"""Run the tests on the GPU and every benchmark that needs no network, and write the figures down with the hardware.

    python benchmarks/gpu.py

It uses all the GPUs that it sees. On one GPU the strategy still takes its sharded path. A part that fails does not
stop the others, and makes the exit code 1.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch
from machine import describe, hardware

ROOT = Path(__file__).parents[1]


def parts(folder, device, quick):
    """Each part's arguments to Python, the most telling first."""
    on, step = ["--device", device], ["benchmarks/step.py", "--device", device]
    small = ["--model=tiny", "--rounds=2", "--tokens=16", "--measure=time"] if quick else []
    return {
        "tests": ["-m", "pytest", *on, "-q", "--tb=short", *(["tests/test_smoke.py"] if quick else ["-n", "4"])],
        "race": [*step, "--race", "--json", folder / "race.json"],
        "loss": ["benchmarks/loss.py", *on, *(["--tokens=64", "--rounds=2"] if quick else [])],
        "step": [*step, *small, "--json", folder / "step.json"],
        "variants": [*step, *small, "--variants", "--json", folder / "variants.json"],
        "optimizer": ["benchmarks/optimizer.py", *on, *(["--model=distilgpt2", "--repeats=2"] if quick else [])],
        "setup_scaling": ["benchmarks/setup_scaling.py", *on, *(["--tensors", "30", "90"] if quick else [])],
        "convergence": ["benchmarks/convergence.py", *on, "--results", folder / "convergence.json"],
        "fake_70b": ["benchmarks/fake_70b.py", *(["--layers=1", "--only=B"] if quick else [])],
        "checkpoint": ["benchmarks/checkpoint.py"],
        "checkpoint_export": ["benchmarks/checkpoint_export.py"],
        "loading": ["benchmarks/loading.py"],
    }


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


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"), help="the folder for report.md and the logs")
    parser.add_argument("--only", nargs="+", choices=parts(ROOT, "cuda", False))
    parser.add_argument("--limit", type=int, default=1800, help="seconds for each part")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu tries this command out")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, whose figures mean nothing")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("Torch sees no CUDA device. To try this command without one, add --device cpu --quick.")
    folder = options.out.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    report, failed = folder / "report.md", []
    sections = [f"# Tests and benchmarks on {options.device}", f"{time.strftime('%Y-%m-%d')}; {describe(hardware())}"]
    for name, arguments in parts(folder, options.device, options.quick).items():
        if options.only and name not in options.only:
            continue
        log, started = folder / f"{name}.log", time.monotonic()
        outcome = run(list(map(str, arguments)), log, options.limit)
        print(heading := f"{name}: {outcome} ({time.monotonic() - started:.0f} s)", flush=True)
        sections += [f"## {heading}", f"`python {' '.join(map(str, arguments))}`", log.read_text().strip()]
        if outcome != "passed":
            failed.append(name)
            sections.append(f"```\n{log.with_suffix('.err').read_text()[-4000:]}\n```")
        report.write_text("\n\n".join(sections) + "\n")
    print(f"Wrote {report}")
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
