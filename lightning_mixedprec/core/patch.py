"""Running code around another object's method for a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any


@contextmanager
def shadowed(owner: object, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Make `owner.name(...)` call `around(method, ...)`. Shadows of one method may end in any order."""
    method, before, live = getattr(owner, name), vars(owner).get(name), [True]

    @wraps(method, updated=())
    def shadow(*args: Any, **kwargs: Any) -> Any:
        return around(method, *args, **kwargs) if live else method(*args, **kwargs)

    vars(shadow).update(live=live, before=before)
    if hasattr(method, "live"):  # Lightning unwraps one layer only, and would take a second for the user's override
        vars(shadow)["__wrapped__"] = method.__wrapped__
    vars(owner)[name] = shadow
    try:
        yield
    finally:
        live.clear()
        while getattr(top := vars(owner).get(name), "live", None) == []:
            del vars(owner)[name]
            if (earlier := vars(top)["before"]) is not None:
                vars(owner)[name] = earlier


def do_nothing(*args: Any, **kwargs: Any) -> None:
    pass
