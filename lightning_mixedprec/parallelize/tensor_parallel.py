"""Tensor parallelism from a plan. Sharding splits the weights, and these make each layer run on its part."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from lightning_mixedprec.compat.dtensor import as_own_result
from lightning_mixedprec.compat.modules import forward_hooks
from lightning_mixedprec.core.names import lineage
from lightning_mixedprec.core.overrides import Forward, override_forward
from lightning_mixedprec.parallelize.side_losses import mark_as_own
from lightning_mixedprec.parallelize.user_layout import Split
from lightning_mixedprec.planning import splits as styles
from lightning_mixedprec.planning.splits import Splits

_TORCHS = {
    styles.COLUMNS: ColwiseParallel(),
    styles.GATHERED_COLUMNS: ColwiseParallel(output_layouts=Replicate()),
    styles.EMBEDDING: ColwiseParallel(output_layouts=Replicate()),
    styles.ROWS: RowwiseParallel(),
    styles.SPLIT_ROWS: RowwiseParallel(input_layouts=Replicate()),
}
_SIDE_LOSS = (
    "Under tensor_parallel_size={size}, the loss reads the output of {path} before a rowwise layer has, so it sees "
    "only this rank's features."
)
_FIX = (
    "Compute that term from a whole activation, or give this layer and its partners the style "
    '"replicate" in FSDP2Strategy(parallel_plan=...).'
)


def tensor_layouts(splits: Splits, mesh: DeviceMesh) -> dict[str, Split]:
    return {name: (mesh, (Replicate() if dim is None else Shard(dim),)) for name, dim in splits.weights.items()}


def install_styles(modules: Mapping[str, nn.Module], splits: Splits, mesh: DeviceMesh) -> None:
    """On those of the plan's layers that are among `modules`."""
    hooks = {style: _hooks_of(style, mesh) for style in _TORCHS}
    for path in splits.query_heads.keys() & modules.keys():
        override_forward(modules[path], _with_groups_of, modules[path], splits.query_heads[path])
    for path, style in splits.layers.items():
        if (module := modules.get(path)) is None:
            continue
        if heads := splits.few_heads.get(path):
            override_forward(module, _in_style, *hooks[styles.GATHERED_COLUMNS])
            override_forward(module, _own_head, heads, mesh.get_local_rank() * heads // mesh.size(), mesh)
        elif style in hooks:
            override_forward(module, _in_style, *hooks[style])
        elif style == styles.LATENT_KEYS:
            override_forward(module, _with_shared_rotary_keys, _rotary_width(modules, path), mesh)
        else:
            own = [name for name, _ in module.named_parameters(recurse=False)]
            names = own if style == styles.SUMMED else [name for name in own if f"{path}.{name}" in splits.weights]
            override_forward(module, _lending, module, tuple(names), mesh if style == styles.SUMMED else None)
        if style == styles.COLUMNS:
            override_forward(module, _marking, _SIDE_LOSS.format(size=mesh.size(), path=path))


def _marking(forward: Forward, found: str, /, input: Tensor) -> Tensor:
    return mark_as_own(forward(input), found, _FIX)


def _hooks_of(style: str, mesh: DeviceMesh) -> tuple[Any, Any]:
    """Torch's style is given a stand-in, since it would read a layer's weights, and could not be taken off again."""
    stand_in = nn.Linear(mesh.size(), mesh.size(), device="meta")
    parallelize_module(stand_in, mesh, _TORCHS[style], src_data_rank=None)
    (before,), (after,) = forward_hooks(stand_in)
    return before, after


def _in_style(forward: Forward, before: Callable[..., Any], after: Callable[..., Any], /, input: Tensor) -> Tensor:
    if torch.compiler.is_compiling() and input.is_floating_point() and input.ndim > 2:
        # Torch recurses without end in the backward pass of a DTensor's view, once the length is dynamic.
        return _in_style(forward, before, after, input.flatten(0, -2)).unflatten(0, input.shape[:-1])
    return as_own_result(after(None, None, forward(before(None, (input,)))))


def _summing_gradient(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    """For a whole tensor that meets only this rank's heads. Each use is summed, and never an accumulated gradient."""
    return DTensor.from_local(tensor, mesh, [Replicate()], run_check=False).to_local(grad_placements=[Partial()])


def _own_head(forward: Forward, heads: int, own: int, mesh: DeviceMesh, /, input: Tensor) -> Tensor:
    return _summing_gradient(forward(input), mesh).unflatten(-1, (heads, -1))[..., own, :].clone()


def _with_groups_of(forward: Forward, attention: nn.Module, queries: int, /, *args: Any, **kwargs: Any) -> Any:
    groups, attention.__dict__["num_key_value_groups"] = attention.num_key_value_groups, queries
    try:
        return forward(*args, **kwargs)
    finally:
        attention.__dict__["num_key_value_groups"] = groups


def _lending(
    forward: Forward, module: nn.Module, names: tuple[str, ...], mesh: DeviceMesh | None, /, *args: Any, **kwargs: Any
) -> Any:
    """With a `mesh` the weights are whole, and without one they are split."""
    before = {name: module.__dict__[name] for name in names if name in module.__dict__}
    for name in names:  # an instance attribute hides the parameter without unregistering it
        weight = getattr(module, name)
        module.__dict__[name] = weight.to_local() if mesh is None else _summing_gradient(weight, mesh)
    try:
        return forward(*args, **kwargs)
    finally:
        for name in names:
            module.__dict__.pop(name, None)
        module.__dict__.update(before)


def _rotary_width(modules: Mapping[str, nn.Module], path: str) -> int:
    for above in (modules[up] for up in reversed(lineage(path)) if up in modules):
        if width := getattr(above, "qk_rope_head_dim", getattr(vars(above).get("config"), "qk_rope_head_dim", None)):
            return width
    return 0


def _with_shared_rotary_keys(forward: Forward, width: int, mesh: DeviceMesh, /, *args: Any, **kwargs: Any) -> Tensor:
    """In latent attention the last features go to the heads directly, and the others through a split layer."""
    output = forward(*args, **kwargs)
    latent, rotary = output.split([output.shape[-1] - width, width], -1)
    return torch.cat([latent, _summing_gradient(rotary, mesh)], -1) if width else output
