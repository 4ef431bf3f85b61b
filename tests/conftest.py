import os
import re
from functools import cache
from importlib.util import find_spec

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.device import CUDA, DEVICE, SIMULATED
from tests.ranks import Pool, Ranks

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")
# Tiny models gain nothing from threads, and the ranks need the cores.
torch.set_num_threads(1)

MARKERS = {
    "core": "the strategy's core, which CI runs on other torch releases",
    "cpu_only": "is about a CPU, or touches no device; left out under --device cuda",
    "long": "starts many processes, or compiles; left out without --long, which CI passes",
    "gpu_only": "skipped without --device cuda",
    "simulated_only": "reads the simulated GPU's counters; skipped elsewhere",
    "not_simulated(reason)": "the simulated GPU cannot judge it; skipped there",
}
RANKS = Ranks()
SMOKE = "tests/test_smoke.py"


def pytest_addoption(parser):
    parser.addoption("--device", choices=("cpu", "cuda"), help="where the tests train: cpu (the default) or cuda")
    parser.addoption("--long", action="store_true", help="run the tests that are marked long too")
    parser.addoption("--skip-missing", action="store_true", help="skip what needs a library that is not installed")


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    if config.option.device not in (None, DEVICE):
        raise pytest.UsageError("Give --device on the command line itself, or set TESTS_DEVICE.")
    if CUDA and not torch.cuda.is_available():
        raise pytest.UsageError(f"--device cuda needs a GPU, and torch {torch.__version__} sees none.")
    if not CUDA:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the examples and the docs take the best device that they see
    config.option.continue_on_collection_errors = True
    # xdist would start with the files that have the most tests, and end with the smoke test.
    config.option.loadscopereorder = False


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: not item.nodeid.startswith(SMOKE))
    if CUDA:
        config.hook.pytest_deselected(items=[item for item in items if _is_for_a_cpu(item)])
        items[:] = [item for item in items if not _is_for_a_cpu(item)]


def _is_for_a_cpu(item):
    return item.get_closest_marker("cpu_only") and not item.get_closest_marker("gpu_only")


def pytest_runtest_setup(item):
    if item.get_closest_marker("long") and not item.config.option.long:
        pytest.skip("needs --long")
    if item.get_closest_marker("gpu_only") and not CUDA:
        pytest.skip("needs --device cuda")
    if item.get_closest_marker("simulated_only") and not SIMULATED:
        pytest.skip("needs the simulated GPU")
    if SIMULATED and (marker := item.get_closest_marker("not_simulated")):
        pytest.skip(f"the simulated GPU cannot judge it: {marker.args[0]}")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _skipped_if_missing((yield), collector)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _skipped_if_missing((yield), item)


def _skipped_if_missing(report, node):
    """From the error's text, since it may have been raised on a rank or in a subprocess."""
    if report.failed and node.config.option.skip_missing:
        found = re.search(r"ModuleNotFoundError: No module named '(\w+)'", str(report.longrepr))
        if found and find_spec(found[1]) is None:
            report.outcome, report.longrepr = "skipped", (str(node.path), 0, f"{found[1]} is not installed")
    return report


@pytest.hookimpl(trylast=True)
def pytest_runtest_logreport(report):
    if report.failed and report.nodeid.startswith(SMOKE) and "PYTEST_XDIST_WORKER" not in os.environ:
        pytest.exit("One sharded step fails, so the other tests would say nothing.", returncode=1)


@pytest.fixture(scope="session")
def ranks():
    yield RANKS
    RANKS.close()


@pytest.fixture(scope="session")
def alone():
    """One rank with a process group, which the test process itself must not keep."""
    pool = Pool(1)
    yield pool
    pool.close()


@pytest.fixture(params=[1, 2], ids=["1 rank", "2 ranks"])
def pool(request, alone, ranks):
    """One rank, then two, each with a process group: `pool.run(function, ...)`. For `sharded_trainer`."""
    return alone if request.param == 1 else ranks.pool(2)


@pytest.fixture(scope="module", autouse=True)
def _free_the_card():
    """Each rank holds about 1 GB of a GPU, and few files need more than two."""
    yield
    for size, pool in RANKS.pools.items():
        if CUDA and size > 2:
            pool.close()


@pytest.fixture(autouse=True)
def _restore_environment():
    """Lightning keeps its seed and ranks in environment variables."""
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)
    if torch.distributed.is_initialized():  # a later test's metrics would sync over it
        torch.distributed.destroy_process_group()


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """`published("llama", torch.bfloat16)` is a folder with that model of the zoo in it."""

    from tests.weights.zoo import build  # transformers is slow to import

    @cache
    def publish(name, dtype=torch.float32, **overrides):
        folder = tmp_path_factory.mktemp(name)
        build(name, **overrides).to(dtype).save_pretrained(folder, max_shard_size="10KB")
        return str(folder)

    return publish
