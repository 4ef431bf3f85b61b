"""The names of imported weights. Other trainers save a tied weight once, and an adapter without its name or base."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from lightning_mixedprec.checkpoint.errors import CheckpointError
from lightning_mixedprec.checkpoint.format.models import describe_models
from lightning_mixedprec.core.names import buffer_aliases, canonical, join, lineage, parameter_aliases


def complete_names(module: nn.Module, saved: dict[str, Any], imported: Mapping[str, Any]) -> list[str]:
    """Edits `saved`. Returns what keeps its values: an adapter's base, and all outside the saved models."""
    adapted = {path: model["adapters"] for path, model in describe_models(module).items() if "adapters" in model}
    for path, adapters in adapted.items():
        for key, name in adapters.get("default", next(iter(adapters.values())))["keys"].items():
            if join(path, key) in saved and join(path, name) not in saved:
                saved[join(path, name)] = saved.pop(join(path, key))
    live = set(map(canonical, module.state_dict()))
    if live.isdisjoint(saved):
        raise _wrong_prefix(next(iter(saved)), imported["prefixes"][0], live)
    kept = [name for name in sorted(live - saved.keys()) if set(imported["prefixes"]).isdisjoint(lineage(name))]
    for tensor, names in (parameter_aliases(module) | buffer_aliases(module)).items():
        if found := [name for name in names if name in saved]:
            saved.update({name: saved[found[0]] for name in names if name in live and name not in saved})
        elif not tensor.requires_grad and not adapted.keys().isdisjoint(lineage(names[0])):
            kept += [name for name in names if name in live]
    return [name for name in dict.fromkeys(kept) if name not in saved]


def _wrong_prefix(first: str, prefix: str, live: set[str]) -> CheckpointError:
    name = first.removeprefix(f"{prefix}.")
    fitting = sorted((key.removesuffix(name).rstrip(".") for key in live if f".{key}".endswith(f".{name}")), key=len)
    fix = f"Import it again with --prefix {fitting[0]!r}." if fitting else "Build the model as the saved run did."
    return CheckpointError(f"The module has none of the imported weights, such as {first}. Nothing was loaded. {fix}")
