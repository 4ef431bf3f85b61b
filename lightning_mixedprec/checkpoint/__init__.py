"""Atomic, verified checkpoints in two formats, and their export."""

from lightning_mixedprec.checkpoint.exporting import export
from lightning_mixedprec.checkpoint.failures import CheckpointError
from lightning_mixedprec.checkpoint.loading import consolidate

__all__ = ["CheckpointError", "consolidate", "export"]
