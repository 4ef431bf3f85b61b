"""The layouts and settings on which every kernel is compared with the reference."""

import itertools

import torch
from torch import nn

from lightning_mixedprec.optim import MasterAdamW
from lightning_mixedprec.optim.batching import batches_of
from lightning_mixedprec.optim.kernels import reference
from lightning_mixedprec.optim.kernels.batch import Rule
from lightning_mixedprec.optim.masters import keeps_master, master_of, seed_master

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
BF16_MOMENTS = {"exp_avg_dtype": BF16, "exp_avg_sq_dtype": BF16}
WEIGHTS = {
    "fp32": (FP32, {}),
    "remainder": (BF16, {}),
    "bf16-master": (BF16, {"store_param_remainders": False}),
    "fp16-master": (FP16, {}),
    "stochastic": (BF16, {"master_weights": False}),
}
OPTIONS = {
    "defaults": {},
    "bf16-moments": BF16_MOMENTS,
    "l2-maximize": {"adam_w_mode": False, "maximize": True, "weight_decay": 0.1, "exp_avg_dtype": BF16},
    "fp32-grads-uncorrected": {"bias_correction": False, "exp_avg_sq_dtype": BF16, "grad_dtype": FP32},
}
CASES = list(itertools.product(WEIGHTS, OPTIONS))


def bits(tensor):
    return tensor.detach().view({2: torch.int16, 4: torch.int32}[tensor.itemsize])


def snapshot(optimizer):
    """Every weight and state tensor, by name."""
    found = {}
    for index, parameter in enumerate(p for group in optimizer.param_groups for p in group["params"]):
        for name, value in {"weight": parameter, **optimizer.state.get(parameter, {})}.items():
            found[index, name] = value.detach().clone()
    return found


def assert_same_bits(ours, theirs):
    assert ours.keys() == theirs.keys()
    for key in ours:
        assert ours[key].dtype == theirs[key].dtype, key
        assert torch.equal(bits(ours[key]), bits(theirs[key])), key


def run_kernel(kernel, optimizer, factor=1.0, grad_scale=None, found_inf=None):
    (group,) = optimizer.param_groups
    with torch.no_grad():
        for batch in batches_of(optimizer, group, 0):
            kernel(batch, Rule.of(group, factor, grad_scale, found_inf))
            batch.finish()


def awkward_optimizer(weights, options, device="cpu", largest=5000):
    """An optimizer in mid-run, on odd sizes and addresses, with stale masters and non-finite gradients."""
    dtype, settings = WEIGHTS[weights]
    settings = {"lr": 1e-2, **settings, **OPTIONS[options]}
    grad_dtype = settings.pop("grad_dtype", dtype)
    generator = torch.Generator().manual_seed(0)

    def random(shape, dtype, shift=0):
        flat = torch.randn(torch.Size(shape).numel() + shift, generator=generator).to(device, dtype)
        return flat[shift:].view(shape)

    shapes = [(), (0, 3), (1,), (33,), (0,), (64,), (2, 3, 4, 5), (largest,), (2100,)]
    parameters = [nn.Parameter(random(shape, dtype, shift=index % 2)) for index, shape in enumerate(shapes)]
    parameters[6].data = parameters[6].data.contiguous(memory_format=torch.channels_last)
    optimizer = MasterAdamW(parameters, **settings)
    for index, parameter in enumerate(parameters):
        if keeps_master(optimizer, parameter):
            # Down to fp16's subnormals.
            seed_master(optimizer, parameter, random(parameter.shape, FP32) * 10.0 ** -(index % 7))
        optimizer.state[parameter].update(
            step=torch.tensor(float(index), device=device),
            exp_avg=random(parameter.shape, optimizer.defaults["exp_avg_dtype"]),
            # In fp32, because a CPU would round the 0.1 to bf16 before it adds, and a GPU would not.
            exp_avg_sq=(random(parameter.shape, FP32).abs() + 0.1).to(optimizer.defaults["exp_avg_sq_dtype"]),
        )
        parameter.grad_dtype = grad_dtype
        parameter.grad = random(parameter.shape, grad_dtype, shift=index % 3 // 2)
    edited = parameters[-1]
    edited.data[100:140], edited.data[140:180], edited.data[180:220] = 0.0, -0.0, 3.0
    edited.grad[7], edited.grad[300] = float("inf"), float("nan")
    bits(edited.grad)[-1] = torch.iinfo(bits(edited.grad).dtype).max
    return optimizer


def assert_agrees_with_reference(kernel, weights, options, device="cpu", largest=5000):
    ours, oracle = (awkward_optimizer(weights, options, where, largest) for where in (device, "cpu"))
    assert_same_bits({key: value.cpu() for key, value in snapshot(ours).items()}, snapshot(oracle))
    run_kernel(kernel, ours, 0.75, torch.tensor(2.0, device=device), torch.tensor(0.0, device=device))
    run_kernel(reference.update, oracle, 0.375)
    for mine, theirs in zip(ours.param_groups[0]["params"], oracle.param_groups[0]["params"], strict=True):
        state, expected = ours.state[mine], oracle.state[theirs]
        assert state["step"].item() == expected["step"].item()
        pairs = [(state[name], expected[name]) for name in ("exp_avg", "exp_avg_sq")] + [(mine, theirs)]
        if "master_param" in expected:
            pairs.append((master_of(mine, state), master_of(theirs, expected)))
        for found, wanted in pairs:
            found, wanted = found.detach().cpu(), wanted.detach()
            close = torch.isclose(found.float(), wanted.float(), rtol=1e-6, atol=2e-7, equal_nan=True)
            if found.dtype != FP32:
                # A last-bit difference in fp32 now and then tips a 16-bit rounding; other noise would tip a third.
                assert (~close).sum() <= 1 + found.numel() // 1000
                close |= (bits(found) - bits(wanted)).abs() == 1
            assert close.all(), (weights, options, found[~close], wanted[~close])


def assert_moments_are_unbiased(kernel, device="cpu", size=1 << 20):
    """Against fp64, where a last bit of fp32 cannot show, and an error of 1% of a bf16 step does."""
    generator = torch.Generator().manual_seed(0)
    for spread in (1.0, 0.0):  # equal values would all round the same way without noise
        grad, first, second = (1.3 + spread * torch.rand(3, size, generator=generator)).bfloat16()
        weight = nn.Parameter(torch.zeros(size, dtype=BF16, device=device))
        optimizer, weight.grad = MasterAdamW([weight], **BF16_MOMENTS), grad.to(device) * 2
        state = optimizer.state[weight]
        state.update(exp_avg=first.to(device, copy=True), exp_avg_sq=second.to(device, copy=True))
        run_kernel(kernel, optimizer)
        grad = grad.double() * 2
        exact = {"exp_avg": 0.9 * first.double() + 0.1 * grad, "exp_avg_sq": 0.999 * second.double() + 0.001 * grad**2}
        for name, wanted in exact.items():
            errors = (state[name].cpu().double() - wanted) / 2.0 ** (wanted.log2().floor() - 7)  # in bf16 steps
            assert errors.abs().max() < 1.001, f"{name} is not one of the two nearest bf16 values"
            assert errors.mean().abs() < 0.01, f"{name} is biased by {errors.mean():.3f} of a bf16 step"


def assert_skips(kernel, device="cpu"):
    optimizer = awkward_optimizer("remainder", "defaults", device)
    run_kernel(kernel, optimizer)
    before = snapshot(optimizer)
    run_kernel(kernel, optimizer, found_inf=torch.tensor(1.0, device=device))
    assert_same_bits(snapshot(optimizer), before)
