"""The checker itself: each planted fault is reported, and its cure is accepted."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

from tests.streams.checker import Checker
from tests.streams.clocks import EARLY_REUSE, HOST_ACCESS, MISSING_WAIT
from tests.streams.waits import waits_in

pytestmark = [pytest.mark.core, pytest.mark.cpu_only]
GPU = torch.device("cpu")


def on_device():
    return torch.ones(8).to(GPU, non_blocking=True)


def side_stream():
    stream = torch.cpu.Stream()
    stream.wait_stream(torch.cpu.current_stream())
    return stream


def read_after_write(cured):
    stream, x = torch.cpu.Stream(), on_device()
    if cured:
        stream.wait_stream(torch.cpu.current_stream())
    with torch.cpu.stream(stream):
        torch.ones(()).add_(x[0])


def write_after_read(cured):
    x, stream = on_device(), side_stream()
    with torch.cpu.stream(stream):
        x.sum()
    if cured:
        stream.record_event().wait()
    x.zero_()


def event_recorded_too_soon(cured):
    x, stream = on_device(), side_stream()
    early = stream.record_event()
    with torch.cpu.stream(stream):
        x.zero_()
    torch.cpu.current_stream().wait_event(stream.record_event() if cured else early)
    x.sum()


def overlapping_bytes(cured):
    x, stream = on_device(), side_stream()
    with torch.cpu.stream(stream):
        x[:4].zero_()
    x[4 if cured else 3 :].zero_()


def ordered_by_the_host(cured):
    x, unrelated, stream = on_device(), torch.tensor(0), side_stream()
    with torch.cpu.stream(stream):
        x.zero_()
        (x[0] if cured else unrelated).item()
    x.zero_()


def dropped_while_in_use(cured):
    x, stream = on_device(), side_stream()
    with torch.cpu.stream(stream):
        x.sum()
    if cured:
        x.record_stream(stream)
    del x
    torch.zeros(8)


def resized_while_in_use(cured):
    x, stream = on_device(), side_stream()
    with torch.cpu.stream(stream):
        x.sum()
    x.untyped_storage().resize_(0)
    if cured:  # after the release, but before the memory can be used again
        torch.cpu.current_stream().wait_stream(stream)
    torch.zeros(8)


def returned_to_its_own_stream(cured):
    stream = side_stream()
    with torch.cpu.stream(stream):
        x = torch.ones(8)
    torch.cpu.current_stream().wait_stream(stream)
    x.sum()
    del x
    with torch.cpu.stream(None if cured else stream):
        torch.zeros(8)


def download_read_early(cured):
    x = on_device().to("cpu", non_blocking=True)
    arrival = torch.cpu.current_stream().record_event()
    arrival.synchronize() if cured else arrival.wait()
    x.tolist()


def copy_to_the_host_read_early(cured):
    pinned = torch.zeros(8).pin_memory()
    pinned.copy_(on_device(), non_blocking=not cured)
    pinned.sum()


def download_given_to_a_thread(cured):
    staged = torch.empty(8).copy_(on_device(), non_blocking=True)
    if cured:
        torch.cpu.synchronize()
    with ThreadPoolExecutor(1) as worker:
        worker.submit(staged.tolist)


def upload_overwritten(cured):
    pinned = torch.zeros(8).pin_memory()
    pinned.to(GPU, non_blocking=True)
    pinned.sum()
    if cured:
        torch.cpu.synchronize()
    pinned.add_(1)


def collective_read_early(cured):
    x = on_device()
    work = dist.all_reduce(x, async_op=True)
    if cured:
        work.wait()
    x.sum()
    work.wait()


def functional_collective_read_early(cured):
    x = torch.ops._c10d_functional.all_reduce(on_device(), "sum", dist.group.WORLD.group_name)
    (functional.wait_tensor(x) if cured else x).sum()
    functional.wait_tensor(x)


def collective_on_another_stream(cured):
    x, stream = on_device(), side_stream()
    with torch.cpu.stream(stream):
        dist.all_reduce(x)
    if cured:
        stream.synchronize()
    x.sum()


def kinds_of_fault(program, cured):
    with Checker() as checker:
        program(cured)
    return {fault.partition(":")[0] for fault in checker.faults}


@pytest.mark.parametrize(
    ("program", "kind"),
    [
        (read_after_write, MISSING_WAIT),
        (write_after_read, MISSING_WAIT),
        (event_recorded_too_soon, MISSING_WAIT),
        (overlapping_bytes, MISSING_WAIT),
        (ordered_by_the_host, MISSING_WAIT),
        (dropped_while_in_use, EARLY_REUSE),
        (resized_while_in_use, EARLY_REUSE),
        (returned_to_its_own_stream, EARLY_REUSE),
        (download_read_early, HOST_ACCESS),
        (copy_to_the_host_read_early, HOST_ACCESS),
        (download_given_to_a_thread, HOST_ACCESS),
        (upload_overwritten, HOST_ACCESS),
    ],
)
def test_a_planted_fault_is_reported_and_its_cure_accepted(program, kind):
    assert kinds_of_fault(program, cured=False) == {kind}
    assert kinds_of_fault(program, cured=True) == set()


@pytest.mark.parametrize(
    "program", [collective_read_early, functional_collective_read_early, collective_on_another_stream]
)
def test_a_collective_must_be_waited_for(ranks, program):
    assert ranks(2, kinds_of_fault, program, cured=False) == [{MISSING_WAIT}] * 2
    assert ranks(2, kinds_of_fault, program, cured=True) == [set()] * 2


def one_wait_too_many():
    x, stream = on_device(), torch.cpu.Stream()
    stream.wait_stream(torch.cpu.current_stream())
    with torch.cpu.stream(stream):
        x.sum()
    x.record_stream(stream)
    del x
    torch.zeros(8)
    torch.cpu.synchronize()


def test_a_wait_is_needed_only_if_there_is_a_fault_without_it():
    with Checker(waits_in(Path(__file__))) as checker:
        one_wait_too_many()
    assert not checker.faults
    assert checker.reached - checker.needed.keys() == {"one_wait_too_many: torch.cpu.synchronize()"}
    assert {site: fault.partition(":")[0] for site, fault in checker.needed.items()} == {
        "one_wait_too_many: stream.wait_stream(torch.cpu.current_stream())": MISSING_WAIT,
        "one_wait_too_many: x.record_stream(stream)": EARLY_REUSE,
    }


def test_everything_is_put_back_even_after_an_error():
    owners = torch.cpu, torch.accelerator, torch.Tensor, torch.UntypedStorage, dist.Work, FSDPParam, _fsdp_collectives
    owners += threading.Thread, ThreadPoolExecutor
    before = [dict(vars(owner)) for owner in owners]
    with pytest.raises(KeyError), Checker():
        assert torch.cpu.Stream is not before[0]["Stream"]
        raise KeyError
    assert [dict(vars(owner)) for owner in owners] == before
    assert torch._C._len_torch_dispatch_stack() == 0
