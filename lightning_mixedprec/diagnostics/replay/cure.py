"""Finding the least change of precision under which a batch comes out as it does in fp32."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import torch

from lightning_mixedprec.core.names import first_paths, lineage
from lightning_mixedprec.diagnostics.replay.experiments import Experiments
from lightning_mixedprec.diagnostics.replay.trial import Settings
from lightning_mixedprec.diagnostics.report.text import starred
from lightning_mixedprec.diagnostics.training import compute_dtype, kept_in_fp32
from lightning_mixedprec.diagnostics.watch.operations import shown_path

# After this many the search stops making its set smaller. The set that it has is one that was tried.
_MOST_TRIALS = 48
TRIED = "Tried on this batch."


@dataclass(frozen=True)
class Cure:
    advice: str
    modules: tuple[str, ...] = ()


def find_cure(
    experiments: Experiments, cures: Callable[[Settings], bool], suspects: Sequence[str], line: str | None, scale: float
) -> Cure:
    """For a batch that fp32 cures. `suspects` are tried first, and `line` is where the first of them went wrong."""
    paths = list(reversed(first_paths(experiments.trainer.lightning_module).values()))
    base, code = Settings(scale=scale), f"the code at {line}" if line else "its code"

    def keeping(kept: Sequence[str]) -> bool:
        return bool(kept) and cures(replace(base, keep_fp32=tuple(sorted(set(kept)))))

    def within_budget(kept: Sequence[str]) -> bool:
        return experiments.count < _MOST_TRIALS and keeping(kept)

    in_bf16 = compute_dtype(experiments.trainer) == torch.float16 and cures(Settings(bf16=True))
    or_bf16 = ', or precision="bf16-mixed"' if in_bf16 else ""
    modules, already = [path for path in suspects if path], kept_in_fp32(experiments.trainer)
    if keeping(modules):
        kept = _needed([], modules, within_budget)
    elif modules and cures(replace(base, keep_fp32=tuple(modules), ignore_casts=True)):
        advice = f"{shown_path(modules[0])} asks for 16 bits itself: make {code} use torch.float32, and use"
        return Cure(f"{advice} {keep_fp32_line([*already, *modules], paths)}. {TRIED}", tuple(modules))
    elif keeping(top := _children("", paths)):
        # The suspects are there throughout, or a neighbour that merely hands them fp32 might take their place.
        others = _smallest(top, paths, lambda kept: within_budget([*modules, *kept]))
        apart = [path for path in modules if set(others).isdisjoint(lineage(path))]
        kept = [*others, *(apart and _needed(others, apart, within_budget))]
    elif keeping([""]):
        return Cure(f"Run training_step under `with full_precision():`{or_bf16}. {TRIED}", ("",))
    elif in_bf16:
        return Cure(f'Use precision="bf16-mixed". {TRIED}')
    else:
        return Cure(f"keep_fp32 cannot cure it, as the model asks for 16 bits itself. Make {code} use torch.float32.")
    kept = [path for path in paths if path in kept]
    return Cure(f"Use {keep_fp32_line([*already, *kept], paths)}{or_bf16}. {TRIED}", tuple(kept))


def _children(parent: str, paths: Sequence[str]) -> list[str]:
    return [path for path in paths if path and path.rpartition(".")[0] == parent]


def _smallest(level: list[str], paths: Sequence[str], cures: Callable[[list[str]], bool]) -> list[str]:
    """Down the module tree: drop what is not needed, then put children in place of a parent where they suffice."""
    settled: list[str] = []
    while level:
        waiting, level = _needed(settled, level, cures), []
        while waiting:
            path = waiting.pop()
            children = _children(path, paths)
            if children and cures([*settled, *waiting, *level, *children]):
                level = [*children, *level]
            else:
                settled.append(path)
    return settled


def _needed(given: list[str], candidates: list[str], cures: Callable[[list[str]], bool]) -> list[str]:
    """The part of `candidates` that cures beside `given`, by halving. All of them together do."""
    if cures(given):
        return []
    if len(candidates) == 1:
        return candidates
    first, second = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
    second = _needed([*given, *first], second, cures)
    return [*_needed([*given, *second], first, cures), *second]


def keep_fp32_line(kept: Sequence[str], paths: Sequence[str]) -> str:
    """The line to paste, with a glob where that picks exactly these modules."""
    alike = defaultdict(list)
    for path in dict.fromkeys(kept):
        alike[starred(path)].append(path)
    entries = []
    for glob, group in alike.items():
        exact = len(group) > 1 and {path for path in paths if fnmatchcase(path, glob)} == set(group)
        entries += [glob] if exact else group
    return f"FSDP2Strategy(keep_fp32={json.dumps(entries, ensure_ascii=False)})"
