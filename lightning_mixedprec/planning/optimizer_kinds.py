"""Which algorithm an optimizer's class is, and whether the tests show it to be right on shards."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

# These reuse each other's class names. Anyone else's class is known by its name alone, wherever it is imported from.
_LIBRARIES = (
    *("torch", "torchao", "timm", "transformers", "bitsandbytes", "optimi", "deepspeed", "apex"),
    *("transformer_engine", "pytorch_optimizer", "torch_optimizer"),
)
_TORCHS = ("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adadelta", "Adagrad", "ASGD", "Muon")
TORCHAO_8_BIT = ("torchao.Adam8bit", "torchao.AdamW8bit")
_TESTED_ON_SHARDS = frozenset(
    ("MasterAdamW", "transformer_engine.FusedAdam", *TORCHAO_8_BIT, *(f"torch.{name}" for name in _TORCHS))
)
_NO_PART_OF_A_STEP = ("add_param_group", "zero_grad", "state_dict", "load_state_dict")


def kinds_of(kind: type) -> list[str]:
    """The name of an optimizer's class and those of its bases, such as ["torch.AdamW", "torch.Adam"]."""
    return [_name(base) for base in kind.__mro__ if base not in Optimizer.__mro__]


def tested_kind(kind: type, settings: Mapping[str, Any]) -> str | None:
    """The tested optimizer whose step `kind` takes unchanged, if there is one."""
    tested = next((base for base in kind.__mro__ if _name(base) in _TESTED_ON_SHARDS), None)
    if tested is None or (_name(tested) == "torch.Adagrad" and settings.get("fused")):
        return None
    for subclass in kind.__mro__[: kind.__mro__.index(tested)]:
        for name, method in vars(subclass).items():
            inherited = getattr(tested, name, None)
            if name.startswith("__") or name in _NO_PART_OF_A_STEP or not callable(inherited):
                continue
            # Torch gives each class that it builds a `step` of its own, which wraps the inherited one.
            if inspect.unwrap(method) is not inspect.unwrap(inherited):
                return None
    return _name(tested)


def is_quantized_by_torchao(elements: int, block_size: int) -> bool:
    """Whether torchao keeps 8-bit state for a whole weight of this size."""
    return elements >= 4096 and elements % block_size == 0


def _name(kind: type) -> str:
    package = kind.__module__.partition(".")[0]
    return f"{package}.{kind.__name__}" if package in _LIBRARIES else kind.__name__
