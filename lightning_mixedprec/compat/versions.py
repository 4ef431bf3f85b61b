"""Stopping when a library has dropped an internal that we lean on.

A name that we read fails loudly when it goes. One that we override or set would quietly do nothing.
"""

import inspect
import sys
import warnings
from collections.abc import Callable
from functools import cache
from importlib import metadata
from typing import Any, NoReturn

from packaging.version import Version

NEWEST_TESTED = {"torch": "2.16", "lightning": "2.6", "pytorch_lightning": "2.6", "transformers": "5.27"}


def require(owner: Any, *names: str) -> None:
    """Raise unless `owner`, a module, class or instance of another library, has each of these attributes."""
    for name in names:
        # Statically, so that no property runs and no `__getattr__` answers.
        if inspect.getattr_static(owner, name, _refuse) is _refuse:
            _refuse(owner, name)


def require_overrides(subclass: type) -> None:
    """Raise unless the bases of `subclass` still have each method that it marks with `@override`."""
    for name, member in vars(subclass).items():
        is_override = getattr(getattr(member, "fget", member), "__override__", False)
        if is_override and not any(name in vars(base) for base in subclass.__mro__[1:]):
            _refuse(subclass.__base__, name)


def require_parameters(function: Callable[..., Any], *names: str) -> None:
    """Raise unless the parameters of `function` start with these."""
    if tuple(inspect.signature(function).parameters)[: len(names)] != names:
        _refuse(function, f"({', '.join(names)})")


@cache
def warn_if_untested(distribution: str) -> None:
    installed, tested = Version(metadata.version(distribution)), Version(NEWEST_TESTED[distribution])
    if installed.release[:2] > tested.release:
        warnings.warn(
            f"{distribution} {installed} is newer than {tested}, the newest release that lightning_mixedprec was "
            "tested with. The internals that it relies on are checked at set-up, but not all that they do. "
            f'To be sure, pip install "{distribution}=={tested}.*".',
            stacklevel=2,
        )


def _refuse(owner: Any, name: str) -> NoReturn:
    named: Any = owner if hasattr(owner, "__name__") else type(owner)
    homes = [
        named.__name__ if inspect.ismodule(kind) else kind.__module__ for kind in getattr(named, "__mro__", [named])
    ]
    # An instance may be of our subclass, or of the user's.
    packages = [home.partition(".")[0] for home in homes]
    library = next((package for package in packages if package in NEWEST_TESTED), packages[0])
    version = getattr(sys.modules.get(library), "__version__", "as installed")
    tested = NEWEST_TESTED.get(library)
    fix = f'pip install "{library}=={tested}.*"' if tested else f"install an earlier {library}"
    raise RuntimeError(
        f"{library} {version} has no {named.__name__}{'' if name.startswith('(') else '.'}{name}, which "
        f"lightning_mixedprec relies on. Without it the run could be wrong with no sign.\n"
        f"Upgrade lightning-mixedprec, or {fix}."
    )
