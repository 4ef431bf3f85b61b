"""A pytest plugin for Lightning's own tests: each Trainer with the default strategy shards its model on one rank."""

import inspect
import re
from collections import Counter
from pathlib import Path

import pytest
import yaml
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector

from lightning_mixedprec import FSDP2Strategy

CASES_OF_A_TEST = 2
NEEDS_MORE = re.compile(
    r"MNIST|tmpdir_server|download|s3://|gs://|gcs://|BasicGAN|wandb|mlflow|comet|neptune|native_print"
    r"|MASTER_ADDR|SLURM|LSB_|KUBERNETES|ClusterEnvironment",
    re.IGNORECASE,
)  # a network, a cluster or a terminal
BY_REASON = yaml.safe_load(Path(__file__).with_name("expected_failures.yaml").read_text())
REASONS = {test: reason for reason, tests in BY_REASON.items() for test in tests}


def pytest_configure():
    stock = _AcceleratorConnector.__init__

    def with_our_strategy(self, **options):
        if options.get("strategy") != "auto" or options["devices"] not in ("auto", 1) or options["num_nodes"] != 1:
            pytest.skip("not the default strategy")
        stock(self, **{**options, "strategy": FSDP2Strategy(shard_single_device=True, checkpoint_format="full")})

    _AcceleratorConnector.__init__ = with_our_strategy


def pytest_collection_modifyitems(items):
    cases, kept = Counter(), []
    for item in items:
        cases[test := item.nodeid.partition("[")[0]] += 1
        if cases[test] <= CASES_OF_A_TEST and not NEEDS_MORE.search(inspect.getsource(item.function)):
            kept.append(item)
            if reason := REASONS.get(item.name) or REASONS.get(item.originalname):
                item.add_marker(pytest.mark.xfail(reason=reason, strict=True))
    items[:] = kept
