"""`lightning-mixedprec compare`."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from lightning_mixedprec.cli.config.classes import ClassSpec
from lightning_mixedprec.cli.config.target import add_data_arguments, add_target_arguments
from lightning_mixedprec.compat.lightning import MisconfigurationException
from lightning_mixedprec.core.parsing import parse_choice, parse_count, parse_list
from lightning_mixedprec.diagnostics import MODES, Comparison


def add_parser(subparsers: Any) -> None:
    summary = "train your module in fp32, TF32, bf16 and fp16 from one seed, and compare time, memory and loss"
    parser = subparsers.add_parser("compare", help=summary, description=f"{summary}. Options win over a config file.")
    parser.add_argument("target", help="a module:Class, or a LightningCLI file")
    add_data_arguments(parser)
    add_target_arguments(parser)
    parser.add_argument("--modes", default=",".join(MODES), help="the first is the reference (default: %(default)s)")
    parser.add_argument("--steps", default=50, help="optimizer steps in each mode (default: %(default)s)")
    parser.add_argument("--warmup", default=5, help="how many of them are not timed (default: %(default)s)")
    parser.add_argument("--seed", help="default: the file's, or 0")
    parser.add_argument("--devices", help="how many ranks on this machine (default: the file's, or 1)")
    parser.add_argument("--accelerator", help="cpu or cuda (default: the file's, or the best there is)")
    parser.add_argument("--out", default="comparison.html", help="the page with the plots (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print JSON, with the loss curves, instead of the table")
    parser.add_argument("--quiet", action="store_true", help="show no progress")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    # These import FSDP2, which the other commands should not wait for.
    from lightning_mixedprec.cli.compare_runs import Trial
    from lightning_mixedprec.cli.config.target import read_target
    from lightning_mixedprec.cli.config.training import lightning_hushed, read_accelerator, read_data, read_seed

    names = [parse_choice(name, "--modes", list(MODES)) for name in parse_list(arguments.modes) or [""]]
    warmup = parse_count(arguments.warmup, "--warmup", 2)  # memory is measured once the optimizer has its state
    steps, out = parse_count(arguments.steps, "--steps", warmup + 1), Path(arguments.out).expanduser()
    if out.is_dir():
        raise IsADirectoryError(f"--out {out} is a folder. Name a file, such as {out / 'comparison.html'}.")
    with redirect_stdout(sys.stderr), lightning_hushed():
        target = read_target(arguments)
        if not isinstance(target.model, ClassSpec):
            raise ValueError(
                f"{arguments.target!r} is neither a module:Class nor a config file, so it has no training_step."
            )
        read_data(target, arguments)
        seed, accelerator = read_seed(target, arguments), read_accelerator(target, arguments)
        devices = parse_count(arguments.devices or target.devices or 1, "--devices")
        out.parent.mkdir(parents=True, exist_ok=True)
        trial = Trial(target, steps, warmup, seed, devices, accelerator, not arguments.quiet)
        try:
            outcomes = [trial.run(MODES[name]) for name in dict.fromkeys(names)]
        except MisconfigurationException as error:
            hint = " Pass --data, or give the module a train_dataloader." if "train_dataloader" in str(error) else ""
            raise ValueError(f"{error}{hint}") from error
    failed = [outcome for outcome in outcomes if outcome.error]
    if failed and not any(outcome.losses for outcome in outcomes):
        raise ValueError(f"No mode could run. In {failed[0].mode}: {failed[0].error}")
    if trial.is_first_rank:
        comparison = Comparison(trial.hardware, devices, seed, warmup, outcomes)
        text = "\n".join([str(comparison), *target.notes, f"Plots: {out}"])
        print(json.dumps(comparison.to_dict(), indent=1) if arguments.json else text)
        out.write_text(comparison.to_html(), encoding="utf-8")
