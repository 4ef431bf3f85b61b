"""A diffusion run exports the model that it trained, as a folder that diffusers opens."""

import os

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from lightning_mixedprec import export
from tests.training import Task, batches, loader, make_trainer, plain_loop

diffusers = pytest.importorskip("diffusers")


def denoiser():
    return diffusers.PriorTransformer(2, 4, num_layers=2, embedding_dim=8, num_embeddings=1)


class Diffusion(Task):
    def __init__(self, build=denoiser):
        from transformers import T5Config, T5EncoderModel

        super().__init__(build)
        self.vae = denoiser().requires_grad_(False)
        config = T5Config(vocab_size=8, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
        self.text_encoder = T5EncoderModel(config).requires_grad_(False)

    def loss(self, x, y, index):
        output = self.model(x) if isinstance(self.model, nn.Linear) else self.model(x, 3, x, x[:, None])[0]
        return (output - x).square().mean()


@pytest.mark.parametrize(("size", "limit"), [(1, "5GB"), (2, "2kB")])
def test_the_default_is_the_model_that_trained(ranks, tmp_path, size, limit):
    def run():
        (trainer := make_trainer()).fit(Diffusion(), loader(batches(2)))
        trainer.save_checkpoint(tmp_path / "run")

    ranks(size, run)
    opened = diffusers.PriorTransformer.from_pretrained(
        export(tmp_path / "run", tmp_path / "out", max_shard_size=limit)
    )
    expected = plain_loop(Diffusion, batches(2), size=size)
    found = {f"model.{name}": value for name, value in opened.state_dict().items()}
    torch.testing.assert_close(found, {name: value for name, value in expected.items() if name.startswith("model.")})
    assert opened.config._class_name == "PriorTransformer"


def test_a_frozen_vae_or_text_encoder_is_not_taken_for_the_model(tmp_path):
    (trainer := make_trainer()).fit(Diffusion(lambda: nn.Linear(8, 8)), loader(batches(1)))
    trainer.save_checkpoint(tmp_path / "run")
    assert os.listdir(export(tmp_path / "run", tmp_path / "out")) == ["model.safetensors"]
    assert "model.weight" in load_file(tmp_path / "out" / "model.safetensors")


def test_diffusers_opens_an_adapter_with_its_scale(tmp_path):
    def adapted():
        model = denoiser()
        model.add_adapter(pytest.importorskip("peft").LoraConfig(r=2, lora_alpha=16, target_modules=["to_v"]))
        return model

    (trainer := make_trainer()).fit(module := Diffusion(adapted), loader(batches(3)))
    trainer.save_checkpoint(tmp_path / "run")
    opened = Diffusion()
    before = opened.loss(*batches(1)[0], 0)
    opened.model.load_lora_adapter(export(tmp_path / "run", tmp_path / "out"), prefix=None, use_safetensors=True)
    assert (
        opened.loss(*batches(1)[0], 0).item() == pytest.approx(module.loss(*batches(1)[0], 0).item()) != before.item()
    )
