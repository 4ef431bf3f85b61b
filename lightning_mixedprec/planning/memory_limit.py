"""The value of `memory_budget`."""

import math
import re
from dataclasses import dataclass

from lightning_mixedprec.core.parsing import is_unset
from lightning_mixedprec.stored import stored

_AMOUNT = re.compile(r"((?:\d[\d_]*\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)\s*(%|b|bytes|([kmgt])(i?)b?)?")
_FEWEST_BYTES = 1024  # a smaller number lacks its unit


@stored
@dataclass(frozen=True)
class MemoryLimit:
    """Bytes, or up to 1 a share of the device."""

    amount: float

    @classmethod
    def parse(cls, value: object, argument: str = "memory_budget") -> "MemoryLimit | None":
        text = str(value).strip().lower()
        if is_unset(value) or text == "false":
            return None
        amount, is_share = math.nan, False
        if len(text) < 40 and (found := _AMOUNT.fullmatch(text)):
            unit = (1024 if found[4] else 1000) ** ("kmgt".index(found[3]) + 1) if found[3] else 1
            amount = float(found[1].replace("_", "")) * (0.01 if found[2] == "%" else unit)
            is_share = found[2] == "%" or (found[2] is None and amount <= 1)
        if not (0 < amount <= 1 if is_share else amount >= _FEWEST_BYTES):
            raise ValueError(
                f'{argument}={value!r} is not an amount of memory. Write it with its unit, as in "70GB" or "64GiB", or '
                "as a share of the device, as in 0.9."
            )
        return cls(amount)

    def bytes_of(self, device_memory: int) -> int:
        return round(self.amount * device_memory if self.amount <= 1 else self.amount)
