import copy
import io
import pickle

import pytest
import torch
from torch import nn

from lightning_mixedprec.optim import MasterAdamW
from lightning_mixedprec.optim.masters import keeps_master, master_of, seed_master
from tests.optim.cases import BF16, BF16_MOMENTS, FP16, FP32, WEIGHTS, assert_same_bits, bits, snapshot

pytestmark = pytest.mark.cpu_only

EXACT = [name for name in WEIGHTS if name != "stochastic"]
either_path = pytest.mark.parametrize("fused", [None, False], ids=["kernel", "reference"])


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def build(values, weights="remainder", **settings):
    dtype, layout = WEIGHTS[weights]
    weight = nn.Parameter(values.to(dtype, copy=True))
    optimizer = MasterAdamW([weight], **layout, **settings)
    if keeps_master(optimizer, weight):
        seed_master(optimizer, weight, values)
    return weight, optimizer


def master(weight, optimizer):
    return master_of(weight, optimizer.state[weight])


def step_with(weight, optimizer, grad):
    weight.grad = grad.to(weight.dtype, copy=True)
    optimizer.step()


@either_path
@pytest.mark.parametrize("weights", EXACT)
def test_the_master_follows_torch_adamw_for_1000_steps(weights, fused):
    start = torch.randn(200)
    weight, optimizer = build(start, weights, fused=fused)
    oracles = [nn.Parameter(start.to(dtype, copy=True)) for dtype in (FP32, torch.float64)]
    oracle = torch.optim.AdamW(oracles)
    for grad in (torch.randn(1000, 200) * torch.logspace(-3, 1, 200)).to(weight.dtype):
        step_with(weight, optimizer, grad)
        oracles[0].grad, oracles[1].grad = grad.float(), grad.double()
        oracle.step()
    single, double = (oracle.detach() for oracle in oracles)
    assert (single - start).abs().mean() > 0.01
    torch.testing.assert_close(master(weight, optimizer), single, rtol=2e-6, atol=2e-7)
    assert (master(weight, optimizer) - double).norm() <= 1.1 * (single - double).norm()


@either_path
@pytest.mark.parametrize(
    ("ours", "kind", "theirs"),
    [
        ({"adam_w_mode": False}, torch.optim.Adam, {}),
        ({"maximize": True}, torch.optim.AdamW, {"maximize": True}),
        ({"adam_w_mode": False, "maximize": True}, torch.optim.Adam, {"maximize": True}),
        ({"betas": (0.0, 0.0), "eps": 0.1}, torch.optim.AdamW, {"betas": (0.0, 0.0), "eps": 0.1}),
    ],
)
def test_options_mean_what_they_mean_in_torch(ours, kind, theirs, fused):
    expected = nn.Parameter(torch.randn(100))
    weight, optimizer = build(expected.detach(), lr=0.01, weight_decay=0.3, fused=fused, **ours)
    oracle = kind([expected], lr=0.01, weight_decay=0.3, **theirs)
    for grad in torch.randn(20, 100).bfloat16():
        step_with(weight, optimizer, grad)
        step_with(expected, oracle, grad)
    torch.testing.assert_close(master(weight, optimizer), expected.detach(), rtol=1e-5, atol=1e-6)


def test_without_bias_correction_the_first_step_uses_the_raw_moments():
    weight, optimizer = build(torch.zeros(3), lr=1, bias_correction=False)
    step_with(weight, optimizer, torch.ones(3))
    torch.testing.assert_close(master(weight, optimizer), torch.full((3,), -0.1 / 0.001**0.5))


def test_tiny_updates_add_up_where_bf16_adamw_stands_still():
    start = torch.full((4096,), 1e-2).bfloat16()
    exact, stochastic, stock = (nn.Parameter(start.clone()) for _ in range(3))
    groups = [{"params": [exact]}, {"params": [stochastic], "master_weights": False}]
    optimizers = MasterAdamW(groups, lr=1e-7, weight_decay=0), torch.optim.AdamW([stock], 1e-7, weight_decay=0)
    exact.grad = stochastic.grad = stock.grad = -torch.ones_like(start)
    for _ in range(10_000):
        for optimizer in optimizers:
            optimizer.step()
    assert (master(exact, optimizers[0]) - start).tolist() == pytest.approx([1e-3] * 4096, rel=0.005)
    assert (stochastic.float() - start).mean().item() == pytest.approx(1e-3, rel=0.02)
    assert torch.equal(stock, start)


def test_bf16_moments_decay_at_beta2_0_999_where_nearest_rounding_cannot():
    weight, optimizer = build(torch.zeros(4096), **BF16_MOMENTS)
    step_with(weight, optimizer, torch.ones(4096))
    start = optimizer.state[weight]["exp_avg_sq"].clone()
    assert torch.equal(start * 0.999, start)
    for _ in range(1000):
        step_with(weight, optimizer, torch.zeros(4096))
    ratios = optimizer.state[weight]["exp_avg_sq"].float() / start
    assert ratios.mean().item() == pytest.approx(0.999**1000, rel=0.01)
    # Each element walks about 7% from the mean. Noise that repeated from step to step would leave some unmoved.
    assert ratios.std() < 0.1 * ratios.mean() and ratios.max() < 0.55


@pytest.mark.parametrize(
    ("weights", "settings", "expected"),
    [
        ("remainder", {}, 14),
        ("remainder", BF16_MOMENTS, 10),
        ("stochastic", BF16_MOMENTS, 8),
        ("fp32", {}, 16),
        ("bf16-master", {}, 16),
        ("fp16-master", {}, 16),
    ],
)
def test_bytes_a_parameter(weights, settings, expected):
    weight, optimizer = build(torch.randn(1000), weights, **settings)
    step_with(weight, optimizer, torch.randn(1000))
    tensors = [weight, weight.grad, *optimizer.state[weight].values()]
    step_count = 4
    assert sum(tensor.untyped_storage().nbytes() for tensor in tensors) == 1000 * expected + step_count


def test_groups_schedulers_mixed_dtypes_and_strange_layouts_follow_torch():
    def parameters(half):
        torch.manual_seed(0)
        values = [torch.randn(shape).bfloat16().to(half) for shape in ((4, 3, 2, 2), (6, 5), (8, 8), (), (0, 4), (3,))]
        values[0] = values[0].contiguous(memory_format=torch.channels_last)
        values[1], values[2] = values[1].T, values[2][::2, 1:5]
        return [nn.Parameter(value) for value in (*values, torch.randn(7))]

    runs = []
    for kind, half in ((MasterAdamW, BF16), (torch.optim.AdamW, FP32)):
        weights = parameters(half)
        optimizer = kind([{"params": weights[:2], "weight_decay": 0.5}, {"params": weights[2:-1], "eps": 0.1}])
        optimizer.add_param_group({"params": weights[-1]})
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.2, 0.05], total_steps=12)
        for step in range(10):
            for weight in weights:
                weight.grad = torch.randn(weight.shape).bfloat16().to(weight.dtype)
            weights[5].grad = weights[5].grad if step % 3 else None
            optimizer.step()
            scheduler.step()
        runs.append([master(weight, optimizer) for weight in weights])
    torch.testing.assert_close(*runs, rtol=1e-5, atol=1e-6)


def test_a_tensor_subclass_is_updated_through_its_own_operations():
    class Tagged(torch.Tensor):
        pass

    start, grad = torch.randn(2, 6, 5).bfloat16()
    weight, optimizer = build(start.float(), fused=False, **BF16_MOMENTS)
    tagged = nn.Parameter(start.clone().as_subclass(Tagged))
    step_with(weight, optimizer, grad)
    with pytest.warns(UserWarning, match="tensor subclass"):
        step_with(tagged, theirs := MasterAdamW([tagged], **BF16_MOMENTS), grad)
    assert_same_bits(snapshot(theirs), snapshot(optimizer))


def test_state_follows_a_weight_that_becomes_channels_last_in_mid_run():
    start, grads = torch.randn(4, 3, 2, 2), torch.randn(2, 4, 3, 2, 2)
    results = []
    for memory_format in (torch.contiguous_format, torch.channels_last):
        weight, optimizer = build(start)
        step_with(weight, optimizer, grads[0])
        weight.data = weight.data.contiguous(memory_format=memory_format)
        step_with(weight, optimizer, grads[1])
        results.append(snapshot(optimizer))
    assert_same_bits(*results)


@either_path
@pytest.mark.parametrize("weights", WEIGHTS)
def test_an_outside_edit_is_not_undone(weights, fused):
    weight, optimizer = build(torch.randn(1000), weights, fused=fused)
    step_with(weight, optimizer, torch.randn(1000))
    weight.data.clamp_(0, 0.5)
    weight.data[:100] = -0.0
    edited = weight.detach().clone()
    optimizer.param_groups[0]["lr"] = 0.0
    step_with(weight, optimizer, torch.randn(1000))
    assert torch.equal(weight, edited)
    assert master(weight, optimizer)[edited == 0].abs().max() < 1e-40


@either_path
@pytest.mark.parametrize("weights", WEIGHTS)
def test_a_nan_gradient_gives_a_nan_weight_and_spares_the_others(weights, fused):
    weight, optimizer = build(torch.randn(64), weights, fused=fused, **BF16_MOMENTS)
    weight.grad_dtype, weight.grad = FP32, None
    weight.grad = torch.randn(64)
    bits(weight.grad)[[3, 40]] = torch.tensor([0x7FFFFFFF, -1], dtype=torch.int32)
    for _ in range(2):
        optimizer.step()
        for tensor in (weight, optimizer.state[weight]["exp_avg"], optimizer.state[weight]["exp_avg_sq"]):
            assert tensor.isnan().nonzero().flatten().tolist() == [3, 40]


@pytest.mark.parametrize("moments", [{}, BF16_MOMENTS], ids=["fp32-moments", "bf16-moments"])
@pytest.mark.parametrize("weights", WEIGHTS)
def test_resume_is_bit_for_bit_and_keeps_every_dtype(weights, moments):
    grads = torch.randn(6, 100)
    weight, optimizer = build(torch.randn(100), weights, lr=0.01, **moments)
    for grad in grads[:3]:
        step_with(weight, optimizer, grad)
    file = io.BytesIO()
    torch.save((weight.detach(), optimizer.state_dict()), file)
    saved_weight, saved_state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed_weight, resumed = build(saved_weight.float(), weights, lr=5.0, **moments)
    resumed.load_state_dict(saved_state)
    assert_same_bits(snapshot(resumed), snapshot(optimizer))
    for grad in grads[3:]:
        step_with(weight, optimizer, grad)
        step_with(resumed_weight, resumed, grad)
    assert_same_bits(snapshot(resumed), snapshot(optimizer))
    assert saved_state["state"][0]["step"] == 3


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_continues_as_the_original(duplicate):
    original = build(torch.randn(50), **BF16_MOMENTS)
    step_with(*original, torch.randn(50))
    twin, grad = duplicate(original), torch.randn(50)
    step_with(*original, grad)
    step_with(*twin, grad)
    assert_same_bits(snapshot(twin[1]), snapshot(original[1]))


def test_load_hooks_see_the_state_going_in_and_coming_out():
    weight, optimizer = build(torch.randn(5))
    step_with(weight, optimizer, torch.randn(5))
    seen = []
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: seen.append(saved["state"][0]["master_param"].dtype))
    optimizer.register_load_state_dict_post_hook(lambda live: seen.append(live.state[weight]["master_param"].dtype))
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [torch.int16, torch.int16]


@either_path
def test_under_torchs_grad_scaler_it_unscales_fp16_gradients_and_skips(fused):
    expected = nn.Parameter(torch.randn(40))
    weight, optimizer = build(expected.detach(), "fp16-master", fused=fused)
    oracle, scaler = torch.optim.AdamW([expected]), torch.amp.GradScaler("cpu", init_scale=2.0**20)
    # Below fp16's smallest value, so unscaling in place would lose them all.
    small = torch.randn(40).half().float() * 2.0**-30 * 16
    for grad in (small, torch.ones(40), -small):
        optimizer.zero_grad()
        scaler.scale((weight.float() * grad).sum()).backward()
        if grad.max() < 1:
            step_with(expected, oracle, weight.grad.float() / scaler.get_scale())
        scaler.step(optimizer)
        scaler.update()
    assert (scaler.get_scale(), optimizer.state[weight]["step"]) == (2.0**19, 2)
    torch.testing.assert_close(master(weight, optimizer), expected.detach(), rtol=1e-6, atol=1e-7)


def test_a_closure_runs_with_gradients_and_its_loss_is_returned():
    weight, optimizer = build(torch.ones(3), lr=0.5, weight_decay=0)

    def closure():
        (loss := weight.sum()).backward()
        return loss

    assert optimizer.step(closure) == 3
    assert weight.tolist() == [0.5] * 3


def test_autograd_notices_a_step_between_forward_and_backward():
    weight, optimizer = build(torch.ones(3))
    loss = (weight * weight).sum()
    step_with(weight, optimizer, torch.ones(3))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_settings_may_be_strings_as_yaml_gives_them():
    typed = {"lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-6, "master_weights": False, "exp_avg_dtype": BF16}
    text = {"lr": "3e-4", "betas": ["0.9", 0.95], "eps": "1e-6", "master_weights": "false", "exp_avg_dtype": "BF16"}
    weights = [nn.Parameter(torch.ones(1))]
    expected = MasterAdamW(weights, **typed).state_dict()
    assert MasterAdamW(weights, **text, master_weight_dtype="torch.float32").state_dict() == expected
    assert MasterAdamW([{"params": weights, **text, "betas": "(0.9, 0.95)"}]).state_dict() == expected


@pytest.mark.parametrize(
    ("dtype", "settings", "message"),
    [
        (BF16, {"lr": -1}, "lr=-1 must not be negative"),
        (BF16, {"lr": "fast"}, "lr='fast' is not a finite number"),
        (BF16, {"betas": (0.9, 1.0)}, "betas=.*below 1"),
        (BF16, {"betas": 0.9}, "two numbers"),
        (BF16, {"exp_avg_sq_dtype": "fp16"}, "cannot keep moments in fp16"),
        (BF16, {"master_weight_dtype": FP16}, "masters are fp32"),
        (BF16, {"amsgrad": True}, "amsgrad=True"),
        (BF16, {"capturable": "true"}, "capturable=True"),
        (BF16, {"use_decoupled_grad": True}, "grad_dtype"),
        (FP16, {"master_weights": False}, "Use master_weights=True"),
        (torch.float64, {}, "cannot update a fp64 parameter"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(dtype, settings, message):
    weights = [nn.Parameter(torch.ones(1, dtype=dtype))]
    with pytest.raises(ValueError, match=message):
        MasterAdamW(weights, **settings)
    with pytest.raises(ValueError, match=message):
        MasterAdamW([{"params": weights, **settings}])


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_listed_twice_is_refused():
    with pytest.raises(ValueError, match="listed twice"):
        MasterAdamW([nn.Parameter(torch.ones(1))] * 2)


def test_a_bad_tensor_is_refused_before_any_weight_changes():
    first, second = (nn.Parameter(torch.ones(4, 2)) for _ in range(2))
    optimizer = MasterAdamW([{"params": [first]}, {"params": [second]}])
    first.grad, second.grad = torch.ones(4, 2), torch.ones(4, 2).to_sparse()
    with pytest.raises(ValueError, match="dense gradients"):
        optimizer.step()
    second.grad, optimizer.state[second]["exp_avg"] = torch.ones(4, 2), torch.zeros(3)
    with pytest.raises(ValueError, match=r"exp_avg of a parameter is fp32 \(3,\).*\(4, 2\)"):
        optimizer.step()
    assert (first == 1).all()
