"""diffusers' models load into shards, and train as diffusers' own copy does."""

import logging
from functools import partial

import pytest
import torch

from lightning_mixedprec import from_pretrained, make_plan
from lightning_mixedprec.weights.lazy_tensor import is_deferred
from lightning_mixedprec.weights.nf4 import to_nf4
from tests.training import Task, assert_close, batches, fit, loader, make_trainer, plain_loop, whole

diffusers = pytest.importorskip("diffusers")


def published(folder, **options):
    torch.manual_seed(0)
    sizes = {"attention_head_dim": 4, "num_attention_heads": 2, "num_layers": 2, "norm_num_groups": 1}
    model = diffusers.DiTTransformer2DModel(**sizes, in_channels=2, sample_size=2, patch_size=1, num_embeds_ada_norm=4)
    model.save_pretrained(folder, **options)
    return folder


class Denoising(Task):
    def loss(self, x, y, index):
        x, steps = x.view(-1, 2, 2, 2), x.new_ones(len(x), dtype=torch.int64)
        return (self.model(x, steps, steps).sample - x).square().mean()


@pytest.mark.parametrize(
    ("size", "saving", "loading"),
    [(1, {}, {}), (2, {"max_shard_size": "8KB"}, {}), (2, {"variant": "ema"}, {"variant": "ema"})],
)
def test_it_stays_in_its_files_and_trains_as_diffusers_own(ranks, tmp_path, size, saving, loading):
    published(tmp_path / "transformer", **saving)
    ours = partial(from_pretrained, tmp_path, subfolder="transformer", **loading)
    stock = partial(diffusers.DiTTransformer2DModel.from_pretrained, tmp_path, subfolder="transformer", **loading)
    assert all(map(is_deferred, ours().parameters()))
    found = ranks(size, fit, partial(Denoising, ours), batches(2))
    assert_close(found, plain_loop(partial(Denoising, stock), batches(2), size=size))


def test_what_only_diffusers_can_load_says_so(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "lightning.pytorch.utilities.rank_zero"):
        model = from_pretrained(published(tmp_path, safe_serialization=False), dtype="bf16")
    assert "loaded whole on every rank" in caplog.text and model.dtype == torch.bfloat16


@pytest.mark.parametrize("lora", [False, True])
def test_its_fp32_modules_are_protected_in_bf16(tmp_path, monkeypatch, lora):
    monkeypatch.setattr(diffusers.DiTTransformer2DModel, "_keep_in_fp32_modules", ["proj_out_1"])
    model = from_pretrained(published(tmp_path), dtype="bf16")
    if lora:
        peft = pytest.importorskip("peft")
        peft.inject_adapter_in_model(peft.LoraConfig(r=1, target_modules=["proj_out_1", "to_q"]), model)
    rows = make_plan(model, "bf16-true", ranks=2).parameters
    assert all((row.compute == torch.float32) == ("proj_out_1" in row.name) for row in rows if "proj_out" in row.name)


def with_lora(build):
    import peft

    model = build()
    torch.manual_seed(0)
    return peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False), model)


def adapters(weights):
    return {name: value for name, value in weights.items() if "lora_" in name}


def trained_adapters(build):
    make_trainer().fit(module := Denoising(build), loader(batches(2)))
    return {name: whole(value) for name, value in adapters(module.state_dict()).items()}


def rounded_to_nf4(folder):
    model = diffusers.DiTTransformer2DModel.from_pretrained(folder)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear) and layer.weight.numel() % 64 == 0:
            layer.weight.data = to_nf4(layer.weight).get_original_weight()
    return model


@pytest.mark.parametrize("size", [1, 2])
def test_in_nf4_it_trains_as_diffusers_own_with_rounded_weights(ranks, tmp_path, size):
    pytest.importorskip("torchao")
    pytest.importorskip("peft")
    ours = partial(with_lora, partial(from_pretrained, published(tmp_path), quantization="nf4"))
    stock = partial(with_lora, partial(rounded_to_nf4, tmp_path))
    expected = plain_loop(partial(Denoising, stock), batches(2), size=size)
    assert_close(ranks(size, trained_adapters, ours), adapters(expected))
