"""`lightning-mixedprec import`."""

import argparse
from pathlib import Path
from typing import Any

from lightning_mixedprec.checkpoint.after_import.optimizers import AS_MODEL, AS_OPTIMIZER
from lightning_mixedprec.checkpoint.importing.convert import import_checkpoint
from lightning_mixedprec.core.parsing import parse_count
from lightning_mixedprec.diagnostics import printable


def add_parser(subparsers: Any) -> None:
    summary = "convert a checkpoint of Accelerate, DeepSpeed, torchtitan or transformers' Trainer, to continue its run"
    parser = subparsers.add_parser("import", help=summary, description=summary)
    parser.add_argument("source", help="the folder that the trainer saved")
    parser.add_argument("out", help="the checkpoint to create; any fsspec URL")
    parser.add_argument(
        "--prefix", action="append", help="the model's attribute in your module (default: model); one for each model"
    )
    parser.add_argument(
        "--order",
        metavar="model|optimizer|FILE",
        help="where the saved optimizer names no parameters: in your model's order, your optimizer's, or a file's",
    )
    parser.add_argument("--step", metavar="N", help="the optimizer steps so far (default: as saved)")
    parser.add_argument("--no-optimizer", action="store_true", help="take the weights and the step alone")
    parser.add_argument("--trust", action="store_true", help="unpickle anything, as weights_only=False does")
    parser.add_argument("--quiet", action="store_true", help="show no progress")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    lines = import_checkpoint(
        arguments.source,
        arguments.out,
        arguments.prefix,
        order=_order(arguments.order),
        step=None if arguments.step is None else parse_count(arguments.step, "--step", minimum=0),
        with_optimizer=not arguments.no_optimizer,
        trusted=arguments.trust,
        progress=not arguments.quiet,
    )
    print("\n".join(map(printable, [*lines, f"Continue with trainer.fit(module, ckpt_path={arguments.out!r})."])))


def _order(given: str | None) -> str | list[str] | None:
    if given is None or given in (AS_MODEL, AS_OPTIMIZER):
        return given
    if not Path(given).exists():
        raise FileNotFoundError(f"--order takes {AS_MODEL}, {AS_OPTIMIZER} or a file of names. There is no {given}.")
    return Path(given).read_text(encoding="utf-8-sig").split()
