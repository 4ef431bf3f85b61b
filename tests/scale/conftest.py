import pytest

from tests.ranks import Pool


@pytest.fixture(scope="session")
def alone():
    """One rank with a process group, which the test process itself must not keep."""
    pool = Pool(1)
    yield pool
    pool.close()
