"""The `lightning-mixedprec` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from lightning_mixedprec.checkpoint import CheckpointError
from lightning_mixedprec.cli import compare, export, inspect, plan, verify
from lightning_mixedprec.compat.namespaces import OTHER_PACKAGE, OtherNamespaceError

# Each has `add_parser(subparsers)`, which sets `run` to a function of the parsed arguments.
_COMMANDS = (plan, inspect, export, compare, verify)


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
        print(f"{parser.prog} {arguments.command}: {error}", file=sys.stderr)
        return 1
    except OtherNamespaceError:
        return import_module(f"{OTHER_PACKAGE}.cli").main(argv)
    except KeyboardInterrupt:
        return 130
