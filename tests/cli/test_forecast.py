"""The activations in `plan`, against the allocator's peak in a real run."""

import json

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_mixedprec.cli import main
from tests.loss.models import SIZES
from tests.memory.runs import Sequences, sequences, train, with_peaks

pytestmark = pytest.mark.cpu_only
LENGTH = 2048  # so that its activations have no values


class WithData(Sequences):
    def __init__(self):
        super().__init__()

    def train_dataloader(self):
        return DataLoader(sequences([LENGTH]), batch_size=None)


@pytest.fixture
def plan(capsys):
    def run(*arguments, status=0, target="tests.cli.test_forecast:WithData"):
        capsys.readouterr()
        assert main(["plan", str(target), "--precision=32-true", *map(str, arguments)]) == status
        printed = capsys.readouterr()
        return json.loads(printed.out)["forecast"] if "--json" in arguments else printed.out or printed.err

    return run


def real_peak(rows, **strategy):
    data = [tuple(column[torch.arange(rows) % 2] for column in batch) for batch in sequences([LENGTH] * 3)]
    return with_peaks(data, **strategy)[2][-1]


def test_the_peak_and_the_largest_batch_are_those_of_a_real_run(plan):
    forecast = plan("--json", "--memory=150MB")
    assert forecast["peak"] == pytest.approx(real_peak(2), rel=0.02) and forecast["fits"]
    assert real_peak(forecast["largest_batch"]) <= 150e6 < real_peak(forecast["largest_batch"] + 1)


def test_it_ends_with_the_shortfall_and_with_settings_that_work(plan):
    over, _, settings = plan("--memory=25MB", status=1).splitlines()[-3:]
    assert "MB over 25 MB" in over
    choice = train(sequences([LENGTH] * 4), memory_budget="25MB")[1][-1]
    assert f'memory_budget="25MB". That will recompute {choice.recomputed} of 6 blocks' in settings


def test_where_no_setting_helps_it_says_so(plan):
    assert "No setting makes it fit" in plan("--strategy-arg=memory_budget=2MB", status=1)


def test_a_model_far_larger_than_the_machine_is_traced_as_one_rank_of_many(plan, tmp_path):
    sizes = {**SIZES, "hidden_size": 8192, "intermediate_size": 2**17, "num_attention_heads": 64, "model_type": "llama"}
    (tmp_path / "config.json").write_text(json.dumps({**sizes, "architectures": ["LlamaForCausalLM"]}))
    given = "--ranks=64", "--batch-shape=1x131072", "--memory=10TB", "--strategy-arg=keep_fp32=model.norm"
    forecast = plan(*given, "--json", target=tmp_path)
    kept = 2 * 4 * 131072 * 2**17 * 4  # each of two MLPs keeps four fp32 tensors
    assert kept < forecast["peak"] < 2 * kept and forecast["largest_batch"] > 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--batch-shape=8"], "needs 2 to 8 sizes"),
        (["--batch-shape=4,0"], "whole number"),
        (["--batch-shape=99999,99999"], "past the limit"),
        (["--batch-shape=4,16,3"], "for another batch pass --data"),
        (["--memory=80"], "with its unit"),
        (["--memory=0.9"], "with its unit"),
        (["--memory=80GB", "--no-activations"], "Leave out"),
    ],
)
def test_bad_options_are_refused_with_the_fix(plan, arguments, message):
    assert message in plan(*arguments, status=1)


def test_experts_are_traced_in_a_dtype_that_their_meta_kernel_lacks(plan, tmp_path):
    sizes = {**SIZES, "model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(sizes))
    assert "It fits in 100 MB" in plan("--batch-shape=8,512", "--memory=100MB", target=tmp_path)
