"""The diffusion example on a tiny Sana pipeline, against the same module under Lightning's own strategy."""

import sys

import pytest
import torch
import transformers
from PIL import Image

from tests.ranks import placement, world
from tests.training import weights

diffusers = pytest.importorskip("diffusers")


def publish(folder):
    torch.manual_seed(0)
    heads = {"num_attention_heads": 2, "attention_head_dim": 4, "num_cross_attention_heads": 2}
    heads |= {"cross_attention_head_dim": 4, "cross_attention_dim": 8, "caption_channels": 8}
    diffusers.SanaTransformer2DModel(4, 4, **heads, num_layers=2, sample_size=4).save_pretrained(folder / "transformer")
    blocks = {"block_types": "ResBlock", "block_out_channels": (8, 8), "layers_per_block": (1, 1)}
    blocks = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in blocks.items()}
    diffusers.AutoencoderDC(latent_channels=4, **blocks).save_pretrained(folder / "vae")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4, "vocab_size": 384}
    config = transformers.Gemma2Config(**sizes, num_attention_heads=2, num_key_value_heads=2)
    transformers.Gemma2Model(config).save_pretrained(folder / "text_encoder")
    transformers.ByT5Tokenizer().save_pretrained(folder / "tokenizer")
    for colour in ("red", "green"):
        Image.new("RGB", (12, 9), colour).save(folder / f"{colour}.png")
        (folder / f"{colour}.txt").write_text(f"a {colour} wall")


def run(folder, stock):
    """The transformer after `fit`, which leaves the average in it."""
    from examples import diffusion

    trainers, make, configure = [], diffusion.L.Trainer, diffusion.TextToImage.configure_optimizers

    def trainer(**options):
        options |= {**placement(), **({"strategy": "ddp" if world() > 1 else "auto"} if stock else {})}
        trainers.append(make(**options))
        return trainers[0]

    def steadier(module):
        """Adam's usual epsilon would blow up the rounding in gradients near zero."""
        return torch.optim.AdamW(configure(module).param_groups[0]["params"], module.learning_rate, eps=1e-4)

    flags = [f"--model={folder}", f"--out={folder}/out", "--size=8", "--steps=3", "--learning-rate=0.1"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["example", str(folder), *flags, "--precision=32-true"])
        patch.setattr(diffusion.L, "Trainer", trainer)
        patch.setattr(diffusion.TextToImage, "configure_optimizers", steadier)
        if stock:
            patch.setattr(diffusion, "export", lambda *args, **kwargs: None)
            patch.setattr(make, "save_checkpoint", lambda *args: None)
        torch.manual_seed(1)
        diffusion.main()
    return weights(trainers[0].lightning_module.transformer)


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.long)])
def test_diffusers_opens_the_average_that_lightning_alone_would_reach(ranks, tmp_path, size):
    publish(tmp_path)
    expected = ranks(size, run, tmp_path, stock=True)[0]
    ranks(size, run, tmp_path, stock=False)
    opened = diffusers.SanaTransformer2DModel.from_pretrained(tmp_path / "transformer")
    opened.load_lora_adapter(str(tmp_path / "out/adapter"), prefix=None, use_safetensors=True, adapter_name="default")
    assert all(value.any() for name, value in expected.items() if "lora_B" in name and "to_v" in name)
    torch.testing.assert_close(weights(opened), expected, rtol=1e-3, atol=1e-4)
