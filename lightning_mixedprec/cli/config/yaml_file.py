"""Reading YAML as people write it and as editors save it."""

import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import yaml
from charset_normalizer import from_bytes

from lightning_mixedprec.core.names import nearest
from lightning_mixedprec.core.parsing import is_unset

_ENCODINGS = ["utf_16", "utf_8", "cp1252"]


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# YAML 1.1 takes 3e-4 and 1.0e4 for text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def read_yaml(path: Path) -> Any:
    # Our order decides and not the library's scores, which take a short UTF-8 comment for cp1252.
    readings = from_bytes(path.read_bytes(), cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    if not readings:
        raise ValueError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    text = str(min(readings, key=lambda reading: _ENCODINGS.index(reading.encoding)))
    # Text that was pasted from a page brings code fences and no-break spaces with it.
    text = re.sub(r"(?m)^```\w*(?=\s*$)", "", text.replace("\N{NO-BREAK SPACE}", " "))
    if (document := parse_yaml(text, str(path))) is None:
        raise ValueError(f"{path} is empty.")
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
        return OmegaConf.to_container(OmegaConf.create(value), resolve=True)
    except Exception as error:
        raise ValueError(f"{path}: {str(error).splitlines()[0]}.") from error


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
