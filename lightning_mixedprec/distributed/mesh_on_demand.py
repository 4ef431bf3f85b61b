"""The mesh that `configure_model` sees on one device, where only a module that uses it needs a process group."""

from collections.abc import Callable
from typing import Any

from torch.distributed.device_mesh import DeviceMesh


class MeshOnDemand(DeviceMesh):
    """Has no fields. When one is first read it calls `make`, and becomes that mesh."""

    def __init__(self, make: Callable[[], DeviceMesh]) -> None:
        vars(self)["_make"] = make

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        mesh = vars(self).pop("_make")()
        vars(self).update(vars(mesh))
        self.__class__ = type(mesh)
        return getattr(self, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module, such as a weight average, needs no mesh."""
        return type(None), ()
