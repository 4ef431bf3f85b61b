import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.ranks import Ranks

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")
# Tiny models gain nothing from threads, and the ranks need the cores.
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def ranks():
    pools = Ranks()
    yield pools
    pools.close()


@pytest.fixture(autouse=True)
def _restore_environment():
    """Lightning keeps its seed and ranks in environment variables."""
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)
