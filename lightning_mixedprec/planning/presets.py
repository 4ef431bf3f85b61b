"""What `preset="speed"` and `preset="memory"` choose for a model."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from lightning_mixedprec.core.names import modules_by_path
from lightning_mixedprec.core.parsing import is_unset, parse_choice
from lightning_mixedprec.planning.blocks import find_blocks
from lightning_mixedprec.planning.module_kinds import language_models
from lightning_mixedprec.planning.settings import MeshShape, Settings
from lightning_mixedprec.stored import stored

# A block with fewer parameters ends before the host has launched the next. GPT-2 large has 20 M, Llama 1.2 B 61 M.
_SMALL_BLOCK = 30_000_000
# Anything below 1 has the compiler redo pointwise operations in backward, which is nearly free, before any matmul.
KEPT_ACTIVATIONS = 0.99


@stored
@dataclass(frozen=True)
class Preset:
    name: str
    unset: frozenset[str]  # the arguments that the user left to it

    @classmethod
    def parse(cls, name: object, **arguments: object) -> "Preset | None":
        if is_unset(name):
            return None
        unset = frozenset(argument for argument, value in arguments.items() if is_unset(value))
        return cls(parse_choice(name, "preset", ("speed", "memory")), unset)

    def choose(self, root: nn.Module, settings: Settings, mesh: MeshShape, can_capture: bool) -> dict[str, Any]:
        """Values for those of the unset arguments that bear on this model. `can_capture`: CUDA graphs would work."""
        modules = modules_by_path(root)
        blocks = [modules[path] for path in find_blocks(modules, settings.blocks)]
        chosen: dict[str, Any] = {}
        if self.name == "memory":
            if blocks:
                chosen["activation_checkpointing"] = True
            if mesh.sharded:
                chosen["reshard_after_forward"] = True
        elif blocks:
            largest = max(sum(parameter.numel() for parameter in block.parameters()) for block in blocks)
            graphs = can_capture and not mesh.sharded and largest < _SMALL_BLOCK
            chosen["compile_blocks"] = (
                {"mode": "reduce-overhead"} if graphs else {"activation_memory_budget": KEPT_ACTIVATIONS}
            )
            if mesh.sharded:
                chosen |= {"prefetch": 1, "reshard_after_forward": "auto"}
        if language_models(root):
            chosen["fused_loss"] = True
        return {name: value for name, value in chosen.items() if name in self.unset}

    def describe(self, chosen: dict[str, Any]) -> str:
        choices = ", ".join(f"{name}={value!r}" for name, value in chosen.items())
        return f'preset="{self.name}" chose {choices or "nothing"}.'


def exchanges_gradients(backend: str | None, preset: Preset | None, ranks_in_node: int, mesh: MeshShape) -> bool:
    """See Note [Exchanging gradients]. Between nodes NCCL's rings are thought to beat every rank sending to all."""
    if mesh.shard == 1 or backend not in ("gloo", "nccl"):
        return False
    in_one_node = ranks_in_node % (mesh.shard * mesh.tensor) == 0
    return backend == "gloo" or (preset is not None and preset.name == "speed" and in_one_node)
