"""Reading YAML as people write it and as editors save it."""

import re
from collections.abc import Collection, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from lightning_mixedprec.core.names import nearest
from lightning_mixedprec.core.parsing import is_unset

LARGEST, DEEPEST = 1_000_000, 50
_MOST_REFERENCED, _LONGEST_CHAIN = 100_000, 60
_REFERENCE = re.compile(r"\$\{\s*(\.*)([^${}:\s]+)\s*\}")
_ENCODINGS = ["utf-8", "windows-1252"]  # tried in this order, after a byte order mark


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._extents: dict[yaml.Node, tuple[int, int]] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Each node's size and depth are known when it ends, so aliases are counted without being expanded."""
        mark, is_alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)
        self._depth += 1
        if self._depth > DEEPEST:
            raise _too_deep(mark)
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if not is_alias:
            self._extents[node] = self._extent_of(node)
        elif node not in self._extents:
            raise yaml.MarkedYAMLError(problem="this alias is inside its own anchor", problem_mark=mark)
        size, depth = self._extents[node]
        if self._depth + depth > DEEPEST:
            raise _too_deep(mark)
        if size > LARGEST:
            problem = f"with its aliases written out, the config is past the limit of {LARGEST:,} characters"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)
        return node

    def _extent_of(self, node: yaml.Node) -> tuple[int, int]:
        if isinstance(node, yaml.ScalarNode):
            return max(len(node.value), 1), 1
        children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
        extents = [self._extents[child] for child in children]
        return 1 + sum(size for size, _ in extents), 1 + max((depth for _, depth in extents), default=0)

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (AttributeError, LookupError, OverflowError, ValueError) as error:
            kind = node.tag.rpartition(":")[2].replace("timestamp", "date")
            problem = f"{node.value!r:.40} is not a valid {kind}. If it is text, put it in quotes"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from error

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _too_deep(mark: Any) -> Exception:
    return yaml.MarkedYAMLError(problem=f"the config is nested past the limit of {DEEPEST} levels", problem_mark=mark)


# YAML 1.1 takes 3e-4 and 1.0e4 for text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def read_yaml(path: Path) -> Any:
    try:
        from bs4 import UnicodeDammit
    except ImportError as error:
        raise ImportError('Reading a config needs the cli extra: pip install "lightning-mixedprec[cli]".') from error
    with path.open("rb") as file:
        raw = file.read(LARGEST + 1)
    if len(raw) > LARGEST:
        raise ValueError(f"{path} is past the limit of {LARGEST:,} bytes for a config. Is it the right file?")
    text = UnicodeDammit(raw, user_encodings=_ENCODINGS).unicode_markup or ""
    # Text that was pasted from a page brings code fences and no-break spaces with it.
    text = re.sub(r"(?m)^```\w*(?=\s*$)", "", text.replace("\N{NO-BREAK SPACE}", " "))
    if (document := parse_yaml(text, str(path))) is None:
        raise ValueError(f"{path} is empty.")
    if isinstance(document, str) and not document.isascii():
        raise ValueError(f"{path} does not read as a config. Is it the right file? Save it as UTF-8.")
    return _interpolated(document, path)


def parse_yaml(text: str, source: str) -> Any:
    try:
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        tabs = " Indent with spaces, not tabs." if "'\\t'" in str(problem) else ""
        raise ValueError(f"{source}{f', line {mark.line + 1}' if mark else ''}: {problem}.{tabs}") from error
    if len(documents) > 1:
        raise ValueError(f"{source} holds {len(documents)} YAML documents. Keep one.")
    return documents[0] if documents else None


def _interpolated(value: Any, path: Path) -> Any:
    if not isinstance(value, dict) or "${" not in str(value):
        return value
    try:
        from omegaconf import OmegaConf
    except ImportError as error:
        raise ImportError(f"{path} uses ${{...}}, which needs omegaconf: pip install omegaconf.") from error
    try:
        _check_references(value)
        return OmegaConf.to_container(OmegaConf.create(value), resolve=True)
    except Exception as error:
        raise ValueError(f"{path}: {str(error).splitlines()[0]}.") from error


def _check_references(document: dict[Any, Any]) -> None:
    """`${...}` multiplies as aliases do. A reference to no plain path counts as one value."""
    sizes: dict[tuple[str, ...], tuple[int, int]] = {}
    depths: dict[tuple[str, ...], int] = {}
    values: dict[tuple[str, ...], Any] = {}

    def index(value: Any, where: tuple[str, ...]) -> None:
        values[where] = value
        for key, item in _entries(value):
            index(item, (*where, str(key)))

    def size_of(where: tuple[str, ...], depth: int) -> tuple[int, int]:
        """In values and in characters."""
        if depth > _LONGEST_CHAIN:
            raise ValueError(f"one ${{...}} leads to another past the limit of {_LONGEST_CHAIN} levels")
        if where in values and where not in sizes:
            value, sizes[where] = values[where], (1, 0)  # OmegaConf reports a cycle
            parts, text = [(*where, str(key)) for key, _ in _entries(value)], value if isinstance(value, str) else ""
            for dots, name in _REFERENCE.findall(text):
                start = where[: -len(dots)] if dots else ()
                parts.append((*start, *re.findall(r"[^.\[\]]+", name)))
            found = [size_of(part, depth + 1) for part in parts]
            sizes[where] = 1 + sum(size[0] for size in found), len(text) + sum(size[1] for size in found)
            depths[where] = 1 + max((depths.get(part, 0) for part in parts), default=0)
        return sizes.get(where, (1, 0))

    index(document, ())
    limits = {"values": _MOST_REFERENCED, "characters": 10 * LARGEST, "levels": _LONGEST_CHAIN}
    for size, (unit, limit) in zip((*size_of((), 0), depths[()]), limits.items(), strict=True):
        if size > limit:
            raise ValueError(f"with each ${{...}} written out, the config is past the limit of {limit:,} {unit}")


def _entries(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list) else []


def section(value: Any, where: str, known: Collection[str], *, open_ended: bool = False) -> dict[str, Any]:
    """A mapping whose keys are spelled as in `known`, whatever their case. `a.b: c` becomes `a: {b: c}`."""
    if is_unset(value):
        return {}
    if not isinstance(value, Mapping):
        raise ValueError(f"{where} must be a mapping of names to values, but is {value!r}.")
    spellings = {_plain(name): name for name in known}
    found: dict[str, Any] = {}
    for key, item in value.items():
        head, _, rest = str(key).strip().partition(".")
        name = head if head in known else spellings.get(_plain(head), head)
        if name not in known and not open_ended:
            raise ValueError(f"{where} has no setting {head!r}. {nearest(head, known)}")
        item = {rest: item} if rest else item
        if name in found and not (isinstance(found[name], dict) and isinstance(item, dict)):
            raise ValueError(f"{where} sets {name!r} twice. Keep one.")
        found[name] = {**found[name], **item} if name in found else item
    return found


def _plain(name: str) -> str:
    return re.sub(r"[-_ ]", "", name).lower()
