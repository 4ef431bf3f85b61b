from functools import cache

import pytest
import torch

from tests.finetuning.zoo import build


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """`published("llama", torch.bfloat16)` is a folder with that model of the zoo in it."""

    @cache
    def publish(name, dtype=torch.float32, **overrides):
        folder = tmp_path_factory.mktemp(name)
        build(name, **overrides).to(dtype).save_pretrained(folder, max_shard_size="10KB")
        return str(folder)

    return publish
