"""Loading the package's own source files a second time, against `pytorch_lightning`.

Note [Two namespaces]
    `lightning.pytorch` and `pytorch_lightning` are the same code, but two sets of classes: a Trainer accepts only its
    own. So each of our modules that depends on those classes has a twin. `lightning_mixedprec.pytorch_lightning.X` is
    the file of `lightning_mixedprec.X`, with its imports of Lightning, and of other such modules, pointed at the twins.

    Every other module exists once, and so do its caches, patches and exceptions. That includes one that takes from
    Lightning only what the namespaces share, such as `rank_zero_warn`.

    Only import statements are followed. A module that needs Lightning must be imported with `from ... import ...`.
"""

import ast
import sys
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType

_PACKAGE = "lightning_mixedprec"
_TWINS = f"{_PACKAGE}.pytorch_lightning"
_BINDING = f"{_PACKAGE}.compat.lightning"
_LIGHTNING = {
    "lightning.pytorch": "pytorch_lightning",
    "lightning.fabric": "lightning_fabric",
    "lightning": "pytorch_lightning",
}


class Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        file = _files().get(_original(name)) if name.startswith(f"{_TWINS}.") else None
        if file is None:
            return None
        # A package's search path is empty, or the usual finders could load its files unchanged.
        search_path: list[str] | None = [] if file.name == "__init__.py" else None
        loader = _Loader(name, str(file))
        return spec_from_file_location(name, file, loader=loader, submodule_search_locations=search_path)


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        original = _original(self.name)
        if hasattr(module, "__path__") or _needs_twin(original):
            super().exec_module(module)
        else:
            sys.modules[self.name] = import_module(original)

    def get_code(self, name: str) -> CodeType:
        """Never through `__pycache__`, which holds the original's code."""
        tree = ast.parse(self.get_data(self.path), self.path)
        for statement in _imports(tree):
            if isinstance(statement, ast.Import):
                for alias in statement.names:
                    if alias.name == "lightning":
                        alias.name, alias.asname = _twin(alias.name), alias.asname or alias.name
            elif statement.module and _brings_lightning(statement):
                statement.module = _twin(statement.module)
        return compile(tree, self.path, "exec", dont_inherit=True)


def _original(twin: str) -> str:
    return _PACKAGE + twin.removeprefix(_TWINS)


def _twin(module: str) -> str:
    names = {**_LIGHTNING, _PACKAGE: _TWINS}
    prefix = next(prefix for prefix in names if _is_within(module, prefix))
    return names[prefix] + module.removeprefix(prefix)


def _is_within(module: str, package: str) -> bool:
    return f"{module}.".startswith(f"{package}.")


@cache
def _files() -> dict[str, Path]:
    """The source of each module that could have a twin."""
    root, files = Path(__file__).parents[1], {}
    for file in root.rglob("*.py"):
        module = ".".join((_PACKAGE, *file.relative_to(root).with_suffix("").parts)).removesuffix(".__init__")
        if module != _PACKAGE and not _is_within(module, _TWINS):
            files[module] = file
    return files


def _imports(node: ast.AST) -> Iterator[ast.Import | ast.ImportFrom]:
    """Those that can run, inside functions too."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, (ast.Import, ast.ImportFrom)):
            yield child
        elif not isinstance(child, ast.expr) and not _is_for_type_checkers(child):
            yield from _imports(child)


def _is_for_type_checkers(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and isinstance(node.test, ast.Name) and node.test.id == "TYPE_CHECKING"


@cache
def _needs_twin(module: str) -> bool:
    """The recursion ends because the package has no import cycle."""
    file = _files().get(module)
    if file is None:
        return False
    statements = _imports(ast.parse(file.read_bytes()))
    return any(_brings_lightning(statement) for statement in statements if isinstance(statement, ast.ImportFrom))


def _brings_lightning(statement: ast.ImportFrom) -> bool:
    module, names = statement.module or "", [alias.name for alias in statement.names]
    if module == _BINDING:
        ours, theirs = import_module(module), import_module(_twin(module))
        return any(getattr(ours, name) is not getattr(theirs, name) for name in names)
    if _is_within(module, "lightning"):
        return True
    # A name is either a submodule, or something that `module` defines.
    sources = [f"{module}.{name}" if f"{module}.{name}" in _files() else module for name in names]
    return any(_needs_twin(source) for source in sources)
