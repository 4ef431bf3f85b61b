"""Writing a checkpoint's weights for other libraries."""

from lightning_mixedprec.checkpoint.exporting.write import export

__all__ = ["export"]
