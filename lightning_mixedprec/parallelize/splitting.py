"""Applying tensor, expert and context parallelism to a model that splits nothing itself, each with its check."""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from lightning_mixedprec.compat.lightning import rank_zero_info, rank_zero_warn
from lightning_mixedprec.compat.modules import parameter_table
from lightning_mixedprec.compat.patch import MethodPatch, Patch
from lightning_mixedprec.compat.process_groups import backend_for
from lightning_mixedprec.core.containers import replace_tensors
from lightning_mixedprec.core.module_state import ModuleState
from lightning_mixedprec.core.names import lineage, modules_by_path, some
from lightning_mixedprec.core.overrides import Forward, override_forward
from lightning_mixedprec.distributed.cuts import Cut, summed
from lightning_mixedprec.distributed.mesh import spans
from lightning_mixedprec.fsdp.runtime import Runtime
from lightning_mixedprec.fsdp.step_state import SentTokens
from lightning_mixedprec.loss.cross_entropy import TokenShare
from lightning_mixedprec.parallelize.compile import compiled_call
from lightning_mixedprec.parallelize.context.blocks import Context, exact_kind_of, hide_from_fsdp
from lightning_mixedprec.parallelize.context.split_tensor import Trace, is_split, whole_of
from lightning_mixedprec.parallelize.expert_dispatch import Dispatch
from lightning_mixedprec.parallelize.expert_parallel import average_experts
from lightning_mixedprec.parallelize.options import ParallelOptions
from lightning_mixedprec.parallelize.side_losses import refusing_side_losses, show_inside_compiled
from lightning_mixedprec.parallelize.split_check import Modules, SplitCheck, Technique
from lightning_mixedprec.parallelize.tensor_parallel import install_styles, tensor_layouts
from lightning_mixedprec.parallelize.user_layout import Split
from lightning_mixedprec.planning.plan import Plan
from lightning_mixedprec.planning.splits import SUMMED, Splits, keeps_activations_whole, read_splits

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
            show_inside_compiled(blocks)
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
            techniques.append(_Tensor(self._splits, meshes.tensor, self._units(entries, plan)))
        if self.dispatch is not None and meshes.expert is not None:
            techniques.append(
                _Experts(self._splits, meshes.expert, self._units(list(self._experts), plan), self.dispatch)
            )
            self._expert_forwards = {path: module.forward for path, module in self._experts.items()}
        if (context := self._context) is not None:
            declared = {path for path, module in modules.items() if module in quantized or path in self._experts}
            declared |= {path for path in self._splits.layers if isinstance(modules[path], nn.Linear)}
            techniques.append(_Tokens(context, set(blocks.values()), declared))
            for block in blocks:
                context.install_layers(block, {modules[path] for path in declared})
            last = {path.rpartition(".")[0]: modules[path] for path in plan.blocks}
            holders = dict.fromkeys(modules[_caller_of(path, modules)] for path in plan.blocks)
            context.install_outside({block: block in last.values() for block in blocks}, filter(_is_callable, holders))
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
                    not _is_callable(modules[unit])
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
            patches.enter_context(MethodPatch(runtime, "backward", refusing_side_losses))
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


def _is_callable(module: nn.Module) -> bool:
    forward = type(module).forward
    return forward is not nn.Module.forward and not str(forward.__module__).startswith(
        ("lightning.", "pytorch_lightning.")
    )


def _caller_of(path: str, modules: Modules) -> str:
    return next((up for up in reversed(lineage(path)[:-1]) if _is_callable(modules[up])), "")


def _distribute(twins: Modules, layouts: Mapping[str, Split]) -> None:
    for name, layout in layouts.items():
        path, _, leaf = name.rpartition(".")
        if path in twins:
            table: Any = parameter_table(twins[path])
            table[leaf] = nn.Parameter(distribute_tensor(table[leaf].detach(), *layout, src_data_rank=None))


class _Tensor(Technique):
    checks_new_paths = True
    outputs = 1  # the others may rightly be a rank's own, as the attention's weights are

    def __init__(self, splits: Splits, mesh: DeviceMesh, units: set[str]) -> None:
        self.argument, self.group = f"tensor_parallel_size={mesh.size()}", mesh.get_group()
        self._splits, self._mesh, self.units = splits, mesh, units

    @contextmanager
    def splitting(self, twins: Modules, originals: Modules | None) -> Iterator[None]:
        _distribute(twins, tensor_layouts(self._splits, self._mesh))
        install_styles(twins, self._splits, self._mesh)
        yield

    def input_for_whole(self, tensor: Tensor) -> Tensor:
        """An earlier block may hand on this rank's heads, as keys that layers share."""
        if tensor.ndim != 4 or not tensor.is_floating_point():
            return tensor
        joined = Cut(self.group, 1, tensor.shape[1] * self.group.size()).join(tensor)
        return tensor if all(torch.equal(part, tensor) for part in joined.chunk(self.group.size(), 1)) else joined

    def input_for_split(self, call: Any, given: Any) -> Any:
        return given

    def expected(self, name: str, gradient: Tensor) -> Tensor:
        dim = self._splits.weights.get(name)
        return gradient if dim is None else gradient.chunk(self.group.size(), dim)[self.group.rank()]

    def advice(self, names: list[str]) -> str:
        if owners := {re.sub(r"\.\d+\.", ".*.", n).rpartition(".")[0] for n in names if n not in self._splits.weights}:
            plan = dict.fromkeys(sorted(owners), SUMMED)
            return f"If that weight is whole and sees only this rank's features, pass parallel_plan={plan}."
        return (
            "Choose a size that divides its heads. Or mend the plan with "
            'FSDP2Strategy(parallel_plan=...), where the style "replicate" leaves a layer whole.'
        )


class _Experts(Technique):
    ranks_share_input = False

    def __init__(self, splits: Splits, mesh: DeviceMesh, units: set[str], dispatch: Dispatch) -> None:
        self.argument, self.group = f"expert_parallel_size={mesh.size()}", mesh.get_group()
        self._splits, self._mesh, self.units, self._dispatch = splits, mesh, units, dispatch

    def is_due(self) -> bool:
        """In evaluation another rank may have no batch."""
        return not (self._dispatch.runtime and self._dispatch.runtime.is_evaluating)

    @contextmanager
    def splitting(self, twins: Modules, originals: Modules | None) -> Iterator[None]:
        experts = {path: twins[path] for path in self._splits.experts if path in twins}
        _distribute(twins, dict.fromkeys(self._splits.expert_weights, (self._mesh, (Shard(0),))))
        Dispatch(self.group, self._dispatch.device).install(experts)
        for path, module in experts.items():
            average_experts(module, dict.fromkeys(self._splits.experts[path], True), self.group.size())
        yield

    def expected(self, name: str, gradient: Tensor) -> Tensor:
        if name not in self._splits.expert_weights:
            return gradient
        return _mean(gradient, self.group).chunk(self.group.size())[self.group.rank()]

    def advice(self, names: list[str]) -> str:
        return (
            "Its experts must take each pair of a token and an expert by itself, and count themselves by their weights "
            "or by `num_experts`. Leave the argument out, or route the tokens yourself over self.device_mesh."
        )


class _Tokens(Technique):
    def __init__(self, context: Context, units: set[str], declared: set[str]) -> None:
        self.argument, self.group = f"context_parallel_size={context.group.size()}", context.group
        self._context, self.units, self._declared = context, units, declared
        self._reported: set[str] = set()

    @contextmanager
    def splitting(self, twins: Modules, originals: Modules | None) -> Iterator[None]:
        """Meanwhile it notes which layers take each token by itself."""
        (path, block), *layers = twins.items()
        context, trace = Context(self.group), Trace()
        context.install_layers(block, {twins[name] for name in self._declared if name in twins})
        context.install_inside([block])
        context.install_outside({block: True}, [])
        verdicts: dict[tuple[str, int, int], bool] = {}
        for name, layer in layers:
            if _is_callable(layer):
                override_forward(layer, _noting, name, layer, trace, verdicts)
        with Patch(Trace, "current", trace):
            yield
        for (name, *form), is_token_wise in verdicts.items():
            if is_token_wise and originals is not None:
                self._context.token_wise.add((exact_kind_of(originals[name]), *form))  # type: ignore[arg-type]
        kind = type(block).__name__
        if trace.joined_for and kind not in self._reported:
            self._reported.add(kind)
            rank_zero_info(
                f"Under {self.argument}, {path} ({kind}) gives the whole sequence to {some(trace.joined_for)}, which "
                "saves no memory there."
            )

    def found(self, name: str, gradient: Tensor) -> Tensor:
        return _mean(gradient, self.group)

    def advice(self, names: list[str]) -> str:
        return "Leave the argument out, or leave that module out of FSDP2Strategy(blocks=...)."


def _noting(
    forward: Forward, name: str, layer: nn.Module, trace: Trace, verdicts: dict[Any, bool], /, *args: Any, **kwargs: Any
) -> Any:
    """It is token-wise if nothing in it has mixed tokens, kept an activation that others may read, or changed state."""
    if not (args and is_split(args[0])):
        return forward(*args, **kwargs)
    mixing, made, state = trace.mixing, len(trace.made), ModuleState(layer)
    output = forward(*args, **kwargs)
    kept = any(tensor is not None and tensor is not output for tensor in (alive() for alive in trace.made[made:]))
    is_alike = is_split(output) and output.cut == args[0].cut
    key = name, args[0].ndim, args[0].cut.dim
    verdicts[key] = verdicts.get(key, True) and is_alike and trace.mixing == mixing and not (kept or state.has_changed)
    return output


def _mean(gradient: Tensor, group: dist.ProcessGroup) -> Tensor:
    dist.all_reduce(gradient := gradient.contiguous(), group=group)
    return gradient.div_(group.size())
