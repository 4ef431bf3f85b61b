"""The precision rules, read off plans. The expected dtypes are written out by hand."""

import json

import pytest
import torch
from torch import bfloat16 as bf16
from torch import float16 as fp16
from torch import float32 as fp32
from torch import float64 as fp64
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from lightning_mixedprec import make_plan
from tests.training import Block, Net
from tests.weights.zoo import build, with_lora

pytestmark = pytest.mark.cpu_only

FROZEN_STEM = {"freeze_modules": "stem"}


def dtypes(row):
    return row.storage, row.compute, row.reduce


def stored_in(plan, dtype):
    return {row.name for row in plan.parameters if row.storage == dtype}


@pytest.mark.parametrize("arrived", [fp32, bf16])
@pytest.mark.parametrize(
    ("precision", "expected", "scaled"),
    [
        ("32-true", (fp32, fp32, fp32), False),
        ("bf16-mixed", (fp32, bf16, fp32), False),
        ("16-mixed", (fp32, fp16, fp32), True),
        ("bf16-true", (bf16, bf16, fp32), False),
        ("16-true", (fp16, fp16, fp32), True),
        ("64-true", (fp64, fp64, fp64), False),
    ],
)
def test_each_precision_gives_its_three_dtypes(precision, expected, scaled, arrived):
    plan = make_plan(Net().to("meta", arrived), precision, ranks=2)
    assert {dtypes(row) for row in plan.rows} == {expected} and plan.scaled == scaled


@pytest.mark.parametrize(("given", "expected"), [("BF16", bf16), (torch.float32, fp32), ("auto", fp16)])
def test_storage_dtype_overrides_storage_alone(given, expected):
    plan = make_plan(Net().half(), "bf16-mixed", ranks=2, storage_dtype=given)
    assert dtypes(plan["head.weight"]) == (expected, bf16, fp32)


@pytest.mark.parametrize(
    ("policy", "expected", "scaled"),
    [
        (MixedPrecisionPolicy(param_dtype=bf16), (fp32, bf16, fp32), False),
        ({"param_dtype": "fp16"}, (fp32, fp16, fp32), True),
        ({"param_dtype": "bf16", "reduce_dtype": "bf16"}, (fp32, bf16, bf16), False),
    ],
)
def test_a_policy_wins_over_the_default_precision(policy, expected, scaled):
    plan = make_plan(Net(), ranks=2, mp_policy=policy)
    assert dtypes(plan["head.weight"]) == expected and plan.scaled == scaled


def test_a_policy_against_another_16_bit_precision_is_an_error():
    with pytest.raises(ValueError, match="mp_policy computes in fp16, but precision='bf16-mixed'"):
        make_plan(Net(), "bf16-mixed", mp_policy={"param_dtype": "fp16"})


def test_inputs_and_outputs_of_blocks_are_cast_only_on_request():
    assert not make_plan(Net(), "bf16-mixed", ranks=2).policy.cast_forward_inputs
    policy = make_plan(Net(), "bf16-mixed", ranks=2, mp_policy={"output_dtype": "fp32"}).policy
    assert policy.cast_forward_inputs and policy.output_dtype == fp32


def test_on_one_device_nothing_is_sharded_or_lowered_and_autocast_dtype_decides():
    plan = make_plan(Net(), "bf16-mixed", freeze=FROZEN_STEM, autocast_dtype="fp16")
    assert {(row.group, row.storage) for row in plan.rows} == {(None, fp32)}
    assert plan.autocast == fp16 and plan.scaled


@pytest.mark.parametrize(
    ("arrived", "precision", "options", "by_rule", "by_flag"),
    [
        (fp32, "bf16-mixed", {}, bf16, fp32),
        (fp32, "16-mixed", {}, fp16, fp32),
        (fp32, "bf16-true", {}, bf16, fp32),
        (fp32, "bf16-mixed", {"lower_frozen": False}, fp32, fp32),
        (fp32, "bf16-mixed", {"storage_dtype": "bf16"}, bf16, bf16),
        (bf16, "bf16-mixed", {}, bf16, bf16),
        (bf16, "bf16-mixed", {"storage_dtype": "fp32"}, bf16, fp32),
        (bf16, "32-true", {}, bf16, bf16),
    ],
)
def test_only_what_is_frozen_for_good_is_lowered_and_nothing_frozen_is_raised(
    arrived, precision, options, by_rule, by_flag
):
    net = Net().to(arrived)
    net.head.requires_grad_(False)
    plan = make_plan(net, precision, ranks=2, freeze=FROZEN_STEM, **options)
    assert (plan["stem.weight"].storage, plan["head.weight"].storage) == (by_rule, by_flag)


def test_the_buffers_of_a_lowered_module_stay_as_they_are():
    net = nn.ModuleDict({"stem": nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), "head": nn.Linear(2, 2)})
    net.stem[0].register_buffer("offset", torch.ones(2))
    plan = make_plan(net, "bf16-mixed", ranks=2, freeze=FROZEN_STEM)
    assert plan["stem.0.weight"].lowered and all(
        row.storage == row.arrived for row in plan.rows if row.kind == "buffer"
    )


@pytest.mark.parametrize(
    "keep", [nn.LayerNorm, "LayerNorm", "torch.nn.LayerNorm", "*.norm", lambda path, module: path.endswith("norm")]
)
def test_keep_fp32_protects_frozen_and_trainable_weights_alike(keep):
    plan = make_plan(Net().bfloat16(), "bf16-true", ranks=2, keep_fp32=keep, freeze={"freeze_modules": "layers.0"})
    protected = {f"layers.{index}.norm.{leaf}" for index in range(2) for leaf in ("weight", "bias")}
    assert stored_in(plan, fp32) == protected == {row.name for row in plan.rows if row.compute == fp32}


def test_a_protected_name_that_matches_nothing_is_an_error():
    with pytest.raises(ValueError, match="keep_fp32: 'LayerNrom' matches no module. Nearest names: LayerNorm"):
        make_plan(Net(), keep_fp32="LayerNrom")


class Declaring(nn.Module):
    _keep_in_fp32_modules, _keep_in_fp32_modules_strict = ["wo"], ["inner.scale"]

    def __init__(self):
        super().__init__()
        self.wo, self.network, self.two = (nn.Linear(2, 2, bias=False) for _ in range(3))
        self.inner = nn.ParameterDict({"scale": torch.ones(2), "scales": torch.ones(2)})


@pytest.mark.parametrize(
    ("precision", "expected"),
    [("bf16-true", {"model.inner.scale"}), ("16-true", {"model.inner.scale", "model.wo.weight"})],
)
def test_declarations_match_whole_segments_below_the_declaring_model(precision, expected):
    root = nn.ModuleDict({"model": Declaring(), "wo": nn.Linear(2, 2)})
    assert stored_in(make_plan(root, precision, ranks=2), fp32) == expected


def test_routers_are_protected_and_gated_feed_forwards_are_not():
    routers = {f"model.layers.{index}.mlp.gate.weight" for index in range(2)}
    assert stored_in(make_plan(build("mixtral"), "bf16-true", ranks=2), fp32) == routers
    assert not stored_in(make_plan(build("llama"), "bf16-true", ranks=2), fp32)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("lora_dtype", [None, "bfloat16"])
def test_adapters_follow_lora_dtype_and_saved_modules_the_precision(ranks, precision, lora_dtype):
    model = with_lora(build("llama"), modules_to_save=["lm_head"]).bfloat16()
    plan = make_plan(model, precision, ranks=ranks, lora_dtype=lora_dtype)
    names = [name for name, _ in model.named_parameters()]
    wide = [name for name in names if "lora_" in name and not lora_dtype]
    wide += [name for name in names if "modules_to_save" in name and precision == "bf16-mixed"]
    assert stored_in(plan, fp32) == set(wide)


def test_the_nearest_part_decides_and_protection_wins_over_it():
    parts = {"layers": "fp16", "layers.1": {"storage_dtype": "fp32"}}
    plan = make_plan(Net(), "bf16-mixed", ranks=2, parts=parts, keep_fp32="layers.0.norm")
    assert dtypes(plan["layers.0.up.weight"])[:2] == (fp16, fp16)
    assert dtypes(plan["layers.0.norm.weight"])[:2] == (fp32, fp32)
    assert dtypes(plan["layers.1.up.weight"])[:2] == (fp32, fp16)
    assert dtypes(plan["head.weight"])[:2] == (fp32, bf16)


def test_the_plan_lists_fp8_layers_only_under_that_precision():
    net = nn.Sequential(Block(32), Block(32))
    assert set(make_plan(net, "transformer-engine", fp8_exclude="1").fp8) == {"0.up", "0.down"}
    with pytest.raises(ValueError, match="fp8_exclude needs"):
        make_plan(net, "bf16-mixed", fp8_exclude="1")


def test_a_plan_is_a_value_that_does_not_depend_on_the_device():
    plan = make_plan(Net(), "bf16-mixed", ranks=2, keep_fp32=Block)
    assert plan == make_plan(Net().to("meta"), "bf16-mixed", ranks=2, keep_fp32=Block)
    assert json.loads(json.dumps(plan.to_dict()))["rows"][0]["compute"] == "bfloat16"
    thawed = make_plan(Net(), "bf16-mixed", ranks=2, freeze=FROZEN_STEM).with_trainable({"stem.weight"})
    assert thawed["stem.weight"].trainable and thawed["stem.weight"].storage == bf16
