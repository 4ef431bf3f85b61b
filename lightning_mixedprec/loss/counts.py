"""How many labels a loss is a mean over, read from its graph."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from lightning_mixedprec.compat.autograd import divisor_of, factor_of, gives_scalar, gradient_at, nll_loss_of

COUNT = "labels_counted"  # where a loss of ours keeps it on its node, and whether it is a mean
_MOST_NODES = 256  # between the step's loss and its cross-entropies


def labels_counted_by(loss: Tensor) -> Tensor | None:
    """On the loss's device, or None if it does not show. `loss` is the step's, which Lightning has divided.

    A cross-entropy that is not a mean itself counts as what it is divided by. If that is hidden, all such are parts of
    one mean over their labels. Of several means, the one over most labels is taken for the main one. A loss with no
    cross-entropy counts as what its terms are divided by.
    """
    top = loss.grad_fn and loss.grad_fn.next_functions[0][0]
    # Each node, what its value is divided by, and the factor and divisor of a product just above it.
    waiting: deque[tuple[Any, Any, Any]] = deque([(top, None, None)] if top else [])
    seen, means, parts, terms = {loss.grad_fn, top}, list[Any](), list[Any](), list[Any]()
    while waiting and len(seen) < _MOST_NODES + len(waiting):
        node, divisor, product = waiting.popleft()
        own = getattr(node, COUNT, None)
        if found := (own[0], "mean" if own[1] else "sum") if own else nll_loss_of(node):
            used, reduction = found
            if reduction == "mean" and product:  # times its own count, it is a part of a larger mean
                factor, outer = (_on_device(value, loss) for value in product)
                means.append(torch.where(factor == used, outer, used))
            elif reduction == "mean" or divisor is not None:
                means.append(used if reduction == "mean" else used.any() * divisor)
            else:
                parts.append((node, used, reduction))
            continue
        product, children = None, [child for child, _ in node.next_functions]
        if gives_scalar(node):
            if (own := divisor_of(node)) is not None:
                divisor, children = (
                    (own.detach() if isinstance(own, Tensor) else own) * (1 if divisor is None else divisor),
                    children[:1],
                )
            elif (factor := factor_of(node)) is not None:  # which may be one over the count
                product, divisor = None if divisor is None else (factor, divisor), None
            if any(child is not None and not gives_scalar(child) for child in children):
                terms.append(divisor)
        following = [child for child in dict.fromkeys(children) if child is not None and child not in seen]
        seen.update(following)
        waiting.extend((child, divisor, product) for child in following)
    labels = []
    for node, used, reduction in parts:
        if reduction == "none":  # a mask may follow
            if (weights := gradient_at(node, loss, seen)) is None:
                return None
            used = used & (weights.nan_to_num(0) != 0)
        labels.append(used.sum())
    counts = means + ([sum(labels[1:], labels[0])] if labels else [])
    if not counts and all(term is not None for term in terms):
        counts = terms
    on_device = [_on_device(count, loss) for count in counts]
    return None if not counts else on_device[0] if len(counts) == 1 else torch.stack(on_device).max()


def _on_device(count: Any, loss: Tensor) -> Tensor:
    if isinstance(count, Tensor) and count.device == loss.device:
        return count.float().reshape(())
    return loss.new_full((), float(count), dtype=torch.float32)
