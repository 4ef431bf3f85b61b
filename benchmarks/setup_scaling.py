"""How set-up and the overhead of a step grow with the number of parameter tensors, beside a hand-written loop.

    python benchmarks/setup_scaling.py

The tensors are tiny, so all of a step is overhead. Growth is linear if the time for each tensor stays level.
With --played no collective waits for another process, which leaves the host's own time.
"""

import argparse
import os
import statistics
from dataclasses import replace

import torch
import torch.distributed as dist
from contenders import CONTENDERS, Job
from llama import SHAPES
from machine import be_quiet, describe, hardware, join_ranks, play_eight_ranks, table
from turns import Loop, shown, spread

PEER, WARM_UP, TENSORS_IN_LAYER = "hand-written", 3, 9
NAMES = (PEER, "ours B")
# DTensor takes a long time over the peer's first update, and far longer with more tensors.
PEER_LIMIT = 300


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count() or 2)
    parser.add_argument("--tensors", type=int, nargs="+", default=[300, 1000, 3000])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--played", action="store_true", help="one process, as rank 0 of 8")
    options = parser.parse_args()
    if options.rounds < 1 or min(options.tensors) < TENSORS_IN_LAYER:
        parser.error(f"it takes at least 1 round and {TENSORS_IN_LAYER} tensors")
    if options.played:
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
        be_quiet()
        torch.set_num_threads(1)
        play_eight_ranks(options.device)
    device = torch.device(options.device) if options.played else join_ranks(__file__, options.ranks, options.device)
    machine = hardware()
    batches = list(torch.randint(64, (WARM_UP + options.rounds, 1, 3), device=device))
    rows = []
    for tensors in [30, *options.tensors]:  # the first pays for imports
        job = Job(replace(SHAPES["tiny"], layers=tensors // TENSORS_IN_LAYER), "bf16", device, batches)
        loops = {name: Loop(CONTENDERS[name], job) for name in NAMES if name != PEER or tensors <= PEER_LIMIT}
        for loop in loops.values():
            loop.advance(WARM_UP)
        rounds = [{name: loop.advance(1) for name, loop in loops.items()} for _ in range(options.rounds)]
        count = job.shape.layers * TENSORS_IN_LAYER + 3
        for name, loop in loops.items():
            loop.finish()
            step, update = map(statistics.median, zip(*(times[name] for times in rounds), strict=True))
            each = {"set-up": loop.setup_seconds, "step": step, "update": update}
            row = {"": name, "tensors": count, **{f"{k}, µs a tensor": round(v / count * 1e6) for k, v in each.items()}}
            ratio = spread([times[name][0] / times[PEER][0] for times in rounds]) if PEER in loops else None
            rows.append({**row, f"step to {PEER}": shown(ratio)})
    if dist.get_rank() == 0:
        rows = sorted(rows[len(NAMES) :], key=lambda row: row[""])
        print(f"{dist.get_world_size()} ranks. {describe(machine)}\n\n{table(rows)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
