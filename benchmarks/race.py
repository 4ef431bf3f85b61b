"""Whole steps of transformers models on one device, beside the loops that a user could pick instead.

`step.py --race` runs this. Real models do not fit side by side, so each entrant has a process. They compile together,
and are then timed one at a time.
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from machine import describe, hardware, table

# Each entry's peer, and the most that its time and its peak memory should be of the peer's.
TARGETS = {
    "llama:ours+infer": ("llama:hand+infer", 1.0, 1.0),
    "llama:ours+link": ("llama:hand+link", 1.0, 1.0),
    "llama:single+speed+master": ("llama:expert", 0.92, 0.85),
    "llama:ours+speed+master": ("llama:expert", 0.92, 0.85),
    "llama:ours+speed+master+link": ("llama:expert+link", 0.92, 0.85),
    "llama:single+memory": ("llama:stock", 1.15, 0.45),
    "gpt2:single+speed": ("gpt2:stock", 0.45, None),
    "wide:single+speed+fp8+auto": ("wide:single+speed", 0.75, None),
    "llama:single+speed+fp8+auto": ("llama:single+speed", 1.0, None),
}
ALL = list(dict.fromkeys(name for entry, (peer, *_) in TARGETS.items() for name in (peer, entry)))
# Without a GPU the models are tiny, and the figures only show that the command works.
WITHOUT_GPU = ["llama:hand+infer", "llama:ours+infer"]
LOSS_TOLERANCE, TURN_SECONDS = 0.05, 120


def race(entries, device, profiles=None):
    """Prints each row as it comes. Returns the figures, and the entries that failed."""
    entries = entries or (ALL if device == "cuda" else WITHOUT_GPU)
    print(f"Medians, with quartiles. {describe(hardware())}\n", flush=True)
    results = {}
    with ExitStack() as stack:
        started = {entry: start(entry, device, profiles, stack) for entry in entries}
        for process, _ in started.values():
            process.stdout.readline()
        for entry, (process, log) in started.items():
            try:
                results[entry] = json.loads(process.communicate("\n", timeout=TURN_SECONDS)[0])
                print(f"    {entry:32}{row(results[entry])}", flush=True)
            except (subprocess.TimeoutExpired, json.JSONDecodeError):
                process.kill()
                log.seek(0)
                print(f"    {entry:32}FAILED\n{log.read()[-3000:]}", flush=True)
    failed, rows = [entry for entry in entries if entry not in results], []
    for entry, (peer, time, memory) in TARGETS.items():
        if entry in results and peer in results:
            ours, theirs = results[entry], results[peer]
            times = verdict(ours["step"]["median"] / theirs["step"]["median"], time)
            peaks = verdict(ours["peak"] / theirs["peak"], memory) if theirs["peak"] else ""
            rows.append({"Entry": entry, "Peer": peer, "Time": times, "Peak memory": peaks})
            if "link" not in entry and not abs(ours["loss"] / theirs["loss"] - 1) < LOSS_TOLERANCE:
                failed.append(f"{entry} (its loss is not its peer's)")
    if rows:
        print(f"\n{table(rows)}")
    return results, failed


def start(entry, device, profiles, stack):
    command = [sys.executable, Path(__file__).with_name("entrants.py"), entry, device]
    if profiles is not None:
        profiles.mkdir(parents=True, exist_ok=True)
        command.append(profiles / f"{entry.replace(':', '_').replace('+', '_')}.txt")
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1", "LOCAL_RANK": "0"}
    log = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
    process = subprocess.Popen(command, env=environment, text=True, **pipes)
    stack.callback(process.kill)
    return process, log


def row(figures):
    text = "{median:6.1f} ms ({low:.1f}-{high:.1f})".format(**figures["step"])
    text += f"  {figures['peak'] / 1e9:4.1f} GB" if figures["peak"] else ""
    others = (f"  {stage} {figures[stage]['median']:.1f} ms" for stage in ("evaluation", "token") if stage in figures)
    return f"{text}  loss {figures['loss']:.3f}{''.join(others)}"


def verdict(ratio, limit):
    if limit is None:
        return f"{ratio:.2f}"
    return f"{ratio:.2f}, target {limit:.2f}, {'met' if round(ratio, 2) <= limit else 'MISSED'}"
