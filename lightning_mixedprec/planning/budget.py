"""What a plan costs: bytes on each rank, traffic in each step, and whether the optimizer makes it safe."""

import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import torch

from lightning_mixedprec.core.dtypes import HALF_DTYPES, dtype_name, holds_exactly
from lightning_mixedprec.core.names import some
from lightning_mixedprec.core.parsing import parse_choice, parse_count, parse_switch
from lightning_mixedprec.planning.optimizer_state import OptimizerState
from lightning_mixedprec.planning.settings import BY_PRECISION

if TYPE_CHECKING:
    from lightning_mixedprec.planning.plan import Plan, Row

# The share of a device's memory that `reshard_after_forward="auto"` gives to a whole working copy.
_RESIDENT_SHARE = 0.1
_ASSUMED_MEMORY = 80 * 2**30  # in a budget, which has no device


@dataclass(frozen=True)
class Traffic:
    """The bytes that one rank receives in one optimizer step. It sends as many."""

    gather: int
    reduce_scatter: int
    all_reduce: int

    @property
    def total(self) -> int:
        return self.gather + self.reduce_scatter + self.all_reduce


@dataclass(frozen=True)
class Budget:
    """Bytes on the rank that holds most. Activations and the buffers of collectives are not counted."""

    optimizer: str
    weights: int  # with buffers
    master: int
    gradients: int
    accumulator: int  # the fp32 sum of micro-batches, where the gradients cannot be it
    moments: int
    working_copy: int  # at its largest; an update frees it
    traffic: Traffic
    pattern: str  # "A", "B" or "risky"
    exposed: tuple[str, ...]  # the weights whose small updates would round away
    problem: str | None

    @property
    def resident(self) -> int:
        return self.weights + self.master + self.gradients + self.accumulator + self.moments

    @property
    def safe(self) -> bool:
        return self.problem is None

    def to_dict(self) -> dict[str, Any]:
        """The budget as plain JSON values."""
        traffic = {**asdict(self.traffic), "total": self.traffic.total}
        derived = {"traffic": traffic, "exposed": list(self.exposed), "resident": self.resident, "safe": self.safe}
        return {**asdict(self), **derived}


@dataclass(frozen=True)
class Assignment:
    """Built optimizers, each parameter group of which is sized for the weights that it holds."""

    optimizers: Sequence[torch.optim.Optimizer]
    names: Mapping[torch.Tensor, str]

    def states(self, options: Mapping[str, Any]) -> dict[str, OptimizerState]:
        states: dict[str, OptimizerState] = {}
        # A ChainedOptimizer is sized by its members.
        for optimizer in [member for one in self.optimizers for member in vars(one).get("optimizers", [one])]:
            accepted = inspect.signature(type(optimizer)).parameters.keys() & optimizer.defaults.keys()
            for group in optimizer.param_groups:
                state = OptimizerState(optimizer, {**{key: group[key] for key in accepted & group.keys()}, **options})
                states |= {self.names[weight]: state for weight in group["params"] if weight in self.names}
        return states


def budget_for(
    plan: "Plan",
    optimizer: Any,
    options: Mapping[str, Any],
    accumulate_grad_batches: object,
    reshard_after_forward: object,
    reduce_every: object,
    prefetch: object,
) -> Budget:
    if isinstance(optimizer, Assignment):
        states = optimizer.states(options)
    else:
        states = dict.fromkeys((row.name for row in plan.rows), OptimizerState(optimizer, options))
    batches = parse_count(accumulate_grad_batches, "accumulate_grad_batches")
    once = parse_choice(reduce_every, "reduce_every", ("microbatch", "step")) == "step" and plan.mesh.sharded
    kept_over = _kept_over(plan, reshard_after_forward)
    master = moments = 0.0
    gradients = accumulator = 0
    exposed = []
    trainable = [row for row in plan.rows if row.trainable]
    for row in trainable:
        elements = plan.elements_per_rank(row)
        gradients += elements * row.storage.itemsize
        if batches > 1 and once and row.group is not None:
            accumulator += math.prod(row.shape) // (row.split * row.expert_split) * row.reduce.itemsize
        elif batches > 1 and row.storage in HALF_DTYPES:
            accumulator += elements * torch.float32.itemsize
        if (state := states.get(row.name)) is None:
            continue
        kept = state.of(row.storage, row.shape)
        master += elements * kept.master
        if state.is_whole:
            elements = math.prod(row.shape)
        moments += elements * kept.moments
        if len(row.shape) > 1 and elements:
            moments += elements / row.shape[-1] * kept.moments_by_row + row.shape[-1] * kept.moments_by_column
        if row.storage in HALF_DTYPES and not (
            state.unscales_in_fp32 if row.storage == torch.float16 else kept.guarded
        ):
            exposed.append(row)
    in_16_bits = any(row.storage in HALF_DTYPES for row in trainable)
    return Budget(
        optimizer=" + ".join(dict.fromkeys(state.name for state in states.values())),
        weights=plan.weight_bytes,
        master=round(master),
        gradients=gradients,
        accumulator=accumulator,
        moments=round(moments),
        working_copy=_working_copy(plan, kept_over, max(parse_count(prefetch, "prefetch", 0), 1)),
        traffic=_traffic(
            plan, kept_over, 1 if kept_over == 1 else batches, 1 if once else batches, once and batches > 1
        ),
        pattern="risky" if exposed else "A" if in_16_bits else "B",
        exposed=tuple(row.name for row in exposed),
        problem=_problem(states[exposed[0].name].name, exposed) if exposed else None,
    )


def whole_working_copy(plan: "Plan") -> int:
    return sum(gathered_bytes(plan, rows) for rows in plan.groups.values())


def fits_resident(plan: "Plan", memory: int) -> bool:
    return whole_working_copy(plan) <= _RESIDENT_SHARE * memory


def _kept_over(plan: "Plan", reshard_after_forward: object) -> int:
    """Over how many ranks a block is spread between forward and backward."""
    if str(reshard_after_forward).strip().lower() == "auto":
        reshard_after_forward = not fits_resident(plan, _ASSUMED_MEMORY)
    switch = parse_switch(reshard_after_forward, default=True)
    if switch is not None:
        return plan.mesh.shard if switch else 1
    ranks = parse_count(reshard_after_forward, "reshard_after_forward", 2)
    if plan.mesh.shard > 1 and plan.mesh.shard % ranks:
        raise ValueError(f"reshard_after_forward={ranks} does not divide the {plan.mesh.shard} ranks of the shards.")
    return min(ranks, plan.mesh.shard)


def gathered_bytes(plan: "Plan", rows: list["Row"]) -> int:
    return sum(plan.elements_per_rank(row) * plan.shards_of(row) * row.compute.itemsize for row in rows)


def _working_copy(plan: "Plan", kept_over: int, ahead: int) -> int:
    if not plan.mesh.sharded:  # autocast's copies, which the backward pass keeps
        cast = [row for row in plan.parameters if row.compute != row.storage]
        return sum(math.prod(row.shape) * row.compute.itemsize for row in cast)
    blocks = {path: gathered_bytes(plan, rows) for path, rows in plan.groups.items()}
    root, total = blocks.pop("", 0), sum(blocks.values())
    sizes = list(blocks.values())
    running = max((sum(sizes[at : at + 1 + ahead]) for at in range(len(sizes))), default=0)  # with those prefetched
    waiting = 0 if kept_over == plan.mesh.shard else (total - running) // kept_over
    return root + running + waiting


def _traffic(plan: "Plan", kept_over: int, gathers: int, reductions: int, held_back: bool) -> Traffic:
    shard, replicas = plan.mesh.shard, plan.mesh.replicate
    gather = reduced = sent = 0.0
    narrow = plan.exchanges and not held_back
    for path, rows in plan.groups.items():
        for row in rows:
            ranks, elements = plan.shards_of(row), plan.elements_per_rank(row)
            again = 1 - 1 / min(kept_over, ranks) if path else 0  # the root stays gathered for its backward pass
            gather += gathered_bytes(plan, [row]) * (1 - 1 / ranks + again)
            if row.trainable:
                reduced += elements * row.reduce.itemsize
                dtype = row.compute if narrow and holds_exactly(row.reduce, row.compute) else row.reduce
                sent += elements * dtype.itemsize * (ranks - 1)
    whole = sum(math.prod(row.shape) * row.reduce.itemsize for row in plan.rows if row.trainable and row.group is None)
    all_reduce = 2 * (1 - 1 / replicas) * reduced * reductions + 2 * (1 - 1 / (shard * replicas)) * whole
    return Traffic(round(gather * gathers), round(sent * reductions), round(all_reduce))


def _problem(optimizer: str, exposed: list["Row"]) -> str:
    dtype = exposed[0].storage
    lack = "no fp32 master, or without unscaling in fp32" if dtype == torch.float16 else "no fp32 master"
    wide = f'precision="{"16" if dtype == torch.float16 else "bf16"}-mixed"'
    fix = f"Use {wide}" if exposed[0].rule == BY_PRECISION else f"Leave {exposed[0].rule} out, under {wide},"
    masters = "master_weights=True" if optimizer == "MasterAdamW" else "MasterAdamW"
    if optimizer != "MasterAdamW" and dtype == torch.bfloat16:
        masters = "MasterAdamW or FSDP2Strategy(master_weights=True)"
    return (
        f"{optimizer} would update {len(exposed)} {dtype_name(dtype)} parameters with {lack} "
        f"({some((row.name for row in exposed), 2)}).\nSmall updates will round away.\n"
        f"{fix} for fp32 storage, or {masters} to keep 16-bit storage."
    )
