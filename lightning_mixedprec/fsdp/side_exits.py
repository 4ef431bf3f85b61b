"""Gathering a block for a backward pass that comes in by another way than its output.

A key-value cache, a loss kept in an attribute or a forward hook all carry tensors out of a block, where FSDP2 has put
no hook on them. So the graph is walked, and the first node that it will run of each call gets one.
"""

from bisect import bisect_left

from torch import Tensor

from lightning_mixedprec.compat.autograd import node_number, reachable_nodes
from lightning_mixedprec.fsdp.block import BlockCall


def hook_side_exits(loss: Tensor, calls: list[BlockCall]) -> None:
    if not calls:
        return
    nodes = {node_number(node): node for node in reachable_nodes(loss)}
    numbers = sorted(nodes)
    for call in calls:
        reached = bisect_left(numbers, call.end)
        first = numbers[reached - 1] if reached else -1
        if first >= call.start and first not in call.outputs:
            nodes[first].register_prehook(call.block.before_backward)
            call.outputs.add(first)
