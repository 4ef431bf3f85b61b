"""Whole programs: the examples, the ways to start ranks, and what importing does."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from tests.training import Net, Task, assert_close, batches, plain_loop

ROOT = Path(__file__).parents[2]


def python(*arguments, cwd=ROOT):
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def before_and_after(output):
    return [float(number) for number in re.search(r"([\d.]+) before, ([\d.]+) after", output).groups()]


@pytest.mark.long
def test_the_example_that_needs_no_download_learns(tmp_path):
    before, after = before_and_after(python(ROOT / "examples/small_transformer.py", cwd=tmp_path))
    assert after < 0.7 * before


@pytest.mark.long
@pytest.mark.cpu_only
def test_the_example_of_parallelism_learns(tmp_path):
    before, after = before_and_after(python(ROOT / "examples/parallel.py", "--expert=2", "--context=2", cwd=tmp_path))
    assert after < 0.5 * before
    assert "expert_share/max" in next(tmp_path.rglob("metrics.csv")).read_text()


@pytest.mark.long
def test_the_fine_tuning_example_takes_a_local_model_and_the_users_text(tmp_path):
    from transformers import ByT5Tokenizer, LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=384, **sizes)).bfloat16().save_pretrained(tmp_path / "model")
    ByT5Tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "my.txt").write_bytes(("Größer als gedacht.\r\n" * 200).encode("utf-8-sig"))
    flags = ["--model=model", "--text=my.txt", "--length=16", "--learning-rate=1e-2", "--devices=1"]
    before, after = before_and_after(python(ROOT / "examples/finetune.py", *flags, cwd=tmp_path))
    assert after < 0.5 * before
    assert (tmp_path / "runs/finetune/last.ckpt").is_dir()


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.cpu_only
@pytest.mark.core
def test_a_notebook_forks_its_ranks_and_gets_the_fp32_weights_back(tmp_path):
    notebook = f"""
        import sys
        sys.ps1 = ">>> "  # how Lightning recognises an interactive interpreter
        import torch
        from torch.utils.data import DataLoader, TensorDataset
        from tests.training import Net, Task, batches, make_trainer

        torch.set_num_threads(1)
        data = DataLoader(TensorDataset(*map(torch.cat, zip(*batches(1)))), batch_size=4)
        module, trainer = Task(lambda: Net().bfloat16()), make_trainer(devices=2)
        trainer.fit(module, data)
        trainer.validate(module, data, verbose=False)
        torch.save(module.state_dict(), {str(tmp_path / "trained.pt")!r})
        make_trainer(devices=1).fit(module, data)
    """
    python("-c", textwrap.dedent(notebook))
    expected = plain_loop(lambda: Task(lambda: Net().bfloat16().float()), batches(1))
    assert_close([torch.load(tmp_path / "trained.pt")], expected)


@pytest.mark.cpu_only
def test_the_commands_start_with_no_extra_installed_and_name_the_one_that_they_miss():
    program = """
        import sys
        from importlib.metadata import packages_distributions, requires
        import lightning.pytorch.cli  # first, since it goes by what is installed
        from packaging.requirements import Requirement
        from packaging.utils import canonicalize_name
        needs = [Requirement(line) for line in requires("lightning-mixedprec")]
        markers = [{"extra": extra} for extra in ("hf", "cli", "te", "fp8", "checksums")]
        extras = {need.name for need in needs if need.marker and any(map(need.marker.evaluate, markers))}
        for module, owners in packages_distributions().items():
            if extras & set(map(canonicalize_name, owners)):
                sys.modules[module] = None
        from lightning_mixedprec.cli import main
        sys.stderr = sys.stdout
        print(main(["inspect", "tests/released/d19cbdc/adamw.ckpt"]))
        print(main(["plan", "examples/recipes/exact_freeze.yaml"]))
    """
    *_, inspected, message, planned = python("-c", textwrap.dedent(program)).splitlines()
    assert (inspected, planned) == ("0", "1")
    assert "lightning-mixedprec[cli]" in message


@pytest.mark.cpu_only
def test_importing_loads_no_extra_and_no_slow_part_of_torch():
    program = """
        import sys
        import lightning
        before = set(sys.modules)
        import lightning_mixedprec
        print(*{name.partition(".")[0] for name in set(sys.modules) - before})
        for name in lightning_mixedprec.__all__:
            getattr(lightning_mixedprec, name)
        print(*{"transformers", "peft", "safetensors", "torchao", "jsonargparse"} & set(sys.modules) - before)
    """
    assert python("-c", textwrap.dedent(program)).split() == ["lightning_mixedprec"]


@pytest.mark.gpu_only
def test_importing_and_making_a_trainer_do_not_start_cuda_so_that_ranks_can_be_forked():
    program = """
        import lightning as L
        import torch
        from lightning_mixedprec import *
        callbacks = [MasterWeightGuard(), GradientMonitor(), NonFiniteTracer(), PrecisionAudit()]
        for precision in ("auto", "16-mixed", "bf16-true", "transformer-engine"):
            plugin = MixedPrecisionPlugin(precision)
            L.Trainer(accelerator="cuda", strategy=FSDP2Strategy(), plugins=plugin, callbacks=list(callbacks))
            print(torch.cuda.is_initialized())
    """
    assert python("-c", textwrap.dedent(program)).split() == ["False"] * 4
