"""CRC-32, from zlib-ng where it is installed: the same values, several times as fast as most builds of zlib."""

import importlib
import importlib.util
from collections.abc import Callable

_LIBRARY = "zlib_ng.zlib_ng" if importlib.util.find_spec("zlib_ng") else "zlib"

crc32: Callable[..., int] = importlib.import_module(_LIBRARY).crc32
