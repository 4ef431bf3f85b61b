"""Making gathers see what a step's own code has written to the shards.

Note [Edits of shards]
    A gather runs on streams of its own, ahead of the compute stream, which is what hides it. So it could read a
    shard before an edit that the step has queued, such as a teacher's moving average. Waiting before every gather
    would end the overlap. Instead the gather streams wait wherever a pass through a list of blocks starts, since
    not every write leaves a trace, and within a pass only if a version counter shows an edit.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from lightning_mixedprec.compat.autograd import unobserved
from lightning_mixedprec.core.names import lineage

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def list_of(path: str, modules: Mapping[str, nn.Module]) -> str:
    """The path of the container that holds the block at `path`, or its own."""
    parent = lineage(path)[-2]
    return parent if isinstance(modules[parent], _CONTAINERS) else path


class ShardEdits:
    """See Note [Edits of shards]. `root` is the root's FSDP2 state."""

    def __init__(self, root: Any, groups: Sequence[Any]) -> None:
        self._root, self._groups = root, groups
        self._versions: dict[Any, int] = {}
        self._list: str | None = None
        self._ran: set[Any] = set()

    def wait(self) -> None:
        """Later gathers see everything that is queued so far."""
        self._follow_compute()
        self._list, self._ran = None, set()

    def note_versions(self) -> None:
        """The gather streams must wait next. Versions that are out of date cost only a needless wait."""
        with unobserved():
            self._versions = {group: group.version for group in self._groups}

    def before_forward(self, groups: Sequence[Any], in_list: str | None) -> None:
        """`in_list` is None for a block inside another."""
        for group in groups:
            group.discard_if_stale()
        if in_list is not None and (in_list != self._list or not self._ran.isdisjoint(groups)):
            self.wait()
            self._list = in_list
        self._ran.update(groups)

    def before_gather(self, group: Any, version: int) -> None:
        if version != self._versions.get(group):
            self.note_versions()
            self._follow_compute()

    def _follow_compute(self) -> None:
        context, compute = self._root._comm_ctx, self._root._device_handle.current_stream()
        context.all_gather_copy_in_stream.wait_stream(compute)  # the gather's own stream follows this one
