"""The `verify` command, on modules whose faults are known."""

import json

import pytest

from lightning_mixedprec.cli import main

pytestmark = pytest.mark.cpu_only
PLANTED = "tests.cli.planted:"
FP32, HALF, RESUME = "fp32 against DDP", "against plain autocast", "a resumed run"


def verify(capsys, *arguments):
    status = main(["verify", "--quiet", "--accelerator", "cpu", "--timeout", "120", *map(str, arguments)])
    return status, *capsys.readouterr()


@pytest.mark.long
def test_a_sound_module_passes_with_all_that_its_file_sets(capsys, tmp_path, monkeypatch):
    (tmp_path / "run.yaml").write_text(
        f"""
        model: {{class_path: tests.cli.planted.Sound}}
        trainer:
          precision: bf16-true
          accumulate_grad_batches: 2
          gradient_clip_val: 0.5
          strategy: {{class_path: lightning_mixedprec.FSDP2Strategy, init_args: {{preset: memory, timeout: null}}}}
          callbacks:
            - {{class_path: ModelCheckpoint, init_args: {{dirpath: {tmp_path}}}}}
            - {{class_path: LearningRateMonitor}}
            - {{class_path: FreezeParameters, init_args: {{freeze_modules: [model.layers.0]}}}}
        """
    )
    status, printed, _ = verify(capsys, tmp_path / "run.yaml")
    assert (status, printed.count("\nok "), printed.split()[-1]) == (0, 3, "Verified.")
    assert "20 parameters and 3 buffers agree" in printed
    assert [path.name for path in tmp_path.iterdir()] == ["run.yaml"]


def fault(name, arguments, stage, cause=None, fix=None, names=None, long=True):
    marks = [pytest.mark.long] * long
    return pytest.param(name, arguments.split(), stage, cause, fix, names, id=f"{name} {cause or fix}", marks=marks)


@pytest.mark.parametrize(
    ("module", "arguments", "stage", "cause", "fix", "names"),
    [
        fault(
            "Plain", f"--callback {PLANTED}ClipsItsPart", FP32, "the callback ClipsItsPart", None, "up.weight", False
        ),
        fault("Plain", f"--callback {PLANTED}Forgetful", RESUME, "the callback Forgetful", names="Forgetful.steps"),
        fault("WarmsUp", "", RESUME, names="does not restore seen"),
        fault(
            "CountsGlobally", "--strategy-arg preset=memory", FP32, "preset='memory'", "activation_checkpointing=False"
        ),
        fault("CountsLate", "-a activation_checkpointing=true -a prefetch=1", FP32, "activation_checkpointing=True"),
        fault(
            "CompilesOtherwise", '-a compile_blocks={"backend":"eager"}', FP32, "compile_blocks={'backend': 'eager'}"
        ),
        fault("Waves", "", HALF, fix="keep_fp32=['model.stem']", names="has an update that is"),
        fault("Slow", "--precision bf16-true -a master_weights=false", HALF, "master_weights=False"),
        fault("SkipsByRank", "", FP32, fix="reshard_after_forward=False"),
        fault("OwnOptimizer", "-a shard_optimizer=true", FP32, "shard_optimizer=True", names="weight"),
        fault("DiesOnOneRank", "-a prefetch=2 -a reduce_every=step", FP32, "prefetch=2", names="died"),
    ],
)
def test_the_cause_of_a_planted_fault_is_named(capsys, module, arguments, stage, cause, fix, names):
    arguments = ["--strategy-arg" if word == "-a" else word for word in arguments]
    status, printed, _ = verify(capsys, PLANTED + module, "--json", *arguments)
    *earlier, last = json.loads(printed)["stages"]
    assert status == 1 and all(each["passed"] for each in earlier) and stage in last["name"], printed
    assert (last["causes"], last["fix"]) == ([cause] if cause else [], fix), printed
    assert (names or "") in json.dumps(last), printed


@pytest.mark.long
@pytest.mark.parametrize("arguments", ["--precision 16-mixed", "--devices 1", "--strategy-arg replicate_size=8"])
def test_a_sound_module_passes_in_fp16_and_in_other_layouts(capsys, arguments):
    status, printed, _ = verify(capsys, PLANTED + "Sound", *arguments.split())
    assert status == 0, printed


@pytest.mark.long
def test_a_transformers_config_is_shrunk_and_keeps_each_kind_of_layer(capsys, tmp_path):
    from transformers import Gemma3TextConfig

    Gemma3TextConfig(architectures=["Gemma3ForCausalLM"]).save_pretrained(tmp_path)
    status, printed, _ = verify(capsys, tmp_path, "--strategy-arg", "preset=memory")
    assert status == 0 and "It has each kind of layer" in printed, printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("Plain --steps 0", "--steps"),
        ("Plain --accelerator cuda", "Pass --accelerator cpu"),
        ("Plain --strategy-arg tensor_parallel_size=2 --devices 3", "tensor_parallel_size"),
        ("Plain --callback nowhere:Callback", "Cannot import"),
        pytest.param("Broken", "fails under DDP", marks=pytest.mark.long),
        pytest.param("Unseeded", "Seed every generator", marks=pytest.mark.long),
        pytest.param("Sound --arg lr=0", "no weight changed", marks=pytest.mark.long),
    ],
)
def test_what_cannot_be_verified_is_refused(capsys, arguments, message):
    status, printed, error = verify(capsys, *(PLANTED + arguments).split())
    assert (status, printed) == (1, "") and message in error and "\x1b" not in error
