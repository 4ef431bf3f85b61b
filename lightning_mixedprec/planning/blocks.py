"""Finding the blocks of a model: the modules that are gathered, run and freed one at a time."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from torch import nn

from lightning_mixedprec.core.names import lineage
from lightning_mixedprec.planning.matching import Matcher
from lightning_mixedprec.planning.module_kinds import declared, is_norm

# Ranks may each pick a different one of these, which only works while they share a group.
_ALTERNATIVES = re.compile(r"head|expert|branch|task|adapter|classifier|lora_", re.IGNORECASE)
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def find_blocks(modules: Mapping[str, nn.Module], matcher: Matcher | None) -> tuple[str, ...]:
    """The paths of the outermost modules that `matcher` picks or, without one, that look like blocks."""
    candidates = _automatic(modules) if matcher is None else _with_members(matcher.select(modules), modules)
    blocks: dict[str, None] = {}
    for path, module in modules.items():
        if path and path in candidates and _can_be_block(module) and not any(up in blocks for up in lineage(path)):
            blocks[path] = None
    if matcher is not None and matcher.entries and not blocks:
        raise ValueError(f"{matcher.argument} picks no submodule that has both parameters and a forward method.")
    return tuple(blocks)


def group_of_each(
    aliases: Iterable[tuple[str, ...]], blocks: Iterable[str], modules: Mapping[str, nn.Module]
) -> dict[str, str]:
    """Each parameter's group: its block, or the root (""). Blocks that share weights go to the root."""
    first_path: dict[nn.Module, str] = {}
    group_at = {path: first_path.setdefault(modules[path], path) for path in blocks}
    owners = {
        names[0]: {next((group_at[up] for up in lineage(name) if up in group_at), "") for name in names}
        for names in aliases
    }
    dissolved = {group for groups in owners.values() if len(groups) > 1 for group in groups}
    return {name: "" if groups & dissolved else next(iter(groups)) for name, groups in owners.items()}


def _can_be_block(module: nn.Module) -> bool:
    has_forward = type(module).forward is not nn.Module.forward and not isinstance(module, _CONTAINERS)
    return has_forward and next(module.parameters(), None) is not None


def _with_members(paths: set[str], modules: Mapping[str, nn.Module]) -> set[str]:
    """A container is never called, so picking one picks its members."""
    paths = set(paths)
    for path in modules:
        parent = path.rpartition(".")[0]
        if parent in paths and isinstance(modules[parent], _CONTAINERS):
            paths.add(path)
    return paths


def _automatic(modules: Mapping[str, nn.Module]) -> set[str]:
    no_split = {path: names for path, module in modules.items() if (names := declared(module, "_no_split_modules"))}
    found = set()
    for path, module in modules.items():
        classes = {kind.__name__ for kind in type(module).__mro__}
        # A parent often reads the weight of an embedding module that it lists.
        if any(classes & no_split.get(up, set()) for up in lineage(path)[:-1]) and not _is_embedding(module):
            found.add(path)
    above_declared = {up for path in found for up in lineage(path)[:-1]}
    # `named_children` would list a layer that is used twice only once.
    children: defaultdict[str, list[str]] = defaultdict(list)
    for path in filter(None, modules):
        children[path.rpartition(".")[0]].append(path)
    for path, module in modules.items():
        if isinstance(module, (nn.ModuleList, nn.Sequential)) and not _ALTERNATIVES.search(path):
            members = children[path]
            counts = Counter(_class_name(modules[member]) for member in members)
            found.update(
                member
                for member in members
                if counts[_class_name(modules[member])] > 1
                and member not in above_declared
                and not (is_norm(modules[member]) or _is_embedding(modules[member]))
            )
    return _with_members(found, modules)


def _class_name(module: nn.Module) -> str:
    return type(module).__name__.removeprefix("FSDP")


def _is_embedding(module: nn.Module) -> bool:
    return type(module).__name__.endswith(("Embedding", "Embeddings"))
