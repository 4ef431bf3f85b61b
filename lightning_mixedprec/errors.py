"""The bridge from errors of the Lightning-free layers to the one that Lightning's users expect."""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning_mixedprec.compat.lightning import MisconfigurationException


class SetupError(MisconfigurationException, ValueError):
    """A bad setting or set-up."""


@contextmanager
def as_setup_error() -> Iterator[None]:
    """Raise a `ValueError` from reading settings or planning as a `MisconfigurationException`."""
    try:
        yield
    except SetupError:
        raise
    except ValueError as error:
        raise SetupError(str(error)) from error
