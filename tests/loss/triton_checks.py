"""What can be checked of the loss's Triton kernel without a GPU. It runs in the optimizer kernel's processes."""

import itertools

import torch

from lightning_mixedprec.compat.patch import Patch
from lightning_mixedprec.loss import cross_entropy, triton_score
from lightning_mixedprec.loss.cross_entropy import Squash


def interpret():
    logits = 3 * torch.randn(5, 56, generator=torch.Generator().manual_seed(0))
    logits[:, :16] = -torch.inf
    logits[:, 51:] = 0  # padding
    labels = torch.tensor([16, 50, -1, 33, 40])

    def scored(score, squash, lift):
        piece, losses = logits.clone(), torch.empty(5)
        score(piece, 51, labels, losses, squash, lift)
        return piece, losses

    for arguments in itertools.product((Squash(), Squash(0.5), Squash(0.5, 2.0)), (None, 4.0)):
        with Patch(triton_score, "_BLOCK", 16):
            found = scored(triton_score.score, *arguments)
        torch.testing.assert_close(found, scored(cross_entropy._score, *arguments), atol=1e-5, rtol=1e-5)
