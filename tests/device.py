"""The device that the tests run on: `pytest --device cuda`, or the CPU.

Importing this must not start CUDA, because the ranks are forked from a process that has imported it.
"""

import argparse
import os
from importlib.util import find_spec

import pytest
import torch

import simulated_gpu

# Test modules need it before pytest has parsed its options. Workers, ranks and subprocesses inherit the variable.
_parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
_parser.add_argument("--device", default=os.environ.get("TESTS_DEVICE", "cpu"))
DEVICE = os.environ["TESTS_DEVICE"] = _parser.parse_known_args()[0].device
CUDA = DEVICE == "cuda"
SIMULATED = CUDA and simulated_gpu.ACTIVE

# By default fp32 convolutions and RNNs keep only 10 bits, which no fp32 oracle could match.
torch.backends.cudnn.allow_tf32 = False

# Its extension, `transformer_engine_torch`, cannot be found until the package has been imported.
HAS_ENGINE = CUDA and find_spec("transformer_engine") is not None
needs_engine = pytest.mark.skipif(not HAS_ENGINE, reason="needs --device cuda and the `te` extra")


def shares_a_card(size):
    """Whether `size` ranks are more than there are GPUs. Each then plays a node of its own, on the first."""
    return CUDA and size > torch.cuda.device_count()


def lag():
    """Hold the current stream back for a sixth of a second. A tiny model hides races, as its GPU is never behind."""
    if CUDA:
        torch.cuda._sleep(300_000_000)
