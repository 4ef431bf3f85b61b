"""FP8 through torchao. On a CPU that is its emulation, which rounds as the hardware does."""

import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_mixedprec import GradientMonitor, MasterWeightGuard, MixedPrecisionPlugin, full_precision
from lightning_mixedprec.planning.fp8 import with_fp8
from lightning_mixedprec.planning.matching import Matcher
from lightning_mixedprec.planning.rules import make_plan
from tests.parallelize.models import Dealt, TensorParallel, Wide
from tests.training import (
    Task,
    adamw,
    assert_close,
    assert_same_training,
    batches,
    loader,
    make_trainer,
    plain_loop,
    poisoned,
    weights,
)

float8 = pytest.importorskip("torchao.float8")
FP8 = "transformer-engine"
# A GPU would get Transformer Engine, where that is installed.
TORCHAO = {"fp8_backend": "torchao"}
WIDE = partial(Task, Wide)
LAYERS = tuple(f"model.layers.{index}.{name}" for index in range(2) for name in ("up", "down"))


def train(data, precision=FP8, plugin=None, *, save=None, load=None, make=WIDE, **options):
    module, callbacks = make(), [MasterWeightGuard(), GradientMonitor()]
    plugin = {**(TORCHAO if precision == FP8 else {}), **(plugin or {})}
    trainer = make_trainer(precision, plugin=plugin, callbacks=callbacks, gradient_clip_val=1.0, **options)
    trainer.fit(module, Dealt(data), ckpt_path=load)
    if save:
        trainer.save_checkpoint(save)
    return weights(module), trainer.strategy.plan, trainer.precision_plugin.counts


def held_out_loss(trained):
    module = Task(Wide)
    module.load_state_dict(trained)
    return module.loss(*batches(1, 512, seed=9)[0], 0).item()


def test_two_ranks_train_fp32_masters_as_far_as_bf16_does(ranks):
    data, make = batches(40, 32), partial(Task, Wide, partial(adamw, lr=3e-3))
    (in_fp8, plan, _), (in_bf16, *_) = (ranks(2, train, data, p, make=make)[0] for p in (FP8, "bf16-mixed"))
    assert plan.fp8 == LAYERS
    assert {tensor.dtype for tensor in in_fp8.values()} == {torch.float32}
    assert in_fp8.keys() == in_bf16.keys()
    assert not any(torch.equal(in_fp8[f"{path}.weight"], in_bf16[f"{path}.weight"]) for path in LAYERS)
    assert held_out_loss(in_fp8) < held_out_loss(weights(make())) / 20
    assert held_out_loss(in_fp8) == pytest.approx(held_out_loss(in_bf16), rel=0.25)


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
@pytest.mark.cpu_only  # the oracle is the emulation
def test_one_device_matches_a_plain_loop_over_torchaos_own_layers(recipe):
    def converted():
        module, config = Task(Wide), replace(float8.Float8LinearConfig.from_recipe_name(recipe), emulate=True)
        float8.convert_to_float8_training(module, config=config, module_filter_fn=lambda _, path: path in LAYERS)
        for path in LAYERS:
            layer = module.get_submodule(path)
            layer.forward = partial(in_bf16, layer, layer.forward)
        return module

    def in_bf16(layer, forward, x):
        vars(layer)["weight"] = layer._parameters["weight"].bfloat16()
        return forward(x.bfloat16())

    data = batches(4, 10)  # not a multiple of 16, so ours pads
    expected = plain_loop(converted, data, clip=1.0, autocast=torch.bfloat16)
    assert_close([train(data, plugin={"fp8_recipe": recipe})[0]], expected, 1e-6)
    with pytest.raises(AssertionError):
        assert_close([train(data, "bf16-mixed")[0]], expected, 1e-4)


def test_a_resume_is_exact_and_a_nan_batch_is_skipped_under_activation_checkpointing(ranks, tmp_path):
    data, path = poisoned(batches(3), 1), tmp_path / "one.ckpt"
    unbroken, _, counts = ranks(2, train, data, max_epochs=2)[0]
    options = {"strategy": {"activation_checkpointing": True}}
    ranks(2, train, data, save=path, **options)
    assert_close([result[0] for result in ranks(2, train, data, load=path, max_epochs=2, **options)], unbroken, 0)
    assert counts.skipped_steps == 2


def test_compiled_blocks_share_one_graph_and_round_as_eager_ones_do():
    data, graphs = batches(3, 10), []
    torch.compiler.reset()
    options = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}
    assert_close([train(data, strategy={"compile_blocks": options})[0]], train(data)[0], 1e-6)
    assert len(graphs) == 1


@pytest.mark.parametrize(("backend", "chosen"), [(None, True), ("torchao", False)])
def test_the_speed_preset_takes_torchao_where_the_back_end_is_left_open(backend, chosen):
    strategy = {"preset": "speed", "compile_blocks": {"backend": "eager"}}
    trained, plan, _ = train(batches(2), plugin={"fp8_backend": backend}, strategy=strategy)
    assert ("fp8_backend='torchao'" in plan.preset) == chosen
    assert_close([trained], train(batches(2))[0], 1e-6)


def test_tensor_parallel_layers_train(ranks):
    data = batches(6, 32)
    results = ranks(2, train, data, make=partial(TensorParallel, Wide), strategy={"tensor_parallel_size": 2})
    expected = plain_loop(partial(Task, Wide), data, clip=1.0)
    assert results[0][1].fp8 == LAYERS
    assert_same_training([result[0] for result in results], expected, weights(Task(Wide)), share=0.25)


def test_protected_and_excluded_layers_do_not_round_to_fp8():
    module, exact = Task(Wide), {}

    def compare(path, layer, inputs, output):
        exact[path] = torch.equal(output, F.linear(inputs[0].to(output.dtype), layer.weight, layer.bias))

    for path in (*LAYERS, "model.stem", "model.head"):
        hook = partial(compare, path)
        module.get_submodule(path).register_forward_hook(full_precision()(hook) if path == LAYERS[0] else hook)
    trainer = make_trainer(FP8, strategy={"keep_fp32": LAYERS[0]}, plugin={**TORCHAO, "fp8_exclude": "*.1.down"})
    trainer.fit(module, loader(batches(1)))
    assert tuple(path for path in exact if not exact[path]) == trainer.strategy.plan.fp8 == LAYERS[1:3]


def fp8_layers(model):
    return with_fp8(make_plan(model, FP8), model, Matcher("fp8_exclude")).fp8


def test_the_last_layer_and_odd_sizes_stay_out():
    sizes = [(16, 32), (32, 24), (24, 16), (16, 16), (16, 16)]
    assert fp8_layers(nn.Sequential(*(nn.Linear(*size) for size in sizes))) == ("0", "3")


@pytest.mark.parametrize(("width", "expected"), [(42, LAYERS), (43, ()), ("auto", ())])
def test_layers_too_narrow_to_gain_stay_in_bf16(width, expected):
    # The harmonic mean of 32 and 64 is 42.7.
    trained, plan, _ = train(batches(2), plugin={"fp8_min_width": width})
    assert plan.fp8 == expected
    assert_close([trained], train(batches(2), FP8 if expected else "bf16-mixed")[0], 0)


@pytest.mark.parametrize(("family", "per_layer"), [("Llama", 7), ("GPT2", 4)])
def test_a_language_models_head_stays_out_and_it_still_predicts_alike(family, per_layer):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = getattr(transformers, f"{family}Config")(vocab_size=64, **sizes)
    module = Task(partial(transformers.AutoModelForCausalLM.from_config, config)).eval()
    tokens = torch.randint(64, (3, 7))
    expected = module.model(tokens).logits
    trainer = make_trainer(FP8, plugin=TORCHAO)
    [output] = trainer.predict(module, torch.utils.data.DataLoader([(tokens,)], batch_size=None))
    assert len(trainer.strategy.plan.fp8) == 2 * per_layer and "model.lm_head" not in trainer.strategy.plan.fp8
    assert (output.logits - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fp8_backend": "msamp"}, "Use one of: auto, transformer-engine, torchao"),
        ({"fp8_backend": "TorchAO", "fp8_recipe": "delayed"}, "needs fp8_backend='transformer-engine'"),
        ({"fp8_min_width": "wide"}, "fp8_min_width='wide'"),
        ({"fp8_recipe": 8}, "must be a name"),
        ({"precision": "bf16-mixed", "fp8_backend": "torchao"}, 'need precision="transformer-engine"'),
    ],
)
def test_bad_settings_are_refused_at_once(arguments, message):
    with pytest.raises(ValueError, match=message):
        MixedPrecisionPlugin(**{"precision": FP8, **arguments})


def test_a_model_with_nothing_to_put_in_fp8_is_refused():
    with pytest.raises(ValueError, match="no layer for FP8 among 6 linear layers"):
        train(batches(1), make=Task)


def test_a_missing_back_end_is_named_with_the_way_out(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformer_engine.pytorch", None)
    with pytest.raises(ValueError, match=r'Transformer Engine cannot run FP8 here.*fp8_backend="torchao"'):
        train(batches(1), plugin={"fp8_backend": "transformer_engine"})
    monkeypatch.setitem(sys.modules, "lightning_mixedprec.compat.torchao", None)
    with pytest.raises(ValueError, match=r"lightning-mixedprec\[fp8\]"):
        train(batches(1))
