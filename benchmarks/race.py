"""Whole steps of transformers models on one device, beside the loops that a user could pick instead.

`step.py --race` runs this. Real models do not fit side by side, so each entrant has a process. A few compile together,
and are then timed one at a time. On the simulated GPU nothing is timed: launches and waits are counted.
On a CPU the entrants of one smaller model stay alive in this process, and take turns.
"""

import json
import os
import select
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch.distributed as dist
from entrants import WARM_UP, Entry, taking_turns
from machine import SIMULATED, be_quiet, describe, hardware, keep_freed_memory, table, verdict
from turns import Loop, shown, spread

# Each entry's peer, and the most that its time and its peak memory should be of the peer's.
HEATS = {
    "defaults": {
        "llama:ours+infer": ("llama:hand+infer", 1.0, 1.0),
        "llama:ours+link": ("llama:hand+link", 1.0, 1.0),
    },
    "speed": {
        "llama:single+speed+master": ("llama:expert", 0.92, 0.85),
        "llama:ours+speed+master": ("llama:expert", 0.92, 0.85),
        "llama:ours+speed+master+link": ("llama:expert+link", 0.92, 0.85),
    },
    "stock": {
        "llama:single+memory": ("llama:stock", 1.15, 0.45),
        "gpt2:single+speed": ("gpt2:stock", 0.45, None),
    },
    "fp8": {
        "wide:single+speed+fp8+auto": ("wide:single+speed", 0.75, None),
        "llama:single+speed+fp8+auto": ("llama:single+speed", 1.0, None),
    },
}
TARGETS = {entry: target for heat in HEATS.values() for entry, target in heat.items()}
# What the simulated GPU can judge: the most launches and reserved memory, as shares of the peer's.
COUNTED = {"llama:ours+speed+master": (0.70, 0.85)}
ON_CPU = {
    "cpu:stock": ("cpu:expert", None),
    "cpu:single+speed+master": ("cpu:expert", 0.80),
    "cpu:ours+speed+master": ("cpu:expert", 0.80),
}
ROUNDS = 15
LOSS_TOLERANCE = 0.05
# More do not fit an 80 GB card as they warm up.
TOGETHER = 4
WARM_UP_SECONDS, TURN_SECONDS = (300, 900) if SIMULATED else (300, 120)


def entries_of(targets):
    return list(dict.fromkeys(name for entry, (peer, *_) in targets.items() for name in (peer, entry)))


def race(entries, device, profiles=None, tiny=False):
    """Prints each row as it comes. Returns the figures, and the entries that failed."""
    entries = entries or entries_of(TARGETS if device == "cuda" else ON_CPU)
    if device == "cpu" and all(entry.startswith("cpu:") for entry in entries):
        return race_in_turns(entries, tiny)
    heading = "Simulated, with no times: the counts are of one step." if SIMULATED else "Medians, with quartiles."
    print(f"{heading} {describe(hardware())}\n", flush=True)
    missing = {entry: library for entry in entries if (library := Entry.parse(entry, device).missing_library())}
    for entry, library in missing.items():
        print(f"    {entry:32}skipped: {library} is not installed")
    entries, results = [entry for entry in entries if entry not in missing], {}
    for first in range(0, len(entries), TOGETHER):
        results |= run_together(entries[first : first + TOGETHER], device, profiles, tiny)
    failed, rows = [entry for entry in entries if entry not in results], []
    for entry, (peer, time_limit, memory_limit) in TARGETS.items():
        if entry in results and peer in results:
            ours, theirs, cells = results[entry], results[peer], {"Entry": entry, "Peer": peer}
            if not SIMULATED:
                cells["Time"] = verdict(ours["step"]["median"] / theirs["step"]["median"], time_limit)
            launches, reserved = COUNTED.get(entry, (None, None))
            if SIMULATED:
                cells["Launches"] = verdict(ours["launches"] / theirs["launches"], launches)
            if theirs["peak"]:
                cells["Peak memory"] = verdict(ours["peak"] / theirs["peak"], memory_limit)
                cells["Reserved"] = verdict(ours["reserved"] / theirs["reserved"], reserved)
            rows.append(cells)
            if device == "cuda" and not tiny:
                failed += [f"{entry} ({name.lower()})" for name, cell in cells.items() if cell.endswith("MISSED")]
            if not SIMULATED and "link" not in entry and not abs(ours["loss"] / theirs["loss"] - 1) < LOSS_TOLERANCE:
                failed.append(f"{entry} (its loss is not its peer's)")
    if rows:
        print(f"\n{table(rows)}")
    return results, failed


def race_in_turns(entries, tiny):
    be_quiet()
    keep_freed_memory()
    dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
    parsed, rounds = {entry: Entry.parse(entry, "cpu", tiny) for entry in entries}, 2 if tiny else ROUNDS
    dtype = "bf16" if parsed[entries[0]].in_16_bits else "fp32, as this CPU has no bf16 matmul"
    print(f"Medians, with quartiles. In {dtype}. {describe(hardware())}\n", flush=True)
    loops, times = {}, {entry: [] for entry in entries}
    for name, entry in parsed.items():
        loops[name] = Loop(partial(taking_turns, steps=WARM_UP + rounds + 1), entry)
        loops[name].advance(WARM_UP)
    for index in range(rounds):
        for name in entries[index % len(entries) :] + entries[: index % len(entries)]:
            times[name].append(loops[name].advance(1)[0])
    results = {name: {"step": spread(times[name]), "loss": loop.losses[-1].item()} for name, loop in loops.items()}
    rows, failed = [], []
    for name, result in results.items():
        loops[name].finish()
        peer, limit = ON_CPU.get(name, (None, None))
        cell = verdict(result["step"]["median"] / results[peer]["step"]["median"], limit) if peer in results else ""
        rows.append(
            {
                "": name,
                "Step, ms": shown(result["step"], 1000, 0),
                "To the expert": cell,
                "Loss": f"{result['loss']:.3f}",
            }
        )
        if cell.endswith("MISSED") and not tiny:
            failed.append(f"{name} (time)")
        if peer in results and not abs(result["loss"] / results[peer]["loss"] - 1) < LOSS_TOLERANCE:
            failed.append(f"{name} (its loss is not its peer's)")
    print(table(rows))
    return results, failed


def run_together(entries, device, profiles, tiny):
    results = {}
    with ExitStack() as stack:
        started = {entry: start(entry, device, profiles, tiny, stack) for entry in entries}
        deadline = time.monotonic() + WARM_UP_SECONDS
        for process, log in started.values():
            if select.select([process.stdout], [], [], max(deadline - time.monotonic(), 0))[0]:
                process.stdout.readline()
            else:
                process.kill()
                print(f"It was still warming up after {WARM_UP_SECONDS} s.", file=log, flush=True)
        for entry, (process, log) in started.items():
            try:
                results[entry] = json.loads(process.communicate("\n", timeout=TURN_SECONDS)[0])
                print(f"    {entry:32}{row(results[entry])}", flush=True)
            except (subprocess.TimeoutExpired, json.JSONDecodeError):
                process.kill()
                log.seek(0)
                print(f"    {entry:32}FAILED\n{log.read()[-3000:]}", flush=True)
    return results


def start(entry, device, profiles, tiny, stack):
    command = [sys.executable, Path(__file__).with_name("entrants.py"), entry, device, "tiny" if tiny else "real"]
    if profiles is not None:
        profiles.mkdir(parents=True, exist_ok=True)
        command.append(profiles / f"{entry.replace(':', '_').replace('+', '_')}.txt")
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1", "LOCAL_RANK": "0"}
    if SIMULATED:
        environment["SIMULATED_GPU_LARGEST"] = "65536"
    log = stack.enter_context(tempfile.TemporaryFile("a+"))  # noqa: SIM115
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
    process = subprocess.Popen(command, env=environment, text=True, **pipes)
    stack.callback(process.kill)
    return process, log


def row(figures):
    memory = f"{figures['peak'] / 1e9:4.1f} GB allocated, {figures['reserved'] / 1e9:4.1f} reserved"
    if SIMULATED:
        return f"{memory}  {figures['launches']:5} launches  {figures['waits']} waits"
    text = "{median:6.1f} ms ({low:.1f}-{high:.1f})".format(**figures["step"])
    text += f"  {memory}" if figures["peak"] else ""
    others = (f"  {stage} {figures[stage]['median']:.1f} ms" for stage in ("evaluation", "token") if stage in figures)
    return f"{text}  loss {figures['loss']:.3f}{''.join(others)}"
