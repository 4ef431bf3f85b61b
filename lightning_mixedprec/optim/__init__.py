"""`MasterAdamW`, and what is known of other optimizers. Nothing here imports Lightning."""

from lightning_mixedprec.optim.adamw import MasterAdamW

__all__ = ["MasterAdamW"]
