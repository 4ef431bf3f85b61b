"""`lightning-mixedprec inspect`."""

import argparse
import json
import math
from collections import Counter, defaultdict
from typing import Any

import torch

from lightning_mixedprec.checkpoint.exporting.reader import CheckpointReader, opened
from lightning_mixedprec.checkpoint.format.chunks import Stored
from lightning_mixedprec.core.dtypes import dtype_name
from lightning_mixedprec.diagnostics import printable
from lightning_mixedprec.planning.plan import format_bytes

_PARTS = {"state_dict": "weights", "optimizer_states": "optimizer"}
_ROLES = ("storage", "compute", "reduce")


def add_parser(subparsers: Any) -> None:
    summary = "print a checkpoint's step, plan, loss scale and sizes, and verify its files"
    parser = subparsers.add_parser("inspect", help=summary, description=summary)
    parser.add_argument("checkpoint", help="a sharded folder or a single file; any fsspec URL")
    parser.add_argument("--tensors", action="store_true", help="list every row of the plan")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--no-verify", action="store_true", help="do not read the tensors to check them")
    parser.add_argument("--trust", action="store_true", help="unpickle anything, as weights_only=False does")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    with opened(arguments.checkpoint, not arguments.trust, verify=not arguments.no_verify) as source:
        if not arguments.no_verify:
            source.verify()
        facts = _facts(source, verified=not arguments.no_verify)
    print(json.dumps(facts, indent=2) if arguments.json else _text(facts, arguments.tensors))


def _facts(source: CheckpointReader, verified: bool) -> dict[str, Any]:
    summary = source.summary
    sizes: dict[str, Counter[str]] = defaultdict(Counter)
    seen: set[Stored] = set()
    for path, item in source.items.items():
        if item.dtype is not None and item not in seen:
            seen.add(item)
            sizes[_PARTS.get(str(path[0]), "other")][dtype_name(item.dtype)] += item.nbytes
    return {
        "path": str(source.place),
        "kind": source.kind,
        **{key: summary.get(key) for key in ("format", "global_step", "epoch", "world_size", "loss_scale", "plan")},
        "optimizers": [optimizer["class"] for optimizer in summary.get("optimizers", [])],
        "imported_from": summary.get("imported", {}).get("trainer"),
        "omitted": list(summary.get("omitted", {})),
        "bytes": sizes,
        "files": source.files,
        "verified": verified and ("format" in summary or source.kind == "full"),
    }


def _text(facts: dict[str, Any], list_tensors: bool) -> str:
    ours, plan = facts["format"] is not None, facts["plan"] or {"rows": [], "precision": "not recorded"}
    origin = f"format {facts['format']}, saved on {facts['world_size']} rank(s)" if ours else "from stock Lightning"
    if facts["imported_from"]:
        origin = f"format {facts['format']}, imported from {facts['imported_from']}"
    lines = [
        ("Checkpoint", f"{facts['path']} ({facts['kind']}, {origin})"),
        ("Step", f"{facts['global_step']} (epoch {facts['epoch']})"),
        ("Precision", plan["precision"]),
        ("Loss scale", "none" if facts["loss_scale"] is None else f"{facts['loss_scale']:.10g}"),
    ]
    counts: Counter[str] = Counter()
    for row in plan["rows"]:
        counts[_role(row)] += math.prod(row["shape"])
    lines += [("Plan", f"{count:,} {role}") for role, count in counts.items()]
    for part, sizes in facts["bytes"].items():
        names = f" ({', '.join(facts['optimizers'])})" if part == "optimizer" and facts["optimizers"] else ""
        lines.append((part.capitalize(), ", ".join(f"{format_bytes(n)} {dtype}" for dtype, n in sizes.items()) + names))
    if facts["omitted"]:
        lines.append(("Left out", f"{len(facts['omitted'])} frozen tensor(s)"))
    checked = "checksums match" if facts["verified"] else "checksums not checked"
    if not ours and facts["kind"] == "sharded":
        checked = "all present; this format has no checksums"
    lines.append(("Files", f"{len(facts['files'])}, {format_bytes(sum(facts['files'].values()))}; {checked}"))
    text = [f"{label:<12}{value}" for label, value in lines]
    if list_tensors:
        width = max((len(row["name"]) for row in plan["rows"]), default=0)
        text += ["", *(f"{row['name']:<{width}}  {row['shape']!s:<16}  {_role(row)}" for row in plan["rows"])]
    return "\n".join(map(printable, text))


def _role(row: dict[str, Any]) -> str:
    kind = "buffer" if row["kind"] == "buffer" else "trainable" if row["trainable"] else "frozen"
    roles = _ROLES[: {"trainable": 3, "frozen": 2, "buffer": 1}[kind]]
    dtypes = ", ".join(f"{role} {dtype_name(getattr(torch, row[role]))}" for role in roles)
    return f"{kind}{', protected' if row['protected'] else ''}: {dtypes}"
