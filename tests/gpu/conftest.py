"""Each test here runs on the sharded path of one GPU, on two GPUs, and on a CPU, which checks the test itself."""

import os
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist

from tests.ranks import COLLECTIVE_TIMEOUT, Pool, free_port


@dataclass
class Place:
    device: str
    pool: Pool

    @property
    def size(self):
        return self.pool.size

    def run(self, function, *args, **kwargs):
        """`function(device, ...)` on every rank."""
        if self.device == "cuda" and not self.pool.processes:
            self.pool.run(_switch_to_nccl, free_port())
        return self.pool.run(function, self.device, *args, **kwargs)


def _switch_to_nccl(port):
    rank, size = dist.get_rank(), dist.get_world_size()
    dist.destroy_process_group()
    os.environ["MASTER_PORT"] = str(port)
    torch.cuda.set_device(device := torch.device("cuda", rank))
    dist.init_process_group("nccl", rank=rank, world_size=size, timeout=2 * COLLECTIVE_TIMEOUT, device_id=device)


@pytest.fixture(scope="session", params=[("cpu", 1), ("cuda", 1), ("cuda", 2)], ids=["cpu", "1 gpu", "2 gpus"])
def place(request):
    device, size = request.param
    if device == "cuda" and torch.cuda.device_count() < size:
        pytest.skip(f"needs {size} CUDA device(s)")
    yield Place(device, pool := Pool(size))
    pool.close()


@pytest.fixture
def gpus(place):
    if place.device != "cuda":
        pytest.skip("needs a CUDA device")
    return place
