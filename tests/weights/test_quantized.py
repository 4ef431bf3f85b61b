"""LoRA on a quantized base. The oracle is the same model, whole, in a plain loop."""

import os

import lightning as L
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM

from lightning_mixedprec import export, from_pretrained, make_plan
from lightning_mixedprec.checkpoint.errors import CheckpointError
from lightning_mixedprec.core.dtensors import local
from lightning_mixedprec.errors import SetupError
from lightning_mixedprec.weights.lazy_tensor import is_deferred
from tests.device import DEVICE
from tests.ranks import rank
from tests.training import assert_close, loader, make_trainer, whole

TOKENS = torch.randint(32, (4, 4, 8), generator=torch.Generator().manual_seed(0))
DATA = [(tokens,) for tokens in TOKENS]
SIZES = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 96}
slow = pytest.mark.skipif("EXHAUSTIVE" not in os.environ, reason="bitsandbytes is slow to start; set EXHAUSTIVE=1")


def linear_layers(model):
    return [layer for layer in model.model.modules() if isinstance(layer, nn.Linear)]


def by_hand_in_nf4(folder):
    from torchao.quantization import to_nf4

    model = AutoModelForCausalLM.from_pretrained(folder, use_kernels=False).to(DEVICE)
    for layer in linear_layers(model):
        blocks = layer.weight.numel() // 64
        layer.weight = nn.Parameter(to_nf4(layer.weight, 64, min(blocks & -blocks, 256)), requires_grad=False)
    return model


def in_int8(folder):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = AutoModelForCausalLM.from_pretrained(folder, use_kernels=False)
    quantize_(model.model, Int8WeightOnlyConfig())
    return model


def with_bitsandbytes(folder, **options):
    from transformers import BitsAndBytesConfig

    config = BitsAndBytesConfig(**options)
    return AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map={"": DEVICE}, use_kernels=False
    )


BASES = {
    "nf4 as it is read": lambda folder: from_pretrained(folder, quantization="nf4"),
    "nf4": by_hand_in_nf4,
    "int8": in_int8,
    "bitsandbytes 4": lambda folder: with_bitsandbytes(folder, load_in_4bit=True, bnb_4bit_use_double_quant=True),
    "bitsandbytes 8": lambda folder: with_bitsandbytes(folder, load_in_8bit=True, llm_int8_threshold=0.0),
}


class Lora(L.LightningModule):
    def __init__(self, base, folder):
        super().__init__()
        model = BASES[base](folder)
        config = LoraConfig(r=2, target_modules=["q_proj", "down_proj"])
        self.model = get_peft_model(model, config).train()
        generator = torch.Generator().manual_seed(0)
        for parameter in adapters(self, copy=False).values():
            parameter.data.copy_(0.1 * torch.randn(parameter.shape, generator=generator))

    def training_step(self, batch):
        return self.model(batch[0], labels=batch[0]).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5, momentum=0.9)


def adapters(module, copy=True):
    return {name: whole(p) if copy else p for name, p in module.named_parameters() if p.requires_grad}


def plain_loop(base, folder):
    module = Lora("nf4" if base == "nf4 as it is read" else base, folder).to(DEVICE)
    optimizer = module.configure_optimizers()
    for tokens in TOKENS.to(DEVICE):
        optimizer.zero_grad()
        for share in (tokens[::2], tokens[1::2]):
            (module.training_step([share]) / 2).backward()
        optimizer.step()
    return module


@pytest.fixture(scope="module")
def folder(published):
    return published("llama", **SIZES)


@pytest.mark.parametrize("base", [pytest.param(base, marks=[slow] if "bits" in base else []) for base in BASES])
def test_it_trains_saves_resumes_on_any_number_of_ranks_and_exports(ranks, folder, published, tmp_path, base):
    def run(path, resume=None, source=folder, **strategy):
        trainer = make_trainer(strategy=strategy, max_epochs=2, limit_train_batches=2, max_steps=4 if resume else 2)
        trainer.fit(module := Lora(base, source), loader(DATA[2:] if resume else DATA), ckpt_path=resume)
        trainer.save_checkpoint(path)
        held = sum(local(p).nbytes for p in module.parameters())
        trained = adapters(module)
        trainer.strategy.unshard_model()
        with torch.no_grad():
            return trained, held, module.model.to(DEVICE)(TOKENS[0].to(DEVICE)).logits.cpu()

    oracle = plain_loop(base, folder)
    # Rounding moves an activation to another of 8 bits' steps now and then.
    tolerance = 2e-2 if base == "bitsandbytes 8" else 1e-4
    other = published("llama", **SIZES, initializer_range=0.05)  # whose weights and scales a resume must replace
    ranks(2, run, tmp_path / "two")
    ranks(1, run, tmp_path / "one", checkpoint_format="full")
    results = ranks(2, run, tmp_path / "end", tmp_path / "one", other)
    assert_close([trained for trained, _, _ in results], adapters(oracle), tolerance)
    assert_close([ranks(1, run, tmp_path / "alone", tmp_path / "two", other)[0][0]], adapters(oracle), tolerance)
    whole_bytes = make_plan(oracle).weight_bytes
    assert all(held < 0.55 * whole_bytes for _, held, _ in results)

    export(tmp_path / "end", tmp_path / "adapter", progress=False)
    if "bits" not in base:
        with pytest.raises(CheckpointError, match="Export the adapter alone"):
            export(tmp_path / "end", tmp_path / "all", prefix="", progress=False)
    reloaded = PeftModel.from_pretrained(BASES[base](folder), tmp_path / "adapter").to(DEVICE).train()
    with torch.no_grad():
        torch.testing.assert_close(reloaded(TOKENS[0].to(DEVICE)).logits.cpu(), results[0][2], rtol=0, atol=1e-4)


def test_a_checkpoint_of_adapters_alone_checks_the_quantized_base(ranks, folder, published, tmp_path):
    def run(source, resume=None, precision="bf16-mixed"):
        strategy = {"save_trainable_only": True, "activation_checkpointing": True}
        trainer = make_trainer(precision, strategy, max_epochs=2 if resume else 1, limit_train_batches=1)
        trainer.fit(Lora("nf4 as it is read", source), loader(DATA), ckpt_path=resume)
        trainer.save_checkpoint(tmp_path / ("next" if resume else "first"))
        return trainer.global_step

    ranks(2, run, folder)
    assert ranks(1, run, folder, tmp_path / "first") == [2]
    other = published("llama", **SIZES, initializer_range=0.05)
    assert "same base weights" in ranks.errors(1, run, other, tmp_path / "first")[0]


def test_the_plan_counts_what_the_ranks_hold_without_reading_a_weight(ranks, published):
    folder = published("llama", torch.bfloat16, vocab_size=32, hidden_size=128, intermediate_size=256)

    def run():
        module = Lora("nf4 as it is read", folder)
        foreseen = make_plan(module, "bf16-mixed", ranks=2)
        assert is_deferred(module.model.get_base_model().model.layers[0].mlp.up_proj.weight)
        make_trainer("bf16-mixed", max_steps=1).fit(module, loader(DATA))
        held = sum(local(tensor).nbytes for tensor in (*module.parameters(), *module.buffers()))
        return foreseen, held if rank() == 0 else None

    plan, held = ranks(2, run)[0]
    assert plan.budget().weights == held
    quantized = [row.quantized for row in plan.rows if row.quantized]
    count = sum(weight.count for weight in quantized)
    assert 0.5 < sum(weight.data_bytes for weight in quantized) / count < 0.6
    assert f"{count:,} NF4Tensor" in plan.summary()


def test_a_quantization_that_cannot_be_honoured_is_refused(folder, published):
    with pytest.raises(SetupError, match="Use one of: nf4"):
        from_pretrained(folder, quantization="int4")
    with pytest.raises(SetupError, match="not both"):
        from_pretrained(folder, quantization="nf4", quantization_config={"load_in_4bit": True})
    with pytest.raises(SetupError, match="nothing to quantize"):
        from_pretrained(published("gpt2"), quantization="nf4")


@slow
@pytest.mark.parametrize("bits", [4, 8])
def test_layers_made_by_hand_are_quantized_from_rank_0s_weights(ranks, bits):
    class Module(L.LightningModule):
        def __init__(self):
            from bitsandbytes.nn import Linear4bit, Linear8bitLt

            super().__init__()
            torch.manual_seed(rank())
            frozen = Linear4bit(64, 8) if bits == 4 else Linear8bitLt(64, 8, has_fp16_weights=False)
            self.layers = nn.Sequential(nn.Linear(8, 64), frozen)

        def training_step(self, batch):
            return self.layers(batch[0].float() / 32).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.5)

    def run(strategy=None):
        make_trainer(strategy=strategy).fit(module := Module(), loader(DATA))
        return adapters(module)

    assert_close(ranks(2, run), run("auto"), 1e-3)
