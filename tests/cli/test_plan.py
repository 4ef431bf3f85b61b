"""The `plan` command, against `make_plan` and against sums worked out by hand."""

import json
from pathlib import Path

import pytest
from torch import nn

from lightning_mixedprec import from_pretrained, make_plan
from lightning_mixedprec.cli import main
from lightning_mixedprec.cli.config.yaml_file import read_yaml
from tests.cli.programs import Regression
from tests.loss.models import SIZES

pytestmark = pytest.mark.cpu_only

CONFIG = Path(__file__).with_name("run.yaml")
TEXT = CONFIG.read_text()


@pytest.fixture
def plan(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        assert main(["plan", *map(str, arguments), "--no-activations"]) == status
        printed = capsys.readouterr()
        return json.loads(printed.out) if "--json" in arguments else printed.out or printed.err

    return run


def saved(tmp_path, content):
    path = tmp_path / "run.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def test_a_config_file_gives_what_make_plan_gives(plan):
    module, freeze = Regression(32, activation=nn.PReLU()), {"freeze_parameters": "model.0.bias"}
    expected = make_plan(module, "bf16-true", ranks=2, keep_fp32="model.2", freeze=freeze, exchanges=True)
    budget = expected.budget("MasterAdamW", store_param_remainders=False, accumulate_grad_batches=2)
    printed = plan(CONFIG, "--json")
    assert (printed["plan"], printed["budget"]) == (expected.to_dict(), budget.to_dict())


SPELLINGS = {
    "saved on Windows": b"\xef\xbb\xbf" + TEXT.replace("\n", "\r\n").encode(),
    "by PowerShell": TEXT.encode("utf-16"),
    "in Latin-1": f"# réglages\n{TEXT}".encode("latin-1"),
    "capitals": TEXT.replace("trainer:", "Trainer:").replace("bf16-true", "BF16-True").replace("width", "Width"),
    "None for null": TEXT.replace("null", "None").replace("false", "False"),
    "quoted": TEXT.replace("devices: 2", 'devices: "2"').replace("3e-4", "'3e-4'").replace("false", "'no'"),
    "pasted from a page": "```yaml\n" + TEXT.replace(": ", ":\N{NO-BREAK SPACE}") + "```\n",
    "listed devices": TEXT.replace("devices: 2", "devices: [4, 5]"),
    "dotted keys": TEXT.replace("  num_nodes: 1\n", "") + "trainer.num_nodes: 1\n",
    "under fit": "---\nfit:\n" + "".join(f"  {line}\n" for line in TEXT.splitlines()),
    "interpolated": TEXT.replace("devices: 2", "devices: ${trainer.accumulate_grad_batches}"),
    "a plugin": TEXT.replace(
        "precision: bf16-true", "plugins: {class_path: MixedPrecisionPlugin, init_args: {precision: bf16-true}}"
    ),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_file_is_read_as_people_write_it(plan, tmp_path, spelling):
    assert plan(saved(tmp_path, SPELLINGS[spelling]), "--json") == plan(CONFIG, "--json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("value", ["é", "caŒbccd", "“x” – €5", "ddb七", "ab┃", "dŕccÔ", "coding: latin-1 ü"])  # noqa: RUF001
def test_a_short_file_gives_the_text_that_was_saved(tmp_path, encoding, value):
    content = f"name: '{value}'".encode(encoding, "ignore")
    assert read_yaml(saved(tmp_path, content)) == {"name": content.decode(encoding)[7:-1]}


def test_an_unsafe_pattern_exits_with_1_and_options_win_over_the_file(plan, tmp_path):
    assert "precision is safe: AdamW keeps" in plan(CONFIG, "--optimizer", "adamw")
    risky = "--optimizer", "adamw", "--strategy-arg", "master_weights=false"
    printed = plan(CONFIG, *risky, status=1)
    assert "NOT SAFE: AdamW would update 2 bf16 parameters" in printed and "MasterAdamW" in printed
    assert "stored in full precision" in plan(CONFIG, "--optimizer", "adamw", "--precision", "bf16-mixed")
    assert plan(CONFIG, "--ranks", 8, "--json")["plan"]["mesh"]["shard"] == 8
    frozen = plan(CONFIG, "--optimizer", "adamw", "--freeze-modules", "model.0,model.1", "--json")
    assert [row["name"] for row in frozen["plan"]["rows"] if row["trainable"]] == ["model.2.weight", "model.2.bias"]
    guard = "    - {class_path: lightning_mixedprec.MasterWeightGuard, init_args: {allow: [model.0, model.1]}}\n"
    assert "accepted" in plan(saved(tmp_path, TEXT + guard), *risky)


def test_a_class_is_built_without_weights_and_with_its_own_optimizer(plan):
    budget = plan("tests.cli.programs:Late", "--precision", "bf16-true", "--ranks", 4, "--json")["budget"]
    assert (budget["optimizer"], budget["resident"]) == ("MasterAdamW", 8e8 * 10 / 4)


def test_each_of_a_modules_parameter_groups_is_sized_for_its_own_weights(plan):
    budget = plan("tests.cli.programs:Divided", "--json")["budget"]
    first = Regression().model[0]
    assert (budget["optimizer"], budget["moments"]) == ("Muon + SGD", first.weight.nbytes + first.bias.nbytes)
    assert budget["gradients"] == budget["weights"]


def test_the_verdict_claims_no_more_than_the_run_will_do(plan):
    assert "rounds stochastically" in plan(CONFIG, "--optimizer-arg", "master_weights=false")


def test_a_70b_llama_is_planned_from_its_config_alone(plan, tmp_path):
    pytest.importorskip("transformers")
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
    kind = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps({**kind, **sizes, **heads}))
    count = 80 * (2 * 8192 * (8192 + 1024) + 3 * 8192 * 28672 + 2 * 8192) + 2 * 128256 * 8192 + 8192
    budget = plan(tmp_path, "--ranks", 512, "--json")["budget"]
    assert budget["resident"] == pytest.approx(16 * count / 512, rel=1e-3)

    printed = plan("tests.cli.programs:Pretrained", "--arg", f"folder={tmp_path}", "--ranks", 512)
    assert f"{count:,} fp32 parameters" in printed and "AdamW is assumed" in printed
    assert len(printed.splitlines()) < 30 and "model.model.layers.*.mlp.up_proj.weight" in printed
    assert "no field 'layers'" in plan(tmp_path, "--arg", "layers=2", status=1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.replace("precision:", "precison:"), "no setting 'precison'. Nearest names: precision"),
        (TEXT.replace("keep_fp32", "keep_fp23"), "Nearest names: keep_fp32"),
        (TEXT.replace("width: 32", "width: wide"), "do not fit Regression"),
        (TEXT.replace("model.0.bias", "0.bias"), "Nearest names: model.0.bias"),
        (TEXT.replace("  num_nodes: 1", "  devices: 8"), "line 21: 'devices' is given twice"),
        (TEXT.replace("  devices", "\tdevices"), "spaces, not tabs"),
        (TEXT.replace("programs.Regression", "programs.Missing"), "Cannot import"),
        (TEXT.replace("storage_dtype: null", "tensor_parallel_size: 2"), "no module has a tp_plan"),
        ("model:\n  width: 8\n", "--model-class"),
        ("# to do\n", "is empty"),
        ("- model\n", "must be a mapping"),
    ],
    ids=lambda value: value[:20] if "\n" not in value else "",
)
def test_a_bad_file_is_refused_with_the_cause(plan, tmp_path, content, message):
    assert message in plan(saved(tmp_path, content), status=1)


def multiplying(reference, anchor):
    lines = [f"a{level}: {anchor(level)}[{', '.join([reference(level - 1)] * 9)}]" for level in range(1, 12)]
    return "\n".join([f"a0: {anchor(0)}x", *lines])


PAST_A_LIMIT = {
    "large": ("#" * 1_000_001, "limit of 1,000,000 bytes"),
    "deep": ("model: " + "[" * 5000 + "]" * 5000, "line 1: the config is nested past the limit of 50"),
    "deep by aliases": ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)), "limit of 50"),
    "aliases": (multiplying("*a{}".format, "&a{} ".format), "limit of 1,000,000 characters"),
    "references": (multiplying("'${{a{}}}'".format, lambda level: ""), "limit of 100,000 values"),
    "a loop": ("model: &a [*a]", "inside its own anchor"),
    "a date": ("seed_everything: 1\nday: 2024-13-45", "line 2: '2024-13-45' is not a valid date"),
    "a tag": ("model: !!bool maybe", "line 1: 'maybe' is not a valid bool"),
    "not text": (b"\x81\x8d\x90", "Save it as UTF-8"),
    "NeMo's": ("model:\n  _target_: some.loader", "_target_"),
}


@pytest.mark.parametrize("kind", PAST_A_LIMIT)
def test_a_file_that_cannot_be_taken_is_refused_by_name(plan, tmp_path, kind):
    content, message = PAST_A_LIMIT[kind]
    printed = plan(path := saved(tmp_path, content), status=1)
    assert message in printed and str(path) in printed


def test_aliases_and_merges_within_the_limits_are_read(tmp_path):
    content = "base: &base {a: 1, b: [2]}\nother: {<<: *base, a: 3}\nagain: *base"
    assert read_yaml(saved(tmp_path, content))["other"] == {"a": 3, "b": [2]}


def test_a_constructor_with_arguments_may_read_values_and_one_that_needs_weights_is_shown_its_line(plan):
    assert "is safe" in plan("tests.cli.programs:Deep", "--arg", "depth=3")
    printed = plan("tests.cli.programs:Deep", "--arg", "checks_weights=true", status=1)
    assert "meta tensor" in printed and "(programs.py:" in printed and "Union" not in printed


def test_a_bad_target_is_refused_with_the_fix(plan, tmp_path):
    assert "no file" in plan(tmp_path / "missing.yaml", status=1)
    assert "--arg NAME=VALUE" in plan("tests.cli.programs:NeedsWidth", status=1)
    assert "not a torch module" in plan("tests.cli.programs:Data", status=1)
    assert "--ranks" in plan(CONFIG, "--ranks", 0, status=1)


def test_a_preset_is_printed_with_what_it_would_choose(plan):
    printed = plan(CONFIG, "--strategy-arg", "preset=speed", "--strategy-arg", "blocks=model.0")
    assert 'preset="speed" chose compile_blocks=' in printed and "prefetch=1, reshard_after_forward='auto'" in printed


def test_a_preset_leaves_a_zero_in_the_file_alone(plan, tmp_path):
    config = saved(tmp_path, TEXT.replace("storage_dtype: null", "preset: speed\n      prefetch: 0"))
    printed = plan(config, "--strategy-arg", "blocks=model.0")
    assert "reshard_after_forward='auto'" in printed and "prefetch=" not in printed


@pytest.mark.parametrize(("precision", "graphs"), [("bf16-mixed", True), ("transformer-engine", False)])
def test_the_speed_preset_plans_no_cuda_graphs_under_fp8(plan, precision, graphs):
    strategy = ["--strategy-arg", "preset=speed", "--strategy-arg", "blocks=model.0"]
    assert ("reduce-overhead" in plan(CONFIG, "--ranks", 1, "--precision", precision, *strategy)) == graphs


def test_a_published_config_is_planned_with_its_head_and_not_as_what_it_is_not(plan, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(**SIZES, architectures=["LlamaForCausalLM"])
    config.auto_map = dict.fromkeys(("AutoModel", "AutoModelForCausalLM"), "own.LlamaForCausalLM")
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    assert "lm_head.weight" in plan(tmp_path) and hasattr(from_pretrained(tmp_path), "lm_head")
    assert "no module has an ep_plan" in plan(
        tmp_path, "--ranks=4", "--strategy-arg=device_mesh={dp: -1, ep: 2}", status=1
    )
    config.quantization_config = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    config.save_pretrained(tmp_path)
    assert "quantization_config=null" in plan(tmp_path, status=1)
    assert "lm_head.weight" in plan(tmp_path, "--arg=quantization_config=null")


def test_experts_and_split_layers_are_planned_by_the_models_own_plans(plan, tmp_path):
    config = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps({**config, "head_dim": 128}))

    def budget(*arguments):
        return plan(tmp_path, "--ranks=64", "--json", *(f"--strategy-arg={each}" for each in arguments))["budget"]

    plain, experts, layers = budget(), budget("expert_parallel_size=8"), budget("tensor_parallel_size=4")
    stacks, attention = 2 * 128 * 3 * 768 * 2048, 2 * (2 * 4096 + 2 * 512) * 2048
    assert experts == budget("device_mesh={dp: -1, ep: 8}") and plain == budget("context_parallel_size=8")
    assert experts["resident"] == plain["resident"]
    assert plain["working_copy"] - experts["working_copy"] == 2 * stacks * 7 // 8
    # Twice a step in bf16: of all experts from 63 ranks, or of an eighth of them from 7.
    assert plain["traffic"]["gather"] - experts["traffic"]["gather"] == 2 * 2 * stacks * (63 - 7) // 64
    assert plain["working_copy"] - layers["working_copy"] == pytest.approx(2 * attention * 3 // 4, rel=1e-3)
