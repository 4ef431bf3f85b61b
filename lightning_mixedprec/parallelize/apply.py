"""From a configured model to a planned and placed one, on every entry point of the Trainer."""

from dataclasses import replace

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_info

from lightning_mixedprec.core.dtensors import like, local
from lightning_mixedprec.core.names import parameter_names
from lightning_mixedprec.parallelize.expert_parallel import refuse_numbered_names, stack_local_experts
from lightning_mixedprec.parallelize.parallelized import Applied, Recipe, take_masters
from lightning_mixedprec.parallelize.rebind import redirect_attributes
from lightning_mixedprec.parallelize.user_layout import read_layout
from lightning_mixedprec.planning.fp8 import with_fp8
from lightning_mixedprec.planning.freeze import FreezeSource, apply_decisions, decide
from lightning_mixedprec.planning.rules import plan_for
from lightning_mixedprec.planning.settings import MeshShape
from lightning_mixedprec.precision.fp8 import Fp8, open_backend
from lightning_mixedprec.precision.storage import exact_values, harvest_seeds, report_raised, report_thawed, seed_for


def prepare(module: LightningModule, recipe: Recipe, mesh: MeshShape, side_group: dist.ProcessGroup | None) -> Applied:
    """A model that is laid out as the recipe wants stays as it is. Any other is made whole and laid out anew."""
    callbacks = module.trainer.callbacks  # type: ignore[attr-defined]
    configs = [source.freeze_config for source in callbacks if isinstance(source, FreezeSource)]
    refuse_numbered_names(module, configs, recipe.meshes)
    recipe = _with_own_layout(module, recipe)
    _check_fits(recipe, mesh)
    decisions = decide(module, configs)
    apply_decisions(module, decisions)
    earlier, replaced = Applied.of(module), {}
    if earlier is not None:
        report_thawed(earlier.plan, earlier.names)
        if earlier.recipe == recipe and earlier.is_intact():
            plan = plan_for(module, recipe.precision, recipe.settings, mesh, decisions)
            # Toggling `requires_grad` between runs is no reason to lay out anew, unless it changes storage.
            if all(row.name in earlier.plan and row.storage == earlier.plan[row.name].storage for row in plan.rows):
                if module.trainer.state.fn == "fit":
                    harvest_seeds(earlier.seeds, earlier.names, earlier.optimizers)
                earlier.claim_meshes()
                return earlier
        replaced = earlier.release()
    plan = plan_for(module, recipe.precision, recipe.settings, mesh, decisions)
    plan = recipe.own.completed(plan)
    fp8 = open_backend(recipe.fp8, recipe.device) if recipe.fp8 else Fp8()
    plan = with_fp8(plan, module, recipe.fp8.exclude, fp8.multiple) if recipe.fp8 else plan
    applied = Applied(module, plan, recipe, side_group, fp8)
    _carry_seeds(applied, take_masters(module))
    applied.replaced.update({old: applied.replaced.get(new, new) for old, new in replaced.items()})
    redirect_attributes(callbacks, applied.replaced)
    report_raised(plan)
    rank_zero_info(plan.summary())
    return applied


def _with_own_layout(module: LightningModule, recipe: Recipe) -> Recipe:
    own = stack_local_experts(module, read_layout(module, recipe.meshes, Applied.of(module) is not None), recipe.meshes)
    settings, offload = own.settings(recipe.settings, recipe.precision), recipe.cpu_offload or own.offload
    return replace(recipe, own=own, settings=settings, cpu_offload=offload, prefetch=recipe.prefetch or own.prefetch)


@torch.no_grad()
def _carry_seeds(applied: Applied, seeds: dict[str, torch.Tensor]) -> None:
    """Masters from an earlier run give the weights in a new storage dtype, and are seeds again if that is narrow."""
    for parameter, name in parameter_names(applied.root).items():
        if name in seeds and seeds[name].shape == parameter.shape:
            # The weight as it arrived, which shows what has been edited since.
            arrived, weight = applied.plan[name].arrived, applied.seeds.get(name, parameter)
            exact = exact_values(weight, seeds[name], arrived).to(parameter.device)
            if parameter.dtype != arrived:
                local(parameter).copy_(exact)
            if parameter.dtype.itemsize < 4:
                applied.seeds[name] = seed_for(parameter, like(parameter, exact))


def _check_fits(recipe: Recipe, mesh: MeshShape) -> None:
    if recipe.cpu_offload and not mesh.sharded and recipe.device.type != "cpu":
        raise ValueError("cpu_offload acts on shards. On one device add shard_single_device=True.")
    ranks = recipe.reshard_after_forward
    if not isinstance(ranks, bool) and ranks != mesh.shard and recipe.own.splits:
        raise ValueError(f"FSDP2 cannot reshard tensor-parallel weights to {ranks} ranks. Use true or false.")
    if not isinstance(ranks, bool) and mesh.shard > 1 and mesh.shard % ranks:
        raise ValueError(f"reshard_after_forward={ranks} does not divide the {mesh.shard} ranks that share the shards.")
