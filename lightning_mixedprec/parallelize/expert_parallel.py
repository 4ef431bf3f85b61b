"""Expert parallelism. The model routes its tokens; here its experts are sharded, averaged and named correctly.

Note [Local experts]
    Transformer Engine's `GroupedLinear` calls its experts `weight0`, `weight1`, ... on every rank, so along the
    expert-parallel dimension one name stands for different experts. Each such name becomes one DTensor that stacks
    those experts' rows, which gives the norm and the checkpoint all of them. The module still sees its own.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from lightning_mixedprec.compat.modules import never_compiled, parameter_table
from lightning_mixedprec.compat.patch import Patch
from lightning_mixedprec.core.names import join, modules_by_path, some
from lightning_mixedprec.core.overrides import override_forward
from lightning_mixedprec.distributed.mesh import Meshes, spans
from lightning_mixedprec.parallelize.rebind import supersede
from lightning_mixedprec.parallelize.user_layout import UserLayout, remember
from lightning_mixedprec.planning.freeze import FreezeConfig

_LENT = "_mixedprec_lent"
_NUMBERED = re.compile(r"(weight|bias)\d+")


def _numbered(root: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    return {
        join(path, name): (module, name)
        for path, module in modules_by_path(root).items()
        if any(kind.__name__.endswith("GroupedLinear") for kind in type(module).__mro__)
        for name, _ in module.named_parameters(recurse=False)
        if _NUMBERED.fullmatch(name)
    }


def refuse_numbered_names(root: nn.Module, configs: Iterable[FreezeConfig], meshes: Meshes | None) -> None:
    numbered = _numbered(root) if meshes and meshes.expert is not None else {}
    for config in configs:
        for verb, names in (("freeze", config.freeze_parameters), ("unfreeze", config.unfreeze_parameters)):
            for name in names or ():
                if name in numbered:
                    raise ValueError(
                        f"{verb}_parameters names {name!r}, but under expert parallelism each rank numbers its experts "
                        f"from 0, so that is a different expert on each rank. {verb.capitalize()} the owning module "
                        f"instead: {verb}_modules=[{name.rpartition('.')[0]!r}]."
                    )


def stack_local_experts(root: nn.Module, layout: UserLayout, meshes: Meshes | None) -> UserLayout:
    """See Note [Local experts]."""
    if meshes is None or meshes.expert is None:
        return layout
    slots = {name: slot for name, slot in _numbered(root).items() if name not in layout.splits}
    for name, (module, leaf) in slots.items():
        old = getattr(module, leaf)
        if isinstance(old, DTensor):
            raise ValueError(
                f"configure_model shards {name}, which is a different expert on each expert-parallel rank. Leave "
                "GroupedLinear modules out of your fully_shard calls with ignored_params; the strategy shards them."
            )
        part = old.detach() if old.is_meta else old.detach().to(meshes.expert.device_type)
        new = nn.Parameter(DTensor.from_local(part, meshes.expert, [Shard(0)]), requires_grad=old.requires_grad)
        supersede(old, new)
        setattr(module, leaf, new)
    if not slots:
        return layout
    splits = {**layout.splits, **dict.fromkeys(slots, (meshes.expert, (Shard(0),)))}
    return remember(root, replace(layout, splits=splits, local_experts=layout.local_experts.union(slots)))


def expert_owners(modules: Mapping[str, nn.Module], layout: UserLayout) -> dict[str, list[str]]:
    """The modules that hold experts, with the weights' own names. Each is a group, over fewer ranks than the rest."""
    owners = defaultdict(list)
    for name, (mesh, _) in layout.splits.items():
        if spans(mesh, "expert"):
            path, _, leaf = name.rpartition(".")
            owners[path].append(leaf)
    for path, leaves in owners.items():
        held = (*modules[path].named_parameters(), *modules[path].named_buffers())
        others = [join(path, name) for name, _ in held if name not in leaves]
        if others or not path or type(modules[path]).forward is nn.Module.forward:
            raise ValueError(
                f"{join(path, leaves[0])} is split over the expert-parallel ranks, so it needs a module with a forward "
                f"method that holds nothing but experts{f', and this one also holds {some(others)}' if others else ''}."
            )
    return owners


def install_expert_averaging(root: nn.Module, layout: UserLayout, meshes: Meshes | None) -> None:
    if meshes is not None and meshes.expert is not None:
        modules = modules_by_path(root)
        for path, leaves in expert_owners(modules, layout).items():
            plain = {leaf: join(path, leaf) in layout.local_experts for leaf in leaves}
            average_experts(modules[path], plain, meshes.expert.size())


def average_experts(module: nn.Module, plain: dict[str, bool], ranks: int) -> None:
    """`plain` says of each weight whether the module wants it as a plain tensor."""
    override_forward(module, _averaged, module, plain, ranks)


@never_compiled  # dynamo would not see the lent weights
def _averaged(
    forward: Callable[..., Any], module: nn.Module, plain: dict[str, bool], ranks: int, /, *args: Any, **kwargs: Any
) -> Any:
    """An expert's gradient sums over all the ranks that sent it tokens, where every other gradient is their mean."""
    with ExitStack() as patches:
        for name, as_plain in plain.items():
            weight = getattr(module, name)
            if _LENT in vars(weight):  # by this override, around a `forward` that the user has wrapped
                continue
            lent: Tensor = weight.to_local() if as_plain else weight
            lent = lent.view_as(lent)
            vars(lent)[_LENT] = True
            if lent.requires_grad:
                lent.register_hook(lambda gradient: gradient / ranks)
            if as_plain or name in vars(module):
                patches.enter_context(Patch(module, name, lent))  # hides the parameter without unregistering it
            else:  # in the table, where transformers swaps a DTensor for its part
                table: Any = parameter_table(module)
                patches.callback(table.__setitem__, name, weight)
                table[name] = lent
        return forward(*args, **kwargs)
