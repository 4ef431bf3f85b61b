"""What commit d19cbdc stored still opens, and what is stored today freezes no private name."""

import copy
import io
import pickle

import pytest
import torch

import lightning_mixedprec as mp
from lightning_mixedprec.stored import restore
from tests.released.make_d19cbdc import CHECKPOINTS, PICKLES, STORED, Language, train
from tests.released.models import Zoo, features, fit, tokens, trace
from tests.released.test_stored import assert_same
from tests.training import Block, Task, batches, loader, make_trainer

pytestmark = pytest.mark.cpu_only


def load(name):
    return torch.load(STORED / f"{name}.pt", weights_only=False)


@pytest.mark.parametrize("run", PICKLES)
@pytest.mark.parametrize(("part", "inputs"), [("module", tokens), ("layer", features)])
def test_a_pickled_module_computes_the_same(run, part, inputs):
    assert_same(trace(load(f"{run}_{part}"), inputs()), load(f"{run}_expected")[part])


def test_a_pickled_fused_head_is_a_linear_layer():
    head = load("fused_head")
    torch.testing.assert_close(head(features()), features().bfloat16() @ head.weight.bfloat16().T)


def test_pickled_objects_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved, module = load("objects"), Zoo(optimizer=mp.MasterAdamW)
    assert all(value is getattr(mp, name) for name, value in saved["public"].items())
    assert saved["plan"]["1.weight"].storage == torch.float32 and "bf16" in saved["plan"].summary()
    module.unused = torch.nn.LayerNorm(2)  # for its keep_fp32
    saved["strategy"].preset = None  # it would compile
    callbacks = saved["callbacks"] + saved["tools"][:2]
    trainer = fit(module, strategy=saved["strategy"], plugins=[saved["plugin"]], callbacks=callbacks)
    assert trainer.callback_metrics["loss_scale"] == 128 and not module.head.weight.requires_grad


@pytest.mark.parametrize("run", CHECKPOINTS)
def test_a_checkpoint_resumes_to_the_same_weights(ranks, run):
    resumed = ranks(2, train, run, 2, resume=STORED / f"{run}.ckpt")[0]
    expected = load("an_epoch_later")[run]
    if run == "average":  # saved after its fit, when Lightning had put the average in the place of the weights
        torch.testing.assert_close(resumed, expected, rtol=0, atol=0.01)
    else:
        assert_same({name: value.to(expected[name].dtype) for name, value in resumed.items()}, expected)


def names_in(value):
    """Our classes and functions that unpickling it looks up."""
    found = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            named = super().find_class(module, name)
            if module.startswith("lightning_mixedprec"):
                found.add(named)
            return named

    Noting(io.BytesIO(pickle.dumps(value))).load()
    return found


def test_new_pickles_name_only_public_names_and_one_function():
    made = [
        {**load("objects"), "tools": [mp.PrecisionAudit(), mp.NonFiniteTracer(), mp.TokenWeightedLoss()]},
        mp.MixedPrecisionPlugin("bf16-mixed"),
    ]
    in_fp8 = Task(lambda: torch.nn.Sequential(torch.nn.Linear(8, 16), Block(16), Block(16), torch.nn.Linear(16, 1)))
    make_trainer("transformer-engine", plugin={"fp8_backend": "torchao"}).fit(in_fp8, loader(batches(1)))
    made.append(in_fp8.model)
    for precision, settings in PICKLES.values():
        fit(module := Zoo(optimizer=mp.MasterAdamW), precision=precision, strategy=mp.FSDP2Strategy(**settings))
        made.append(module)
        expected = module(tokens())
        for twin in (pickle.loads(pickle.dumps(module)), copy.deepcopy(module)):
            torch.testing.assert_close(twin(tokens()), expected, rtol=0, atol=0)
    fit(module := Language(), precision="bf16-mixed", strategy=mp.FSDP2Strategy(fused_loss=True))
    assert names_in([*made, module]) - {getattr(mp, name) for name in mp.__all__} == {restore}
