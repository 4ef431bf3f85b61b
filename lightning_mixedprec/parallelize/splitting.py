"""Applying tensor, expert and context parallelism to a model that splits nothing itself, each with its check."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn
from torch.distributed.tensor import Shard

from lightning_mixedprec.compat.lightning import rank_zero_warn
from lightning_mixedprec.compat.patch import MethodPatch, Patch
from lightning_mixedprec.compat.process_groups import backend_for
from lightning_mixedprec.core.containers import replace_tensors
from lightning_mixedprec.core.names import lineage, modules_by_path, some
from lightning_mixedprec.core.overrides import Forward
from lightning_mixedprec.distributed.cuts import summed
from lightning_mixedprec.distributed.mesh import spans
from lightning_mixedprec.fsdp.runtime import Runtime
from lightning_mixedprec.fsdp.step_state import SentTokens
from lightning_mixedprec.loss.cross_entropy import TokenShare
from lightning_mixedprec.parallelize.compile import compiled_call
from lightning_mixedprec.parallelize.context.blocks import Context, hide_from_fsdp
from lightning_mixedprec.parallelize.context.split_tensor import whole_of
from lightning_mixedprec.parallelize.expert_dispatch import Dispatch
from lightning_mixedprec.parallelize.options import ParallelOptions
from lightning_mixedprec.parallelize.side_losses import SideLosses
from lightning_mixedprec.parallelize.split_check import Modules, SplitCheck, Technique
from lightning_mixedprec.parallelize.techniques import SplitExperts, SplitLayers, SplitTokens, is_callable
from lightning_mixedprec.parallelize.tensor_parallel import install_styles, tensor_layouts
from lightning_mixedprec.parallelize.user_layout import Split
from lightning_mixedprec.planning.plan import Plan
from lightning_mixedprec.planning.splits import Splits, keeps_activations_whole, read_splits

_LARGEST_CHECKED = 2**30  # parameters of a module that is no block


class Splitting:
    """Its methods are in the order of set-up. With none of the three arguments they do nothing."""

    def __init__(self, root: nn.Module, options: ParallelOptions) -> None:
        self._options, self._modules, shape = options, modules_by_path(root), options.mesh_shape
        self._by_hand = bool(options.user_layout.splits)
        if self._by_hand:
            _check_beside_own_layout(options)
        self._splits = Splits() if self._by_hand else read_splits(root, options.parallel_plan, shape)
        self._experts = {path: self._modules[path] for path in self._splits.experts}
        self._layouts: dict[str, Split] = {}
        self._expert_forwards: dict[str, Forward] = {}
        self.dispatch: Dispatch | None = None
        self._context: Context | None = None
        self._side_losses = SideLosses()
        if (meshes := options.meshes) is None or self._by_hand:
            return
        if meshes.tensor is not None:
            self._layouts |= tensor_layouts(self._splits, meshes.tensor)
        if meshes.expert is not None and shape.expert > 1:
            self._layouts |= dict.fromkeys(self._splits.expert_weights, (meshes.expert, (Shard(0),)))
            sent = SentTokens(frozenset(self._splits.expert_weights))
            self.dispatch = Dispatch(meshes.expert.get_group(), options.device, sent)
        if meshes.context is not None:
            self._context = Context(meshes.context)

    @property
    def compiles_layers(self) -> bool:
        """In place of blocks, whose split tensors the compiler cannot trace."""
        return self._context is not None

    def added_to(self, plan: Plan, options: ParallelOptions) -> tuple[Plan, ParallelOptions]:
        if self._context is not None and not plan.blocks:
            raise ValueError(
                f"context_parallel_size={plan.mesh.context} splits the tokens inside blocks, and found none. Name "
                'them, such as blocks=["EncoderLayer"].'
            )
        if not self._layouts:
            return plan, options
        plan, own = self._splits.added_to(plan), options.user_layout
        dims = {name: plan[name].shard_dim for name in self._layouts if plan[name].shard_dim}
        experts = frozenset(self._splits.expert_weights if self.dispatch else ())
        layout = replace(own, splits=self._layouts, shard_dims=own.shard_dims | dims, local_experts=experts)
        (options := replace(options, user_layout=layout)).check(self._modules[""])
        return plan, options

    def install_in_layers(self) -> None:
        """Inside the averaging of experts."""
        if self._splits.layers:
            install_styles(self._modules, self._splits, self._options.meshes.tensor)  # type: ignore[arg-type, union-attr]
        if self.dispatch is not None:
            self.dispatch.install(self._experts)

    def install_inside_recomputation(self, plan: Plan) -> None:
        blocks = dict.fromkeys(self._modules[path] for path in plan.blocks)
        if self._splits.layers and self._options.compile_blocks is not None:
            self._side_losses.show_inside_compiled(blocks)
        if self._context is not None:
            self._context.install_inside(blocks)

    def install_outside_recomputation(self, plan: Plan, watched: bool) -> None:
        modules, options, meshes = self._modules, self._options, self._options.meshes
        if meshes is None or not (self._layouts or self._context):
            return
        blocks = {modules[path]: path for path in reversed(plan.blocks)}
        owners = (modules[row.name.rpartition(".")[0]] for row in plan.parameters if row.quantized)
        quantized: set[nn.Module] = {owner for owner in owners if isinstance(owner, nn.Linear)}
        techniques: list[Technique] = []
        if meshes.tensor is not None:
            entries = [path for path, style in self._splits.layers.items() if not keeps_activations_whole(style)]
            techniques.append(SplitLayers(self._splits, meshes.tensor, self._units(entries, plan)))
        if self.dispatch is not None and meshes.expert is not None:
            techniques.append(
                SplitExperts(self._splits, meshes.expert, self._units(list(self._experts), plan), self.dispatch)
            )
            self._expert_forwards = {path: module.forward for path, module in self._experts.items()}
        if (context := self._context) is not None:
            declared = {path for path, module in modules.items() if module in quantized or path in self._experts}
            declared |= {path for path in self._splits.layers if isinstance(modules[path], nn.Linear)}
            techniques.append(SplitTokens(context, set(blocks.values()), declared))
            for block in blocks:
                context.install_layers(block, {modules[path] for path in declared})
            last = {path.rpartition(".")[0]: modules[path] for path in plan.blocks}
            holders = dict.fromkeys(modules[_caller_of(path, modules)] for path in plan.blocks)
            context.install_outside({block: block in last.values() for block in blocks}, filter(is_callable, holders))
            if options.compile_blocks is not None:
                context.compiled = compiled_call(plan, options.compile_blocks, watched, len(modules))
        check = SplitCheck(techniques, quantized, self._experts, options.device)
        for path, module in modules.items():
            check.install(path, module)

    def _units(self, entries: list[str], plan: Plan) -> set[str]:
        """What is checked for each entry of a plan: the block that it is in, or else the module that calls it."""
        modules, units, unchecked = self._modules, set(), set()
        for path in entries:
            unit = next((up for up in lineage(path)[:-1] if up in plan.blocks), None)
            if unit is None and path in plan.blocks and not isinstance(modules[path], nn.Linear):
                unit = path
            if unit is None:
                unit = _caller_of(path.removesuffix(".base_layer").split(".lora_")[0], modules)
                if (
                    not is_callable(modules[unit])
                    or sum(p.numel() for p in modules[unit].parameters()) > _LARGEST_CHECKED
                ):
                    unchecked.add(path)
                    continue
            units.add(unit)
        if unchecked:
            rank_zero_warn(
                f"{some(sorted(unchecked))} are split outside any block, so they are not checked. Put them in a module "
                "of their own with their partners, or run `lightning-mixedprec verify`."
            )
        return units

    def attach(self, runtime: Runtime, plan: Plan, patches: ExitStack) -> "Splitting | None":
        """Itself, if steps need it."""
        if self._by_hand and plan.mesh.expert > 1:
            runtime.sent_tokens = SentTokens(None)
        if self._layouts:
            patches.enter_context(MethodPatch(runtime, "backward", self._side_losses.backward))
        if self.dispatch is not None:
            patches.enter_context(self.dispatch.attach(runtime, self._expert_forwards, plan.forward_dtype))
        for block in runtime.blocks.values() if self._context is not None else ():
            for patch in hide_from_fsdp(block):
                patches.enter_context(patch)
        return self if self.dispatch or self._context else None

    def run_step(self, step: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if self._context is None:
            return step(*args, **kwargs)
        group = self._context.group
        has_peers = backend_for(self._options.device.type, group) != "fake"
        with Patch(
            TokenShare, "current", TokenShare(group.rank(), group.size(), partial(summed, group=group), has_peers)
        ):
            return replace_tensors(whole_of, step(*args, **kwargs), [])


def _check_beside_own_layout(options: ParallelOptions) -> None:
    shape = options.mesh_shape
    if options.parallel_plan or shape.context > 1:
        given = "parallel_plan" if options.parallel_plan else f"context_parallel_size={shape.context}"
        raise ValueError(
            f"{given} is for a module that splits nothing itself, and this one has split "
            f"{some(options.user_layout.splits, 2)}. Leave it out, or give all the splits as parallel_plan."
        )
    if shape.expert > 1 and not any(spans(mesh, "expert") for mesh, _ in options.user_layout.splits.values()):
        raise ValueError(
            "The mesh has an expert-parallel dimension, but no weight is split over it, so every rank would get "
            "rank 0's experts. Make them DTensors on that dimension, or use a GroupedLinear."
        )


def _caller_of(path: str, modules: Modules) -> str:
    return next((up for up in reversed(lineage(path)[:-1]) if is_callable(modules[up])), "")
