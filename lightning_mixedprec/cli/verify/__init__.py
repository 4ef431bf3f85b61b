"""`lightning-mixedprec verify`."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Any

from lightning_mixedprec.cli.config.target import add_data_arguments, add_target_arguments, named_values, read_target
from lightning_mixedprec.core.parsing import parse_count, parse_duration
from lightning_mixedprec.diagnostics import printable


def add_parser(subparsers: Any) -> None:
    summary = "train a few steps under your settings and under DDP, and name what differs and why"
    parser = subparsers.add_parser("verify", help=summary, description=f"{summary}. Options win over a config file.")
    parser.add_argument("target", help="a module:Class, a LightningCLI file, or a transformers name or folder")
    add_data_arguments(parser)
    add_target_arguments(parser)
    parser.add_argument("--callback", action="append", default=[], metavar="MODULE:CLASS", help="may be repeated")
    parser.add_argument("--precision", help="default: the file's, or with no file bf16-mixed")
    parser.add_argument("--steps", default=3, help="optimizer steps in each run (default: %(default)s)")
    parser.add_argument("--seed", help="default: the file's, or 0")
    parser.add_argument("--devices", help="how many ranks on this machine (default: 2, or what the mesh needs)")
    parser.add_argument("--accelerator", help="cpu or cuda (default: GPUs if there is one for each rank)")
    parser.add_argument("--timeout", default="10min", help="after which one run has hung (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.add_argument("--quiet", action="store_true", help="show no progress")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    # These import FSDP2, which the other commands should not wait for.
    from lightning_mixedprec.cli.config.meta_model import outline_of_pretrained
    from lightning_mixedprec.cli.config.training import lightning_hushed, read_data
    from lightning_mixedprec.cli.verify.ranks import Ranks
    from lightning_mixedprec.cli.verify.settings import read_settings
    from lightning_mixedprec.cli.verify.stages import Verification

    steps = parse_count(arguments.steps, "--steps")
    patience = parse_duration(arguments.timeout, "--timeout").total_seconds()
    with redirect_stdout(sys.stderr), lightning_hushed():
        target = read_target(arguments)
        read_data(target, arguments)
        settings, size, device = read_settings(target, arguments)
        if is_transformers := isinstance(target.model, str):
            if target.data:
                raise ValueError("A transformers model is shrunk and given random tokens, so it takes no --data.")
            pinned = named_values(arguments.arg, "--arg")
            outline: Any = outline_of_pretrained(target.model, arguments.model_class, pinned)
            from lightning_mixedprec.cli.verify.tiny_model import tiny_model

            pinned.pop("trust_remote_code", None)
            target.model = tiny = tiny_model(outline, {outline.config.model_type: pinned})
            target.notes.append(tiny.summary)
        # The user's own code may keep state outside its module.
        with Ranks(size, device, patience, reuse=is_transformers) as ranks:
            progress = (lambda _: None) if arguments.quiet else print
            verification = Verification(target, ranks, steps, progress)
            stages = list(verification.stages(settings))
    passed = all(stage.passed for stage in stages)
    if arguments.json:
        report = {"passed": passed, "ranks": size, "device": device, "steps": steps, "notes": target.notes}
        print(json.dumps({**report, "stages": [{"passed": s.passed, **asdict(s)} for s in stages]}, indent=1))
    else:
        heading = (
            f"{steps} step{'s' * (steps > 1)} on {size} {'GPU' if device == 'cuda' else 'CPU'} rank{'s' * (size > 1)}."
        )
        lines = [heading, *target.notes, "", *map(str, stages), "", "Verified." if passed else "NOT verified."]
        print("\n".join(map(printable, "\n".join(lines).split("\n"))))
    return 0 if passed else 1
