"""The zoo under tensor, expert and context parallelism: one clipped step of two micro-batches, on two ranks."""

import warnings

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment

from lightning_mixedprec import FSDP2Strategy
from lightning_mixedprec.cli.config.training import QUIET, lightning_hushed
from lightning_mixedprec.cli.verify.differences import Update, distance, in_full_precision
from lightning_mixedprec.cli.verify.ranks import RunError
from lightning_mixedprec.cli.verify.tiny_model import TinyTask, new_model
from lightning_mixedprec.core.draws import switch_off_dropout
from lightning_mixedprec.core.dtensors import whole
from lightning_mixedprec.core.self_check import SelfCheckError, pattern
from lightning_mixedprec.errors import SetupError
from lightning_mixedprec.planning.settings import MeshShape
from lightning_mixedprec.planning.splits import read_splits

MODES = ("tensor", "expert", "context")
MICRO_BATCHES = 2


class Task(TinyTask):
    def __init__(self, tiny, batches):
        super().__init__(new_model(tiny.kind, tiny.config), batches, tiny.rate)
        switch_off_dropout(self)

    def training_step(self, batch, index):
        torch.manual_seed(index)
        return super().training_step(batch, index)


def weights(module):
    return {name: whole(weight.detach()).clone() for name, weight in module.named_parameters()}


def batches_of(tiny, mode, rank):
    return tiny.batches[MICRO_BATCHES * rank * (mode == "expert") :][:MICRO_BATCHES]


def plain_step(tiny, mode, nudge=0.0):
    """Also the limit, which is half the norm."""
    module, shares = Task(tiny, []), range(2 if mode == "expert" else 1)
    with torch.no_grad():
        for weight in module.parameters() if nudge else ():
            weight.mul_(1 + nudge * pattern(weight, weight.shape))
    before = weights(module)
    for rank in shares:
        for index, batch in enumerate(batches_of(tiny, mode, rank)):
            (module.training_step(batch, index) / MICRO_BATCHES / len(shares)).backward()
    limit = float(torch.nn.utils.get_total_norm([p.grad for p in module.parameters() if p.grad is not None])) / 2
    torch.nn.utils.clip_grad_norm_(module.parameters(), limit)
    module.configure_optimizers().step()
    return Update(before, weights(module)), limit


def split_step(tiny, mode, limit):
    """A refusal is returned, which leaves the ranks for the next case."""
    with lightning_hushed(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        module = Task(tiny, batches_of(tiny, mode, dist.get_rank()))
        trainer = L.Trainer(
            strategy=FSDP2Strategy(**{f"{mode}_parallel_size": 2}),
            plugins=[LightningEnvironment()],
            accelerator="cpu",
            devices=2,
            max_steps=1,
            accumulate_grad_batches=MICRO_BATCHES,
            gradient_clip_val=limit,
            use_distributed_sampler=False,
            **QUIET,
        )
        try:
            trainer.fit(module)
        except (SetupError, SelfCheckError) as error:
            if trainer.global_step or f"{mode}_parallel_size=2" not in str(error):
                raise
            return str(error)
    return weights(module)


def verdict_on(mode, tiny, ranks):
    try:  # most have no experts, and the first step of set-up says so with no ranks
        with torch.device("meta"):
            read_splits(tiny.kind(tiny.config), (), MeshShape(**{mode: 2}))
    except ValueError as error:
        return "refused", str(error)
    expected, limit = plain_step(tiny, mode)
    try:
        found = ranks.run(split_step, tiny, mode, limit)
    except RunError as error:
        return "loud", f"{error.message}\n{error.trace[-1500:]}"
    if isinstance(found, str):
        return "refused", found
    found = Update(expected.before, found)
    if in_full_precision(expected, found, set(), None) and (
        differences := in_full_precision(expected, found, set(), plain_step(tiny, mode, 1e-6)[0])
    ):
        return "silent", "; ".join(f"{each.name} {each.text}" for each in differences[:4])
    return "works", f"the update is {distance(expected, found, set()):.0e} off"
