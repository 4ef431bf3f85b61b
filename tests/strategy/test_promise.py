"""The promise: a module with any mix of habits gives DDP's result, or stops with a fix that makes it do so."""

import os
import random
from dataclasses import dataclass
from itertools import combinations

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_mixedprec import ChainedOptimizer, MasterAdamW, MasterWeightGuard
from tests.device import DEVICE
from tests.ranks import rank
from tests.training import WIDTH, Block, Task, batches, loader, make_trainer, weights

DRAWS = 120 if os.environ.get("EXHAUSTIVE") else 0  # beside the covering set
STEPS = 3

HABITS = (
    *("skips a block", "rolls out"),
    *("penalty", "gradient penalty", "jvp", "side exit", "edits in forward", "momentum update"),
    *("helper clips", "closure penalty", "subclass", "shadow buffers", "shared memory", "assigned after a fit"),
    *("appends", "pops"),
)


class Fast(nn.Parameter):
    pass


class Helper:
    def __init__(self, parameters):
        self.parameters = list(parameters)


class Layer(Block):
    def __init__(self, habits):
        super().__init__()
        self.habits = habits

    def forward(self, x, losses, skips):
        if "edits in forward" in self.habits and torch.is_grad_enabled() and losses is not None:
            self.up.weight.data.clamp_(-0.3, 0.3)
        output = super().forward(x + skips.pop() if skips else x)
        if "appends" in self.habits and losses is not None:
            losses.append(0.05 * output.square().mean())
        if "side exit" in self.habits and losses is not None:
            self.kept = self.up(output).square().mean()
        return output


class Model(nn.Module):
    def __init__(self, habits):
        super().__init__()
        self.habits = habits
        self.stem, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)
        self.layers = nn.ModuleList(Layer(habits) for _ in range(3))

    def forward(self, x, losses=None, skipped=None):
        x = self.stem(x)
        skips = [0.1 * x.tanh(), 0.1 * x.sin()] if "pops" in self.habits else []
        for index, layer in enumerate(self.layers):
            if index != skipped:
                x = layer(x, losses, skips)
        return self.head(x)


class Habitual(Task):
    def __init__(self, habits, optimizer):
        super().__init__(lambda: Model(habits), OPTIMIZERS[optimizer])
        self.habits, (first, second, third) = habits, self.to(DEVICE).model.layers
        if "subclass" in habits:
            second.up.weight = Fast(second.up.weight.data)
        if "shared memory" in habits:
            self.register_buffer("corner", third.down.weight.data[0])
        if "momentum update" in habits:
            self.teacher = nn.ModuleList(Block() for _ in range(3)).requires_grad_(False)
        if "shadow buffers" in habits:
            for index, parameter in enumerate(self.model.parameters()):
                self.register_buffer(f"shadow{index}", parameter.detach().clone())
        weight = first.down.weight
        self.helper, self.size_of_first = Helper(self.model.parameters()), lambda: weight.square().sum()

    def loss(self, x, y, index):
        habits, model, turn, losses = self.habits, self.model, rank() + index, []
        if "rolls out" in habits:
            with torch.no_grad():
                for _ in range(turn % 3):
                    y = y + 0.1 * model(x)
        if "shared memory" in habits:
            x = x + self.corner.mean()
        if "momentum update" in habits:
            for average, weight in zip(self.teacher.parameters(), model.layers.parameters(), strict=True):
                average.data = 0.9 * average.data + 0.1 * weight.data
        skipped = turn % 3 if "skips a block" in habits else None
        loss = F.mse_loss(model(x, losses, skipped), y) + sum(losses)
        if "side exit" in habits:
            loss = loss + 0.1 * sum(layer.kept for at, layer in enumerate(model.layers) if at != skipped)
        if "momentum update" in habits:
            loss = loss * (1 + 0.1 * self.teacher[0](x).tanh().mean())
        if "gradient penalty" in habits:
            gradients = torch.autograd.grad(loss, list(model.parameters()), create_graph=True, allow_unused=True)
            loss = loss + 0.002 * sum(gradient.square().sum() for gradient in gradients if gradient is not None)
        if "jvp" in habits:
            loss = loss + 0.1 * torch.func.jvp(model, (x,), (torch.ones_like(x),))[1].square().mean()
        if "penalty" in habits:
            loss = loss + 0.01 * sum(parameter.square().sum() for parameter in model.parameters())
        return loss + 0.1 * self.size_of_first() if "closure penalty" in habits else loss

    def on_before_optimizer_step(self, optimizer):
        if "edits in forward" in self.habits and self.trainer.model is not self:
            # The oracle: DDP's own replicas would part where a rank has skipped the block.
            for layer in self.model.layers:
                layer.up.weight.data.clamp_(-0.3, 0.3)
        if "helper clips" in self.habits:
            nn.utils.clip_grad_norm_(self.helper.parameters, 0.3, norm_type=torch.inf)

    @torch.no_grad()
    def on_train_batch_end(self, *args):
        if "shadow buffers" in self.habits:
            for index, parameter in enumerate(self.model.parameters()):
                shadow = getattr(self, f"shadow{index}")
                shadow.sub_(0.5 * (shadow - parameter))

    def configure_optimizers(self):
        fast = [parameter for parameter in self.model.parameters() if isinstance(parameter, Fast)]
        rest = [parameter for parameter in self.model.parameters() if not isinstance(parameter, Fast)]
        optimizer = self.make_optimizer([{"params": group} for group in (rest, fast) if group])
        for group in optimizer.param_groups:
            group["lr"] *= 3 if isinstance(group["params"][0], Fast) else 1
        return optimizer


class Normalized(torch.optim.Optimizer):
    """One step size for all weights, read on the host, as Prodigy has."""

    def __init__(self, groups):
        super().__init__(groups, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            loss = closure()
        pairs = [(p, group["lr"]) for group in self.param_groups for p in group["params"] if p.grad is not None]
        norm = sum(parameter.grad.norm().item() ** 2 for parameter, _ in pairs) ** 0.5
        for parameter, rate in pairs:
            parameter.sub_(parameter.grad, alpha=rate / norm)
        return loss


def chained(groups):
    vectors = [parameter for group in groups for parameter in group["params"] if parameter.ndim == 1]
    matrices = [{"params": [parameter for parameter in group["params"] if parameter.ndim == 2]} for group in groups]
    return ChainedOptimizer(torch.optim.Adafactor(matrices, lr=0.02), torch.optim.SGD(vectors, lr=0.02))


# Adam's `eps` is wide, or rounding would decide the sign of the steps of weights with no gradient to speak of.
OPTIMIZERS = {
    "SGD": lambda groups: torch.optim.SGD(groups, lr=0.02, momentum=0.9, weight_decay=0.01),
    "AdamW": lambda groups: torch.optim.AdamW(groups, lr=0.01, eps=1e-2),
    "MasterAdamW": lambda groups: MasterAdamW(groups, lr=0.01, eps=1e-2),
    "Adafactor": lambda groups: torch.optim.Adafactor(groups, lr=0.02),
    "Normalized": Normalized,
    "chained": chained,
}
# What an error may ask for.
FIXES = {
    "reshard_after_forward=False": {"reshard_after_forward": False},
    "master_weights=True": {"master_weights": True},
}


@dataclass(frozen=True)
class Case:
    habits: frozenset[str]
    precision: str
    resident: bool
    optimizer: str

    @classmethod
    def drawn(cls, seed):
        draw = random.Random(seed)
        habits = frozenset(draw.sample(HABITS, draw.randint(2, 6)))
        # The error of ranks that diverge while resharding takes long, and has tests of its own.
        resident = draw.random() < 0.4 or not habits.isdisjoint({"skips a block", "rolls out"})
        precision = draw.choice(["32-true", "32-true", "bf16-mixed", "16-mixed", "bf16-true"])
        return cls(habits, precision, resident, draw.choice(sorted(OPTIMIZERS)))

    @property
    def covers(self):
        """Each pair of settings, each habit in both modes and in fp32, and two triples of settings or habits."""
        exact = self.precision == "32-true"
        pairs = {*combinations((self.precision, self.resident, self.optimizer), 2)}
        pairs |= {(habit, self.resident) for habit in self.habits} | {habit for habit in self.habits if exact}
        if self.precision == "bf16-mixed" and not self.resident:
            pairs.add(("the default set-up", self.optimizer))
        if exact and self.habits >= {"skips a block", "edits in forward"}:
            pairs.add("an edit by some ranks")
        return pairs


def covering_seeds():
    """A few draws that between them cover whatever a thousand do."""
    covers = {seed: Case.drawn(seed).covers for seed in range(1000)}
    missing = set().union(*covers.values())
    while missing:
        yield (seed := max(covers, key=lambda seed: len(covers[seed] & missing)))
        missing -= covers[seed]


def trained(case, strategy, precision):
    module = Habitual(case.habits, case.optimizer)
    for fit in range(2 if "assigned after a fit" in case.habits else 1):
        if fit:
            module.model.stem.weight = nn.Parameter(torch.eye(WIDTH))
            module.helper = Helper(module.model.parameters())
        plugin = {"init_scale": 64.0} if precision == "16-mixed" else None
        guard = [MasterWeightGuard()] if isinstance(strategy, dict) else []
        make_trainer(precision, strategy, plugin, callbacks=guard).fit(module, loader(batches(STEPS)))
    return torch.cat([tensor.float().flatten() for tensor in weights(module).values()])


def with_fixes(case):
    strategy = {"reshard_after_forward": not case.resident}
    while True:
        try:
            return trained(case, strategy, case.precision)
        except Exception as error:
            fix = next((fix for text, fix in FIXES.items() if text in str(error)), {})
            if fix.items() <= strategy.items():
                raise
            strategy.update(fix)


def distances(case):
    """From DDP in fp32, as shares of how far that moved: ours, that of DDP in 16 bits, and storage's rounding."""
    start = torch.cat([tensor.flatten() for tensor in weights(Habitual(case.habits, case.optimizer)).values()])
    ddp = "ddp_find_unused_parameters_true"
    expected = trained(case, ddp, "32-true")
    rounded = expected if case.precision == "32-true" else trained(case, ddp, "bf16-mixed")
    stored = expected.bfloat16().float() if case.precision == "bf16-true" else expected
    moved = (expected - start).norm()
    return [float((result - expected).norm() / moved) for result in (with_fixes(case), rounded, stored)]


@pytest.mark.parametrize("seed", sorted({*covering_seeds(), *range(DRAWS)}))
def test_a_drawn_module_gives_ddps_result(ranks, seed):
    case = Case.drawn(seed)
    for ours, of_ddp, of_storage in ranks(2, distances, case):
        assert ours <= (1e-4 if case.precision == "32-true" else 0.02) + 3 * of_ddp + 2 * of_storage, case
