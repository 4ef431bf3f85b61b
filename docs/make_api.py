"""Writes reference/api.md from the public docstrings: `python docs/make_api.py`."""

import inspect
from itertools import chain
from pathlib import Path

from docstring_parser import DocstringStyle, parse

import lightning_mixedprec

PAGE = Path(__file__).parent / "reference/api.md"
HEAD = """<!-- Made from the docstrings by docs/make_api.py. Edit those, not this file. -->

# API

Import these from `lightning_mixedprec`, or from `lightning_mixedprec.pytorch_lightning` for that namespace.

- A **dtype** is a `torch.dtype`, or text such as `"float32"`, `"torch.bfloat16"` or `"bf16"`.
- **Modules** are a class, a class name, a path glob, a predicate on `(module)` or `(path, module)`, or a list of these.
  An entry that matches nothing is an error. Paths start at the LightningModule, and `*` crosses dots.
- In a config, text may be in any letter case, `null` means the default, and one name stands for a list of one.
"""
# Each public name, in the page's order, and where its corner cases are.
DETAILS = {
    "FSDP2Strategy": "[Precision](precision.md), [Speed and memory](speed.md), [Meshes and ranks](distributed.md), "
    "[Checkpoints](checkpoints.md)",
    "MixedPrecisionPlugin": "[Precision](precision.md), [FP8](fp8.md)",
    "MasterWeightGuard": "[What counts as safe](optimizers.md#other-optimizers-on-16-bit-weights)",
    "GradientMonitor": "[Logged values](precision.md#logged-values)",
    "SpeedMonitor": "[The monitor](speed.md#speedmonitor)",
    "TokenWeightedLoss": "[Token weights](precision.md#token-weights)",
    "FreezeParameters": "[Freezing](weights.md#freezing)",
    "FreezeConfig": "[Freezing](weights.md#freezing)",
    "ModuleSelector": "[Freezing](weights.md#freezing)",
    "NonFiniteTracer": "[Diagnostics](diagnostics.md#nonfinitetracer)",
    "PrecisionAudit": "[Diagnostics](diagnostics.md#precisionaudit)",
    "MasterAdamW": "[Optimizers](optimizers.md#masteradamw)",
    "ChainedOptimizer": "[Optimizers](optimizers.md#chainedoptimizer)",
    "from_pretrained": "[Weights](weights.md#from_pretrained)",
    "full_precision": "[Layers in fp32](precision.md#layers-in-fp32)",
    "linear_cross_entropy": "[The fused loss](speed.md#the-fused-loss)",
    "make_plan": "[The plan](precision.md#the-plan), [The budget](commands.md#the-budget)",
    "export": "[Export](checkpoints.md#export)",
    "consolidate": "[Saving](checkpoints.md#saving)",
}
# The strategy's arguments by purpose, the common ones first.
GROUPS = {
    "Common": "preset memory_budget keep_fp32 replicate_size async_save",
    "Speed and memory": "activation_checkpointing fused_loss compile_blocks reshard_after_forward prefetch "
    "reduce_every cpu_offload blocks",
    "Splitting": "expert_parallel_size context_parallel_size tensor_parallel_size parallel_plan device_mesh",
    "Dtypes": "storage_dtype lora_dtype parts lower_frozen mp_policy autocast_dtype",
    "Optimizers and checkpoints": "master_weights shard_optimizer checkpoint_format save_trainable_only",
    "Processes": "timeout process_group_backend start_method shard_single_device",
}
FROM_THE_TRAINER = ["accelerator", "parallel_devices", "cluster_environment", "checkpoint_io", "precision_plugin"]
MEMBERS = {
    "FSDP2Strategy": ["plan", "memory_choice", "unshard_model", "wait_for_checkpoint"],
    "MixedPrecisionPlugin": ["loss_scale"],
}
STARS = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


def meanings(public):
    """What the docstring says of each argument."""
    arguments = parse(inspect.getdoc(public), DocstringStyle.GOOGLE).params
    return {argument.arg_name: " ".join(argument.description.split()) for argument in arguments}


def spelled(argument):
    default = "" if argument.default is argument.empty else f"={argument.default!r}".replace("'", '"')
    return f"`{STARS.get(argument.kind, '')}{argument.name}{default}`"


def section(name):
    public = getattr(lightning_mixedprec, name)
    lines = [f"## {name}", "", inspect.getdoc(public).partition("\nArgs:")[0].strip(), ""]
    arguments, described = inspect.signature(public).parameters, meanings(public)
    groups = {"Argument": list(arguments)}
    if name == "FSDP2Strategy":
        groups = {purpose: names.split() for purpose, names in GROUPS.items()}
        assert sorted(chain(*groups.values(), FROM_THE_TRAINER)) == sorted(arguments), "Give each argument a group."
    for heading, names in groups.items():
        alike = {
            meaning: [each for each in names if described[each] == meaning] for meaning in map(described.get, names)
        }
        rows = [
            f"| {', '.join(spelled(arguments[each]) for each in same)} | {meaning} |" for meaning, same in alike.items()
        ]
        lines += [f"| {heading} | Meaning |", "|---|---|", *rows, ""]
    if name == "FSDP2Strategy":
        lines += [f"The Trainer sets {', '.join(f'`{each}`' for each in FROM_THE_TRAINER)}.", ""]
    for member in MEMBERS.get(name, []):
        value = getattr(public, member)
        lines += [f"`.{member}{'()' if callable(value) else ''}`: {inspect.getdoc(value)}", ""]
    return "\n".join([*lines, f"More: {DETAILS[name]}.", ""])


def page():
    return "\n".join([HEAD, *map(section, DETAILS)])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
