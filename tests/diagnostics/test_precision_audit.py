"""Each fault is planted in one module of a healthy model, and figures are worked out here by other means."""

import json
import shutil
from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn
from torch.utils.data import DataLoader

from lightning_mixedprec import MasterAdamW, MasterWeightGuard, NonFiniteTracer, PrecisionAudit, full_precision
from lightning_mixedprec.diagnostics.history import Timeline
from lightning_mixedprec.precision.record import StepRecord
from tests.device import DEVICE
from tests.ranks import rank, world
from tests.training import WIDTH, Block, Net, Task, adamw, batches, loader, make_trainer, poisoned, sgd, weights, whole

AT, ROWS, HIDDEN = "model.layers.1.extra", 8, 2 * WIDTH
# Of one row through `Net`, with one more 16 x 16 matmul.
FLOPS = 2 * (WIDTH * WIDTH + 2 * 2 * WIDTH * HIDDEN + WIDTH + HIDDEN * HIDDEN)


class Extra(nn.Module):
    def __init__(self, function, width=HIDDEN):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(width, HIDDEN) / 4)
        self.register_buffer("table", torch.linspace(0, 1, HIDDEN))

    def forward(self, x):
        return self.function(self, x)


class Host(Block):
    def __init__(self, extra):
        super().__init__()
        self.extra = extra

    def forward(self, x):
        return x + self.down(self.extra(F.gelu(self.up(self.norm(x)))))


def planted(function, **options):
    def build():
        model = Net()
        model.layers = nn.ModuleList([Host(nn.Identity()), Host(Extra(function, **options))])
        return model

    return partial(Task, build, adamw)


def healthy(self, x):
    return x @ self.weight.T


def escaped(self, x):
    with torch.autocast(DEVICE, enabled=False):
        return (x.float() @ self.weight.float().T).to(x.dtype)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x * x  # CUDA's autocast would raise a power to fp32

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return 3 * x * x * gradient


class CarefulCube(Cube):
    forward = staticmethod(torch.amp.custom_fwd(Cube.forward, device_type=DEVICE))
    backward = staticmethod(torch.amp.custom_bwd(Cube.backward, device_type=DEVICE))


def there_and_back(self, x):
    return x @ self.weight.T @ self.weight


def sized(x, size):
    return x + (x * 0 + size) / size


def with_healthy(function):
    return planted(lambda self, x: function(healthy(self, x)))


# kind: the precision, the faulty model, its healthy twin, the value that is due
FAULTS = {
    "fp32_matmul": ("bf16-mixed", planted(escaped), planted(healthy), 2 * HIDDEN * HIDDEN / FLOPS),
    "promotion": (
        "bf16-mixed",
        planted(lambda self, x: healthy(self, x) + self.table),
        planted(lambda self, x: healthy(self, x) + self.table.to(x.dtype)),
        None,
    ),
    "shape": (
        "bf16-mixed",
        planted(there_and_back, width=21),
        planted(there_and_back, width=24),
        4 * 21 * HIDDEN / (FLOPS - 2 * HIDDEN * HIDDEN + 4 * 21 * HIDDEN),
    ),
    "custom_function": ("bf16-mixed", with_healthy(Cube.apply), with_healthy(CarefulCube.apply), None),
    "headroom": ("16-mixed", *(with_healthy(partial(sized, size=size)) for size in (40_000, 400)), 40_000),
    "underflow": ("16-mixed", *(with_healthy(lambda x, k=k: x * k) for k in (1e-11, 1e-1)), 1),
}


def audited(make_module, precision, data=None, audit=None, callbacks=(), **options):
    audit = PrecisionAudit(**{"steps": 0, "save_dir": None, **(audit or {})})
    if precision == "16-mixed":
        options.setdefault("plugin", {"init_scale": 1024})
    if options.get("strategy") == "ddp":
        options["strategy"] = DDPStrategy() if world() > 1 else "auto"
    make_trainer(precision, callbacks=[audit, *callbacks], **options).fit(make_module(), loader(data or batches(1)))
    return audit.report


def found(report):
    return [(finding.kind, *finding.modules) for finding in report.findings]


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_reported_at_its_module_and_its_twin_is_not(ranks, size, fault):
    precision, faulty, twin, value = FAULTS[fault]
    options = {"strategy": {"activation_checkpointing": size > 1}}
    reports = ranks(size, audited, faulty, precision, **options)
    # What shrinks the gradients that far also flushes the module's own output.
    assert found(reports[0]) == [("accuracy", AT)] * (fault == "underflow") + [(fault, AT)]
    assert value is None or reports[0].findings[-1].value == pytest.approx(value, rel=1e-3)
    assert reports[-1].to_dict() == reports[0].to_dict()
    assert found(ranks(size, audited, twin, precision, **options)[0]) == []


def test_an_overflow_that_never_reaches_the_loss_is_reported():
    report = audited(with_healthy(lambda x: x + torch.ones_like(x) / ((x.detach() * 0 + 300) * 300)), "16-mixed")
    assert found(report) == [("headroom", AT)] and report.findings[0].value == 65504


def test_an_fp32_value_is_not_held_against_fp16s_range_and_fp64_is_called_by_its_name():
    def wide(self, x):
        return ((x.double() * 1e9) @ self.weight.double().T / 1e9).to(x.dtype)

    report = audited(planted(wide), "bf16-mixed")
    assert report.totals["activations"][1] > 1e8 and report.totals["largest_16_bit_activation"] < 100
    assert "FLOPs ran in fp64" in str(report) and "e+0" not in str(report).partition("Overall")[2]


def test_under_bf16_the_first_module_past_fp16s_range_is_reported():
    report = audited(with_healthy(lambda x: x + (x * 0 + 20_000) * 1e14 / 2e18), "bf16-mixed")
    assert found(report) == [("headroom", AT)] and report.findings[0].value > 1e17


def test_a_mask_on_a_learned_bias_is_no_activation():
    def biased(self, x):
        bias = self.weight[0].to(x.dtype).masked_fill(self.table > 0.5, torch.finfo(x.dtype).min)
        return (healthy(self, x) + bias).softmax(-1)

    assert found(audited(planted(biased), "16-mixed")) == []


def test_two_watchers_do_not_pass_for_an_override_of_backward():
    """The plugin sums the gradient norm in another order for a module that overrides it."""

    class Asking(L.Callback):
        def on_before_backward(self, trainer, module, loss):
            answers.append(is_overridden("backward", module, L.LightningModule))

    answers = []
    audited(Task, "bf16-mixed", callbacks=[NonFiniteTracer(watch=True), Asking()])
    assert answers == [False]


def test_a_promotion_costs_the_bytes_of_all_that_it_widens():
    report = audited(planted(lambda self, x: (healthy(self, x) + self.table).tanh() * 2), "bf16-mixed")
    assert report.modules[AT]["promoted_bytes"] == 3 * ROWS * HIDDEN * 2


def test_the_flushed_share_is_that_of_the_true_gradient():
    class Shrinking(nn.Module):
        def forward(self, x):
            x = x * torch.logspace(-7, 0, WIDTH).half().to(x.device)
            x.register_hook(arrived.append)
            return x

    def build():
        model = Net(depth=0)
        model.layers.append(Shrinking())
        return model

    arrived = []
    report = audited(partial(Task, build), "16-mixed", plugin={"init_scale": 1})
    exact = arrived[0].cpu().float() * torch.logspace(-7, 0, WIDTH).half().float()
    share = ((exact.half() == 0) & (exact != 0)).sum() / (exact != 0).sum()
    assert 0.05 < share < 0.5
    assert report.modules["model.layers.0"]["flushed_share"] == pytest.approx(share.item())


def test_the_pasted_fix_cures_the_finding_and_deliberate_fp32_is_no_finding():
    for fault in ("fp32_matmul", "headroom"):
        precision, faulty, *_ = FAULTS[fault]
        assert f'keep_fp32=["{AT}"]' in audited(faulty, precision).findings[0].fix
        assert found(audited(faulty, precision, strategy={"keep_fp32": [AT]})) == []
    assert found(audited(planted(full_precision(healthy)), "bf16-mixed")) == []


def test_a_convolution_in_fp32_is_reported_with_its_flops():
    class Escaping(nn.Conv1d):
        def forward(self, x):
            with torch.autocast(DEVICE, enabled=False):
                return super().forward(x.float().view(len(x), 1, -1)).flatten(1)

    build = lambda: nn.Sequential(Escaping(1, 8, 3), nn.Linear(48, 1))  # noqa: E731
    (finding,) = audited(partial(Task, build), "bf16-mixed").findings
    assert (finding.modules, finding.value) == (("model.0",), pytest.approx(48 * 3 / (48 * 3 + 48)))


def kahan(parameters):
    return pytest.importorskip("optimi").AdamW(parameters, lr=1e-4)


@pytest.mark.filterwarnings("ignore:.* is updating")
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("optimizer", [partial(adamw, lr=1e-4), sgd], ids=["AdamW", "SGD"])
def test_lost_updates_are_the_weights_that_did_not_move(ranks, size, optimizer):
    def run():
        module = Task(optimizer=optimizer)
        start = {name: value.bfloat16() for name, value in weights(module).items()}
        report = audited(
            lambda: module, "bf16-true", strategy={"master_weights": False}, callbacks=[MasterWeightGuard("warn")]
        )
        due = {name: whole(parameter.grad) != 0 for name, parameter in module.named_parameters()}
        return report, {name: (value == start[name])[due[name]] for name, value in weights(module).items()}

    report, unmoved = ranks(size, run)[0]
    expected = torch.cat([unmoved[f"model.layers.0.norm.{name}"] for name in ("weight", "bias")]).float().mean()
    assert report.modules["model.layers.0.norm"]["lost_update_share"] == pytest.approx(expected.item())
    overall = torch.cat([flags.flatten() for flags in unmoved.values()]).float().mean()
    assert report.totals["lost_update_share"] == pytest.approx(overall.item())
    assert ("lost_update", "model.layers.0.norm", "model.layers.1.norm") in found(report)


@pytest.mark.parametrize(
    ("size", "precision", "optimizer"),
    [
        (2, "bf16-mixed", partial(adamw, lr=1e-4)),
        (1, "bf16-true", partial(MasterAdamW, lr=1e-4)),
        (2, "bf16-true", partial(MasterAdamW, lr=1e-4)),
        (1, "bf16-true", partial(MasterAdamW, lr=1e-4, master_weights=False)),
        (1, "bf16-true", kahan),
        (1, "bf16-mixed", partial(adamw, lr=0)),
    ],
)
def test_updates_that_a_master_or_chance_keeps_are_not_lost(ranks, size, precision, optimizer):
    report = ranks(size, audited, partial(Task, optimizer=optimizer), precision, batches(2), {"steps": [0, 1]})[0]
    assert found(report) == [] and report.steps == [0, 1]


class Language(L.LightningModule):
    def __init__(self):
        super().__init__()
        from transformers import GPT2Config, GPT2LMHeadModel

        torch.manual_seed(0)
        self.model = GPT2LMHeadModel(GPT2Config(n_embd=16, n_layer=2, n_head=2, n_positions=8))

    def training_step(self, batch, index):
        return self.model(**batch, labels=batch["input_ids"]).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-4)


@pytest.mark.parametrize(("size", "precision"), [(1, "16-mixed"), (2, "bf16-mixed")])
def test_a_healthy_gpt2_reports_its_vocabulary_and_no_noise(ranks, size, precision):
    pytest.importorskip("transformers")

    def run():
        audit = PrecisionAudit(steps=0, save_dir=None)
        data = [{"input_ids": torch.arange(5) * 999, "attention_mask": torch.tensor([1, 1, 1, 1, 0])}] * 6 * world()
        make_trainer(precision, callbacks=[audit], max_steps=4).fit(Language(), DataLoader(data))
        return audit.report

    report = ranks(size, run)[0]
    assert found(report) == [("shape", "model.lm_head")]
    assert report.findings[0].fix == "Pad 50257 to 50264, or better to 50304."


def test_findings_are_ranked_and_a_fault_on_one_rank_reaches_all(ranks):
    def several(self, x):
        x = escaped(self, x) + self.table
        return sized(x.half(), 40_000 if rank() == 1 else 1)

    for report in ranks(2, audited, planted(several), "16-mixed"):
        assert [finding.kind for finding in report.findings] == ["headroom", "fp32_matmul", "promotion"]


@pytest.mark.parametrize(("size", "plugin"), [(1, None), (2, None), (2, {})])
def test_it_works_under_lightnings_own_strategies(ranks, size, plugin):
    report = ranks(size, audited, planted(escaped), "bf16-mixed", batches(3), strategy="ddp", plugin=plugin)[0]
    assert found(report) == [("fp32_matmul", AT)]
    assert report.totals["lost_update_share"] == 0 and len(report.timeline) == 3


class Manual(Task):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(F.dropout(batch[0], 0.1), batch[1], index))
        self.optimizers().step()


@pytest.mark.parametrize(("size", "make_module"), [(1, planted(escaped)), (2, planted(escaped)), (2, Manual)])
def test_the_run_is_the_same_to_the_bit_with_and_without_the_audit(ranks, size, make_module):
    def run(watched):
        module, audit = make_module(), PrecisionAudit(steps=[0, 1], save_dir=None)
        options = {"accumulate_grad_batches": 1 + module.automatic_optimization, "plugin": {"init_scale": 64}}
        callbacks = [audit, NonFiniteTracer(watch=True)] if watched else []
        trainer = make_trainer("16-mixed", {"activation_checkpointing": True}, callbacks=callbacks, **options)
        trainer.fit(module, loader(batches(6)))
        assert not watched or audit.report.steps == [0, 1]
        assert not {"training_step", "backward", "optimizer_step"} & vars(trainer.strategy).keys()
        return weights(module), torch.rand(4), torch.rand(4, device=DEVICE).cpu()

    torch.testing.assert_close(ranks(size, run, True), ranks(size, run, False), rtol=0, atol=0)


def test_a_skipped_step_is_watched_again_and_shows_in_the_files(tmp_path, capsys):
    audit = {"steps": "0, 2", "save_dir": tmp_path / "audit"}
    report = audited(planted(escaped), "16-mixed", poisoned(batches(5), 2), audit)
    written = json.loads((tmp_path / "audit" / "report.json").read_text())
    assert report.steps == written["steps"] == [0, 3]
    assert [(point["scale"], point["skips"]) for point in written["timeline"]] == [(1024, 0)] * 2 + [(1024, 1)] + [
        (512, 0)
    ] * 2
    assert written["findings"][0]["modules"] == [AT]
    printed = capsys.readouterr().out
    assert printed.count("Precision audit") == 1 and AT in printed and "report.html" in printed


def test_a_long_timeline_stays_small_and_loses_no_skip():
    timeline = Timeline()
    for step in range(9001):
        timeline.add(step, StepRecord(None, 99.0 if step == 7777 else 1.0, 8.0, step % 1000 == 3, 8.0))
    assert len(timeline.points) <= 2000
    assert sum(point["skips"] for point in timeline.points) == 9
    assert max(point["norm"] for point in timeline.points) == 99


def test_a_run_that_ends_before_any_watched_step_says_so():
    with pytest.warns(UserWarning, match="ended before it finished step 5"):
        assert audited(Task, "32-true", audit={"steps": 5}) is None


def test_a_folder_that_cannot_be_made_stops_every_rank_before_training(ranks, tmp_path):
    (tmp_path / "file").touch()
    for error in ranks.errors(2, audited, Task, "32-true", audit={"save_dir": tmp_path / "file" / "audit"}):
        assert "cannot be created on rank 0" in error


@pytest.mark.parametrize("options", [{"steps": []}, {"steps": [-1]}, {"steps": "first"}, {"save_dir": True}])
def test_bad_arguments_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        PrecisionAudit(**options)


MARKUP = """</td></svg><img src=x onerror="alert(1)"><script>alert(2)</script>&amp;"""


@pytest.mark.cpu_only
def test_the_page_draws_offline_in_a_browser_and_markup_in_a_name_stays_text(tmp_path):
    webdriver = pytest.importorskip("selenium.webdriver")
    if not (driver := shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver")

    def build():
        model = nn.Sequential(nn.Linear(WIDTH, HIDDEN))
        model.add_module(MARKUP, Extra(escaped))
        return model.append(nn.Linear(HIDDEN, 1))

    audited(partial(Task, build), "16-mixed", poisoned(batches(6), 3), {"save_dir": tmp_path})
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or ""
    for flag in ("headless", "no-sandbox", "disable-dev-shm-usage", "host-resolver-rules=MAP * ~NOTFOUND"):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        browser.set_network_conditions(offline=True, latency=0, throughput=0)
        browser.get((tmp_path / "report.html").as_uri())
        find = partial(browser.find_elements, "css selector")
        assert [cell.text for cell in find("#findings code")] == [f"model.{MARKUP}"]
        assert f"model.{MARKUP}" in [title.get_attribute("textContent") for title in find("svg title")]
        assert find("img, script, link, iframe") == []
        assert browser.execute_script("return performance.getEntriesByType('resource')") == []
        assert browser.get_log("browser") == []
        assert [curve.size["width"] > 300 for curve in find(".curve")] == [True] * 4
        assert len(find(".mark")) == 4 and len(find(".limit")) >= 3
        bars = find(".bar")
        assert len(bars) >= 6 and all(bar.is_displayed() for bar in bars)
