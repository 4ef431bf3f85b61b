"""An export, loaded with nothing else at hand, gives the trained model's outputs."""

import os
import shutil

import peft
import pytest
import torch
import transformers
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_mixedprec.checkpoint import CheckpointError, export
from lightning_mixedprec.cli import main
from tests.checkpoint.runs import differences, fit
from tests.checkpoint.test_export import SMALL, TOKENS, Tuner, llama, tune
from tests.training import whole

SHORT = {"limit_train_batches": 2}
TRAINABLE = {"strategy": {"save_trainable_only": True}, **SHORT}


def logits(model, state=None):
    if state is not None:
        model.load_state_dict(state)
    return model.eval()(input_ids=TOKENS).logits


@pytest.mark.parametrize("kind", ["sharded", "full"])
def test_the_tokenizer_is_the_modules_or_the_given_one_or_the_published_one(tmp_path, kind):
    llama().save_pretrained(tmp_path / "base")
    transformers.ByT5Tokenizer(chat_template="published").save_pretrained(tmp_path / "base")
    module = Tuner(AutoModelForCausalLM.from_pretrained(tmp_path / "base"))
    module.model.generation_config.max_new_tokens = 7
    trainer = fit(module, data=lambda: DataLoader(TOKENS, 8), strategy={"checkpoint_format": kind}, save=tmp_path / "a")

    def exported(**options):
        return AutoTokenizer.from_pretrained(export(tmp_path / "a", tmp_path / "out", overwrite=True, **options))

    assert exported().chat_template == "published"
    module.tokenizer = transformers.ByT5Tokenizer(chat_template="held")
    trainer.save_checkpoint(tmp_path / "a")
    module.tokenizer.add_tokens(["<tool>"])
    trainer.save_checkpoint(tmp_path / "a")
    assert exported()("a<tool>") == module.tokenizer("a<tool>") and exported().chat_template == "held"
    assert exported(tokenizer=tmp_path / "base").chat_template == "published"
    assert exported(tokenizer=transformers.ByT5Tokenizer(chat_template="given")).chat_template == "given"
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").generation_config.max_new_tokens == 7
    with pytest.raises(FileNotFoundError, match="no tokenizer"):
        exported(tokenizer=tmp_path)


def test_a_processor_travels_with_its_parts(tmp_path):
    module = Tuner(llama())
    extractor, tokenizer = transformers.WhisperFeatureExtractor(feature_size=7), transformers.ByT5Tokenizer()
    module.processor = transformers.Speech2TextProcessor(extractor, tokenizer)
    fit(module, data=lambda: DataLoader(TOKENS, 8), save=tmp_path / "a")
    processor = transformers.AutoProcessor.from_pretrained(export(tmp_path / "a", tmp_path / "out"))
    assert processor.feature_extractor.feature_size == 7 and processor.tokenizer("abc") == tokenizer("abc")


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

from .scaling import FACTOR


class DoubledConfig(LlamaConfig):
    model_type = "doubled"


class Doubled(LlamaForCausalLM):
    config_class = DoubledConfig

    def forward(self, **inputs):
        output = super().forward(**inputs)
        output.logits = FACTOR * output.logits
        return output
"""


def test_a_model_with_its_own_code_loads_after_its_source_is_gone(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    base = tmp_path / "base"
    model = llama()
    model.config.auto_map = {"AutoConfig": "doubled.DoubledConfig", "AutoModelForCausalLM": "doubled.Doubled"}
    model.save_pretrained(base)
    (base / "config.json").write_text((base / "config.json").read_text().replace('"llama"', '"doubled"'))
    (base / "doubled.py").write_text(OWN_CODE)
    (base / "scaling.py").write_text("FACTOR = 2\n")
    model = AutoModelForCausalLM.from_pretrained(base, trust_remote_code=True)
    trained = tune(model, tmp_path / "a", **SHORT)
    shutil.rmtree(base)
    served = AutoModelForCausalLM.from_pretrained(export(tmp_path / "a", tmp_path / "out"), trust_remote_code=True)
    assert torch.equal(logits(served), 2 * logits(llama(), trained))


@pytest.mark.parametrize(
    "settings",
    [{"target_modules": ["q_proj"]}, {"target_modules": ["embed_tokens"]}, {"trainable_token_indices": [34]}],
)
def test_an_adapter_keeps_resized_embeddings(tmp_path, settings):
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL)).save_pretrained(tmp_path / "base")

    def resized():
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        model.resize_token_embeddings(37, mean_resizing=False)
        return model

    model = peft.get_peft_model(resized(), peft.LoraConfig(r=2, **settings))
    tune(model, tmp_path / "a", **TRAINABLE)
    served = peft.PeftModel.from_pretrained(resized(), export(tmp_path / "a", tmp_path / "out"))
    assert torch.equal(logits(served), logits(model))
    merged = AutoModelForCausalLM.from_pretrained(export(tmp_path / "a", tmp_path / "merged", merge=True))
    torch.testing.assert_close(logits(merged), logits(model))


def gpt2():
    torch.manual_seed(0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=33, n_embd=8, n_layer=1, n_head=2))


@pytest.mark.parametrize(
    ("base", "settings"),
    [
        (llama, {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["norm"], "use_rslora": True}),
        (gpt2, {"target_modules": ["c_fc"], "fan_in_fan_out": True, "use_dora": True}),
        (gpt2, {"target_modules": ["c_fc"], "fan_in_fan_out": True, "lora_bias": True}),
    ],
)
def test_a_merged_model_gives_the_adapted_ones_outputs(tmp_path, base, settings):
    model = peft.get_peft_model(base(), peft.LoraConfig(r=2, **settings))
    tune(model, tmp_path / "a", **SHORT)
    assert main(["export", str(tmp_path / "a"), str(tmp_path / "out"), "--merge", "--quiet"]) == 0
    served, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values()) and not torch.allclose(logits(served), logits(base()), atol=1e-3)
    torch.testing.assert_close(logits(served), logits(model))


def test_a_merge_rounds_once_and_checks_a_base_that_the_checkpoint_leaves_out(ranks, tmp_path):
    llama().bfloat16().save_pretrained(tmp_path / "base")

    def adapted(**options):
        base = AutoModelForCausalLM.from_pretrained(tmp_path / "base", **options)
        return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"]))

    trained = ranks(2, lambda: tune(adapted(), tmp_path / "a", precision="bf16-mixed", **TRAINABLE))[0]
    expected = adapted(dtype=torch.float32)
    expected.load_state_dict(trained)
    served = AutoModelForCausalLM.from_pretrained(export(tmp_path / "a", tmp_path / "out", merge=True))
    assert differences(served.state_dict(), expected.merge_and_unload().bfloat16().state_dict()) == []
    assert served.lm_head.weight is served.model.embed_tokens.weight

    llama(initializer_range=0.1).bfloat16().save_pretrained(tmp_path / "base")
    with pytest.raises(CheckpointError, match="not the weight that the adapter was trained on"):
        export(tmp_path / "a", tmp_path / "other", merge=True)
    assert not (tmp_path / "other").exists()


def test_what_cannot_be_merged_is_refused(tmp_path):
    tune(llama(), tmp_path / "a", **SHORT)
    with pytest.raises(CheckpointError, match="no adapter to merge"):
        export(tmp_path / "a", tmp_path / "out", merge=True)
    tune(peft.get_peft_model(llama(), peft.IA3Config()), tmp_path / "a", **SHORT)
    with pytest.raises(CheckpointError, match="ia3.*merge_and_unload"):
        export(tmp_path / "a", tmp_path / "out", merge=True)
    assert "adapter_config.json" in os.listdir(export(tmp_path / "a", tmp_path / "out"))


def test_save_pretrained_works_on_a_sharded_diffusers_model(alone, tmp_path):
    def story():
        from diffusers import PriorTransformer

        sizes = {"num_attention_heads": 1, "attention_head_dim": 4, "embedding_dim": 4, "num_embeddings": 1}
        inputs = {"timestep": 1, "proj_embedding": torch.ones(1, 4), "encoder_hidden_states": torch.ones(1, 1, 4)}

        class Prior(Tuner):
            def training_step(self, batch):
                given = {key: torch.as_tensor(value, device=self.device) for key, value in inputs.items()}
                return self.model(batch.float(), **given)[0].square().mean()

        module = Prior(PriorTransformer(num_layers=2, **sizes))
        fit(module, data=lambda: DataLoader(TOKENS), strategy={"shard_single_device": True}, **SHORT)
        module.model.save_pretrained(tmp_path)
        trained = {name: whole(value) for name, value in module.model.state_dict().items()}
        served = PriorTransformer.from_pretrained(tmp_path)
        return differences(served.state_dict(), trained), PriorTransformer.load_config(tmp_path)["_class_name"]

    assert alone.run(story) == [([], "PriorTransformer")]
