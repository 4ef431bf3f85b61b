"""The strategy launches what a hand-written `fully_shard` loop does, on the same streams, with no more waiting."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

from tests.streams.checker import Checker
from tests.training import WIDTH, Block, Net, Task, batches, loader, make_trainer

pytestmark = [pytest.mark.core, pytest.mark.cpu_only]
STEPS = 3
KINDS = {
    "all_gather_copy_in": "copy-in",
    "_allgather_base_": "gather",
    "split_with_sizes_copy": "copy-out",
    "chunk_cat": "pack",
    "chunk_cat_mixed_dtype": "pack",
    "_reduce_scatter_base_": "reduce",
    "alltoall_base_": "reduce",
    "addmm": "forward",
    "mm": "backward",
}


class Unlike(Net):
    """Its blocks differ in size, so that a collective's size tells whose it is."""

    def __init__(self):
        super().__init__(depth=3)
        for index, block in enumerate(self.layers):
            block.up, block.down = nn.Linear(WIDTH, 16 + 2 * index), nn.Linear(16 + 2 * index, WIDTH)


def by_hand(prefetch=0, cpu_offload=False, allow_edits=False, reshard_after_forward=True):
    """With `allow_edits`, gathers wait where the strategy lets a step edit shards: before the blocks, and after."""
    module = Task(Unlike)
    blocks = list(module.model.layers)
    offload = CPUOffloadPolicy() if cpu_offload else OffloadPolicy()
    shard = partial(fully_shard, mesh=init_device_mesh("cpu", (2,)), offload_policy=offload)
    for block in blocks:
        shard(block, reshard_after_forward=reshard_after_forward)
    shard(module.model, reshard_after_forward=False)
    for index, block in enumerate(blocks if prefetch else ()):
        block.set_modules_to_forward_prefetch(blocks[index + 1 : index + 1 + prefetch])
        if prefetch > 1:
            block.set_modules_to_backward_prefetch(blocks[max(index - prefetch, 0) : index][::-1])

    def wait_for_edits(*unused):
        if allow_edits:
            module.model._get_fsdp_state()._comm_ctx.all_gather_copy_in_stream.wait_stream(torch.cpu.current_stream())

    module.model.stem.register_forward_hook(wait_for_edits)
    optimizer = module.configure_optimizers()
    for index, batch in enumerate(loader(batches(STEPS))):
        loss = module.loss(*batch, index)
        wait_for_edits()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


class Stalling(Unlike):
    def __init__(self):
        super().__init__()
        self.layers[1].down.register_forward_hook(lambda *unused: torch.cpu.synchronize())


def by_strategy(build=Unlike, **strategy):
    make_trainer(strategy={"blocks": [Block], **strategy}).fit(Task(build), loader(batches(STEPS)))


def last_step(loop, **options):
    """Each launch of the last step, and the earlier ones of that step that must be over before it starts."""
    with Checker(logged=KINDS.__contains__) as checker:
        loop(**options)
    assert not checker.faults, "\n".join(checker.faults)
    # Set-up and the end of a run have collectives of their own, but no copy-in or reduction.
    first = next(at for at, launch in enumerate(checker.launches) if KINDS[launch.operation] == "copy-in")
    last = max(at for at, launch in enumerate(checker.launches) if KINDS[launch.operation] == "reduce")
    launches = checker.launches[first : last + 1]
    assert len(launches) % STEPS == 0
    launches = launches[-len(launches) // STEPS :]
    streams = list(dict.fromkeys(launch.queue for launch in launches))
    # An exchange receives both ranks' parts, where a reduce-scatter writes their sum.
    sizes = [one.elements // (1 + (one.operation == "alltoall_base_")) for one in launches]
    names = [
        f"{KINDS[one.operation]} of {size} on stream {streams.index(one.queue)}"
        for one, size in zip(launches, sizes, strict=True)
    ]
    waits = [
        {index for index, earlier in enumerate(launches[:at]) if launch.after.get(earlier.queue, 0) >= earlier.tick}
        for at, launch in enumerate(launches)
    ]
    return names, waits


def further_waits(names, waits, allowed):
    return [
        f"{name} waits for {names[index]}"
        for name, mine, its in zip(names, waits, allowed, strict=True)
        for index in sorted(mine - its)
    ]


@pytest.mark.parametrize("options", [{}, {"prefetch": 1}, {"prefetch": 2}, {"cpu_offload": True}], ids=str)
def test_a_step_overlaps_as_a_hand_written_loop_does(ranks, options):
    expected, allowed = ranks(2, last_step, by_hand, allow_edits=True, **options)[0]
    names, waits = ranks(2, last_step, by_strategy, **options)[0]
    assert {name.split()[0] for name in expected} == set(KINDS.values())
    assert names == expected
    assert further_waits(names, waits, allowed) == []


def places_of(kind, names):
    return [index for index, name in enumerate(names) if name.startswith(kind)]


def test_resident_mode_gathers_beside_the_forward_pass(ranks):
    names, waits = ranks(2, last_step, by_strategy, reshard_after_forward=False)[0]
    gathers, forwards = places_of("gather", names), places_of("forward", names)
    assert len(gathers) == 4 and max(gathers) < min(forwards)
    # The stem needs the root's gather, each block's two layers one more, and the head no other.
    assert [len(waits[index].intersection(gathers)) for index in forwards] == [1, 2, 2, 3, 3, 4, 4, 4]
    # The link is kept busy: a gather does not wait until the one before has been copied out.
    for gather, copy_out in zip(gathers[1:], places_of("copy-out", names), strict=False):
        assert copy_out not in waits[gather]


def test_resident_mode_reduces_beside_the_backward_pass_as_a_hand_written_loop_does(ranks):
    expected, allowed = ranks(2, last_step, by_hand, reshard_after_forward=False)[0]
    names, waits = ranks(2, last_step, by_strategy, reshard_after_forward=False)[0]
    start = places_of("backward", expected)[0]
    assert names[start:] == expected[start:]
    assert further_waits(names, [set()] * start + waits[start:], allowed) == []


def test_a_stall_shows_though_the_order_is_the_same(ranks):
    expected, allowed = ranks(2, last_step, by_hand, allow_edits=True)[0]
    names, waits = ranks(2, last_step, by_strategy, build=Stalling)[0]
    assert names == expected
    assert any(wait.startswith("gather") for wait in further_waits(names, waits, allowed))


@pytest.mark.parametrize("options", [{}, {"cpu_offload": True}], ids=str)
def test_plain_fsdp2_raises_no_alarm(ranks, options):
    names, _ = ranks(2, last_step, by_hand, **options)[0]
    assert sum(name.startswith("reduce") for name in names) == 4
