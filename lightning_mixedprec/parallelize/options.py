"""All that decides how a model is laid out."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from lightning_mixedprec.compat.modules import is_compiled_module
from lightning_mixedprec.core.names import canonical, lineage, modules_by_path
from lightning_mixedprec.distributed.mesh import Meshes
from lightning_mixedprec.parallelize.compile import uses_cuda_graphs
from lightning_mixedprec.parallelize.user_layout import NO_LAYOUT, UserLayout
from lightning_mixedprec.planning.blocks import find_blocks
from lightning_mixedprec.planning.fp8 import TORCHAO, Fp8Settings, may_choose_torchao
from lightning_mixedprec.planning.matching import Matcher
from lightning_mixedprec.planning.module_kinds import language_models
from lightning_mixedprec.planning.plan import Plan
from lightning_mixedprec.planning.presets import Preset
from lightning_mixedprec.planning.recomputation import WHOLE, Recomputation
from lightning_mixedprec.planning.rules import plan_for
from lightning_mixedprec.planning.settings import MeshShape, Settings


@dataclass(frozen=True)
class ParallelOptions:
    """Runs with equal options share one layout."""

    precision: str
    settings: Settings
    activation_checkpointing: bool | Matcher
    compile_blocks: dict[str, Any] | None
    reshard_after_forward: bool | int | str  # or "auto"
    cpu_offload: bool
    prefetch: int
    fp8: Fp8Settings | None
    mesh_shape: MeshShape
    meshes: Meshes | None  # None on one device that does not shard
    device: torch.device
    user_layout: UserLayout = NO_LAYOUT
    fused_loss: bool = False
    preset: Preset | None = None
    exchanges: bool = False
    preset_report: str = ""
    recomputation: Recomputation = WHOLE
    left_to_budget: frozenset[str] | None = None  # the arguments that a memory budget sets, if there is one
    parallel_plan: tuple[tuple[str, str], ...] = ()

    def completed_by(self, layout: UserLayout) -> "ParallelOptions":
        """With what the module's own `fully_shard` calls asked for."""
        return replace(
            self,
            user_layout=layout,
            settings=layout.settings(self.settings, self.precision),
            cpu_offload=self.cpu_offload or layout.offload,
            prefetch=self.prefetch or layout.prefetch,
        )

    def completed_by_budget(self, root: nn.Module) -> "ParallelOptions":
        """Before the preset, which then leaves these arguments alone."""
        if (left := self.left_to_budget) is None:
            return self
        options = self
        if self.preset is not None:
            options = replace(options, preset=replace(self.preset, unset=self.preset.unset - left))
        if "fused_loss" in left and language_models(root):
            options = replace(options, fused_loss=True)
        if "activation_checkpointing" in left and _compiles_own_blocks(root):  # a switch would compile it again
            options, left = replace(options, activation_checkpointing=True), left - {"activation_checkpointing"}
        if self.user_layout.reshard_after_forward or not self.mesh_shape.sharded:
            left -= {"reshard_after_forward"}
        return replace(options, left_to_budget=left)

    def completed_by_preset(self, root: nn.Module) -> "ParallelOptions":
        if self.preset is None:
            return self
        preset = (
            replace(self.preset, unset=self.preset.unset - {"prefetch"}) if self.user_layout.prefetch else self.preset
        )
        # Recomputation and Transformer Engine's state cannot be replayed.
        recomputes = self.activation_checkpointing or self.left_to_budget is not None
        can_capture = self.device.type == "cuda" and not (recomputes or self.fp8)
        chosen = preset.choose(root, self.settings, self.mesh_shape, can_capture)
        options = replace(self, **chosen)
        # The compiler fuses torchao's casts into their neighbours, and cannot see into Transformer Engine's kernels.
        compiles = preset.name == "speed" and options.compile_blocks is not None
        if compiles and self.fp8 and may_choose_torchao(self.fp8, root):
            options, chosen["fp8_backend"] = replace(options, fp8=replace(self.fp8, backend=TORCHAO)), TORCHAO
        return replace(options, preset_report=preset.describe(chosen))

    def plan_for(self, root: nn.Module, decisions: dict[str, bool]) -> Plan:
        return plan_for(
            root,
            self.precision,
            self.settings,
            self.mesh_shape,
            decisions,
            self.device,
            self.reshard_after_forward is False,
        )

    def check(self, root: nn.Module) -> None:
        if self.recomputation != WHOLE and _compiles_own_blocks(root):
            raise ValueError(
                f'activation_checkpointing="{self.recomputation.words}" cannot reach into your own torch.compile. '
                "Use compile_blocks=True in its place, or activation_checkpointing=True."
            )
        if self.left_to_budget is not None and uses_cuda_graphs(self.compile_blocks or {}):
            raise ValueError("memory_budget cannot free the memory of CUDA graphs. Leave `mode` out of compile_blocks.")
        if self.cpu_offload and not self.mesh_shape.sharded and self.device.type != "cpu":
            raise ValueError("cpu_offload acts on shards. On one device add shard_single_device=True.")
        ranks, shards = self.reshard_after_forward, self.mesh_shape.shard
        if isinstance(ranks, (bool, str)):
            return
        if ranks != shards and self.user_layout.splits:
            raise ValueError(f"FSDP2 cannot reshard tensor-parallel weights to {ranks} ranks. Use true or false.")
        if shards > 1 and shards % ranks:
            raise ValueError(f"reshard_after_forward={ranks} does not divide the {shards} ranks that share the shards.")


def _compiles_own_blocks(root: nn.Module) -> bool:
    compiled = [path for path, module in root.named_modules() if is_compiled_module(module)]
    blocks = find_blocks(modules_by_path(root), None) if compiled else ()
    return any(canonical(path) in lineage(block) for path in compiled for block in blocks)
