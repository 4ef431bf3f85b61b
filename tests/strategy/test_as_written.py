"""The module trains as it is written: with its LayerDrop, its optional inputs and what its constructor wrote."""

import math

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from lightning_mixedprec import FreezeParameters, export
from tests.ranks import RankError, rank
from tests.strategy.test_as_ddp import trained
from tests.training import WIDTH, Net, Task, batches, loader, make_trainer, weights

transformers = pytest.importorskip("transformers")
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}


def tokens_of(x):
    return (x.abs() * 8).long().clamp(4, 29)


class Dropping(Task):
    def __init__(self, family):
        sizes = {
            f"{side}_{name}": value
            for side in ("encoder", "decoder")
            for name, value in (("layers", 3), ("attention_heads", 2), ("ffn_dim", 8), ("layerdrop", 0.5))
        }
        config = getattr(transformers, f"{family}Config")(
            vocab_size=32, d_model=16, dropout=0.0, attention_dropout=0.0, **sizes
        )
        super().__init__(lambda: getattr(transformers, f"{family}ForConditionalGeneration")(config))

    def loss(self, x, y, index):
        torch.manual_seed(10 * index + rank())
        return self.model(tokens_of(x), labels=tokens_of(x), use_cache=False).loss


class SometimesImages(Task):
    def __init__(self):
        vision = transformers.CLIPVisionConfig(image_size=4, patch_size=2, **SIZES)
        text = transformers.LlamaConfig(vocab_size=32, **SIZES)
        config = transformers.LlavaConfig(
            vision_config=vision, text_config=text, image_token_index=31, vision_feature_layer=-1
        )
        super().__init__(lambda: transformers.LlavaForConditionalGeneration(config))

    def loss(self, x, y, index):
        tokens, images = tokens_of(x), {}
        if (index + rank()) % 3 == 0:
            tokens[0, :4], images = 31, {"pixel_values": x[:, :4].repeat(3, 1).view(1, 3, 4, 4)}
        return self.model(tokens, labels=tokens, use_cache=False, **images).loss


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Dropping("M2M100"), "LayerDrop"),
        (lambda: Dropping("Bart"), "LayerDrop"),
        (SometimesImages, "other inputs than text"),
    ],
    ids=["M2M100", "Bart", "Llava"],
)
def test_ranks_may_skip_blocks_that_are_optional_and_the_plan_says_so(ranks, make, reason):
    def plan():
        (trainer := make_trainer()).fit(make(), loader(batches(1)))
        return trainer.strategy.plan

    expected = ranks(2, trained, make, "ddp_find_unused_parameters_true")[0]
    torch.testing.assert_close(ranks(2, trained, make, {})[0], expected, rtol=1e-4, atol=1e-5)
    found = ranks(2, plan)[0]
    assert reason in found.summary()
    assert [path for path in found.groups if path] == [path for path in found.blocks if "language_model" in path]


WRITES = {
    "through data": lambda net: net.stem.weight.data.fill_(0.25),
    "a new parameter": lambda net: setattr(net.stem, "weight", nn.Parameter(torch.eye(WIDTH))),
    "computed": lambda net: setattr(net.stem, "weight", nn.Parameter(torch.arange(64.0).view(8, 8).t() / 7 + 1)),
    "nn.init": lambda net: nn.init.eye_(net.stem.weight),
    "in parts": lambda net: net.stem.weight.data.zero_()[2:4, 1].add_(torch.linspace(1, 2, 2)),
    "assigned data": lambda net: setattr(net.stem.weight, "data", torch.full((8, 8), 3.0)),
}


def from_meta(write):
    class Written(Net):
        def __init__(self):
            super().__init__()
            write(self)

    with torch.device("meta"):
        module = Task(Written, lambda parameters: torch.optim.SGD(parameters, lr=0.0))
    make_trainer().fit(module, loader(batches(1)))
    return weights(module)["model.stem.weight"]


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("name", WRITES)
def test_what_a_constructor_writes_on_the_meta_device_is_kept(ranks, name, size):
    WRITES[name](net := Net())
    torch.testing.assert_close(ranks(size, from_meta, WRITES[name])[0], net.stem.weight.detach(), rtol=0, atol=0)


def test_a_write_goes_on_top_of_the_initialisers_values():
    assert 0.1 < 100 * from_meta(lambda net: net.stem.weight.data.mul_(0.01)).abs().max() <= WIDTH**-0.5


def test_a_write_that_reads_another_weight_is_refused_by_name(ranks):
    with pytest.raises(RankError, match=r"model\.stem\.weight was written to on the meta device") as raised:
        ranks(2, from_meta, lambda net: net.stem.weight.data.copy_(net.layers[0].up.weight[:8]))
    assert len(raised.value.errors) == 2


def test_an_export_leaves_no_trained_tensor_behind_and_no_freeze_rule_changes_its_dtype(ranks, tmp_path):
    class WithHead(SometimesImages):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(WIDTH, 1)

        def loss(self, x, y, index):
            return super().loss(x, y, index) + self.head(x).square().mean()

    def run():
        freeze = FreezeParameters(freeze_modules=["model.model"])
        (trainer := make_trainer("bf16-mixed", callbacks=[freeze])).fit(module := WithHead(), loader(batches(2)))
        trainer.save_checkpoint(tmp_path / "a")
        return weights(module)

    saved = ranks(2, run)[0]
    out = export(tmp_path / "a", tmp_path / "out", progress=False)
    model = transformers.LlavaForConditionalGeneration.from_pretrained(out)
    found = {f"model.{name}": value for name, value in model.state_dict().items()}
    torch.testing.assert_close(found | load_file(f"{out}/outside_the_model/model.safetensors"), saved, rtol=0, atol=0)


def test_a_config_that_holds_infinity_exports(tmp_path):
    config = transformers.MixtralConfig(
        vocab_size=32, num_key_value_heads=2, num_local_experts=2, limit=(0, math.inf), **SIZES
    )

    class Language(Task):
        def loss(self, x, y, index):
            return self.model(tokens_of(x), labels=tokens_of(x)).loss

    (trainer := make_trainer()).fit(Language(lambda: transformers.MixtralForCausalLM(config)), loader(batches(1)))
    trainer.save_checkpoint(tmp_path / "a")
    out = export(tmp_path / "a", tmp_path / "out", progress=False)
    assert transformers.MixtralForCausalLM.from_pretrained(out).config.limit == [0, math.inf]
