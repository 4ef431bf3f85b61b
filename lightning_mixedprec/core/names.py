"""Canonical names: paths from the root module, free of activation-checkpoint and compile wrappers."""

import difflib
from collections.abc import Iterable

from torch import Tensor, nn

_WRAPPER_SEGMENTS = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})


def canonical(name: str) -> str:
    return ".".join(segment for segment in name.split(".") if segment not in _WRAPPER_SEGMENTS)


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def lineage(name: str) -> list[str]:
    """The paths from the root down to `name`: `a.b` gives the empty path, `a` and `a.b`."""
    segments = name.split(".") if name else []
    return [".".join(segments[:length]) for length in range(len(segments) + 1)]


def modules_by_path(root: nn.Module) -> dict[str, nn.Module]:
    """Every module under each of its paths, parents first. A wrapped module stands in for its wrapper."""
    return {canonical(path): module for path, module in root.named_modules(remove_duplicate=False)}


def first_paths(root: nn.Module) -> dict[nn.Module, str]:
    """Each module once, with its first path. Children come before their parents."""
    return {module: path for path, module in reversed(modules_by_path(root).items())}


def parameter_aliases(root: nn.Module) -> dict[Tensor, tuple[str, ...]]:
    """Each parameter with all its names. The first is the canonical one."""
    return _aliases(root.named_parameters(remove_duplicate=False))


def buffer_aliases(root: nn.Module) -> dict[Tensor, tuple[str, ...]]:
    return _aliases(root.named_buffers(remove_duplicate=False))


def parameter_names(root: nn.Module) -> dict[Tensor, str]:
    return {parameter: canonical(name) for name, parameter in root.named_parameters()}


def _aliases(named: Iterable[tuple[str, Tensor]]) -> dict[Tensor, tuple[str, ...]]:
    found: dict[Tensor, dict[str, None]] = {}
    for name, tensor in named:
        found.setdefault(tensor, {})[canonical(name)] = None
    return {tensor: tuple(names) for tensor, names in found.items()}


def some(names: Iterable[str], limit: int = 4) -> str:
    """The first few names, for a message."""
    listed = list(names)
    return ", ".join(listed[:limit]) + (f" and {len(listed) - limit} more" if len(listed) > limit else "")


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the real names most like `name`."""
    candidates = [candidate for candidate in known if candidate]
    # The usual slip is a path that starts at the inner model rather than at the LightningModule.
    longer = [candidate for candidate in candidates if candidate.endswith(f".{name}")]
    close = longer[:3] or difflib.get_close_matches(name, candidates, n=3, cutoff=0.0)
    return f"Nearest names: {', '.join(close)}." if close else "The model has none."
