"""The real strategy on a 70 B Llama as rank 0 of 512, beside what the planner says that it costs.

    python benchmarks/fake_70b.py

Torch's fake process group stands for the other ranks, and its fake tensors for the memory, so this runs on a laptop.
It confirms sizes and traffic. It says nothing of speed or of numerical results.
"""

import argparse
import sys
from dataclasses import replace
from functools import partial

import lightning as L
import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # registers the backend
from counting import Collectives, group_size, tensors_in
from llama import SHAPES, Llama, Pretraining, quiet_trainer
from machine import be_quiet, table
from torch._guards import active_fake_mode
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from lightning_mixedprec import FSDP2Strategy, GradientMonitor, MasterAdamW, MasterWeightGuard, make_plan

# The precision, the optimizer, and the strategy's arguments.
RUNS = {
    "B": ("bf16-mixed", partial(torch.optim.AdamW, fused=True), {}),
    "A": ("bf16-true", partial(MasterAdamW, fused=False), {}),
    "B, 8 replicas": ("bf16-mixed", partial(torch.optim.AdamW, fused=True), {"replicate_size": 8}),
}
SMALLEST_FAKE = 4096
# The planner leaves out the step's one small all-reduce.
SLACK = 16_000


class Pretend(TorchDispatchMode):
    """Weights and activations are fake. Scalars and bookkeeping are real, and every other rank has the same ones."""

    def __init__(self):
        super().__init__()
        self.fake = FakeTensorMode(allow_non_fake_inputs=True)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented
        tensors = tensors_in((args, kwargs))
        # DTensor works out shapes under a fake mode of its own.
        if not tensors and _is_large(args, kwargs) and active_fake_mode() is None:
            with self.fake:
                return func(*args, **kwargs)
        if func is torch.ops.c10d.allreduce_.default and not isinstance(tensors[0], FakeTensor):
            tensors[0].mul_(group_size(args))
        return tree_map_only(FakeTensor, self._real_if_scalar, func(*args, **kwargs))

    def _real_if_scalar(self, tensor):
        return torch.ones((), dtype=tensor.dtype) if tensor.ndim == 0 and tensor.fake_mode is self.fake else tensor


def _is_large(args, kwargs):
    is_float = (kwargs.get("dtype") or torch.float32).is_floating_point
    return is_float and bool(args) and isinstance(args[0], list) and torch.Size(args[0]).numel() >= SMALLEST_FAKE


def held(tensors):
    """The bytes of the storages behind this rank's tensors, padding included."""
    parts = (tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in tensors)
    return sum(storage.nbytes() for storage in {part.untyped_storage() for part in parts})


class Measure(L.Callback):
    """Over the third step, the first with no extra checks between the ranks."""

    def __init__(self):
        self.collectives, self.found = Collectives(), {}

    def on_train_batch_start(self, trainer, module, batch, index):
        if index == 2:
            self.collectives.__enter__()

    @torch.no_grad()
    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if index == 2:
            self.collectives.__exit__(None, None, None)
            states = trainer.optimizers[0].state.values()
            self.found = {
                "weights": held(module.parameters()),
                "master": held(state["master_param"] for state in states if "master_param" in state),
                "gradients": held(parameter.grad for parameter in module.parameters()),
                "moments": held(state[name] for state in states for name in ("exp_avg", "exp_avg_sq")),
                **{kind: self.collectives.received[kind] for kind in ("gather", "reduce_scatter", "all_reduce")},
            }


def planned(shape, ranks, precision, optimizer, arguments):
    with torch.device("meta"):
        plan = make_plan(Llama(shape), precision, ranks=ranks, **arguments)
    budget = plan.budget(optimizer.func).to_dict()
    return budget | budget["traffic"]


def measured(shape, ranks, precision, optimizer, arguments):
    callbacks = [MasterWeightGuard(), GradientMonitor(), measure := Measure()]
    options = {"accelerator": "cpu", "devices": 1, "num_nodes": ranks, "gradient_clip_val": 1.0}
    trainer = quiet_trainer(strategy=FSDP2Strategy(**arguments), precision=precision, callbacks=callbacks, **options)
    batches = torch.utils.data.DataLoader(torch.zeros(3, 1, 9, dtype=torch.int64), batch_size=None)
    with Pretend():
        trainer.fit(Pretraining(Llama(shape), optimizer), batches)
    return measure.found


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--ranks", type=int, default=512)
    parser.add_argument("--layers", type=int, default=SHAPES["70b"].layers)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    options = parser.parse_args()
    be_quiet()
    dist.init_process_group("fake", rank=0, world_size=options.ranks, store=dist.HashStore())
    shape, rows, wrong = replace(SHAPES["70b"], layers=options.layers), [], []
    for name in options.only:
        expected, found = planned(shape, options.ranks, *RUNS[name]), measured(shape, options.ranks, *RUNS[name])
        for what, count in found.items():
            rows.append({"run": name, "bytes of": what, "planned": f"{expected[what]:,}", "found": f"{count:,.0f}"})
            if abs(count - expected[what]) > (SLACK if what == "all_reduce" else 1):
                wrong.append(f"{what} under {name}")
    print(f"{shape}, rank 0 of {options.ranks}. Traffic is what the rank receives in a step.\n\n{table(rows)}")
    if wrong:
        sys.exit(f"The plan is wrong about {', '.join(wrong)}.")


if __name__ == "__main__":
    main()
