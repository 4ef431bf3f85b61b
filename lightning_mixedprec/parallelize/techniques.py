"""What the check in `split_check.py` needs to know of each argument: how it splits a copy, and what to expect."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from lightning_mixedprec.compat.lightning import rank_zero_info
from lightning_mixedprec.compat.modules import parameter_table
from lightning_mixedprec.compat.patch import Patch
from lightning_mixedprec.core.module_state import ModuleState
from lightning_mixedprec.core.names import some
from lightning_mixedprec.core.overrides import Forward, override_forward
from lightning_mixedprec.distributed.cuts import Cut
from lightning_mixedprec.parallelize.context.blocks import Context, exact_kind_of
from lightning_mixedprec.parallelize.context.split_tensor import Trace, is_split
from lightning_mixedprec.parallelize.expert_dispatch import Dispatch
from lightning_mixedprec.parallelize.expert_parallel import average_experts
from lightning_mixedprec.parallelize.split_check import Modules, Technique
from lightning_mixedprec.parallelize.tensor_parallel import install_styles, tensor_layouts
from lightning_mixedprec.parallelize.user_layout import Split
from lightning_mixedprec.planning.splits import SUMMED, Splits


def is_callable(module: nn.Module) -> bool:
    forward = type(module).forward
    return forward is not nn.Module.forward and not str(forward.__module__).startswith(
        ("lightning.", "pytorch_lightning.")
    )


def _distribute(twins: Modules, layouts: Mapping[str, Split]) -> None:
    for name, layout in layouts.items():
        path, _, leaf = name.rpartition(".")
        if path in twins:
            table: Any = parameter_table(twins[path])
            table[leaf] = nn.Parameter(distribute_tensor(table[leaf].detach(), *layout, src_data_rank=None))


class SplitLayers(Technique):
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


class SplitExperts(Technique):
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


class SplitTokens(Technique):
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
            if is_callable(layer):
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
