"""Merging LoRA into its base, one tensor at a time and in fp32."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_mixedprec.checkpoint.errors import CheckpointError, checkpoint_ranks
from lightning_mixedprec.checkpoint.state.frozen import differing
from lightning_mixedprec.weights.pretrained import from_pretrained


def apply(step: Mapping[str, Any], weight: Tensor, read: Callable[[str], Tensor]) -> Tensor:
    """One step of `describe_merge`. `weight` may be changed in place."""
    tensors = {role: read(name) for role, name in step["tensors"].items()}
    if "rows" in tensors:
        return weight.index_copy_(0, torch.tensor(step["indices"], device="cpu"), tensors["rows"])
    if "bias" in tensors:
        return weight.add_(tensors["bias"], alpha=step["scale"])
    by_output = weight.T if step["transposed"] else weight.flatten(1)  # a view
    by_output.addmm_(tensors["B"].flatten(1), tensors["A"].flatten(1), alpha=step["scale"])
    if "magnitude" in tensors:
        by_output.mul_((tensors["magnitude"] / by_output.norm(dim=1)).unsqueeze(1))
    return weight


class PublishedBase:
    """The frozen weights that a checkpoint leaves out, read from where the run found them."""

    def __init__(self, model: Mapping[str, Any], omitted: Mapping[str, Mapping[str, Any]], trusted: bool) -> None:
        self._source = model["source"]
        self._entries = {name: entry for entry in omitted.values() for name in entry["names"]}
        options = {"revision": model["revision"], "trust_remote_code": trusted}
        architecture = None if model["code"] else model["config"]["architectures"][0]
        try:
            if not self._source:
                raise OSError("it was not loaded from a folder or the Hub")
            self._weights = from_pretrained(self._source, architecture, dtype=torch.float32, **options).state_dict()
        except (OSError, ValueError) as error:
            raise CheckpointError(
                f"The checkpoint leaves out the base's weights, and the base {self._source!r} cannot be opened: {error}"
                "\nPut it back, or save a checkpoint without save_trainable_only. A base with its own code needs"
                " weights_only=False (--trust on the command line)."
            ) from error

    def read(self, key: str, name: str) -> Tensor:
        """`key` is the weight's name in the base, and `name` in the checkpoint."""
        # Through a copy, or the base would keep every weight that has been read.
        value = copy.deepcopy(self._weights[key]).clone() if key in self._weights else None
        if value is None or differing({name: value}, self._entries, checkpoint_ranks()):
            raise CheckpointError(
                f"{key} in {self._source} is not the weight that the adapter was trained on. Nothing was written."
                " Restore that base, or save a checkpoint without save_trainable_only."
            )
        return value
