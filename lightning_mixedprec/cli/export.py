"""`lightning-mixedprec export`."""

import argparse
from typing import Any

from lightning_mixedprec.checkpoint import export


def add_parser(subparsers: Any) -> None:
    summary = "write a checkpoint's weights as safetensors, a transformers or diffusers model, or an adapter"
    parser = subparsers.add_parser("export", help=summary, description=summary)
    parser.add_argument("checkpoint", help="a sharded folder or a single file; any fsspec URL")
    parser.add_argument("out", help="the folder to create")
    parser.add_argument("--dtype", help="such as bf16; default: as the model was published, or else as stored")
    parser.add_argument("--prefix", help="the submodule to export; default: the model that trained, or else all")
    parser.add_argument("--merge", action="store_true", help="merge LoRA into its base, and write the whole model")
    parser.add_argument(
        "--average",
        action=argparse.BooleanOptionalAction,
        help="write WeightAveraging's average, or the trained weights; default: the average, if there is one",
    )
    parser.add_argument("--tokenizer", help="a folder or Hub name; default: the module's, or else the published one")
    parser.add_argument("--max-shard-size", default="5GB", help="the most that one file holds (default: %(default)s)")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export")
    parser.add_argument("--trust", action="store_true", help="unpickle anything, as weights_only=False does")
    parser.add_argument("--quiet", action="store_true", help="show no progress")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    out = export(
        arguments.checkpoint,
        arguments.out,
        arguments.dtype,
        arguments.prefix,
        max_shard_size=arguments.max_shard_size,
        overwrite=arguments.overwrite,
        weights_only=not arguments.trust,
        progress=not arguments.quiet,
        merge=arguments.merge,
        tokenizer=arguments.tokenizer,
        average=arguments.average,
    )
    if not arguments.quiet:
        print(f"Exported to {out}")
