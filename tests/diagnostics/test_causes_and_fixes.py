"""Faults are planted, the advice is applied as it was printed, and the run is held against a plain fp32 loop."""

import json
import math
import os
import re
import warnings
from dataclasses import dataclass, field, replace
from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from lightning_mixedprec import NonFiniteTracer, PrecisionAudit, TokenWeightedLoss
from tests.device import DEVICE
from tests.ranks import rank, world
from tests.training import WIDTH, Net, Task, batches, loader, make_trainer, plain_loop, poisoned, weights

pytestmark = pytest.mark.filterwarnings("ignore:NonFiniteTracer")

EXHAUSTIVE = bool(os.environ.get("EXHAUSTIVE"))
AT, STEPS = "model.layers.1.norm", 4
NOT_PRECISION = "Precision is not the cause"


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def as_norm(function, layers=(1,)):
    def edit(model):
        for index in layers:
            model.layers[index].norm = Function(function)

    return edit


def narrow(x):
    """As a matmul's result would be. The residual stream's dtype depends on the device."""
    return F.linear(x, torch.eye(WIDTH, device=x.device))


def log_energy(x):
    x = 400 * narrow(x)
    return (x * x).float().log1p() / 10


def hidden_overflow(x):
    x = narrow(x) * 600
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6)


def cancellation(x):
    x = narrow(x) + 30
    mean = x.mean(-1, keepdim=True)
    return (x - mean) / ((x * x).mean(-1, keepdim=True) - mean * mean).clamp(min=1e-3).sqrt()


def positions(x, dtype=None):
    x = narrow(x)
    return x + 3 * torch.arange(1000, 1000 + WIDTH, dtype=dtype or x.dtype, device=x.device).float().sin()


def long_chain(x):
    total = x = narrow(x)
    for _ in range(40):
        total = total + 64
        total = total + x / 16
    return total - 64 * 40


def log_of_underflow(x):
    return x + (narrow(x).sigmoid() * 1e-9).float().log() / 20


def masked(x, by_product=True):
    mask = (torch.arange(WIDTH, device=x.device) > 5).to(x.dtype)
    return (x + mask * float("-inf") if by_product else x.masked_fill(mask.bool(), float("-inf"))).softmax(-1)


def large_residual(model):
    """No module alone can be protected: the next one would cast the stream back."""
    model.layers[1].down.bias.data[0] = 1e5
    model.head.weight.data[0, 0] = 0
    model.head.weight.requires_grad_(False)


def large_weight(model):
    model.layers[1].up.weight.data[0, 0] = 1e5
    model.layers[1].norm.weight.data[0] = 1e-5
    model.layers[1].norm.requires_grad_(False)


def nan_weight(model):
    model.stem.bias.data[0] = math.nan


class Frequencies(nn.Module):
    """Only the rounding of its weight is at fault, which on shards happens in the gather."""

    def __init__(self):
        super().__init__()
        self.table = nn.Linear(1, WIDTH, bias=False).requires_grad_(False)
        self.table.weight.data = 1001.3 + 2 * torch.arange(WIDTH)[:, None]

    def forward(self, x):
        return x + 3 * self.table(x.new_ones(1, 1)).float().sin()


class Planted(Task):
    def __init__(self, fault):
        def build():
            fault.edit(model := Net())
            return model

        super().__init__(build, partial(fault.optimizer, lr=fault.lr / fault.loss_factor))
        self.loss_factor = fault.loss_factor

    def loss(self, x, y, index):
        return super().loss(x, y, index) * self.loss_factor


@dataclass(frozen=True)
class Fault:
    precision: str
    tool: type
    says: str
    edit: object = lambda model: None
    kept: list | None = None  # the smallest set that cures
    mended: object = None  # the model after the change of code that the advice asks for
    lr: float = 0.01
    optimizer: type = torch.optim.SGD
    loss_factor: float = 1.0
    value: float | None = None  # put into the third batch
    limit: float = math.inf
    init_scale: float = 16
    steps: int = STEPS
    strategy: dict = field(default_factory=dict)

    @property
    def data(self):
        data = batches(self.steps)
        if self.value is not None:
            data[2][0][-1, 0] = self.value
        return [(x.clamp(-self.limit, self.limit), y) for x, y in data]


FP16, BF16 = "16-mixed", "bf16-mixed"
DIVERGES = "the run diverges"
FAULTS = {
    "overflow": Fault(FP16, NonFiniteTracer, f"{AT} (Function)", as_norm(log_energy), [AT]),
    "overflow in two layers": Fault(
        FP16, NonFiniteTracer, "layers.0.norm", as_norm(log_energy, (0, 1)), ["model.layers.*.norm"]
    ),
    "large residual stream": Fault(
        FP16, NonFiniteTracer, "layers.1.down", large_residual, ["model.layers.1.down", "model.head"]
    ),
    "large weight": Fault(FP16, NonFiniteTracer, "layers.1.up", large_weight, ["model.layers.1.up"], init_scale=1),
    "log of an underflow": Fault(FP16, NonFiniteTracer, "log at", as_norm(log_of_underflow), [AT]),
    "hidden overflow": Fault(FP16, PrecisionAudit, "overflows to inf", as_norm(hidden_overflow), [AT]),
    "hidden overflow, traced": Fault(
        FP16, partial(NonFiniteTracer, watch=True), "the loss stayed finite", as_norm(hidden_overflow), [AT]
    ),
    "cancellation": Fault(BF16, PrecisionAudit, "own error", as_norm(cancellation), [AT]),
    "positions": Fault(BF16, PrecisionAudit, "own error", as_norm(positions), [AT]),
    "positions in a fixed dtype": Fault(
        BF16,
        PrecisionAudit,
        f"py:{positions.__code__.co_firstlineno + 2} use torch.float32",
        as_norm(partial(positions, dtype=torch.bfloat16)),
        [AT],
        as_norm(partial(positions, dtype=torch.float32)),
    ),
    "long chain": Fault(BF16, PrecisionAudit, "own error", as_norm(long_chain), [AT]),
    "rounded weight": Fault(
        BF16,
        PrecisionAudit,
        "gradient cosine",
        lambda model: setattr(model.layers[1], "norm", Frequencies()),
        [f"{AT}.table"],
    ),
    "underflow": Fault(FP16, PrecisionAudit, "init_scale=2.0**", loss_factor=1e-9),
    "SGD diverges": Fault(FP16, NonFiniteTracer, DIVERGES, lr=0.5, init_scale=1, steps=8),
    "AdamW diverges": Fault(FP16, NonFiniteTracer, DIVERGES, lr=3.0, optimizer=torch.optim.AdamW, init_scale=1),
    "a dead run": Fault(BF16, PrecisionAudit, DIVERGES, lr=0.5, steps=12),
    "outlier": Fault(FP16, NonFiniteTracer, "batch[0] reaches 1e+05", value=1e5),
    "outlier in bf16": Fault(BF16, NonFiniteTracer, "batch[0] reaches 1e+05", value=1e5),
    "0 times inf": Fault(
        BF16, NonFiniteTracer, "masked_fill", as_norm(masked), mended=as_norm(partial(masked, by_product=False))
    ),
    "root of zero": Fault(
        FP16,
        NonFiniteTracer,
        "with an epsilon",
        as_norm(lambda x: (x * (x > 0)).sqrt()),
        mended=as_norm(lambda x: (x * (x > 0) + 1e-2).sqrt()),
    ),
    "NaN in the data": Fault(BF16, NonFiniteTracer, "drop this sample", value=math.nan),
    "NaN in a weight": Fault(BF16, NonFiniteTracer, "model.stem.bias already held NaN", nan_weight),
}
SHARDED = ["large residual stream", "large weight", "rounded weight"]


def run(fault, *callbacks):
    module, plugin = Planted(fault), {"init_scale": fault.init_scale}
    trainer = make_trainer(fault.precision, fault.strategy, plugin, callbacks=list(callbacks))
    trainer.fit(module, loader(fault.data))
    return module, trainer


def advice_on(fault):
    """The first thing that the tool printed, and its fix."""
    if fault.tool is PrecisionAudit:
        run(fault, audit := PrecisionAudit(steps=0, save_dir=None))
        assert audit.report.findings, str(audit.report)
        first = audit.report.findings[0]
        assert first.severity == "high" and first.fix in str(audit.report)
        return f"{first.found} {first.fix}"
    run(fault, tracer := fault.tool(max_reports=1))
    return str([*tracer.culprits, *tracer.notices][0])


def trains_as_in_fp32(fault):
    start, (module, trainer) = weights(Planted(fault)), run(fault)
    oracle = replace(fault, edit=fault.mended or fault.edit)
    expected, found = plain_loop(partial(Planted, oracle), fault.data), weights(module)
    moved, off = (math.hypot(*((other[name] - expected[name]).norm() for name in start)) for other in (start, found))
    return trainer.precision_plugin.counts.skipped_steps == 0 and off < 0.1 * moved < 1


def as_advised(fault, advice):
    """One run for each way that the advice offers."""
    base = replace(fault, edit=fault.mended or fault.edit)
    ways = []
    if found := re.search(r"keep_fp32=(\[.*?\])", advice):
        ways.append(replace(base, strategy={**fault.strategy, "keep_fp32": json.loads(found[1])}))
    if 'precision="bf16-mixed"' in advice:
        ways.append(replace(base, precision=BF16))
    if found := re.search(r"init_scale=2\.0\*\*(\d+)", advice):
        ways.append(replace(base, init_scale=2.0 ** int(found[1])))
    if found := re.search(r"learning rate from \S+ to (\S+) or less", advice):
        ways.append(replace(base, lr=float(found[1])))
    if found := re.search(r"clamp batch\[0\] to (\S+) in", advice):
        ways.append(replace(base, limit=float(found[1])))
    return ways or [base] * bool(fault.mended)


def check(name, strategy):
    fault = replace(FAULTS[name], strategy=strategy)
    advice = advice_on(fault)
    assert fault.says in advice, advice
    is_precision = fault.kept is not None or name == "underflow"
    assert (NOT_PRECISION in advice) != is_precision and ("Tried on this batch" in advice) == is_precision, advice
    assert not fault.kept or f"keep_fp32={json.dumps(fault.kept)}" in advice, advice
    assert not trains_as_in_fp32(fault)
    ways = as_advised(fault, advice)
    assert ways or "NaN" in name
    for way in ways:
        assert trains_as_in_fp32(way), (advice, way)


@pytest.mark.parametrize(
    ("size", "name"), [*((1, name) for name in FAULTS), *((2, name) for name in (FAULTS if EXHAUSTIVE else SHARDED))]
)
def test_the_advice_as_printed_cures_the_run_or_says_that_precision_is_not_the_cause(ranks, size, name):
    ranks(size, check, name, {"activation_checkpointing": size > 1})


def audit_of(fault, **options):
    run(fault, audit := PrecisionAudit(**{"steps": 0, "save_dir": None, **options}))
    return audit.report


@pytest.mark.parametrize("kept", ["model.layers.0.norm", lambda path, module: path == "model.layers.0.norm"])
def test_the_advice_keeps_what_the_run_already_has_in_fp32(kept):
    fault = replace(FAULTS["overflow in two layers"], strategy={"keep_fp32": [kept]})
    assert trains_as_in_fp32(as_advised(fault, advice_on(fault))[0])


def test_an_odd_range_that_does_no_harm_does_not_hide_a_precision_fault():
    fault, audit = FAULTS["cancellation"], PrecisionAudit(steps=0, save_dir=None)
    x, y = fault.data[0]
    y = 1e-5 * y
    y[0] = 1
    make_trainer(BF16, callbacks=[audit]).fit(Planted(fault), loader([(x, y)]))
    assert AT in audit.report.findings[0].fix


@pytest.mark.parametrize(
    ("fault", "step", "kind"),
    [
        (replace(FAULTS["outlier in bf16"], steps=6), 2, "data"),
        (replace(FAULTS["cancellation"], lr=0.2, steps=8), 0, "accuracy"),
    ],
)
def test_the_audit_puts_what_made_a_run_diverge_first(fault, step, kind):
    first, second, *_ = audit_of(fault, steps=step).findings
    assert (first.kind, second.kind) == (kind, "divergence") and NOT_PRECISION not in second.fix


def test_the_advised_scale_clears_the_underflow_findings():
    fault = FAULTS["underflow"]
    findings = audit_of(fault).findings
    assert {finding.kind for finding in findings} == {"accuracy", "underflow"}
    (fix,) = {finding.fix for finding in findings}
    assert [audit_of(way).findings for way in as_advised(fault, fix)] == [[], []]


@pytest.mark.parametrize("size", [1, 2])
def test_the_figures_are_those_of_plain_passes_and_inherited_error_blames_nobody(ranks, size):
    fault = FAULTS["cancellation"]
    module, passes = Planted(fault).to(DEVICE), {}
    for dtype in (None, torch.bfloat16):
        losses, gradients = [], []
        for share in range(size):
            with torch.autocast(DEVICE, dtype, enabled=dtype is not None):
                losses.append(module.loss(*(column[share::size].to(DEVICE) for column in fault.data[0]), 0))
            gradients += torch.autograd.grad(losses[-1], list(module.parameters()))
        passes[dtype] = sum(losses).item() / size, torch.cat([gradient.flatten() for gradient in gradients])
    (entry,) = ranks(size, audit_of, fault)[0].against_fp32
    assert entry["fp32_loss"] == pytest.approx(passes[None][0], rel=1e-4)
    assert entry["modules"]["model.head"]["gradient_norm"] > 0
    assert [path for path, each in entry["modules"].items() if (each["own_error"] or 0) > 0.02] == [AT]
    if size == 1:  # shards round the norms' weights too
        cosine = F.cosine_similarity(passes[None][1], passes[torch.bfloat16][1], 0).item()
        assert (entry["loss"], entry["cosine"]) == pytest.approx((passes[torch.bfloat16][0], cosine), rel=1e-4)


def test_a_large_gradient_keeps_its_norm_and_angle_in_the_sketch():
    build = lambda: nn.Sequential(nn.Linear(WIDTH, 256), nn.Linear(256, 256), nn.Linear(256, 1))  # noqa: E731
    audit, module = PrecisionAudit(steps=0, save_dir=None), Task(build)
    module.loss(*batches(1)[0], 0).backward()
    norm = math.hypot(*(parameter.grad.norm() for parameter in module.model[1].parameters()))
    make_trainer(BF16, callbacks=[audit]).fit(Task(build), loader(batches(1)))
    (entry,) = audit.report.against_fp32
    assert entry["modules"]["model.1"]["gradient_norm"] == pytest.approx(norm, rel=0.05) and entry["cosine"] > 0.999


def test_the_reference_is_true_fp32_and_noise_gives_no_finding():
    def noisy(x):
        x = narrow(x).half().float()
        seen.append((narrow(x).dtype, torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32))
        x = narrow(x)
        heads = x.view(1, 1, -1, WIDTH)
        attended = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.5).view_as(x)
        return torch.native_dropout(attended, 0.5, True)[0] + F.dropout(x, 0.5) + torch.randn_like(x)

    seen = []
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        report = audit_of(Fault(BF16, PrecisionAudit, "", as_norm(noisy), steps=1))
    as_run = (torch.bfloat16, "high", True)
    assert seen == [as_run, (torch.float32, "highest", False), as_run]
    assert report.against_fp32[0]["cosine"] > 0.999 and "accuracy" not in str(report.to_dict()["findings"])


def test_a_step_with_no_fp32_form_or_no_repeat_gets_a_note_and_the_run_goes_on(ranks):
    def only_16_bits(x):
        if narrow(x).dtype == torch.float32:
            raise RuntimeError("this kernel takes 16 bits")
        return x

    for report in ranks(2, audit_of, Fault(BF16, PrecisionAudit, "", as_norm(only_16_bits))):
        assert "this kernel takes 16 bits" in str(report) and report.findings == [] and len(report.timeline) == STEPS
    signs = iter([1, -1, 3, 1])
    report = audit_of(Fault(BF16, PrecisionAudit, "", as_norm(lambda x: x * 9 * next(signs)), steps=1))
    assert "not repeatable" in str(report) and report.findings == []


def test_a_model_that_magnifies_all_rounding_has_no_module_blamed():
    def build():
        layers = [layer for _ in range(16) for layer in (nn.Linear(WIDTH, WIDTH), Function(lambda x: (3.6 * x).sin()))]
        return nn.Sequential(*layers, nn.Linear(WIDTH, 1))

    audit = PrecisionAudit(steps=0, save_dir=None)
    make_trainer(BF16, callbacks=[audit]).fit(Task(build), loader(batches(1, 64)))
    assert audit.report.against_fp32[0]["cosine"] < 0.9
    assert [(each.kind, each.severity, each.modules) for each in audit.report.findings] == [("accuracy", "low", ())]


def test_the_comparison_can_be_turned_off():
    calls = []
    report = audit_of(Fault(BF16, PrecisionAudit, "", as_norm(lambda x: calls.append(1) or x)), against_fp32="no")
    assert len(calls) == STEPS and report.against_fp32 == []


def test_the_page_of_a_dead_run_has_its_loss_its_rate_its_skips_and_the_tracers_findings(tmp_path, capsys):
    fault, losses = replace(FAULTS["a dead run"], lr=5.0), []

    class Listening(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, *args):
            losses.append(outputs["loss"].item())

    tracer, audit = NonFiniteTracer(max_reports=1), PrecisionAudit(steps=0, save_dir=tmp_path)
    _, trainer = run(fault, tracer, audit, Listening())
    skips, written = trainer.precision_plugin.counts.skipped_steps, json.loads((tmp_path / "report.json").read_text())
    assert skips >= 8 and f"{skips} of 12 steps skipped" in capsys.readouterr().out
    assert [point["loss"] for point in written["timeline"]] == [x if math.isfinite(x) else None for x in losses]
    assert {point["lr"] for point in written["timeline"]} == {5.0}
    assert {"divergence", "skips", "spike"} <= {finding["kind"] for finding in written["findings"]}
    assert "keep_fp32" not in str(audit.report)
    page = (tmp_path / "report.html").read_text()
    for title in ("Loss", "Learning rate", "Loss scale", "Gradient norm", "Own error"):
        assert f'aria-label="{title}"' in page
    assert f"Step {tracer.notices[0].step}: {tracer.notices[0].modules[0]}" in page


def test_a_spike_names_the_modules_that_carry_it_and_saves_its_batch(ranks, tmp_path):
    class Spiking(Task):
        def loss(self, x, y, index):
            pull = 1e4 * (index == 5 and rank() == 1) * self.model.stem(x).float().square().mean()
            return super().loss(x, y, index) + pull

    def noticed():
        tracer = NonFiniteTracer(action="error", save_dir=tmp_path)
        make_trainer(BF16, callbacks=[tracer], accumulate_grad_batches=2, gradient_clip_val=1.0).fit(
            Spiking(), loader(batches(8))
        )
        return tracer.notices

    first, second = ranks(2, noticed)
    assert first == second and [(each.kind, each.step, each.modules) for each in first] == [
        ("spike", 2, ("model.stem",))
    ]
    torch.testing.assert_close(torch.load(first[0].saved_batch)["batch"][0], batches(8)[5][0][1::2])


class Rooted(Task):
    def validation_step(self, batch, index):
        self.log("root", (self.loss(*batch, index) - 1e3 * (index == 1)).sqrt(), sync_dist=True)


@pytest.mark.parametrize("size", [1, 2])
def test_a_nan_in_validation_is_reported_with_its_cause(ranks, size):
    def noticed(make_module, data):
        tracer = NonFiniteTracer(action="error")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            make_trainer(BF16, callbacks=[tracer]).fit(make_module(), loader(batches(1)), loader(data))
        assert rank() or all(any(str(each) in str(w.message) for w in caught) for each in tracer.notices)
        return list(map(str, tracer.notices))

    assert ranks(size, noticed, Task, batches(3)) == [[]] * size
    for (said,) in ranks(size, noticed, Task, poisoned(batches(3), 1, row=1)):
        assert f"val_loss is not finite. Batch 1, rank {size - 1}: batch[0] already held NaN" in said
    (said,) = ranks(size, noticed, Rooted, batches(3))[0]
    assert "validation_step (Rooted)" in said and "sqrt at test_causes_and_fixes.py" in said, said


class Tagger(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(8, 8)

    def training_step(self, batch, index):
        return F.cross_entropy(self.table(batch["ids"]).flatten(0, 1), batch["labels"].flatten())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.parametrize("size", [1, 2])
def test_unequal_token_counts_are_reported_unless_the_callback_weighs_them(ranks, size):
    def findings(lengths, weighted):
        ids, audit = torch.arange(8), PrecisionAudit(steps=0, save_dir=None)
        data = [{"ids": ids, "labels": ids.masked_fill(ids >= length, -100)} for length in lengths]
        callbacks = [audit, *[TokenWeightedLoss()] * weighted]
        make_trainer(callbacks=callbacks, accumulate_grad_batches=2 // world()).fit(Tagger(), DataLoader(data))
        return audit.report.findings

    (finding,) = ranks(size, findings, [2, 8], False)[0]
    assert "2 to 8 labels" in finding.found and "TokenWeightedLoss()" in finding.fix
    assert ranks(size, findings, [2, 8], True)[0] == ranks(size, findings, [5, 5], False)[0] == []


@pytest.mark.parametrize("size", [1, 2])
def test_a_batch_with_no_token_is_no_fault_where_the_callback_leaves_it_out(ranks, size):
    class Projected(Tagger):
        def __init__(self):
            super().__init__()
            self.table = nn.Sequential(self.table, nn.Linear(8, 8))

    def found():
        ids, audit = torch.arange(8), PrecisionAudit(steps=0, save_dir=None)
        data = [{"ids": ids, "labels": ids.masked_fill(ids >= length, -100)} for length in (0, 8)]
        callbacks = [audit, NonFiniteTracer(action="error"), TokenWeightedLoss()]
        options = {"callbacks": callbacks, "accumulate_grad_batches": 2 // world()}
        trainer = make_trainer(FP16, plugin={"init_scale": 2.0**40}, **options)
        trainer.fit(Projected(), DataLoader(data))
        return trainer.precision_plugin.counts.skipped_steps, audit.report.findings, audit.report.notes

    notes = ["Step 0's first batch has no gradient to hold against fp32."] if size == 1 else []
    assert ranks(size, found) == [(1, [], notes)] * size


class Published(L.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model.train()

    def training_step(self, batch, index):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-5)


@pytest.mark.skipif(not EXHAUSTIVE, reason="downloads models; set EXHAUSTIVE=1")
@pytest.mark.parametrize("precision", [BF16, FP16])
@pytest.mark.parametrize(
    "name",
    ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M", "microsoft/resnet-50", "google/vit-base-patch16-224"],
)
def test_a_healthy_published_model_gets_no_high_finding(name, precision):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    if "gpt" in name or "LM" in name:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        ids = transformers.AutoTokenizer.from_pretrained(name)("The river rose in the night, and the town woke early.")
        batch = dict.fromkeys(("input_ids", "labels"), torch.tensor([ids["input_ids"]]))
    else:
        model = transformers.AutoModelForImageClassification.from_pretrained(name, dtype=torch.float32)
        images = F.interpolate(torch.randn(2, 3, 8, 8), size=64, mode="bicubic")
        batch = {"pixel_values": images, "labels": torch.tensor([1, 2])}
        batch |= {"interpolate_pos_encoding": True} if "patch" in name else {}
    audit = PrecisionAudit(steps=0, save_dir=None)
    trainer = make_trainer(precision, plugin={"init_scale": 128}, callbacks=[audit])
    trainer.fit(Published(model), DataLoader([batch], batch_size=None))
    assert len(audit.report.against_fp32) == 1 and audit.report.totals["lost_update_share"] is not None
    assert [finding for finding in audit.report.findings if finding.severity == "high"] == []
