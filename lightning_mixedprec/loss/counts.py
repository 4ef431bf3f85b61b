"""How many labels a loss has used, read from its graph."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from lightning_mixedprec.compat.autograd import gradient_at, nll_loss_of

COUNT = "labels_counted"  # where a loss of ours keeps it on its node, and whether it is a mean
_MOST_NODES = 256  # between the step's loss and its cross-entropies


def labels_counted_by(loss: Tensor) -> Tensor | None:
    """On the loss's device, or None if it shows no cross-entropy.

    Sums are taken for parts of one mean. Of several means, the one over most labels is taken for the main one.
    """
    waiting: deque[Any] = deque([loss.grad_fn] if loss.grad_fn else [])
    seen, means, sums, unreduced = set(waiting), list[Tensor](), list[Tensor](), dict[Any, Tensor]()
    while waiting and len(seen) < _MOST_NODES + len(waiting):
        node = waiting.popleft()
        if found := getattr(node, COUNT, None):
            count, is_mean = found
            (means if is_mean else sums).append(count.float())
            continue
        if found := nll_loss_of(node):
            used, reduction = found
            if reduction == "none":
                unreduced[node] = used
            else:
                (means if reduction == "mean" else sums).append(used.sum(dtype=torch.float32))
            continue
        following = {child for child, _ in node.next_functions if child is not None} - seen
        seen |= following
        waiting.extend(following)
    for node, used in unreduced.items():  # a mask may follow
        if (weights := gradient_at(node, loss, seen)) is None:
            return None
        sums.append((used & (weights.nan_to_num(0) != 0)).sum(dtype=torch.float32))
    counts = [*means, *([sum(sums[1:], sums[0])] if sums else [])]
    return None if not counts else counts[0] if len(counts) == 1 else torch.stack(counts).max()
