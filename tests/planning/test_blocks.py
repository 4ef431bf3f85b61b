import pytest
from torch import nn

from lightning_mixedprec import make_plan
from tests.training import Block, Net
from tests.weights.zoo import build, with_lora

pytestmark = pytest.mark.cpu_only


def blocks(model, **settings):
    return list(make_plan(model, ranks=2, **settings).blocks)


@pytest.mark.parametrize(
    ("name", "stacks"),
    [
        ("llama", ["model.layers"]),
        ("gpt2", ["transformer.h"]),
        ("t5", ["encoder.block", "decoder.block"]),
        ("bert", ["bert.encoder.layer"]),
        ("mixtral", ["model.layers"]),
        ("vit", ["vit.layers"]),
    ],
)
def test_the_layers_of_real_models_are_found_with_and_without_adapters(name, stacks):
    expected = [f"{stack}.{index}" for stack in stacks for index in range(2)]
    assert blocks(build(name)) == expected
    assert blocks(with_lora(build(name), name)) == [f"base_model.model.{path}" for path in expected]


def test_alternative_heads_norms_and_single_layers_are_not_blocks():
    net = Net()
    net.heads = nn.ModuleList([Block(), Block()])
    net.norms = nn.ModuleList([nn.LayerNorm(2), nn.LayerNorm(2)])
    net.tail = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.ReLU())
    assert blocks(net) == ["layers.0", "layers.1"]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (Block, ["layers.0", "layers.1"]),
        ("layers", ["layers.0", "layers.1"]),
        ("layers.1, *.up", ["layers.0.up", "layers.1"]),
        ([], []),
    ],
)
def test_the_outermost_named_modules_are_the_blocks(given, expected):
    assert blocks(Net(), blocks=given) == expected


def test_naming_only_modules_without_weights_is_an_error():
    with pytest.raises(ValueError, match="picks no submodule"):
        blocks(nn.Sequential(nn.Linear(2, 2), nn.ReLU()), blocks="ReLU")


def test_blocks_that_share_a_weight_go_to_the_root_and_a_repeated_block_is_one_group():
    net = Net(depth=4)
    net.layers[1].up.weight = net.layers[0].up.weight
    net.layers[3] = net.layers[2]
    plan = make_plan(net, ranks=2)
    assert [plan[f"layers.{index}.down.weight"].group for index in range(4)] == ["", "", "layers.2", "layers.2"]
