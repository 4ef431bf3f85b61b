"""Each test here runs on the sharded path of one GPU and of two, or on a CPU, which checks the test itself."""

from dataclasses import dataclass

import pytest

from tests.device import CUDA, DEVICE
from tests.ranks import Pool


@dataclass
class Place:
    device: str
    pool: Pool

    @property
    def size(self):
        return self.pool.size

    def run(self, function, *args, **kwargs):
        """`function(device, ...)` on every rank."""
        return self.pool.run(function, self.device, *args, **kwargs)


@pytest.fixture(params=[1, 2] if CUDA else [1], ids=["1 gpu", "2 gpus"] if CUDA else ["cpu"])
def place(request, alone, ranks):
    return Place(DEVICE, alone if request.param == 1 else ranks.pool(2))


@pytest.fixture
def gpus(place):
    if not CUDA:
        pytest.skip("needs --device cuda")
    return place
