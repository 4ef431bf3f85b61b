"""The peak memory of the race's Llama 1.2 B entrants, without a GPU.

    python benchmarks/peak_memory.py

The model has an eighth of the width, of the vocabulary and of the tokens, so every large tensor takes a 64th of its
bytes. The figures are the peak of what torch has allocated, times 64. They leave out a GPU's workspaces and the gaps in
its allocator.
"""

import argparse
import multiprocessing
import os
from itertools import accumulate

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
from entrants import WORKS, Clock, Entry
from machine import be_quiet, describe, hardware, play_eight_ranks, table
from race import TARGETS, verdict

from lightning_mixedprec.loss import cross_entropy

SHRINK = 8
SIZES = ("hidden_size", "intermediate_size", "vocab_size", "num_attention_heads", "num_key_value_heads")
PEERS = {entry: (peer, limit) for entry, (peer, _, limit) in TARGETS.items() if limit is not None}


def peak_bytes(text):
    os.environ["LOCAL_RANK"] = "0"
    be_quiet()
    torch.set_num_threads(1)
    # A CPU takes five times a GPU's bytes for each logit of a piece.
    cross_entropy._PIECE //= SHRINK**2 * 5
    entry = Entry.parse(text.replace("+infer", ""), "cpu")
    if "link" in entry.options:
        play_eight_ranks("cpu")
    else:
        # The profiler would miss what gloo's threads free.
        dist.init_process_group("fake", rank=0, world_size=1, store=dist.HashStore())
    config, (sequences, tokens), _ = WORKS[entry.work]
    config = config | {name: config[name] // SHRINK for name in SIZES}
    batches = list(torch.randint(config["vocab_size"], (2, sequences, tokens // SHRINK)))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        entry.train(entry.build(config), batches, Clock("cpu"))
    events = profile.profiler.kineto_results.events()
    changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    return max(accumulate(size for _, size in changes)) * SHRINK**2


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", choices=PEERS, default=list(PEERS), metavar="ENTRY")
    chosen = {entry: PEERS[entry] for entry in parser.parse_args().only}
    entries = list(dict.fromkeys(name for entry, (peer, _) in chosen.items() for name in (peer, entry)))
    with multiprocessing.get_context("spawn").Pool(2, maxtasksperchild=1) as pool:
        peaks = dict(zip(entries, pool.map(peak_bytes, entries, chunksize=1), strict=True))
    rows = [
        {
            "Entry": entry,
            "GB": f"{peaks[entry] / 1e9:.1f}",
            "Peer": peer,
            "Its GB": f"{peaks[peer] / 1e9:.1f}",
            "Ratio": verdict(peaks[entry] / peaks[peer], limit),
        }
        for entry, (peer, limit) in chosen.items()
    ]
    print(f"{describe(hardware())}\n\n{table(rows)}")


if __name__ == "__main__":
    main()
