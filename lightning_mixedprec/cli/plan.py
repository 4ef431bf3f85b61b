"""`lightning-mixedprec plan`."""

import argparse
import json
import math
import sys
from collections import defaultdict
from contextlib import redirect_stdout
from dataclasses import fields
from typing import Any

from lightning_mixedprec.cli.config.target import add_data_arguments, add_target_arguments
from lightning_mixedprec.core.dtypes import dtype_name
from lightning_mixedprec.diagnostics import printable, starred, table
from lightning_mixedprec.planning.budget import Budget
from lightning_mixedprec.planning.freeze import FreezeConfig
from lightning_mixedprec.planning.plan import Plan, Row, format_bytes

_PATTERNS = {
    "B": "The precision is safe: trainable weights are stored in full precision.",
    "A": "The precision is safe: {} keeps what 16-bit storage rounds away.",
}


def add_parser(subparsers: Any) -> None:
    summary = (
        "show a model's dtypes, memory and traffic without allocating it; exit 1 if it is not safe or does not fit"
    )
    parser = subparsers.add_parser("plan", help=summary, description=f"{summary}. Options win over a config file.")
    parser.add_argument("target", help="a transformers model's name or folder, a module:Class, or a LightningCLI file")
    parser.add_argument("--ranks", help="devices on all nodes together (default: the file's, or 1)")
    parser.add_argument("--precision", help="as the Trainer's (default: the file's, or bf16-mixed)")
    parser.add_argument("--optimizer", help="a name or import path (default: the file's, the module's, or AdamW)")
    repeated: dict[str, Any] = {"action": "append", "default": []}
    parser.add_argument("--optimizer-arg", metavar="NAME=VALUE", help="an argument of it; may be repeated", **repeated)
    parser.add_argument("--accumulate-grad-batches", metavar="N", help="as the Trainer's")
    for rule in fields(FreezeConfig):
        parser.add_argument(
            f"--{rule.name.replace('_', '-')}", metavar="NAMES", help="as FreezeParameters'", **repeated
        )
    add_target_arguments(parser)
    parser.add_argument(
        "--batch-shape", metavar="SIZES", help="one rank's batch, as in 4,2048 (default: the data's first)"
    )
    add_data_arguments(parser)
    parser.add_argument("--memory", metavar="AMOUNT", help="a device's (default: the memory_budget, or 80GB)")
    parser.add_argument("--no-activations", action="store_true", help="read no data, and trace no step")
    parser.add_argument("--rows", action="store_true", help="list every tensor, not one line for like layers")
    parser.add_argument("--json", action="store_true", help="print the plan and the budget as JSON")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    # These import FSDP2, which the other commands should not wait for.
    from lightning_mixedprec.cli.config.planned import plan_target
    from lightning_mixedprec.cli.config.target import read_target
    from lightning_mixedprec.cli.forecast.target import forecast_target, is_asked_for

    if arguments.no_activations and (arguments.batch_shape or arguments.data or arguments.memory):
        raise ValueError("--batch-shape, --data and --memory are for activations. Leave out them or --no-activations.")
    with redirect_stdout(sys.stderr):  # what the user's code prints is not our output
        planned = plan_target(target := read_target(arguments), arguments)
        forecast = None if arguments.no_activations else forecast_target(target, planned, arguments)
    plan, budget = planned.plan, planned.budget
    if arguments.json:
        extras = {"forecast": forecast and forecast.to_dict(), "accepted": planned.accepted, "notes": planned.notes}
        print(json.dumps({"plan": plan.to_dict(), "budget": budget.to_dict(), **extras}, indent=1))
    else:
        parts = [plan.summary(), _tensors(plan, arguments.rows), _bytes(plan, budget), *_traffic(plan, budget)]
        lines = [
            *planned.notes,
            *_verdict(budget, planned.accepted).split("\n"),
            *(forecast.lines() if forecast else ()),
        ]
        print("\n\n".join([*parts, "\n".join(map(printable, lines))]))
    is_over = forecast is not None and not forecast.fits and is_asked_for(target, arguments)
    return 0 if (budget.safe or planned.accepted) and not is_over else 1


def _tensors(plan: Plan, every_row: bool) -> str:
    alike: defaultdict[tuple[str, ...], list[Row]] = defaultdict(list)
    for row in plan.rows if every_row else plan.parameters:
        dtypes = (row.storage, row.compute, row.reduce)[: 3 if row.trainable else 2]
        columns = [
            *map(dtype_name, dtypes),
            *([] if row.trainable else ["frozen" if row.kind == "parameter" else "buffer"]),
        ]
        alike[(row.name if every_row else starred(row.name), *columns, row.rule)].append(row)
    rows = [
        (
            name if len(rows) > 1 else rows[0].name,
            str(len(rows)),
            f"{sum(math.prod(r.shape) for r in rows):,}",
            *columns,
        )
        for (name, *columns), rows in alike.items()
    ]
    return table([("Tensor", "Count", "Elements", "Storage", "Compute", "Reduce", "Rule"), *rows], right=(1, 2))


def _bytes(plan: Plan, budget: Budget) -> str:
    parts = {
        "weights": budget.weights,
        "master": budget.master,
        "gradients": budget.gradients,
        **({"fp32 accumulator": budget.accumulator} if budget.accumulator else {}),
        "moments": budget.moments,
        "resident in all": budget.resident,
        "gathered working copy" if plan.mesh.sharded else "autocast's working copy": budget.working_copy,
    }
    rows = [(f"  {name}", format_bytes(count)) for name, count in parts.items()]
    return f"Per rank under {budget.optimizer}, without activations:\n{table(rows, right=(1,))}"


def _traffic(plan: Plan, budget: Budget) -> list[str]:
    traffic = budget.traffic
    parts = {"all-gather": traffic.gather, "reduce-scatter": traffic.reduce_scatter, "all-reduce": traffic.all_reduce}
    listed = ", ".join(f"{name} {format_bytes(count)}" for name, count in parts.items() if count)
    return [f"Each rank receives {format_bytes(traffic.total)} a step: {listed}."] if traffic.total else []


def _verdict(budget: Budget, accepted: bool) -> str:
    if budget.safe and budget.pattern == "A" and not budget.master:
        return f"The precision is safe: {budget.optimizer} rounds stochastically, so small updates survive on average."
    if budget.safe:
        return _PATTERNS[budget.pattern].format(budget.optimizer)
    verdict = "Risky, and accepted by MasterWeightGuard(allow=...)" if accepted else "The precision is NOT SAFE"
    return f"{verdict}: {budget.problem}"
