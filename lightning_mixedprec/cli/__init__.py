"""The `lightning-mixedprec` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from lightning_mixedprec.checkpoint import CheckpointError
from lightning_mixedprec.cli import compare, export, import_run, inspect, plan, verify
from lightning_mixedprec.compat.namespaces import OTHER_PACKAGE, OtherNamespaceError
from lightning_mixedprec.diagnostics import printable

# Each has `add_parser(subparsers)`, which sets `run` to a function of the parsed arguments.
_COMMANDS = (plan, inspect, export, import_run, compare, verify)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="lightning-mixedprec", description="FSDP2 mixed precision for PyTorch Lightning."
    )
    subparsers = parser.add_subparsers(title="commands", dest="command", required=True)
    for command in _COMMANDS:
        command.add_parser(subparsers)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments) or 0
    except (CheckpointError, ImportError, OSError, ValueError) as error:
        lines = f"{parser.prog} {arguments.command}: {error}".split("\n")
        print("\n".join(map(printable, lines)), file=sys.stderr)
        return 1
    except OtherNamespaceError:
        return import_module(f"{OTHER_PACKAGE}.cli").main(argv)
    except KeyboardInterrupt:
        return 130
