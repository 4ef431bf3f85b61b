"""`linear_cross_entropy` against torch's head and loss in fp64."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from lightning_mixedprec import linear_cross_entropy
from lightning_mixedprec.loss import cross_entropy
from lightning_mixedprec.loss.host_labels import KeepingLabels
from tests.device import CUDA, DEVICE


def problem(tokens=(3, 7), classes=51, width=16, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    shapes = (*tokens, width), (classes, width), (classes,)
    hidden, weight, bias = (torch.randn(shape, generator=generator) for shape in shapes)
    labels = torch.randint(classes, tokens, generator=generator)
    labels[..., ::3] = -100
    leaves = [tensor.to(DEVICE, dtype).requires_grad_() for tensor in (hidden, weight / width**0.5, bias)]
    return *leaves, labels.to(DEVICE)


def in_fp64(hidden, weight, bias, labels, softcap=None, scale=1.0, **options):
    leaves = [tensor.detach().double().requires_grad_() for tensor in (hidden, weight, bias)]
    logits = F.linear(*leaves)
    logits = logits if softcap is None else softcap * (logits / softcap).tanh()
    loss = F.cross_entropy(logits.flatten(0, -2), labels.flatten(), **options)
    return loss, *torch.autograd.grad(loss * scale, leaves)


def errors(found, expected):
    return [((a - b).norm() / b.norm()).item() for a, b in zip(found, expected, strict=True)]


@pytest.mark.parametrize("options", [{}, {"reduction": "sum"}, {"softcap": 1.5}], ids=str)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-5), (torch.bfloat16, 1e-2), (torch.half, 2e-3)]
)
def test_the_loss_and_its_gradients_are_torchs(dtype, tolerance, options):
    hidden, weight, bias, labels = problem(dtype=dtype)
    loss = linear_cross_entropy(hidden, weight, labels, bias, **options)
    assert loss.dtype == torch.promote_types(dtype, torch.float32)
    expected = in_fp64(hidden, weight, bias, labels, scale=3, **options)
    for _ in range(2):
        gradients = torch.autograd.grad(3 * loss, (hidden, weight, bias), retain_graph=True)
        assert all(error < tolerance for error in errors((loss, *gradients), expected))


@pytest.mark.gpu_only
@pytest.mark.parametrize("classes", [50257, 128256])
def test_real_vocabularies(classes):
    hidden, weight, bias, labels = problem((2, 300), classes, 256)
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = linear_cross_entropy(hidden, weight, labels, bias)
    found = loss, *torch.autograd.grad(loss, (hidden, weight, bias))
    assert all(error < 1e-2 for error in errors(found, in_fp64(hidden, weight, bias, labels)))


def test_in_fp16_improbable_classes_keep_their_gradients_and_too_large_a_scale_overflows():
    hidden, weight, bias, labels = problem(dtype=torch.half)
    labels[labels == 0] = 1
    bias.data[0] = -14  # a probability near 1e-8, below fp16's least number
    loss = linear_cross_entropy(hidden, weight, labels, bias)
    (gradient,) = torch.autograd.grad(loss * 2**17, weight, retain_graph=True)
    assert errors([gradient[0]], [in_fp64(hidden, weight, bias, labels, scale=2**17)[2][0]])[0] < 0.02
    assert not torch.autograd.grad(loss * 2**30, weight)[0].isfinite().all()


@pytest.mark.parametrize("tokens", [0, 1, 4])
def test_with_no_counted_label_the_mean_is_nan_and_the_gradients_are_zero(tokens):
    hidden, weight, bias, labels = problem((tokens,))
    loss = linear_cross_entropy(hidden, weight, labels.fill_(5), bias, ignore_index=5)
    assert loss.isnan()
    assert not any(gradient.any() for gradient in torch.autograd.grad(loss, (hidden, weight, bias)))


def test_bad_input_is_refused():
    hidden, weight, _, labels = problem()
    with pytest.raises(ValueError, match=r"got \(3, 7, 16\), \(51, 16\), \(3, 6\)"):
        linear_cross_entropy(hidden, weight, labels[:, 1:])
    with pytest.raises(ValueError, match="class indices"):
        linear_cross_entropy(hidden, weight, labels.float())
    with pytest.raises(ValueError, match="loss per token"):
        linear_cross_entropy(hidden, weight, labels, reduction="none")
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(linear_cross_entropy(hidden, weight, labels), hidden, create_graph=True)


@pytest.mark.cpu_only  # on a GPU it ends the process, as torch's check does
@pytest.mark.parametrize("label", [-1, 51])
def test_a_label_that_is_no_class_is_refused(label):
    hidden, weight, _, labels = problem()
    labels[1, 1] = label
    with pytest.raises(RuntimeError, match="neither one of the 51 classes"):
        linear_cross_entropy(hidden, weight, labels)


def moved_as_a_batch(labels):
    with KeepingLabels():
        return labels.cpu().to(DEVICE)


@pytest.mark.parametrize("counted", [1, 9, 40, 60])
@pytest.mark.parametrize("ignore_index", [-100, 0])
def test_ignored_rows_are_left_out(counted, ignore_index):
    hidden, weight, bias, labels = problem(tokens=(2, 32))
    labels = torch.full((64,), ignore_index)
    labels[torch.randperm(64, generator=torch.Generator().manual_seed(counted))[:counted]] = 7
    labels = moved_as_a_batch(labels).view(2, 32)
    with FlopCounterMode(display=False) as flops:
        loss = linear_cross_entropy(hidden, weight, labels, bias, ignore_index=ignore_index)
    expected = in_fp64(hidden, weight, bias, labels, ignore_index=ignore_index)
    assert max(errors((loss, *torch.autograd.grad(loss, (hidden, weight, bias))), expected)) < 1e-5
    rows = flops.get_flop_counts()["Global"][torch.ops.aten.addmm] / (2 * 16 * (64 if CUDA else 51))
    assert rows == counted + -counted % 8


@pytest.mark.parametrize("change", [lambda x: x.fill_(3), lambda x: x[0].expand(64), lambda x: x.clamp(min=0)])
def test_labels_that_are_no_longer_the_batchs_all_count(change):
    hidden, weight, bias, _ = problem(tokens=(64,))
    labels = change(moved_as_a_batch(torch.tensor([5] + [-100] * 63)))
    loss = linear_cross_entropy(hidden, weight, labels, bias)
    assert max(errors([loss], in_fp64(hidden, weight, bias, labels)[:1])) < 1e-5


def test_a_label_far_below_the_likeliest_class_has_its_whole_loss():
    hidden, weight = torch.ones(1, 1, device=DEVICE), torch.tensor([[500.0], [0.0]], device=DEVICE)
    assert linear_cross_entropy(hidden, weight, torch.tensor([1], device=DEVICE)).item() == 500


@pytest.mark.parametrize("has_units", [False, True])
def test_bf16_on_either_kind_of_cpu(monkeypatch, has_units):
    monkeypatch.setattr(cross_entropy, "cpu_multiplies_bf16", lambda: has_units)
    hidden, weight, bias, labels = problem(tokens=(96,), classes=2500, dtype=torch.bfloat16)
    loss = linear_cross_entropy(hidden, weight, labels, bias)
    found = loss, *torch.autograd.grad(loss, (hidden, weight, bias))
    assert max(errors(found, in_fp64(hidden, weight, bias, labels))) < 1e-2


def test_labels_in_one_byte_do_not_wrap_round_to_the_ignored_one():
    hidden, weight, bias, _ = problem(tokens=(64,), classes=200)
    labels = torch.full((64,), 156, device=DEVICE)
    loss = linear_cross_entropy(hidden, weight, labels.to(torch.uint8), bias)
    assert max(errors([loss], in_fp64(hidden, weight, bias, labels)[:1])) < 1e-5
