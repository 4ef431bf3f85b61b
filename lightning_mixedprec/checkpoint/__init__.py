"""Atomic, verified checkpoints in two formats, and their export."""

from lightning_mixedprec.checkpoint.failures import CheckpointError

__all__ = ["CheckpointError"]
