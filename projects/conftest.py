import os

import pytest
import torch

from tests.ranks import Pool


@pytest.fixture(scope="session")
def two_ranks():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # some of the projects predict on any GPU that they see
    pool = Pool(2)
    yield pool
    pool.close()


@pytest.fixture
def equals_ddp(two_ranks, tmp_path):
    """`equals_ddp(program, strategy)` runs `program(strategy)` and `program("ddp")`, and compares their outcomes."""

    def run(program, strategy, folder, *args):
        folder.mkdir()
        return two_ranks.run(_in_folder, folder, program, strategy, *args)

    def compare(program, strategy, *args, ddp="ddp"):
        oracles = run(program, ddp, tmp_path / "ddp", *args)
        for ours, oracle in zip(run(program, strategy, tmp_path / "ours", *args), oracles, strict=True):
            assert ours.sharded and not oracle.sharded
            torch.testing.assert_close(ours.weights, oracle.weights, rtol=1e-4, atol=1e-5)
            assert ours.predictions.numel()
            torch.testing.assert_close(ours.predictions, oracle.predictions, rtol=1e-4, atol=1e-5)

    return compare


def _in_folder(folder, program, *args):
    os.chdir(folder)
    return program(*args)
