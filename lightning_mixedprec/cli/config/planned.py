"""From a target and the command line's overrides to a plan and its budget."""

import argparse
import math
from dataclasses import dataclass, fields, replace
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from lightning_mixedprec.callbacks.freeze_parameters import FreezeParameters
from lightning_mixedprec.callbacks.master_weight_guard import MasterWeightGuard
from lightning_mixedprec.cli.config.classes import ClassSpec
from lightning_mixedprec.cli.config.meta_model import outline_of_class, outline_of_pretrained
from lightning_mixedprec.cli.config.target import Target, named_values
from lightning_mixedprec.compat.lightning import LightningModule
from lightning_mixedprec.core.names import canonical, lineage, parameter_names
from lightning_mixedprec.core.parsing import is_unset, parse_count, parse_list
from lightning_mixedprec.memory.state_size import optimizers_in
from lightning_mixedprec.planning.budget import Assignment, Budget
from lightning_mixedprec.planning.freeze import FreezeConfig, apply_decisions, decide
from lightning_mixedprec.planning.optimizer_state import STRATEGYS_MASTERS
from lightning_mixedprec.planning.plan import Plan
from lightning_mixedprec.planning.precisions import parse_precision
from lightning_mixedprec.planning.presets import exchanges_gradients
from lightning_mixedprec.planning.rules import plan_for
from lightning_mixedprec.planning.settings import MeshShape
from lightning_mixedprec.planning.splits import read_splits
from lightning_mixedprec.strategy.fsdp2 import FSDP2Strategy

_GPUS_IN_NODE = 8  # where nothing says
FREEZE_RULES = [field.name for field in fields(FreezeConfig)]


@dataclass(frozen=True)
class Planned:
    plan: Plan
    budget: Budget
    accepted: bool  # risky, but the file's guard allows each weight at risk
    notes: list[str]
    model: nn.Module
    decisions: dict[str, bool]  # of the freeze rules
    chosen: dict[str, Any]  # by the preset
    ranks: int
    accumulate: int


def plan_target(target: Target, arguments: argparse.Namespace) -> Planned:
    """Everything that can be refused without the model is refused before it is built."""
    notes, strategy = list(target.notes), FSDP2Strategy(**target.strategy)
    precision, mesh = _precision(target, arguments, notes), _mesh(target, strategy, arguments, notes)
    typed = {rule: [name for text in getattr(arguments, rule) for name in parse_list(text)] for rule in FREEZE_RULES}
    freezes = [*(callback.freeze_config for callback in target.callbacks(FreezeParameters)), FreezeConfig(**typed)]
    globs = [canonical(glob) for guard in target.callbacks(MasterWeightGuard) for glob in guard.allow]
    batches = arguments.accumulate_grad_batches or target.trainer.get("accumulate_grad_batches", 1)
    options = named_values(arguments.optimizer_arg, "--optimizer-arg")
    if strategy.master_weights is not None:
        options.setdefault(STRATEGYS_MASTERS, strategy.master_weights)
    options.setdefault("shard_optimizer", strategy.shard_optimizer)
    model = _outline(target, arguments, mesh)
    if next(model.parameters(), None) is None:
        raise ValueError(f"{type(model).__name__} has no parameters after __init__, setup and configure_model.")
    apply_decisions(model, decisions := decide(model, freezes))
    plan = read_splits(model, strategy.parallel_plan, mesh).added_to(
        plan_for(model, precision, strategy.settings, mesh, decisions)
    )
    if mesh.tensor * mesh.expert * mesh.context > 1:
        notes.append("The traffic is that of weights and gradients. The ranks also exchange activations in each block.")
    chosen = {}
    if strategy.preset is not None:
        can_capture = not strategy.activation_checkpointing and precision != "transformer-engine"
        chosen = strategy.preset.choose(model, strategy.settings, mesh, can_capture)
        plan = replace(plan, preset=strategy.preset.describe(chosen))
    on_cpu = "cpu" in str(target.trainer.get("accelerator")).lower()
    backend = "gloo" if on_cpu else None if strategy.process_group_backend == "gloo" else "nccl"
    in_node = target.devices or math.gcd(mesh.shard * mesh.replicate, _GPUS_IN_NODE)
    plan = replace(plan, exchanges=exchanges_gradients(backend, strategy.preset, in_node, mesh))
    budget = plan.budget(
        arguments.optimizer or _optimizer(target, model, notes),
        accumulate_grad_batches=batches,
        reshard_after_forward=chosen.get("reshard_after_forward", strategy.reshard_after_forward),
        reduce_every=strategy.reduce_every,
        prefetch=chosen.get("prefetch", strategy.prefetch),
        **options,
    )
    if strategy.cpu_offload:
        notes.append("Under cpu_offload the resident bytes are on the host, and only the working copy on the device.")
    allowed = [_is_allowed(plan[name].aliases, globs) for name in budget.exposed]
    accepted = bool(allowed) and all(allowed) and not plan.scaled
    ranks, batches = mesh.shard * mesh.replicate * mesh.tensor, parse_count(batches, "accumulate_grad_batches")
    return Planned(plan, budget, accepted, notes, model, decisions, chosen, ranks, batches)


def outline_of(target: Target, arguments: argparse.Namespace) -> nn.Module:
    if isinstance(target.model, ClassSpec):
        return outline_of_class(target.model)
    return outline_of_pretrained(target.model, arguments.model_class, named_values(arguments.arg, "--arg"))


def _outline(target: Target, arguments: argparse.Namespace, mesh: MeshShape) -> nn.Module:
    try:
        return outline_of(target, arguments)
    except (TypeError, AttributeError) as error:
        if mesh.tensor * mesh.expert == 1:
            raise
        raise ValueError(
            f"The module cannot be built here ({error}). Layers that configure_model splits on a live mesh cannot be "
            "planned: give the same splits as parallel_plan."
        ) from error


def _is_allowed(aliases: tuple[str, ...], globs: list[str]) -> bool:
    return any(fnmatchcase(path, glob) for glob in globs for alias in aliases for path in lineage(alias))


def _precision(target: Target, arguments: argparse.Namespace, notes: list[str]) -> str:
    unstated = "32-true" if target.from_file else "bf16-mixed"
    in_file = target.trainer.get("precision", unstated) if target.plugin is None else target.plugin.get("precision")
    precision = parse_precision(arguments.precision or ("auto" if is_unset(in_file) else in_file), allow_auto=True)
    if precision != "auto":
        return precision
    notes.append('The precision "auto" depends on the hardware. This is for compute capability 8.0 and later.')
    return "bf16-mixed"


def _mesh(target: Target, strategy: FSDP2Strategy, arguments: argparse.Namespace, notes: list[str]) -> MeshShape:
    if arguments.ranks is not None:
        ranks = parse_count(arguments.ranks, "--ranks")
    else:
        ranks = (target.devices or 1) * parse_count(target.trainer.get("num_nodes", 1), "trainer.num_nodes")
        if target.from_file and target.devices is None:
            notes.append("The file does not fix the number of devices, so this is for one a node. Pass --ranks.")
    return strategy.mesh_request.shape_for(ranks, strategy.shard_single_device)


def _optimizer(target: Target, model: nn.Module, notes: list[str]) -> Any:
    if spec := target.optimizer:
        if not spec.path:
            raise ValueError("The file's optimizer has no class_path. Add it, or pass --optimizer.")
        options = {name.lower(): value for name, value in {**spec.arguments, **spec.extra}.items()}
        return {"class_path": spec.path, "init_args": options}
    if not isinstance(model, LightningModule):
        return "AdamW"
    try:
        found = optimizers_in(model.configure_optimizers())
    except Exception as error:  # often it needs the Trainer, for the length of a schedule
        notes.append(f"configure_optimizers cannot run here ({error}), so AdamW is assumed. Pass --optimizer.")
        return "AdamW"
    if not found:
        raise ValueError("configure_optimizers gives no optimizer. Choose one with --optimizer.")
    return Assignment(found, parameter_names(model))
