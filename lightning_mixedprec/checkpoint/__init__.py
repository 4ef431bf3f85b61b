"""Atomic, verified checkpoints in two formats, and their export."""

from lightning_mixedprec.checkpoint.errors import CheckpointError
from lightning_mixedprec.checkpoint.exporting.write import export
from lightning_mixedprec.checkpoint.loading import consolidate

__all__ = ["CheckpointError", "consolidate", "export"]
