"""A guarded training step beside the loops that it replaces: time, memory, collectives, and whether losses agree.

    python benchmarks/step.py

On one GPU, or with --race, this is the race of `race.py`: real transformers models, the presets and FP8.

Elsewhere, or with --ranks, it trains a model of our own on real ranks. All contenders stay alive and take
turns, in an order that rotates. A ratio is the median over the rounds of the ratio within a round. It also
runs under torchrun, on any number of nodes. Except at --model=tiny, the command fails if a target is missed.
"""

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from contenders import CONTENDERS, DTYPES, OURS, PEERS, VARIANTS, Job, Unavailable
from counting import Collectives
from entrants import Entry
from llama import SHAPES
from machine import Memory, describe, hardware, join_ranks, keep_freed_memory, table, verdict
from race import race
from turns import Loop, shown, spread

from lightning_mixedprec.core.dtypes import cpu_multiplies_bf16

WARM_UP = 3  # ours polls the ranks before each collective of its first two steps
HAND, LIGHTNING = "hand-written", "ModelParallelStrategy"
LOSS_TOLERANCE = 0.01
# A CPU with no bf16 matmul spends a 16-bit step on imitating one, so there the step's target holds in fp32.
NATIVE = "bf16" if torch.cuda.is_available() or cpu_multiplies_bf16() else "fp32"
# The most that our update, with its norm, may take of the hand-written one: with fused AdamW, and with MasterAdamW.
UPDATE_LIMITS = {"bf16": (0.9, 0.85), "fp16": (0.75, 0.7)}


def parse():
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if on_gpu else "cpu")
    parser.add_argument("--race", nargs="*", metavar="ENTRY", help="all entries, or these; see entrants.py")
    parser.add_argument("--profiles", type=Path, help="a folder for a profile of each entrant of the race")
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count() or 2)
    parser.add_argument(
        "--model", choices=SHAPES, default="350m" if on_gpu else "40m", help="tiny shrinks the race too"
    )
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(dict.fromkeys([NATIVE, "bf16", "fp16"])))
    parser.add_argument("--batch", type=int, default=4 if on_gpu else 1, help="sequences for each rank")
    parser.add_argument("--tokens", type=int, default=1024 if on_gpu else 2, help="in a sequence")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--steps", type=int, default=5 if on_gpu else 1, help="in a turn")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=[*PEERS, *OURS], metavar="CONTENDER")
    parser.add_argument("--variants", action="store_true", help="compare our precisions and options instead")
    parser.add_argument("--measure", nargs="+", choices=("time", "memory"), default=["time", "memory"])
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    if not sys.argv[1:] and torch.cuda.device_count() == 1:
        options.race = []
    if options.profiles and options.race is None:
        parser.error("--profiles needs --race")
    for entry in options.race or ():
        try:
            Entry.parse(entry, options.device)
        except ValueError as error:
            parser.error(str(error))
    return options


def run_race(options):
    results, failed = race(options.race, options.device, options.profiles, tiny=options.model == "tiny")
    if options.json:
        options.json.write_text(json.dumps({"hardware": hardware(), **results}, indent=1))
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


def over_ranks(values, device, operation):
    dist.all_reduce(combined := torch.tensor(values, dtype=torch.float64, device=device), operation)
    return combined.cpu()


def absence(name, error):
    """A peer that fails is a finding. One of ours that fails is a bug."""
    if name not in PEERS and not isinstance(error, Unavailable):
        raise error
    return {"absent": str(error) if isinstance(error, Unavailable) else repr(error)}


def time_steps(job, names, rounds, steps):
    loops, results = {}, {}
    for name in names:
        loop = Loop(CONTENDERS[name], job)
        try:
            loop.advance(WARM_UP - 1)
            loop.advance(1, counted := Collectives())
        except Exception as error:
            results[name] = absence(name, error)
            continue
        loops[name], results[name] = loop, {"calls": counted.calls, "received": sum(counted.received.values())}
        results[name]["reduced"] = counted.received["reduce_scatter"]
    times, order = {name: [] for name in loops}, list(loops)
    for index in range(rounds):
        for name in order[index % len(order) :] + order[: index % len(order)]:
            times[name].append(loops[name].advance(steps))
    # The mean over ranks: one that ends its backward pass early waits in its update for the one that is late.
    times = {name: over_ranks(values, job.device, dist.ReduceOp.AVG) for name, values in times.items()}
    losses = {name: [loss.item() for loss in loop.losses] for name, loop in loops.items()}
    for name, loop in loops.items():
        loop.finish()
        step, update = times[name].T
        apart = max(abs(mine / theirs - 1) for mine, theirs in zip(losses[name], losses[order[0]], strict=True))
        results[name] |= {
            "step": spread(step.tolist()),
            "update": spread(update.tolist()),
            "step_ratio": spread((step / times[order[0]][:, 0]).tolist()),
            "update_ratio": spread((update / times[order[0]][:, 1]).tolist()),
            "loss_difference": over_ranks(apart, job.device, dist.ReduceOp.MAX).item(),
        }
        if LIGHTNING in times:
            results[name]["lightning_ratio"] = spread((step / times[LIGHTNING][:, 0]).tolist())
    return results


def peak_bytes(job, name, memory):
    """The most that any rank holds during a step, over what it held before the model was built."""
    for shape in (SHAPES["tiny"], job.shape):  # the first run pays for imports and caches
        batches = [tokens % shape.vocabulary for tokens in job.batches[: WARM_UP + 1]]
        before, loop = (
            memory.restart(workspaces_too=True),
            Loop(CONTENDERS[name], replace(job, shape=shape, batches=batches)),
        )
        loop.advance(WARM_UP)
        memory.restart()
        loop.advance(1)
        peak = memory.peak() - before
        loop.finish()
    return over_ranks(peak, job.device, dist.ReduceOp.MAX).item()


def report(results):
    present = {name: result for name, result in results.items() if "absent" not in result}
    base = next(iter(present))
    rows = [
        {
            "": name,
            "step, ms": shown(result.get("step"), 1000, 0),
            f"to {base}": shown(result.get("step_ratio")),
            f"to {LIGHTNING}": shown(result.get("lightning_ratio")),
            "update, ms": shown(result.get("update"), 1000, 1),
            f"update to {base}": shown(result.get("update_ratio")),
            "peak, MB": f"{result['peak'] / 1e6:.1f}" if "peak" in result else "",
            "collectives": ", ".join(f"{count} {kind}" for kind, count in sorted(result.get("calls", {}).items())),
            "MB received": f"{result['received'] / 1e6:.1f}" if "received" in result else "",
            "losses differ by": f"{result['loss_difference']:.2%}" if "loss_difference" in result else "",
        }
        for name, result in present.items()
    ]
    filled = [column for column in rows[0] if any(row[column] for row in rows)]
    absent = [f"\n{name} did not run: {result['absent']}." for name, result in results.items() if "absent" in result]
    return "\n".join([table([{column: row[column] for column in filled} for row in rows]), *absent])


def targets(dtype, results, on_cpu):
    """Each target that these results bear on: what, the measured ratio, and the most that it may be."""
    # Without the hand-written loop, the ratios are to some other contender.
    results = {name: result for name, result in results.items() if "absent" not in result}
    for name in (name for name in OURS if HAND in results and name in results):
        result, masters = results[name], "MasterAdamW" in name
        if "step" in result and dtype in UPDATE_LIMITS:
            yield f"{name}: update to {HAND}", result["update_ratio"]["median"], UPDATE_LIMITS[dtype][masters]
            if on_cpu and results[HAND]["reduced"]:
                yield f"{name}: bytes reduced to {HAND}", result["reduced"] / results[HAND]["reduced"], 0.5
        if "step" in result:
            is_default = on_cpu and name == "ours B" and dtype == NATIVE
            yield f"{name}: step to {HAND}", result["step_ratio"]["median"], 0.80 if is_default else 1.02
        if "lightning_ratio" in result:
            yield f"{name}: step to {LIGHTNING}", result["lightning_ratio"]["median"], 1.0
        if "peak" in result and name == "ours B":
            yield f"{name}: peak memory to {HAND}", result["peak"] / results[HAND]["peak"], 1.0
    if "step" in results.get("ours fp32", {}) and "ours B" in results:
        yield (
            "bf16 to fp32 without TF32",
            results["ours B"]["step"]["median"] / results["ours fp32"]["step"]["median"],
            0.5,
        )


def main():
    options = parse()
    if options.race is not None:
        run_race(options)
    device, machine = join_ranks(__file__, options.ranks, options.device), hardware()
    names = ["ours B", *VARIANTS] if options.variants else sorted(options.only, key=list(CONTENDERS).index)
    shape, generator = SHAPES[options.model], torch.Generator().manual_seed(dist.get_rank())
    size = (WARM_UP + max(options.rounds * options.steps, 1), options.batch, options.tokens + 1)
    batches = list(torch.randint(shape.vocabulary, size, generator=generator).to(device))
    jobs = {dtype: Job(shape, dtype, device, batches) for dtype in (["bf16"] if options.variants else options.dtypes)}
    results = {dtype: {name: {} for name in names} for dtype in jobs}
    memory = Memory(device) if "memory" in options.measure and Memory.works_on(device) else None
    for dtype, job in jobs.items() if memory else ():
        for name in names:
            try:
                results[dtype][name]["peak"] = peak_bytes(job, name, memory)
            except Exception as error:
                results[dtype][name] = absence(name, error)
    keep_freed_memory()
    for dtype, job in jobs.items() if "time" in options.measure else ():
        for name, result in time_steps(job, names, options.rounds, options.steps).items():
            results[dtype][name] |= result

    apart = [
        n for found in results.values() for n, r in found.items() if not r.get("loss_difference", 0) < LOSS_TOLERANCE
    ]
    missed = []
    if dist.get_rank() == 0:
        setting = f"{options.model}, {dist.get_world_size()} ranks, {options.batch} x {options.tokens} tokens each"
        print(f"{setting}, {options.rounds} rounds. Medians, with quartiles.\n{describe(machine)}")
        for dtype, found in results.items():
            print(f"\n### {dtype}\n\n{report(found)}\n")
            for what, ratio, limit in targets(dtype, found, device.type == "cpu"):
                print(f"- {what}: {(said := verdict(ratio, limit))}")
                missed += [f"{dtype}, {what}"] * (said.endswith("MISSED") and options.model != "tiny")
        if options.json:
            options.json.write_text(json.dumps({"setting": setting, "hardware": machine, **results}, indent=1))
    dist.destroy_process_group()
    if apart:
        sys.exit(f"The losses of {', '.join(apart)} differ from the first contender's by over {LOSS_TOLERANCE:.0%}.")
    sys.exit(f"Missed: {'; '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
