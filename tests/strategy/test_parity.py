"""Training through the strategy against loops that know nothing of it."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from lightning_mixedprec import GradientMonitor, MasterAdamW
from tests.device import DEVICE
from tests.training import (
    Logged,
    Task,
    adamw,
    assert_close,
    batches,
    fit,
    loader,
    make_trainer,
    plain_loop,
    sgd,
    weights,
)

pytestmark = pytest.mark.core

DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("optimizer", [sgd, lambda parameters: adamw(parameters, lr=1e-3)])
def test_fp32_matches_a_plain_loop_after_20_steps_with_accumulation_and_clipping(ranks, size, optimizer):
    def make():
        return Task(optimizer=optimizer)

    data = batches(40)
    results = ranks(size, fit, make, data, accumulate_grad_batches=2, gradient_clip_val=0.5)
    assert_close(results, plain_loop(make, data, accumulate=2, clip=0.5))


@pytest.mark.parametrize(
    "strategy",
    [
        {"reduce_every": "step"},
        {},
        {"activation_checkpointing": True},
        {"activation_checkpointing": "*.up"},
        {"cpu_offload": True},
        {"blocks": []},
        {"blocks": "Linear"},
        {"replicate_size": 2},
    ],
    ids=str,
)
@pytest.mark.parametrize("reshard", [True, False], ids=["resharding", "resident"])
def test_layout_options_do_not_change_the_result(ranks, strategy, reshard):
    data, strategy = batches(8), {**strategy, "reshard_after_forward": reshard}
    results = ranks(2, fit, Task, data, strategy=strategy, accumulate_grad_batches=3, gradient_clip_val=0.5)
    assert_close(results, plain_loop(Task, data, accumulate=3, clip=0.5))


@pytest.mark.parametrize("size", [1, 2])
def test_clipping_by_value(ranks, size):
    data = batches(6)
    results = ranks(size, fit, Task, data, gradient_clip_val=0.05, gradient_clip_algorithm="value")
    assert_close(results, plain_loop(Task, data, clip_value=0.05))


@pytest.mark.parametrize("size", [1, 2])
def test_fp64_matches_a_plain_loop_in_fp64(ranks, size):
    data = batches(6)
    results = ranks(size, fit, Task, data, precision="64-true", gradient_clip_val=0.5)
    expected = plain_loop(lambda: Task().double(), [(x.double(), y.double()) for x, y in data], clip=0.5)
    assert_close(results, expected, 1e-12)


def hand_written(data, dtype):
    module, mesh = Task(), init_device_mesh(DEVICE, (2,))
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    for part in (*module.model.layers, module.model):
        fully_shard(part, mesh=mesh, mp_policy=policy)
    optimizer, norms = sgd(module.parameters()), []
    scaler = torch.amp.GradScaler(DEVICE, init_scale=1024, enabled=dtype == torch.float16)
    for x, y in loader(data):
        optimizer.zero_grad()
        scaler.scale(F.mse_loss(module.model(x.to(DEVICE)).float(), y.to(DEVICE))).backward()
        scaler.unscale_(optimizer)
        norms.append(torch.nn.utils.clip_grad_norm_(module.parameters(), 0.5).full_tensor().item())
        scaler.step(optimizer)
        scaler.update()
    return weights(module), norms


def monitored(data, precision, **options):
    module, logged = Task(), Logged()
    trainer = make_trainer(precision, plugin={"init_scale": 1024}, callbacks=[GradientMonitor(), logged], **options)
    trainer.fit(module, loader(data))
    return weights(module), logged.column("grad_norm")


@pytest.mark.parametrize("precision", DTYPES)
def test_16_bits_match_a_hand_written_fully_shard_loop_to_well_within_its_rounding(ranks, precision):
    data, resident = batches(20), {"reshard_after_forward": False}
    exact = plain_loop(Task, data, clip=0.5)
    theirs, their_norms = ranks(2, hand_written, data, DTYPES[precision])[0]
    ours, our_norms = ranks(2, monitored, data, precision, gradient_clip_val=0.5)[0]

    def distance(first, second):
        return max((first[name] - second[name]).abs().max() for name in first)

    assert distance(ours, theirs) < distance(theirs, exact) / 2
    assert our_norms == pytest.approx(their_norms, rel=5e-3)
    assert_close([ranks(2, monitored, data, precision, gradient_clip_val=0.5, strategy=resident)[0][0]], ours)


@pytest.mark.parametrize("precision", DTYPES)
def test_one_device_matches_a_plain_autocast_loop(precision):
    data = batches(6)
    result, _ = monitored(data, precision)
    assert_close([result], plain_loop(Task, data, autocast=DTYPES[precision]), 1e-5 if "bf16" in precision else 1e-3)


@pytest.mark.parametrize("size", [1, 2, 4])
def test_the_logged_norm_covers_every_micro_batch_under_bf16_storage(ranks, size):
    def run():
        logged = Logged()
        trainer = make_trainer("bf16-true", callbacks=[GradientMonitor(), logged], accumulate_grad_batches=4)
        trainer.fit(Task(optimizer=MasterAdamW), loader(batches(4)))
        return logged.column("grad_norm")[-1:]

    plain_loop(Task, batches(4), accumulate=4, norms=(expected := []))
    assert ranks(size, run)[0] == pytest.approx(expected, rel=2e-2)


@pytest.mark.parametrize("size", [1, 2, 4])
def test_the_logged_norm_is_that_of_the_global_batch_on_any_number_of_ranks(ranks, size):
    data, expected = batches(3), []
    plain_loop(Task, data, clip=0.1, norms=expected)
    for _, norms in ranks(size, monitored, data, "32-true", gradient_clip_val=0.1):
        assert norms == pytest.approx(expected, rel=1e-5)
