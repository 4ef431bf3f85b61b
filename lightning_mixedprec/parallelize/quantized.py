"""Making bitsandbytes' layers fit for shards. Other quantized weights need nothing but Note [Packed weights]."""

from contextlib import ExitStack

import torch
from torch import nn

from lightning_mixedprec.compat import bitsandbytes
from lightning_mixedprec.compat.patch import Patch
from lightning_mixedprec.compat.process_groups import broadcast_tensors
from lightning_mixedprec.core.overrides import override_forward


def prepare_quantized_layers(root: nn.Module, device: torch.device) -> ExitStack:
    """Returns what undoes it. The codes will be rank 0's, so the scales must be too."""
    patches, scales = ExitStack(), []
    for _, layer in bitsandbytes.quantized_layers(root):
        scales += bitsandbytes.prepare_for_shards(layer, device)
        if bitsandbytes.holds_own_codes(layer):
            override_forward(layer, bitsandbytes.with_gathered_codes, layer)
        else:
            # In eval mode on such a CPU it would rearrange the working copy, and note that in the shard's scales.
            patches.enter_context(Patch(layer, "support_avx512bf16_for_cpu", False))
    broadcast_tensors(scales)
    return patches
