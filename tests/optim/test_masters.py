import copy
import itertools

import pytest
import torch
from torch import nn

from lightning_mixedprec.optim import MasterAdamW
from lightning_mixedprec.optim.masters import keeps_master, load_state, master_of, seed_master
from tests.optim.cases import BF16, BF16_MOMENTS, FP16, FP32, assert_same_bits, snapshot

pytestmark = pytest.mark.cpu_only

PATTERNS = {
    "torch": (FP32, torch.optim.AdamW, {}),
    "torch-fused": (FP32, torch.optim.AdamW, {"fused": True}),
    "fp32": (FP32, MasterAdamW, {}),
    "remainder": (BF16, MasterAdamW, {}),
    "bf16-master": (BF16, MasterAdamW, {"store_param_remainders": False}),
    "fp16-master": (FP16, MasterAdamW, {}),
}
LOSSY = {
    "bf16-moments": (BF16, MasterAdamW, BF16_MOMENTS),
    "stochastic": (BF16, MasterAdamW, {"master_weights": False}),
    "risky": (BF16, torch.optim.AdamW, {}),
}
# Exact in every dtype.
GRADS = torch.randint(-100, 100, (6, 64), generator=torch.Generator().manual_seed(0)) / 64


def build(pattern, values, **overrides):
    dtype, kind, settings = (PATTERNS | LOSSY)[pattern]
    weight = nn.Parameter(values.detach().to(dtype, copy=True))
    return weight, kind([weight], **settings, **overrides)


def train(weight, optimizer, grads):
    for grad in grads:
        weight.grad = grad.to(weight.dtype, copy=True)
        optimizer.step()
    return master_of(weight, optimizer.state[weight]).clone()


def saved_run(pattern, **overrides):
    values = torch.randn(64, generator=torch.Generator().manual_seed(1))
    weight, optimizer = build(pattern, values, lr=0.01, betas=(0.8, 0.9), **overrides)
    train(weight, optimizer, GRADS[:3])
    return weight, optimizer


def resume(pattern, weight, optimizer):
    new_weight, new = build(pattern, weight)
    lines = load_state(new, copy.deepcopy(optimizer.state_dict()), {0: weight.detach().clone()})
    return new_weight, new, lines


@pytest.mark.parametrize(("source", "target"), list(itertools.product(PATTERNS, repeat=2)))
def test_any_exact_pattern_resumes_as_any_other(source, target):
    weight, optimizer = saved_run(source)
    new_weight, new, lines = resume(target, weight, optimizer)
    assert torch.equal(train(new_weight, new, []), train(weight, optimizer, []))
    for name in ("exp_avg", "exp_avg_sq", "step"):
        torch.testing.assert_close(new.state[new_weight][name], optimizer.state[weight][name], rtol=0, atol=0)
    assert len(lines) == (source != target and {weight.dtype, new_weight.dtype} != {FP32})
    torch.testing.assert_close(
        train(new_weight, new, GRADS[3:]), train(weight, optimizer, GRADS[3:]), rtol=1e-6, atol=1e-7
    )


@pytest.mark.parametrize("between", ["torch", "bf16-master", "fp16-master"])
@pytest.mark.parametrize("pattern", ["remainder", "bf16-moments"])
def test_a_round_trip_changes_no_bit(pattern, between):
    run = saved_run(pattern)
    back = resume(pattern, *resume(between, *run)[:2])
    assert_same_bits(snapshot(back[1]), snapshot(run[1]))


@pytest.mark.parametrize("target", LOSSY)
@pytest.mark.parametrize("source", ["torch", "remainder"])
def test_a_load_that_would_lose_bits_is_refused_and_changes_nothing(source, target):
    weight, optimizer = saved_run(source)
    _, new = saved_run(target)
    before = snapshot(new)
    with pytest.raises(ValueError, match="would lose bits"):
        load_state(new, optimizer.state_dict(), {0: weight})
    assert_same_bits(snapshot(new), before)


@pytest.mark.parametrize("target", ["torch", "remainder"])
def test_a_risky_run_resumes_safely(target):
    weight, optimizer = saved_run("risky")
    new_weight, new, lines = resume(target, weight, optimizer)
    assert lines == [
        f"Converted {name} from bf16 to fp32 exactly, for 1 parameter." for name in ("exp_avg", "exp_avg_sq")
    ]
    assert torch.equal(new.state[new_weight]["exp_avg_sq"], optimizer.state[weight]["exp_avg_sq"].float())
    assert not torch.equal(train(new_weight, new, GRADS[3:]), weight.float())


@pytest.mark.parametrize("target", ["remainder", "bf16-master", "fp16-master", "fp32"])
@pytest.mark.parametrize("source", ["remainder", "bf16-master", "fp16-master"])
def test_load_state_dict_alone_converts_masters_once_the_weights_are_in(source, target):
    weight, optimizer = saved_run(source)
    new_weight, new = build(target, weight)
    new.load_state_dict(optimizer.state_dict())
    assert torch.equal(train(new_weight, new, []), train(weight, optimizer, []))


@pytest.mark.parametrize("target", ["remainder", "bf16-master", "fp32"])
def test_load_state_dict_alone_keeps_an_edit_made_after_the_last_step(target):
    weight, optimizer = saved_run("bf16-master")
    weight.detach().clamp_(-0.5, 0.5)
    new_weight, new = build(target, weight)
    new.load_state_dict(optimizer.state_dict())
    assert torch.equal(train(new_weight, new, []), train(weight, optimizer, []))


def test_a_weight_widened_under_its_master_is_refused_and_a_new_optimizer_takes_over():
    weight, optimizer = saved_run("remainder")
    master = train(weight, optimizer, [])
    weight.data = weight.data.float()
    with pytest.raises(ValueError, match="Build a new optimizer"):
        train(weight, optimizer, GRADS[3:])
    MasterAdamW([weight]).load_state_dict(optimizer.state_dict())
    assert torch.equal(weight, master)


def test_a_moment_dtype_written_into_a_group_is_checked():
    weight, optimizer = build("remainder", GRADS[0])
    optimizer.param_groups[0]["exp_avg_dtype"] = FP16
    with pytest.raises(ValueError, match="cannot keep moments in fp16"):
        train(weight, optimizer, GRADS)


def test_a_weight_that_never_stepped_keeps_its_fp32_value_through_both_patterns():
    values = torch.randn(64)
    weight, optimizer, _ = resume("remainder", *build("torch", values))
    assert list(optimizer.state[weight]) == ["master_param"]
    weight, optimizer, _ = resume("torch", weight, optimizer)
    assert torch.equal(weight, values) and not optimizer.state


def test_an_edit_made_before_the_save_beats_the_saved_master():
    weight, optimizer = saved_run("bf16-master")
    weight.data.fill_(7)
    assert (resume("torch", weight, optimizer)[0] == 7).all()


def test_an_optimizer_of_unknown_make_gets_its_state_back_in_the_saved_dtypes():
    class Custom(torch.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {})

    weight = nn.Parameter(torch.randn(4).bfloat16())
    state = {"master_param": torch.randn(4), "codes": torch.arange(1000, 1003), "count": 3, "scale": torch.rand(())}
    optimizer = Custom([weight])
    assert load_state(optimizer, {"state": {0: state}, "param_groups": [{"params": [0]}]}, {0: weight}) == []
    torch.testing.assert_close(optimizer.state[weight], state, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [torch.optim.NAdam, torch.optim.Adafactor, torch.optim.LBFGS, torch.optim.ASGD])
def test_other_torch_optimizers_resume_exactly(kind):
    def step(weight, optimizer):
        def closure():
            optimizer.zero_grad()
            (loss := weight.pow(4).sum()).backward()
            return loss

        optimizer.step(closure)

    weight = nn.Parameter(torch.linspace(1, 2, 6).view(2, 3))
    step(weight, optimizer := kind([weight], lr=0.01))
    twin = copy.deepcopy(weight)
    load_state(resumed := kind([twin]), copy.deepcopy(optimizer.state_dict()), {0: weight})
    step(weight, optimizer), step(twin, resumed)
    assert torch.equal(weight, twin)


@pytest.mark.parametrize(
    ("module", "name"),
    [("optimi", "AdamW"), ("torchao.optim", "_AdamW"), ("torchao.optim", "AdamW8bit")],
)
def test_other_libraries_optimizers_resume_exactly(module, name, tmp_path):
    kind, grads = getattr(pytest.importorskip(module), name), GRADS.repeat(1, 64)
    weight = nn.Parameter(torch.linspace(1, 2, 4096).bfloat16())
    with torch.compiler.set_stance("force_eager"):
        train(weight, optimizer := kind([weight], lr=0.01), grads[:3])
        twin = copy.deepcopy(weight)
        torch.save(optimizer.state_dict(), tmp_path / "state.pt")
        assert load_state(resumed := kind([twin], lr=1.0), torch.load(tmp_path / "state.pt"), {0: weight}) == []
        assert torch.equal(train(weight, optimizer, grads[3:]), train(twin, resumed, grads[3:]))


def test_state_that_belongs_to_something_else_is_refused():
    weight, ours = saved_run("remainder")
    others = [nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(64))]
    for optimizer, saved, message in [
        (torch.optim.SGD(others[1:]), ours, "another algorithm"),
        (ours, torch.optim.SGD(others[1:]), "another algorithm"),
        (ours, saved_run("torch", amsgrad=True)[1], "saved with amsgrad=True"),
        (torch.optim.AdamW(others[1:]), saved_run("fp32", bias_correction=False)[1], "bias_correction=False"),
        (torch.optim.Adam(others[1:]), ours, "adam_w_mode=True"),
        (MasterAdamW(others), ours, r"groups of sizes \[1\], but this one has \[2\]"),
        (MasterAdamW(others[:1]), ours, r"shape \(64,\) does not fit a parameter of shape \(3,\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_state(optimizer, saved.state_dict(), {0: weight})


@pytest.mark.parametrize("pattern", PATTERNS | LOSSY)
def test_a_master_is_seeded_exactly_or_not_at_all(pattern):
    values = torch.tensor([1 + 2**-8, 0.1, -3e-5])
    weight, optimizer = build(pattern, torch.zeros(3))
    assert keeps_master(optimizer, weight) == (pattern in ("remainder", "bf16-master", "fp16-master", "bf16-moments"))
    assert not keeps_master(optimizer, nn.Parameter(weight.detach()))
    if keeps_master(optimizer, weight):
        seed_master(optimizer, weight, values)
        assert torch.equal(master_of(weight, optimizer.state[weight]), values)
        torch.testing.assert_close(weight.float(), values, rtol=2**-8, atol=0)
    else:
        with pytest.raises(ValueError, match="keeps no master"):
            seed_master(optimizer, weight, values)
