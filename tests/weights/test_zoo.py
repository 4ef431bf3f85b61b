"""Real architectures on two ranks, each against plain loops in one process."""

import pytest
import torch

from lightning_mixedprec import FreezeParameters, MasterWeightGuard, from_pretrained
from tests.ranks import rank
from tests.training import loader, make_trainer, plain_loop, weights
from tests.weights.zoo import ZOO, FineTune, batches_for, build, with_lora

DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
MODES = ("full", "partial", "lora")
SETTINGS = [("bf16-mixed", False), ("16-mixed", True), ("bf16-mixed", True), ("16-mixed", False)]
# Every pair of model, mode, precision and checkpointing occurs.
CASES = [(name, mode, *SETTINGS[(i + j) % 4]) for i, name in enumerate(ZOO) for j, mode in enumerate(MODES)]


def train(folder, name, mode, precision, checkpointing):
    def make():
        model = from_pretrained(folder).train()
        return with_lora(model, name, init_lora_weights=False, lora_alpha=1) if mode == "lora" else model

    module, callbacks = FineTune(make), [MasterWeightGuard()]
    if mode == "partial":
        callbacks.append(FreezeParameters(freeze_modules=f"model.{ZOO[name][3]}"))
    strategy = {"activation_checkpointing": checkpointing}
    trainer = make_trainer(precision, strategy, {"init_scale": 128}, callbacks=callbacks, gradient_clip_val=1.0)
    trainer.fit(module, loader(batches_for(name, 3)))
    trained = {name for name, p in module.named_parameters() if p in trainer.optimizers[0].state}
    return weights(module), trained, trainer.strategy.plan


def plain(name, mode, **config):
    model = build(name, **config)
    if mode == "partial":
        model.get_submodule(ZOO[name][3]).requires_grad_(False)
    module = FineTune(
        lambda: with_lora(model, name, init_lora_weights=False, lora_alpha=1) if mode == "lora" else model
    )
    module.configure_model()
    return module


@pytest.mark.parametrize(("name", "mode", "precision", "checkpointing"), CASES)
def test_training_matches_one_process(ranks, published, name, mode, precision, checkpointing):
    # bf16 noise can send a token to another expert, so there every token visits all. fp16 routes for real.
    config = {"num_experts_per_tok": 3} if (name, precision) == ("mixtral", "bf16-mixed") else {}
    (result, trained, plan), (other, *_) = ranks(
        2, train, published(name, **config), name, mode, precision, checkpointing
    )
    before, data, dtype = plain(name, mode, **config), batches_for(name, 3), DTYPES[precision]
    exact = plain_loop(lambda: plain(name, mode, **config), data, size=2, clip=1.0)
    rounded = plain_loop(lambda: plain(name, mode, **config), data, size=2, clip=1.0, autocast=dtype)

    torch.testing.assert_close(result, other, rtol=0, atol=0)
    assert len(plan.blocks) >= 2
    assert trained == {key for key, p in before.named_parameters() if p.requires_grad}
    start = {key: p.detach() for key, p in before.named_parameters()}
    for key, value in start.items():
        if key in trained:
            assert result[key].dtype == torch.float32, key
        else:
            torch.testing.assert_close(result[key], value, rtol=0, atol=0, msg=key)
    # Each tensor is off by a small share of how far it moved, beyond what 16 bits cost the plain loop.
    moved = {key: (exact[key] - start[key]).norm() for key in trained}
    floor = max(moved.values()) / 50  # some tensors have a true gradient of zero
    share = 0.1 if dtype == torch.bfloat16 else 0.02
    for key in trained:
        allowed = share * (moved[key] + floor) + 2 * (rounded[key] - exact[key]).norm()
        assert (result[key] - exact[key]).norm() <= allowed, key


class Generating(FineTune):
    def __init__(self, build):
        super().__init__(build)
        self.generated = []

    def predict_step(self, batch, index):
        # Each rank stops at a different length.
        length = 3 + 2 * getattr(self, "share", rank())
        return self.model.generate(input_ids=batch[0], do_sample=False, min_new_tokens=length, max_new_tokens=length)

    def validation_step(self, batch, index):
        self.generated.append(self.predict_step(batch, index))


@pytest.mark.parametrize(
    ("name", "lora", "size", "precision"),
    [
        ("llama", True, 2, "16-mixed"),
        ("gpt2", False, 2, "32-true"),
        ("t5", False, 2, "16-mixed"),
        ("mixtral", True, 2, "32-true"),
        ("llama", False, 1, "16-mixed"),
    ],
)
def test_generate_works_in_validation_and_prediction(ranks, published, name, lora, size, precision):
    folder, data = published(name), batches_for(name, 1)

    def make():
        model = from_pretrained(folder)
        return with_lora(model, name) if lora else model

    def run():
        module = Generating(make)
        trainer = make_trainer(precision, {"activation_checkpointing": True}, {"init_scale": 128})
        trainer.fit(module, loader(data), loader(data))
        return module.generated[0].cpu(), trainer.predict(module, loader(data))[0], weights(module)

    for share, (validated, predicted, trained) in enumerate(ranks(size, run)):
        oracle = Generating(lambda: with_lora(build(name), name) if lora else build(name))
        oracle.configure_model()
        oracle.share = share
        oracle.eval().load_state_dict(trained)
        expected = oracle.predict_step([data[0][0][share::size]], 0)
        assert torch.equal(validated, expected) and torch.equal(predicted, expected)
