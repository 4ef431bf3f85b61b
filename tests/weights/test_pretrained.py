"""`from_pretrained` against transformers' own."""

import copy
import io
import shutil

import lightning as L
import pytest
import torch
import transformers as hf
from peft import PeftModel
from torch import nn

from lightning_mixedprec import FreezeParameters, MasterAdamW, from_pretrained
from lightning_mixedprec.errors import SetupError
from lightning_mixedprec.optim.masters import master_of
from lightning_mixedprec.weights.file_tensors import InSafetensors
from lightning_mixedprec.weights.lazy_tensor import is_deferred
from tests.ranks import rank
from tests.training import assert_close, fit, loader, make_trainer, plain_loop, weights, whole
from tests.weights.zoo import VOCAB, ZOO, FineTune, batches_for, build, error_of, with_lora


def start(make_model, optimizer=MasterAdamW, **options):
    """A module and its Trainer after set-up, before any step."""
    module, trainer = FineTune(make_model, optimizer), make_trainer(**options, limit_train_batches=0)
    trainer.fit(module, loader(batches_for("llama", 1)))
    return module, trainer


def tensors(model):
    return {**{name: whole(buffer) for name, buffer in model.named_buffers()}, **weights(model)}


def filled(make_model, **options):
    return tensors(start(make_model, **options)[0].model)


def assert_identical(results, expected):
    for result in results:
        torch.testing.assert_close(result, expected, rtol=0, atol=0)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("name", ZOO)
def test_fp32_weights_arrive_bit_for_bit_even_by_way_of_a_narrower_dtype(ranks, published, name, size):
    folder = published(name)
    results = ranks(size, filled, lambda: from_pretrained(folder, dtype="bf16"), precision="bf16-mixed")
    assert_identical(results, tensors(ZOO[name][0].from_pretrained(folder)))


@pytest.mark.parametrize("name", ["mixtral", "vit"])
def test_the_zoo_has_files_whose_keys_are_not_the_parameter_names(published, name):
    sources = from_pretrained(published(name), output_loading_info=True)[1]
    with open(f"{published(name)}/model.safetensors.index.json") as index:
        text = index.read()
    assert not sources["missing_keys"] and any(key not in text for key in build(name).state_dict())


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_the_ranks_together_read_each_weight_once(ranks, published, name):
    folder = published(name)

    def elements_read():
        counts, read = [], InSafetensors.read

        def counting(self, rows=None):
            counts.append((value := read(self, rows)).numel())
            return value

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(InSafetensors, "read", counting)
            start(lambda: with_lora(from_pretrained(folder)))
        return sum(counts)

    counts = ranks(2, elements_read)
    assert sum(counts) == build(name).num_parameters() and max(counts) < 0.7 * sum(counts)


def test_a_rank_may_have_no_rows_of_a_merged_weight(ranks, published):
    folder = published("mixtral", num_local_experts=1, num_experts_per_tok=1)
    expected = tensors(hf.MixtralForCausalLM.from_pretrained(folder))
    assert_identical(ranks(2, filled, lambda: from_pretrained(folder)), expected)


def test_a_head_of_another_size_is_new_and_the_rest_is_loaded(ranks, published):
    folder = published("vit")
    result, other = ranks(2, filled, lambda: from_pretrained(folder, num_labels=7, ignore_mismatched_sizes=True))
    assert_identical([other], result)
    assert result["classifier.weight"].shape == (7, 16)
    assert_identical([{key: result[f"vit.{key}"] for key in tensors(build("vit").vit)}], tensors(build("vit").vit))


def test_replicas_hold_the_same_shards(ranks, published):
    folder = published("mixtral")
    results = ranks(2, filled, lambda: from_pretrained(folder), strategy={"replicate_size": 2})
    assert_identical(results, tensors(hf.MixtralForCausalLM.from_pretrained(folder)))


@pytest.mark.parametrize("size", [1, 2])
def test_masters_of_bf16_weights_start_from_the_files_fp32_values(ranks, published, size):
    folder = published("llama")

    def masters():
        module, trainer = start(lambda: from_pretrained(folder, dtype="bf16"), precision="bf16-true")
        assert {p.dtype for p in module.parameters()} == {torch.bfloat16}
        state = trainer.optimizers[0].state
        return {name: whole(master_of(p, state[p])) for name, p in module.model.named_parameters()}

    assert_identical(ranks(size, masters), build("llama").state_dict())


def test_frozen_weights_keep_the_dtype_that_they_were_asked_for_in(ranks, published):
    folder, freeze = published("llama"), FreezeParameters(freeze_modules="model.model")
    results = ranks(2, filled, lambda: from_pretrained(folder, dtype="bf16"), precision="16-mixed", callbacks=[freeze])
    name = "model.embed_tokens.weight"
    assert_identical([result[name] for result in results], build("llama").state_dict()[name].bfloat16())


def resized(model):
    model.resize_token_embeddings(VOCAB + 5)
    return model


def new_head(model):
    model.lm_head = nn.Linear(16, 3)
    return model


@torch.no_grad()
def edited(model):
    model.lm_head.weight[3] = 1.0
    model.model.norm.weight.data.mul_(2)
    model.state_dict()["model.embed_tokens.weight"].add_(1)
    return model


def borrowed(model):
    model.extra = nn.Linear(16, VOCAB, bias=False)
    model.extra.weight.data = model.lm_head.weight.detach()
    model.again = nn.Parameter(model.model.norm.weight.detach())
    return model


CHANGES = {
    "resized": resized,
    "new_head": new_head,
    "edited": edited,
    "borrowed": borrowed,
    "nested_and_copied": lambda model: nn.ModuleDict({"policy": model.model, "reference": copy.deepcopy(model)}),
    "lora": lambda model: with_lora(model, modules_to_save=["lm_head"]),
    "dora": lambda model: with_lora(model, use_dora=True),
    "pissa": lambda model: with_lora(model, init_lora_weights="pissa"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changes_made_before_sharding_give_what_they_give_on_a_loaded_model(ranks, published, change):
    folder = published("llama")

    def make(load=from_pretrained):
        torch.manual_seed(3 + rank())
        return CHANGES[change](load(folder))

    assert_identical(ranks(2, filled, make), tensors(make(hf.LlamaForCausalLM.from_pretrained)))


@pytest.mark.parametrize("size", [1, 2])
def test_a_resized_tied_embedding_stays_tied_and_keeps_its_fp32_rows(ranks, published, size):
    folder = published("gpt2")
    for result in ranks(size, filled, lambda: resized(from_pretrained(folder, dtype="bf16")), precision="bf16-mixed"):
        assert torch.equal(result["lm_head.weight"], result["transformer.wte.weight"])
        assert len(result["lm_head.weight"]) == VOCAB + 5
        assert torch.equal(result["lm_head.weight"][:VOCAB], build("gpt2").lm_head.weight)


@pytest.mark.parametrize("name", ZOO)
def test_wrapping_casting_and_copying_read_nothing(published, name):
    model = with_lora(from_pretrained(published(name)).to(torch.bfloat16), name)
    model.state_dict()
    loaded = [n for n, p in copy.deepcopy(model).named_parameters() if p.ndim > 1 and not is_deferred(p)]
    assert loaded and all("lora_" in name for name in loaded)


def test_a_saved_adapter_loads_onto_it(ranks, published, tmp_path):
    folder = published("llama")
    with_lora(build("llama"), init_lora_weights=False, modules_to_save=["lm_head"]).save_pretrained(tmp_path)

    def make(load=from_pretrained):
        return PeftModel.from_pretrained(load(folder), tmp_path, is_trainable=True)

    assert_identical(ranks(2, filled, make), tensors(make(hf.LlamaForCausalLM.from_pretrained)))


@pytest.mark.parametrize("odd_rank", [0, 1])
def test_one_rank_may_read_a_weight_early(ranks, published, odd_rank):
    folder = published("llama")

    def make():
        model = from_pretrained(folder)
        if rank() == odd_rank:
            repr(model.lm_head.weight)
        return model

    assert_identical(ranks(2, filled, make), tensors(build("llama")))


def test_rank_zero_alone_may_have_the_files(ranks, published):
    folder = published("llama")

    def make():
        with torch.device("meta"):
            return build("llama") if rank() else from_pretrained(folder)

    assert_identical(ranks(2, filled, make), tensors(build("llama")))


def test_a_head_that_the_files_lack_is_one_head_on_all_ranks(ranks, published):
    folder = published("bert")

    def make():
        torch.manual_seed(rank())
        return from_pretrained(folder, "AutoModelForSequenceClassification", num_labels=5)

    expected = tensors(make())
    assert expected["classifier.weight"].shape == (5, 16) and expected["classifier.weight"].std() > 0.01
    assert_identical(ranks(2, filled, make), expected)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, torch.bfloat16),
        ({"dtype": "FP32"}, torch.float32),
        ({"dtype": torch.float16, "torch_dtype": torch.float32}, torch.float16),
        ({"dtype": "auto", "torch_dtype": torch.float32}, torch.bfloat16),
        ({"dtype": None, "torch_dtype": "float32"}, torch.float32),
    ],
)
def test_dtype_wins_over_its_deprecated_spelling(published, recwarn, arguments, expected):
    model = from_pretrained(published("llama", torch.bfloat16), **arguments)
    assert {p.dtype for p in model.parameters()} == {expected}
    assert model._mixedprec_published_dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("given", "expected"),
    [(None, "LlamaForCausalLM"), (hf.AutoModel, "LlamaModel"), ("transformers.LlamaModel", "LlamaModel")],
)
def test_the_class_and_config_overrides_are_honoured(published, given, expected):
    model = from_pretrained(published("llama"), given, num_hidden_layers=1, attn_implementation="eager")
    assert type(model).__name__ == expected
    assert len(model.base_model.layers) == 1 and model.config._attn_implementation == "eager"
    assert torch.equal(model.get_input_embeddings().weight, build("llama").get_input_embeddings().weight)


def test_a_revision_is_honoured(published, tmp_path):
    repository = tmp_path / "models--someone--tiny"
    (repository / "refs").mkdir(parents=True)
    for branch, commit, name in (("main", "a" * 40, "gpt2"), ("older", "b" * 40, "llama")):
        shutil.copytree(published(name), repository / "snapshots" / commit)
        (repository / "refs" / branch).write_text(commit)
    model = from_pretrained("someone/tiny", revision="older", cache_dir=tmp_path, local_files_only=True)
    assert_identical([weights(model)], build("llama").state_dict())


def test_pickled_weights_load(ranks, tmp_path):
    model = build("gpt2")
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert_identical(ranks(2, filled, lambda: from_pretrained(tmp_path, hf.AutoModelForCausalLM)), tensors(model))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"device_map": "auto"}, "strategy places the weights"),
        ({"dtype": "int8"}, "not a floating-point dtype"),
        ({"model_class": "AutoModelForCausalLm"}, "AutoModelForCausalLM"),
        ({"model_class": "AutoTokenizer"}, "not a model class"),
    ],
)
def test_bad_arguments_are_refused(published, arguments, message):
    with pytest.raises(SetupError, match=message):
        from_pretrained(published("llama"), **arguments)


def test_a_file_that_goes_missing_on_one_rank_stops_all(ranks, published, tmp_path):
    folder = published("llama")

    def make():
        model = from_pretrained(own := shutil.copytree(folder, tmp_path / str(rank())))
        if rank() == 1:
            shutil.rmtree(own)
        return model

    assert all("changed or removed after from_pretrained" in error for error in ranks(2, error_of, filled, make))


@pytest.mark.parametrize("name", ["gpt2", "mixtral"])
def test_with_no_trainer_it_trains_and_saves_as_a_loaded_model_does(published, tmp_path, name):
    folder, data = published(name), batches_for(name, 2)
    expected = plain_loop(lambda: FineTune(lambda: build(name)), data)
    assert_close([plain_loop(lambda: FineTune(lambda: from_pretrained(folder)), data)], expected, 0)

    torch.save(from_pretrained(folder).state_dict(), file := io.BytesIO())
    assert_identical([torch.load(io.BytesIO(file.getvalue()))], build(name).state_dict())
    from_pretrained(folder).save_pretrained(tmp_path)
    assert_identical([ZOO[name][0].from_pretrained(tmp_path).state_dict()], build(name).state_dict())


def test_it_trains_under_ddp(ranks, published):
    folder, data = published("llama"), batches_for("llama", 2)

    def train():
        strategy = L.pytorch.strategies.DDPStrategy()
        return fit(lambda: FineTune(lambda: from_pretrained(folder)), data, strategy=strategy)

    assert_close(ranks(2, train), plain_loop(lambda: FineTune(lambda: build("llama")), data))


def test_an_adapters_folder_gives_the_class_of_its_base(ranks, published, tmp_path):
    with_lora(hf.LlamaForCausalLM.from_pretrained(published("llama")), init_lora_weights=False).save_pretrained(
        tmp_path
    )
    expected = tensors(hf.AutoModelForCausalLM.from_pretrained(tmp_path))
    assert_identical(ranks(2, filled, lambda: from_pretrained(tmp_path).requires_grad_()), expected)
