import copy
import importlib
from functools import partial

import pytest
import torch
from torch import nn

from lightning_mixedprec.optim import MasterAdamW, transformer_engine_adam
from lightning_mixedprec.optim.masters import keeps_master, load_state, master_of, seed_master
from lightning_mixedprec.optim.safety import find_rounding_risks, unscales_in_fp32
from tests.device import CUDA
from tests.optim.cases import BF16, BF16_MOMENTS, FP16, FP32
from tests.optim.engine_on_cpu import SPEC, fused_adam
from tests.optim.runs import SETTINGS, assert_close, fit, oracle
from tests.training import Task, assert_same_training, batches, loader, sharded_trainer
from tests.training import weights as weights_of

needs_the_class = pytest.mark.skipif(SPEC is None, reason="needs `pip install --no-deps transformer-engine`")
ENGINES = {
    "remainders": fused_adam,
    "full-masters": partial(fused_adam, store_param_remainders=False),
    "bf16-moments": partial(fused_adam, **BF16_MOMENTS),
}
GRADS = torch.randint(-100, 100, (6, 64), generator=torch.Generator().manual_seed(0)) / 64


@pytest.mark.skipif(torch.cuda.is_available(), reason="it may run here")
def test_asking_for_it_where_it_cannot_run_points_to_master_adamw():
    with pytest.raises(RuntimeError, match="Transformer Engine.*CUDA.*MasterAdamW"):
        transformer_engine_adam([nn.Parameter(torch.ones(1))], lr="3e-4", betas=["0.9", "0.95"], exp_avg_dtype="bf16")


@needs_the_class
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, []),
        ({"store_param_remainders": False}, []),
        ({"master_weights": False}, [("weight", "error")]),
        ({"master_weight_dtype": FP16}, [("weight", "error")]),
        (BF16_MOMENTS, [("moments", "warning")]),
        ({**BF16_MOMENTS, "betas": (0.9, 0.95)}, []),
    ],
)
def test_it_is_safe_only_with_a_real_master(settings, expected):
    weight = nn.Parameter(torch.ones(4, dtype=BF16))
    optimizer, weight.grad = fused_adam([weight], **settings), torch.ones_like(weight)
    for _ in range(2):
        assert [(found.what, found.severity) for found in find_rounding_risks(optimizer)] == expected
        optimizer.step()
    assert keeps_master(optimizer, weight) == (("weight", "error") not in expected)
    assert not unscales_in_fp32(optimizer)


def start(make, dtype=BF16, values=None):
    """A weight in `dtype` beside one that is always fp32."""
    values = values or list(torch.randn(2, 64, generator=torch.Generator().manual_seed(1)))
    weights = [nn.Parameter(v.detach().to(kind, copy=True)) for v, kind in zip(values, (dtype, FP32), strict=True)]
    optimizer = make(weights, **SETTINGS)
    if keeps_master(optimizer, weights[0]):
        seed_master(optimizer, weights[0], values[0])
    return weights, optimizer


def train(weights, optimizer, grads):
    for grad in grads:
        for weight in weights:
            weight.grad = grad.to(weight.dtype, copy=True)
        optimizer.step()
    return [master_of(weight, optimizer.state[weight]).clone() for weight in weights]


def resume(weights, optimizer, make, dtype=BF16):
    new = start(make, dtype, weights)
    load_state(new[1], copy.deepcopy(optimizer.state_dict()), dict(enumerate(weights)))
    return new


@needs_the_class
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("other", "dtype"), [(MasterAdamW, BF16), (torch.optim.AdamW, FP32)], ids=["ours", "torch"])
def test_its_state_converts_exactly_in_both_directions(engine, other, dtype):
    run = start(ENGINES[engine])
    masters = train(*run, GRADS[:3])
    converted = resume(*run, other, dtype)
    back = resume(*converted, ENGINES[engine])
    for each in (converted, back):
        torch.testing.assert_close(train(*each, []), masters, rtol=0, atol=0)
    expected = train(*run, GRADS[3:4])
    assert_close(train(*converted, GRADS[3:4]), expected)
    torch.testing.assert_close(train(*back, GRADS[3:4]), expected, rtol=0, atol=0)


@needs_the_class
def test_its_bf16_moments_load_as_bf16_although_it_saves_them_in_fp32():
    run = start(ENGINES["bf16-moments"])
    train(*run, GRADS)
    weights, ours = resume(*run, partial(MasterAdamW, **BF16_MOMENTS))
    torch.testing.assert_close(ours.state[weights[0]]["exp_avg"], run[1].state[run[0][0]]["exp_avg"], rtol=0, atol=0)


@needs_the_class
def test_its_remainders_do_not_become_the_weights_of_a_full_master_run():
    run = start(ENGINES["remainders"])
    masters = train(*run, GRADS)
    torch.testing.assert_close(train(*resume(*run, ENGINES["full-masters"]), []), masters, rtol=0, atol=0)


@needs_the_class
def test_unequal_step_counts_cannot_go_into_its_one_count():
    weights, optimizer = start(MasterAdamW)
    train(weights[:1], optimizer, GRADS[:1])
    train(weights, optimizer, GRADS[:1])
    with pytest.raises(ValueError, match=r"different numbers of steps, \[1, 2\]"):
        resume(weights, optimizer, fused_adam)


@needs_the_class
@pytest.mark.parametrize("checkpoint_format", ["full", "sharded"])
@pytest.mark.parametrize("engine", ENGINES)
def test_it_clips_skips_and_reshards_under_the_strategy(ranks, tmp_path, engine, checkpoint_format):
    unbroken, load = fit(ENGINES[engine], "bf16-true"), None
    assert_close(unbroken, oracle(BF16), atol=2e-4 if engine == "bf16-moments" else 3e-7)
    for size, steps in ((2, 3), (1, 4), (2, 6)):
        save = tmp_path / f"{steps}.ckpt"
        run = (ENGINES[engine], "bf16-true", steps, load, save)
        masters, load = ranks(size, fit, *run, checkpoint_format=checkpoint_format)[-1], save
    torch.testing.assert_close(masters, unbroken, rtol=0, atol=0)


@needs_the_class
def test_the_guard_refuses_it_without_a_master():
    with pytest.raises(Exception, match="FusedAdam.*no fp32 master"):
        fit(partial(fused_adam, master_weights=False), "bf16-true", master_weights=False)


@needs_the_class
def test_a_frozen_weight_does_not_bar_the_way_back():
    weights, optimizer = start(fused_adam)
    train(weights, optimizer, GRADS[:2])
    weights, optimizer = resume(weights, optimizer, MasterAdamW)
    weights[1].requires_grad_(False)
    train(weights[:1], optimizer, GRADS[2:])
    engine = fused_adam(weights, **SETTINGS)
    load_state(engine, optimizer.state_dict(), dict(enumerate(weights)))
    assert engine.param_groups[0]["step"] == len(GRADS)


@needs_the_class
@pytest.mark.parametrize("engine", ["remainders", "full-masters"])
def test_load_state_dict_alone_takes_its_real_masters_and_leaves_the_stale_ones(engine):
    weights, optimizer = start(ENGINES[engine])
    masters = train(weights, optimizer, GRADS)
    widened, ours = start(MasterAdamW, FP32, weights)
    ours.load_state_dict(optimizer.state_dict())
    torch.testing.assert_close(train(widened, ours, []), masters, rtol=0, atol=0)


def built_by_the_user(params, kernels_on="cpu", **settings):
    """On a GPU, over the real kernels."""
    if not CUDA:
        return fused_adam(params, kernels_on, **settings)
    kind = importlib.import_module("transformer_engine.pytorch.optimizers").FusedAdam
    return kind(params, master_weights=True, **settings)


class Pruned(Task):
    def on_train_batch_end(self, *unused):
        if self.global_step == 2:
            self.model.stem.weight.data.mul_(0)  # leaves zeros of both signs, and no mark of the edit


def _train_pruned(make, **settings):
    module = Pruned(optimizer=partial(make, **SETTINGS, **settings))
    sharded_trainer("bf16-true").fit(module, loader(batches(4)))
    return {"stem": weights_of(module)["model.stem.weight"].float()}


@needs_the_class
@pytest.mark.parametrize("remainders", [True, False])
def test_a_zeroed_weight_goes_on_from_zero(pool, remainders):
    results = pool.run(_train_pruned, built_by_the_user, store_param_remainders=remainders)
    assert_same_training(results, pool.run(_train_pruned, MasterAdamW)[0], {"stem": 0}, share=0.05)


def _train_offloaded():
    module = Task(optimizer=partial(built_by_the_user, kernels_on="meta"))
    with pytest.raises(ValueError, match="FusedAdam has kernels only for the GPU.*cpu_offload.*MasterAdamW"):
        sharded_trainer("bf16-true", {"cpu_offload": True}).fit(module, loader(batches(1)))


@needs_the_class
def test_offload_is_refused_before_a_gpu_kernel_gets_host_memory(alone):
    alone.run(_train_offloaded)
