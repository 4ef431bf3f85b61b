"""What published, frozen and adapted weights are stored in, and that they train."""

import logging

import pytest
import torch
from peft import LoraConfig, PrefixTuningConfig, PromptTuningConfig, get_peft_model, inject_adapter_in_model

from lightning_mixedprec import FreezeParameters, MasterAdamW, MasterWeightGuard, from_pretrained, make_plan
from lightning_mixedprec.errors import SetupError
from tests.training import adamw, assert_same_training, fit, loader, make_trainer, plain_loop, weights
from tests.weights.zoo import FineTune, batches_for, build, error_of, with_lora

NORM = "model.model.layers.0.input_layernorm.weight"
DATA = batches_for("llama", 3)


@pytest.mark.parametrize("size", [1, 2])
def test_a_model_published_in_bf16_is_raised_so_that_its_norms_move(ranks, published, size):
    folder = published("llama", torch.bfloat16)

    def task(make=lambda: from_pretrained(folder)):
        return FineTune(make, lambda parameters: adamw(parameters, lr=1e-5))

    assert (plain_loop(task, DATA)[NORM] == 1).all()
    expected = plain_loop(lambda: task(lambda: build("llama").bfloat16().float()), DATA)
    for result in ranks(size, fit, task, DATA, precision="bf16-mixed"):
        assert {tensor.dtype for tensor in result.values()} == {torch.float32}
        assert (result[NORM] - expected[NORM]).norm() < 0.2 * (expected[NORM] - 1).norm()


def test_raising_is_reported_in_one_line(published, caplog):
    with caplog.at_level(logging.INFO, "lightning"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(logging.getLogger("lightning.pytorch"), "propagate", True)
        patch.setattr(logging.getLogger("lightning"), "propagate", True)
        fit(lambda: FineTune(lambda: from_pretrained(published("llama", torch.bfloat16))), DATA, precision="bf16-mixed")
    assert len({line for line in caplog.messages if "from bf16 to fp32" in line}) == 1


def with_saved_head(model):
    return with_lora(model, modules_to_save=["lm_head"], init_lora_weights=False)


def injected_with_a_thawed_norm(model):
    torch.manual_seed(1)
    inject_adapter_in_model(LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False), model)
    model.model.layers[0].input_layernorm.requires_grad_(True)
    return model


def dtypes_after_training(make, optimizer=adamw, **options):
    module, trainer = FineTune(make, optimizer), make_trainer(**options)
    trainer.fit(module, loader(DATA))
    state = trainer.optimizers[0].state
    trainable = {name: p.dtype for name, p in module.named_parameters() if p.requires_grad}
    frozen = {p.dtype for p in module.parameters() if not p.requires_grad}
    moments = {state[p][key].dtype for p in state for key in ("exp_avg", "exp_avg_sq")}
    return trainable, frozen, moments, weights(module)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("adapt", [with_saved_head, injected_with_a_thawed_norm])
def test_all_that_trains_beside_a_16_bit_base_is_fp32(ranks, published, size, adapt):
    folder = published("llama", torch.bfloat16)

    def optimizer(parameters):
        return adamw(parameters, eps=1e-2)

    def oracle():
        (module := FineTune(lambda: adapt(build("llama").bfloat16()).float(), optimizer)).configure_model()
        return module

    options = {"precision": "bf16-mixed", "callbacks": [MasterWeightGuard()]}
    results = ranks(size, dtypes_after_training, lambda: adapt(from_pretrained(folder)), optimizer, **options)
    trainable, frozen, moments, _ = results[0]
    assert set(trainable.values()) == moments == {torch.float32} and frozen == {torch.bfloat16}
    assert any("lora_" not in name for name in trainable)
    assert_same_training([result[3] for result in results], plain_loop(oracle, DATA), weights(oracle()))


@pytest.mark.parametrize("size", [1, 2])
def test_under_bf16_true_adapters_stay_fp32_and_saved_modules_are_ordinary(ranks, published, size):
    folder = published("llama", torch.bfloat16)
    options = {"precision": "bf16-true", "callbacks": [MasterWeightGuard()]}
    results = ranks(
        size, dtypes_after_training, lambda: with_saved_head(from_pretrained(folder)), MasterAdamW, **options
    )
    trainable, frozen, moments, _ = results[0]
    assert trainable == {name: torch.float32 if "lora_" in name else torch.bfloat16 for name in trainable}
    assert len(trainable) == 9 and frozen == {torch.bfloat16} and moments == {torch.float32}


@pytest.mark.parametrize("size", [1, 2])
def test_bf16_adapters_are_honoured_and_the_guard_reports_them(ranks, size):
    def run(*callbacks):
        options = {
            "precision": "bf16-mixed",
            "strategy": {"lora_dtype": "bfloat16", "master_weights": False},
            "callbacks": list(callbacks),
        }
        return dtypes_after_training(lambda: with_lora(build("llama")), **options)

    def guarded():
        with pytest.raises(SetupError, match=r"(?s)bf16 parameters.*lora_A.*lora_dtype"):
            run(MasterWeightGuard())
        return run(MasterWeightGuard(allow="*lora_*"))

    for trainable, _, moments, _ in ranks(size, guarded):
        assert set(trainable.values()) == moments == {torch.bfloat16}


@pytest.mark.parametrize(
    ("size", "strategy", "expected"),
    [(2, {}, torch.bfloat16), (2, {"lower_frozen": False}, torch.float32), (1, {}, torch.float32)],
)
def test_frozen_weights_are_lowered_only_when_sharded_and_wanted(ranks, size, strategy, expected):
    freeze = FreezeParameters(freeze_modules="*", unfreeze_parameters=NORM)
    options = {"precision": "bf16-mixed", "strategy": strategy, "callbacks": [freeze]}
    trainable, frozen, _, result = ranks(size, dtypes_after_training, lambda: build("llama"), **options)[0]
    assert trainable == {NORM: torch.float32} and frozen == {expected}
    assert torch.equal(result["model.lm_head.weight"], build("llama").lm_head.weight)


def test_a_frozen_value_beyond_fp16_stops_every_rank(ranks, tmp_path):
    model = build("llama")
    model.lm_head.weight.data[-1, 0] = 1e6  # in the last rank's shard
    model.save_pretrained(tmp_path)
    make = lambda: with_lora(from_pretrained(tmp_path))  # noqa: E731
    for error in ranks(2, error_of, dtypes_after_training, make, precision="16-mixed"):
        assert "lm_head.weight holds values beyond fp16" in error and "keep_fp32" in error


class Preference(FineTune):
    def loss(self, x, y, index):
        chosen, rejected = self.model(x, labels=y).loss, self.model(x.flip(1), labels=y.flip(1)).loss
        with torch.no_grad(), self.model.disable_adapter():
            reference = self.model(x, labels=y).loss
        return -torch.nn.functional.logsigmoid(rejected - chosen + reference / 10)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("whose", ["ours", "transformers"])
def test_two_forward_passes_and_one_backward_with_activation_checkpointing(ranks, size, whose):
    def make(checkpointing=False):
        model = build("llama")
        if checkpointing:
            model.gradient_checkpointing_enable()
        return with_saved_head(model)

    strategy = {"activation_checkpointing": whose == "ours"}
    results = ranks(size, fit, lambda: Preference(lambda: make(whose == "transformers")), DATA, strategy=strategy)
    for result in results:
        torch.testing.assert_close(result, plain_loop(lambda: Preference(make), DATA, size=size), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("method", [PromptTuningConfig, PrefixTuningConfig])
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_learned_prompts_are_adapters_on_a_lowered_base(ranks, method, precision):
    def make():
        return get_peft_model(build("llama"), method(task_type="CAUSAL_LM", num_virtual_tokens=2))

    trainable, frozen, moments, _ = ranks(2, dtypes_after_training, make, precision=precision)[0]
    assert set(trainable.values()) == moments == {torch.float32} and frozen == {torch.bfloat16}


def test_a_frozen_copy_of_a_peft_model_lowers_only_its_base():
    model = with_saved_head(build("llama"))
    trained = {name for name, p in model.named_parameters() if p.requires_grad}
    plan = make_plan(model.requires_grad_(False), "bf16-mixed", ranks=2)
    assert {name for name, _ in model.named_parameters() if plan[name].storage == torch.float32} == trained
