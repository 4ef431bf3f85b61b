"""Exports, opened by the libraries that they are meant for."""

import json
import os

import fsspec
import lightning as L
import peft
import pytest
import safetensors.torch
import torch
import transformers
from safetensors.torch import load_file
from torch.utils.data import DataLoader

from lightning_mixedprec import MasterAdamW
from lightning_mixedprec.checkpoint import CheckpointError, export
from tests.checkpoint.crashes import at_change, fill_disk
from tests.checkpoint.runs import At, Net, differences, fit, flip, run, state_of, told, weights
from tests.checkpoint.test_conversion import exact
from tests.training import whole

FORMATS = ["sharded", "full"]
SMALL = {"vocab_size": 33, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
TOKENS = torch.arange(32).view(8, 4)


class Tuner(L.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model.train()

    def training_step(self, batch):
        return self.model(input_ids=batch, labels=batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def tune(model, path, **options):
    trainer = fit(Tuner(model), data=lambda: DataLoader(TOKENS, batch_size=2), save=path, **options)
    return {name: whole(value) for name, value in trainer.lightning_module.model.state_dict().items()}


def llama(**settings):
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, tie_word_embeddings=True, **settings))


@pytest.mark.parametrize("kind", FORMATS)
def test_both_formats_export_every_weight_exactly(ranks, tmp_path, kind):
    saved = ranks(2, run, strategy={"checkpoint_format": kind}, save=tmp_path / "a")[0]
    export(tmp_path / "a", tmp_path / "all")
    assert differences(load_file(tmp_path / "all/model.safetensors"), weights(saved)) == []
    export(tmp_path / "a", tmp_path / "part", " BF16 ", "blocks.1.")
    expected = {key[9:]: value.bfloat16() for key, value in weights(saved).items() if key.startswith("blocks.1.")}
    assert differences(load_file(tmp_path / "part/model.safetensors"), expected) == []


@pytest.mark.parametrize("kind", FORMATS)
def test_large_and_channels_last_tensors_export_exactly(tmp_path, kind):
    module = Net()
    module.register_buffer("large", torch.randn(1100, 1024))
    module.register_buffer("image", torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last))
    module.register_buffer("nothing", torch.zeros(0, 3))
    module.register_buffer("mask", torch.tensor([True, False]))
    saved = run(module, strategy={"checkpoint_format": kind}, save=tmp_path / "a")
    export(tmp_path / "a", tmp_path / "out")
    assert differences(load_file(tmp_path / "out/model.safetensors"), weights(saved)) == []


@pytest.mark.parametrize("kind", FORMATS)
def test_an_fp32_export_of_bf16_weights_has_the_masters_bits(tmp_path, kind):
    module = Net(optimizer=lambda m: MasterAdamW(m.parameters(), lr=0.01))
    saved = run(module, precision="bf16-true", strategy={"checkpoint_format": kind}, save=tmp_path / "a")
    export(tmp_path / "a", tmp_path / "out", torch.float32)
    exported = load_file(tmp_path / "out/model.safetensors")
    assert differences(exported, weights(exact(saved))) == []
    assert not torch.equal(exported["head.weight"], saved["head.weight"].float())


def test_a_transformers_model_opens_in_its_published_dtype_with_ties_and_protected_tensors(ranks, tmp_path):
    llama().bfloat16().save_pretrained(tmp_path / "published")

    def train():
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "published")
        return tune(model, tmp_path / "a", precision="bf16-mixed", strategy={"keep_fp32": ["model.model.norm"]})

    trained = ranks(2, train)[0]
    assert trained["lm_head.weight"].dtype == torch.float32
    out = export(tmp_path / "a", tmp_path / "out", max_shard_size="1 kB")
    model, report = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    assert differences(model.state_dict(), {name: value.bfloat16() for name, value in trained.items()}) == []
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(model.model.rotary_emb.inv_freq, llama().model.rotary_emb.inv_freq)
    assert model.config.architectures == ["LlamaForCausalLM"] and (tmp_path / "out/generation_config.json").exists()
    files = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())["weight_map"]
    assert "lm_head.weight" not in files and len(set(files.values())) > 2
    norm = load_file(tmp_path / "out" / files["model.norm.weight"])["model.norm.weight"]
    assert norm.dtype == torch.float32 and torch.equal(norm, trained["model.norm.weight"])


def test_t5_in_fp16_keeps_what_it_declares_in_fp32(tmp_path):
    sizes = {"vocab_size": 33, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))
    tune(model, tmp_path / "a")
    tensors = load_file(f"{export(tmp_path / 'a', tmp_path / 'out', 'fp16')}/model.safetensors")
    assert {name.split(".")[-2] for name, value in tensors.items() if value.dtype == torch.float32} == {"wo"}


def test_a_model_whose_files_differ_from_its_modules_exports_as_transformers_saves_it(tmp_path):
    model = transformers.MixtralForCausalLM(
        transformers.MixtralConfig(**SMALL, num_key_value_heads=2, num_local_experts=2)
    )
    tune(model, tmp_path / "a")
    model.save_pretrained(tmp_path / "theirs")
    ours = load_file(f"{export(tmp_path / 'a', tmp_path / 'out')}/model.safetensors")
    assert differences(ours, load_file(tmp_path / "theirs/model.safetensors")) == []
    assert set(ours) != set(model.state_dict())


@pytest.mark.parametrize("injected", [False, True])
def test_lora_exports_as_an_adapter_that_peft_loads(ranks, tmp_path, injected):
    def adapted():
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["input_layernorm"])
        model = peft.inject_adapter_in_model(config, llama()) if injected else peft.get_peft_model(llama(), config)
        model.model.get_decoder().norm.requires_grad_(True) if not injected else model.model.norm.requires_grad_(True)
        return model

    trained = ranks(2, lambda: tune(adapted(), tmp_path / "a", strategy={"save_trainable_only": True}))[0]
    expected = adapted()
    expected.load_state_dict(trained)
    out = export(tmp_path / "a", tmp_path / "out")
    assert sorted(os.listdir(out)) == ["adapter_config.json", "adapter_model.safetensors"]
    logits = peft.PeftModel.from_pretrained(llama(), out)(TOKENS).logits
    assert torch.equal(logits, expected.eval()(TOKENS).logits) and not torch.equal(logits, llama()(TOKENS).logits)


def test_a_model_with_weights_left_out_is_not_exported_as_whole(tmp_path):
    model = llama()
    model.model.layers[0].requires_grad_(False)
    tune(model, tmp_path / "a", strategy={"save_trainable_only": True})
    with pytest.raises(CheckpointError, match="leaves out 9 of the model's weights"):
        export(tmp_path / "a", tmp_path / "out")


def test_several_trained_models_need_a_prefix_and_a_wrong_one_gets_suggestions(tmp_path):
    module = Tuner(llama())
    module.teacher = llama().requires_grad_(False)
    fit(module, data=lambda: DataLoader(TOKENS, batch_size=8), save=tmp_path / "a")
    student = transformers.AutoModelForCausalLM.from_pretrained(export(tmp_path / "a", tmp_path / "student"))
    assert differences(student.state_dict(), module.model.state_dict()) == []
    module.teacher.requires_grad_(True)
    fit(module, data=lambda: DataLoader(TOKENS, batch_size=8), save=tmp_path / "both")
    with pytest.raises(CheckpointError, match="several models: model, teacher"):
        export(tmp_path / "both", tmp_path / "out")
    with pytest.raises(CheckpointError, match="Nearest names: teacher"):
        export(tmp_path / "a", tmp_path / "out", prefix="teachr")
    teacher = transformers.AutoModelForCausalLM.from_pretrained(
        export(tmp_path / "a", tmp_path / "out", None, "teacher")
    )
    assert differences(teacher.state_dict(), llama().state_dict()) == []


def test_an_overflow_a_flipped_bit_or_a_full_disk_leaves_nothing_behind(tmp_path):
    enlarge = At("on_train_epoch_end", lambda _, module: module.unused.bias.data.fill_(70000.0))
    state = state_of(fit(callbacks=[enlarge], save=tmp_path / "a"))
    with pytest.raises(CheckpointError, match="unused.bias holds 70000.*fp16"):
        export(tmp_path / "a", tmp_path / "out", "float16", max_shard_size=100)
    with pytest.raises(OSError, match="No space"), at_change(3, fill_disk):
        export(tmp_path / "a", tmp_path / "out", max_shard_size=100)
    (file,) = (tmp_path / "a").glob("*.distcp")
    flip(file, file.read_bytes().index(state["unused.weight"].numpy().tobytes()))
    with pytest.raises(CheckpointError, match=file.name):
        export(tmp_path / "a", tmp_path / "out", max_shard_size=100)
    assert os.listdir(tmp_path) == ["a"]


def test_the_current_folder_is_not_replaced_under_the_user(tmp_path, monkeypatch):
    fit(save=tmp_path / "a")
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    with pytest.raises(FileExistsError, match="the current one"):
        export(tmp_path / "a", ".")


def test_plain_tensors_that_the_checkpoint_leaves_out_are_named(tmp_path):
    module = Net()
    module.head.requires_grad_(False)
    fit(module, strategy={"save_trainable_only": True}, save=tmp_path / "a")
    assert "head.weight" in told(export, tmp_path / "a", tmp_path / "out")[1]


def test_only_an_earlier_export_is_replaced_and_only_when_asked(tmp_path):
    fit(save=tmp_path / "a")
    export(tmp_path / "a", tmp_path / "out", max_shard_size=100)
    with pytest.raises(FileExistsError, match="already holds an export"):
        export(tmp_path / "a", tmp_path / "out")
    export(tmp_path / "a", tmp_path / "out", overwrite=True)
    assert os.listdir(tmp_path / "out") == ["model.safetensors"]
    with pytest.raises(FileExistsError, match="other files"):
        export(tmp_path / "a", tmp_path / "a", overwrite=True)


@pytest.mark.parametrize("kind", FORMATS)
def test_both_ends_may_be_urls(tmp_path, kind):
    root = f"memory://{tmp_path.name}"
    saved = run(strategy={"checkpoint_format": kind}, save=f"{root}/a")
    export(f"{root}/a", f"{root}/out")
    exported = safetensors.torch.load(fsspec.filesystem("memory").cat_file(f"{root}/out/model.safetensors"))
    assert differences(exported, weights(saved)) == []
