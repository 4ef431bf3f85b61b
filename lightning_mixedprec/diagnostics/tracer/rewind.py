"""Private state that running a batch a second time must see as it was, or leave as it is."""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning_mixedprec.fsdp.sharded_model import ShardedModel


@contextmanager
def off_the_record(model: ShardedModel) -> Iterator[None]:
    """The next step's all-reduce hears nothing of the collectives that ran, or the parameters that went unused."""
    signature, unused = model._signature, dict(model._unused)
    try:
        yield
    finally:
        model._signature, model._unused = signature, unused
