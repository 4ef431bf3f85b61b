"""The options that `plan` and `compare` share."""

import argparse
from typing import Any

from lightning_mixedprec.cli.config.yaml_file import parse_yaml


def add_target_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model-class", metavar="CLASS", help="where the file or the transformers config names none")
    for flag, what in (("--arg", "an argument of the model"), ("--strategy-arg", "an argument of FSDP2Strategy")):
        parser.add_argument(flag, action="append", default=[], metavar="NAME=VALUE", help=f"{what}; may be repeated")


def named_values(pairs: list[str], flag: str) -> dict[str, Any]:
    if bad := [pair for pair in pairs if "=" not in pair]:
        raise ValueError(f"{flag} takes NAME=VALUE, but got {bad[0]!r}.")
    split = [pair.partition("=") for pair in pairs]
    # A leading star is a glob here, not a YAML alias.
    return {
        name.strip(): text if text.startswith("*") else parse_yaml(text, f"{flag} {name}") for name, _, text in split
    }
