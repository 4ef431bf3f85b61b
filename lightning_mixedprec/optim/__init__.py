"""`MasterAdamW`, and what is known of other optimizers. Nothing here imports Lightning."""

from lightning_mixedprec.optim.adamw import MasterAdamW
from lightning_mixedprec.optim.chained import ChainedOptimizer
from lightning_mixedprec.optim.transformer_engine import transformer_engine_adam

__all__ = ["ChainedOptimizer", "MasterAdamW", "transformer_engine_adam"]
