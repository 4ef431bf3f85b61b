"""The ways in which a block can be recomputed, as `activation_checkpointing` names them."""

from dataclasses import dataclass, fields

from lightning_mixedprec.core.parsing import parse_list, parse_switch
from lightning_mixedprec.planning.matching import Matcher
from lightning_mixedprec.stored import stored


@stored
@dataclass(frozen=True)
class Recomputation:
    """With none of these a block keeps its inputs on the device, and all of it runs again."""

    selective: bool = False
    tiled: bool = False
    offload: bool = False

    @property
    def words(self) -> str:
        return ",".join(name for name in _WORDS if getattr(self, name))


_WORDS = [field.name for field in fields(Recomputation)]
WHOLE = Recomputation()


def parse_activation_checkpointing(value: object) -> tuple[bool | Matcher, Recomputation]:
    """Which modules, where True is every block, and how."""
    if (switch := parse_switch(value, default=False)) is not None:
        return switch, WHOLE
    entries = parse_list(value)
    words = [entry for entry in entries if isinstance(entry, str) and entry.lower() in _WORDS]
    how = Recomputation(**{word.lower(): True for word in words})
    if how.selective and how.tiled:
        raise ValueError('activation_checkpointing="selective" keeps the results that "tiled" drops. Choose one.')
    matcher = Matcher.parse([entry for entry in entries if entry not in words], "activation_checkpointing")
    return matcher if matcher.entries else bool(words), how
