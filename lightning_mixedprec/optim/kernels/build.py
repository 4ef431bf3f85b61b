"""Building the CPU kernel. `setup.py` runs this file on its own, so it imports only the standard library."""

import hashlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
SOURCE, HEADER = HERE / "adamw.c", HERE / "adamw_lanes.h"
OPENMP = ["-fopenmp"] if sys.platform == "linux" else []
FLAGS = ["-O3", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno", *OPENMP]


def library_stem() -> str:
    """Named after its source, so that a library left by an older version is never loaded."""
    recipe = SOURCE.read_bytes() + HEADER.read_bytes() + " ".join([*FLAGS, sys.platform, platform.machine()]).encode()
    return f"_adamw_{hashlib.sha256(recipe).hexdigest()[:12]}"


def find_or_build() -> Path:
    """The library built at install time, or else one built now and kept in the user's cache."""
    stem = library_stem()
    if installed := sorted(HERE.glob(f"{stem}*.so")):
        return installed[0]
    cached = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lightning_mixedprec", f"{stem}.so")
    if not cached.exists():
        cached.parent.mkdir(parents=True, exist_ok=True)
        # Several ranks may build at once; each renames a finished file into place.
        with tempfile.TemporaryDirectory(dir=cached.parent) as folder:
            built = Path(folder, cached.name)
            compiler = shlex.split(os.environ.get("CC") or "cc")
            command = [*compiler, *FLAGS, "-shared", "-fPIC", str(SOURCE), "-o", str(built), "-lm"]
            result = subprocess.run(command, capture_output=True, text=True)
            if result.returncode:
                raise OSError(f"{compiler[0]} failed: {result.stderr.strip()[-300:]}")
            built.replace(cached)
    return cached
