"""The one way in which we change another object's attribute, and change it back."""

from collections.abc import Callable
from functools import partial, partialmethod
from typing import Any

from lightning_mixedprec.stored import stored

_ABSENT = object()


class Patch:
    """Sets `owner.name` until `undo`, or until the end of a `with` block. `owner` is an instance or a class."""

    def __init__(self, owner: object, name: str, value: Any) -> None:
        self._owner, self._name, self._before = owner, name, vars(owner).get(name, _ABSENT)
        _set(owner, name, value)

    def undo(self) -> None:
        _set(self._owner, self._name, self._before)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        self.undo()


@stored
class Wrapper(partial[Any]):
    """Called as `around(method, *arguments)`. A partial, so that it pickles and a copy of its owner calls its own."""

    had_own: bool  # whether `method` was the instance's own attribute
    undone = False

    @property
    def inner(self) -> Any:
        return self.args[0]

    def as_method(self, /, *args: Any, **kwargs: Any) -> Any:
        return self(*args, **kwargs)


class MethodPatch(Patch):
    """Makes `owner.name(...)` call `around(method, *settings, ...)`. Those of one method may end in any order."""

    def __init__(self, owner: object, name: str, around: Callable[..., Any], *settings: Any) -> None:
        method = getattr(owner, name)
        self._wrapper = Wrapper(around, method, *settings)
        # Lightning unwraps one layer only, and would take a second for the user's override.
        innermost = vars(method)["__wrapped__"] if isinstance(method, Wrapper) else method
        vars(self._wrapper).update(__wrapped__=innermost, __doc__=method.__doc__, had_own=name in vars(owner))
        super().__init__(owner, name, self._wrapper)

    def undo(self) -> None:
        wrapper = self._wrapper
        # A later patch, or whoever has kept the wrapper, now reaches the method directly.
        wrapper.__setstate__((_call, (wrapper.inner,), {}, {**vars(wrapper), "undone": True}))  # type: ignore[attr-defined]
        while isinstance(top := vars(self._owner).get(self._name), Wrapper) and top.undone:
            unwrap(self._owner, self._name, top)


def replace_inherited(owner: object, base: type, name: str, function: Callable[..., Any]) -> Patch:
    """For `owner`, `function` takes the place of the method of `base`, beneath any override of the user's."""
    return MethodPatch(owner, name, _with_inherited, base, name, function)


def _with_inherited(
    method: Any, base: type, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    stock = getattr(base, name)
    if method is stock:
        return function(*args, **kwargs)
    if getattr(method, "__func__", None) is stock:
        return function(method.__self__, *args, **kwargs)
    kind = staticmethod if isinstance(vars(base)[name], staticmethod) else partialmethod
    with Patch(base, name, kind(function)):
        return method(*args, **kwargs)


def unwrap(owner: object, name: str, wrapper: Wrapper) -> None:
    _set(owner, name, wrapper.inner if wrapper.had_own else _ABSENT)


def do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _call(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return method(*args, **kwargs)


def _set(owner: object, name: str, value: Any) -> None:
    """Past an instance's own `__setattr__`: a module's would register the value, and a loader's refuses it."""
    if isinstance(owner, type) and value is _ABSENT:
        delattr(owner, name)
    elif isinstance(owner, type):
        setattr(owner, name, value)
    elif value is _ABSENT:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = value
