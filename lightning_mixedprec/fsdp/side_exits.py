"""Gathering a block for a backward pass that comes in by another way than its output.

A key-value cache, a loss kept in an attribute or a forward hook all carry tensors out of a block, where FSDP2 has put
no hook on them. So the graph is walked, and the first node that it will run of each call gets one. Usually that
is the call's last node, and a walk down the residual stream has soon met them all.
"""

from bisect import bisect_left

from torch import Tensor

from lightning_mixedprec.compat.autograd import earliest_first
from lightning_mixedprec.fsdp.block import BlockCall


def hook_side_exits(loss: Tensor, calls: list[BlockCall]) -> None:
    if not calls:
        return
    nodes, last_nodes = {}, {call.end - 1 for call in calls}
    for number, node in earliest_first(loss):
        nodes[number] = node
        last_nodes.discard(number)
        if not last_nodes:
            break
    numbers = sorted(nodes)
    for call in calls:
        reached = bisect_left(numbers, call.end)
        first = numbers[reached - 1] if reached else -1
        if first >= call.start and first not in call.outputs:
            nodes[first].register_prehook(call.block.before_backward)
            call.outputs.add(first)
