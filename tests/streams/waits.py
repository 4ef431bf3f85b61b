"""The waits in a body of source code, found by its syntax tree and named so that they survive a move."""

import ast
from functools import cache
from pathlib import Path
from typing import NamedTuple

import lightning_mixedprec

PACKAGE = Path(lightning_mixedprec.__file__).parent
STREAM_CALLS = {"wait_stream", "wait_event", "synchronize", "record_stream"}
# Threads and files have a `wait` too, so one of these counts only once it is seen to reach an event or a collective.
AMBIGUOUS_CALLS = {"wait"}


class Wait(NamedTuple):
    name: str
    file: str
    lines: range
    certain: bool


@cache
def waits_in(path=PACKAGE):
    found = []
    for file in sorted(path.rglob("*.py")) if path.is_dir() else [path]:
        source = file.read_text(encoding="utf-8")
        if any(call in source for call in STREAM_CALLS | AMBIGUOUS_CALLS):
            for function, node in _calls(ast.parse(source), "<module>"):
                name = f"{function}: {ast.unparse(node)}"
                twins = sum(wait.name.partition(" #")[0] == name for wait in found)
                lines = range(node.lineno, node.end_lineno + 1)
                found.append(Wait(f"{name} #{twins + 1}" if twins else name, str(file), lines, _is_certain(node)))
    return tuple(found)


def _calls(node, function):
    for child in ast.iter_child_nodes(node):
        handed_on = getattr(child, "attr", None) in STREAM_CALLS and child is not getattr(node, "func", None)
        if handed_on or _called(child) in STREAM_CALLS | AMBIGUOUS_CALLS:
            yield function, child
        yield from _calls(child, child.name if isinstance(child, ast.FunctionDef) else function)


def _called(node):
    return getattr(node.func, "attr", getattr(node.func, "id", None)) if isinstance(node, ast.Call) else None


def _is_certain(node):
    return _called(node) not in AMBIGUOUS_CALLS
