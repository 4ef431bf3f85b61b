"""Writing another trainer's run as a sharded checkpoint, in one process that holds one tensor at a time."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import torch

from lightning_mixedprec.checkpoint.after_import.optimizers import AS_MODEL, AS_OPTIMIZER, IMPORTED, orders, shape_of
from lightning_mixedprec.checkpoint.errors import (
    FORMAT_VERSION,
    CheckpointError,
    CheckpointNotFoundError,
    checkpoint_ranks,
)
from lightning_mixedprec.checkpoint.format import foreign, index, sharded, tree
from lightning_mixedprec.checkpoint.format.chunks import Chunk, Stored, write_bytes, write_tensor
from lightning_mixedprec.checkpoint.format.record import summarize
from lightning_mixedprec.checkpoint.importing.accelerate import read_accelerate
from lightning_mixedprec.checkpoint.importing.distributed import read_torchtitan
from lightning_mixedprec.checkpoint.importing.run import Run, Unread, expecting_layout, read_all
from lightning_mixedprec.checkpoint.storage import atomic
from lightning_mixedprec.checkpoint.storage.path import StoragePath
from lightning_mixedprec.core.dtypes import dtype_name
from lightning_mixedprec.core.names import canonical, join, some

# A rank checks all of each chunk that it takes rows from.
_CHUNK_BYTES = 16 << 20
# The release whose layout `_counters` has. Later ones migrate it.
_LIGHTNING = "2.6.0"


def import_checkpoint(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    prefixes: Sequence[str] | None = None,
    *,
    order: str | Sequence[str] | None = None,
    step: int | None = None,
    with_optimizer: bool = True,
    trusted: bool = False,
    progress: bool = True,
) -> list[str]:
    """Returns lines that say what was carried, and what was not.

    `prefixes` has each saved model's path in the LightningModule. `order` is needed where an optimizer's file only
    numbers its parameters: `AS_MODEL`, `AS_OPTIMIZER`, or their names, group after group.
    """
    place, target = StoragePath.of(source), StoragePath.of(out)
    if not place.is_local:
        raise ValueError(f"import reads from a local or mounted folder. Copy {place} to one first.")
    if not place.is_folder():
        raise CheckpointNotFoundError(f"There is no folder {place}. Name the folder that the trainer saved.")
    if target.is_file() or target.names():
        raise FileExistsError(f"{target} exists already. Choose a new path.")
    with expecting_layout(place):
        run = _read(place, trusted, with_optimizer)
        optimizers = [_with_own_names(saved) for saved in run.optimizers]
    _check_order(optimizers, order)
    if order is not None and not isinstance(order, str):
        optimizers, order = _named_in_order(optimizers, order, run.models), None
    if step is not None and run.lightning:
        raise ValueError("This checkpoint has Lightning's own counters, so it takes no --step.")
    run.optimizers, run.step = optimizers, _step_of(run, optimizers) if step is None else step
    prefixes = _prefixes(run, prefixes)
    checkpoint = _checkpoint(run, prefixes, order)
    _write(checkpoint, target, progress)
    return list(_report(run, prefixes, order))


def _read(place: StoragePath, trusted: bool, with_optimizer: bool) -> Run:
    if (place / atomic.INDEX).is_file():
        return read_torchtitan(Path(place.path), trusted, with_optimizer)
    if (trainer := foreign.writer_of(place)) is None:
        foreign.refuse_other_folder(place)
        raise CheckpointError(f"{place} is no checkpoint of Accelerate, DeepSpeed, torchtitan or transformers.")
    return read_accelerate(Path(place.path), trainer, trusted, with_optimizer)


def _is_named(saved: dict[str, Any]) -> bool:
    return all(isinstance(key, str) for group in saved["param_groups"] for key in group["params"])


def _renamed(saved: dict[str, Any], name: Callable[[Any], Any]) -> dict[str, Any]:
    groups = [{**group, "params": [name(key) for key in group["params"]]} for group in saved["param_groups"]]
    listed = [key for group in saved["param_groups"] for key in group["params"]]
    if others := saved["state"].keys() - set(listed):
        raise CheckpointError(
            f"The optimizer has state that belongs to no parameter ({some(map(str, others))}). Pass --no-optimizer."
        )
    return {"state": {name(key): entry for key, entry in saved["state"].items()}, "param_groups": groups}


def _with_own_names(saved: dict[str, Any]) -> dict[str, Any]:
    """Torch keeps the names of an optimizer that was given `named_parameters()`. Counters become tensors."""
    groups, names = read_all(saved["param_groups"]), {}
    if all("param_names" in group or not group["params"] for group in groups):
        names = {key: name for g in groups for key, name in zip(g["params"], g.get("param_names", ()), strict=True)}
    state = {key: dict(entry) for key, entry in saved.get("state", {}).items()}
    for group in groups:
        group.pop("param_names", None)
        for entry in filter(None, map(state.get, group["params"])):
            if (step := read_all(entry.get("step", group.get("step")))) is not None and "exp_avg_sq" in entry:
                entry["step"] = torch.tensor(float(step), dtype=torch.float32, device="cpu")
    return _renamed({"state": state, "param_groups": groups}, lambda key: names.get(key, key))


def _check_order(optimizers: list[dict[str, Any]], order: object) -> None:
    """See Note [State with no names]."""
    is_named = all(map(_is_named, optimizers))
    if is_named and order is not None:
        raise ValueError("The checkpoint names its optimizer's parameters, or has none, so it takes no --order.")
    if not is_named and order is None:
        several = "\nconfigure_optimizers must return the optimizers in the order in which they were prepared."
        raise ValueError(
            "The saved optimizer only numbers its parameters, so two of one shape could get each other's state. Look"
            f" at how that run built it, and add the one that is true:\n{orders(AS_MODEL, AS_OPTIMIZER)}"
            f"{several if len(optimizers) > 1 else ''}"
        )


def _named_in_order(
    optimizers: list[dict[str, Any]], order: Sequence[str], models: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    keys = [[key for group in saved["param_groups"] for key in group["params"]] for saved in optimizers]
    if len(order) != sum(map(len, keys)):
        raise ValueError(f"--order has {len(order)} names, and the optimizer has {sum(map(len, keys))} parameters.")
    named, remaining = [], iter(order)
    for number, (saved, own) in enumerate(zip(optimizers, keys, strict=True)):
        names = dict(zip(own, remaining, strict=False))
        if twice := [name for name, count in Counter(names.values()).items() if count > 1]:
            raise ValueError(f"--order has {some(twice)} more than once.")
        named.append(_renamed(saved, names.__getitem__))
        weights = models[min(number, len(models) - 1)]
        for name, entry in named[-1]["state"].items():
            if name in weights and "exp_avg" in entry and shape_of(entry) != weights[name].shape:
                raise ValueError(
                    f"--order puts {name}, of shape {weights[name].shape}, where the state has {shape_of(entry)}."
                )
    return named


def _step_of(run: Run, optimizers: list[dict[str, Any]]) -> int:
    """Accelerate saves no count of its own, and steps its schedulers once for each rank."""
    counts = [read_all(entry["step"]) for saved in optimizers for entry in saved["state"].values() if "step" in entry]
    if run.step is None and not counts:
        moved = [saved["last_epoch"] for saved in run.schedulers if "last_epoch" in saved]
        hint = f" Its scheduler was stepped {moved[0]} times, which under Accelerate is once a rank." if moved else ""
        raise ValueError(
            "Nothing that was read counts the run's steps, so your schedule would start over. Give the optimizer steps"
            f" so far with --step N.{hint}"
        )
    return run.step if run.step is not None else max(map(int, counts))


def _prefixes(run: Run, given: Sequence[str] | None) -> list[str]:
    default = ["" if run.lightning else "model"]
    prefixes = default if given is None else [canonical(prefix.strip().strip(".")) for prefix in given]
    if len(set(prefixes)) != len(run.models) or len(prefixes) != len(run.models):
        raise ValueError(
            f"The checkpoint has {len(run.models)} model(s). Give each one's attribute in your LightningModule, in the"
            " order in which they were prepared, as in --prefix generator --prefix critic."
        )
    if len(prefixes) > 1 and len(prefixes) != len(run.optimizers) and any(map(_is_named, run.optimizers)):
        raise ValueError("The checkpoint does not say which model each optimizer trains. Pass --no-optimizer.")
    return prefixes


def _checkpoint(run: Run, prefixes: list[str], order: str | None) -> dict[str, Any]:
    def path(prefix: str, name: Any) -> Any:
        # Lightning before 2.1 gave DeepSpeed a wrapper around the module.
        return join(prefix, canonical(name).removeprefix("_forward_module.")) if isinstance(name, str) else name

    pairs = zip(prefixes, run.models, strict=True)
    weights = {path(prefix, name): value for prefix, model in pairs for name, value in model.items()}
    optimizers = [
        {IMPORTED: _renamed(saved, partial(path, prefixes[min(number, len(prefixes) - 1)]))}
        for number, saved in enumerate(run.optimizers)
    ]
    imported = {"trainer": run.trainer, "prefixes": prefixes, "step": run.step or 0, "has_loops": bool(run.lightning)}
    imported["order"] = order
    global_step = (run.step or 0) * max(1, len(optimizers))  # Lightning counts each optimizer's
    return {
        "epoch": 0,
        "global_step": global_step,
        "pytorch-lightning_version": _LIGHTNING,
        "loops": _counters(global_step, run.step or 0),
        "lr_schedulers": [],
        **run.lightning,
        **({"MixedPrecision": run.loss_scale} if run.loss_scale else {}),
        "state_dict": weights,
        "optimizer_states": optimizers,
        "imported_schedulers": run.schedulers,
        tree.RECORD: {"format": FORMAT_VERSION, "world_size": 1, "plan": None, IMPORTED: imported},
    }


def _counters(global_step: int, step: int) -> dict[str, Any]:
    """Those behind `global_step`. The epoch and the batch follow from the loader's length, once that is known."""

    def progress(*stages: str) -> dict[str, Any]:
        return {"total": dict.fromkeys(stages, global_step), "current": dict.fromkeys(stages, 0)}

    steps = {"step": progress("ready", "completed"), "zero_grad": progress("ready", "started", "completed")}
    fit = {
        "epoch_loop.state_dict": {"_batches_that_stepped": step},
        "epoch_loop.automatic_optimization.optim_progress": {"optimizer": steps},
        "epoch_loop.manual_optimization.optim_step_progress": progress("ready", "completed"),
    }
    return {"fit_loop": fit, "validate_loop": {}, "test_loop": {}, "predict_loop": {}}


@dataclass
class _Stream(sharded.Snapshot):
    """Reads each tensor only to write it."""

    tensors: dict[str, tuple[tree.Path, Unread]]
    advance: Callable[[int], object]

    def write_file(self, file: StoragePath) -> index.Index:
        items, paths = {}, {key: path for key, (path, _) in self.tensors.items()}
        written: dict[Unread, tuple[Chunk, ...]] = {}
        with atomic.durable(file) as stream:
            for key, (path, tensor) in self.tensors.items():
                if tensor not in written:
                    written[tensor] = self._chunks(stream, file.name, tensor)
                # State with no name is read into the shards of any parameter of its shape.
                items[key] = Stored(tensor.dtype, tensor.shape, written[tensor], path[0] == "optimizer_states")
            items[sharded.SKELETON] = Stored(None, (), (write_bytes(stream, file.name, self.skeleton),))
            paths[sharded.SKELETON] = (sharded.SKELETON,)
            return index.Index({}, {file.name: stream.tell()}, items, paths)

    def _chunks(self, stream: IO[bytes], file: str, tensor: Unread) -> tuple[Chunk, ...]:
        value = tensor.read()
        self.advance(value.nbytes)
        if value.nbytes <= _CHUNK_BYTES:
            return (write_tensor(stream, file, value, (0,) * value.ndim),)
        rows, rest = max(1, _CHUNK_BYTES // value[0].nbytes), (0,) * (value.ndim - 1)
        return tuple(
            write_tensor(stream, file, value[at : at + rows], (at, *rest)) for at in range(0, len(value), rows)
        )


def _write(checkpoint: dict[str, Any], target: StoragePath, progress: bool) -> None:
    from tqdm.auto import tqdm

    tensors: dict[str, tuple[tree.Path, Unread]] = {}

    def take(path: tree.Path, value: Any) -> Any:
        if not isinstance(value, Unread):
            return value
        tensors[key := ".".join(map(str, path))] = path, value
        return tree.hole(key)

    skeleton = tree.pickled(tree.rebuild(checkpoint, (), take))
    total = sum(math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in {each for _, each in tensors.values()})
    with tqdm(total=total, desc="Importing", unit="B", unit_scale=True, disable=not progress) as bar:
        _Stream({}, skeleton, summarize(checkpoint), tensors, bar.update).write(target, checkpoint_ranks())


def _report(run: Run, prefixes: list[str], order: str | None) -> Iterator[str]:
    yield f"From        {run.trainer}"
    for prefix, model in zip(prefixes, run.models, strict=True):
        counts = Counter(dtype_name(value.dtype) for value in model.values() if isinstance(value, Unread))
        listed = ", ".join(f"{count} {dtype}" for dtype, count in counts.items())
        yield f"Weights     {listed} tensors, for {f'self.{prefix}' if prefix else 'the module itself'}"
    for saved in run.optimizers:
        fields = sorted({field for entry in saved["state"].values() for field in entry})
        how = "by name" if _is_named(saved) else f"in the order of your {order}"
        yield f"Optimizer   settings, and {', '.join(fields) or 'no state'} of {len(saved['state'])} parameters, {how}"
    yield f"Step        {run.step}"
    if run.loss_scale:
        yield f"Loss scale  {run.loss_scale['scale']:g}"
    if run.lightning:
        yield f"Lightning   {', '.join(run.lightning)}"
    missing = [] if run.optimizers else ["an optimizer: yours starts afresh"]
    groups = [group for saved in run.optimizers for group in saved["param_groups"]]
    if any(
        "betas" in group and group.get("weight_decay") and "decoupled_weight_decay" not in group for group in groups
    ):
        missing.append("whether weight decay was Adam's or AdamW's: your optimizer decides")
    missing.append("random numbers, the order of the data, and the gradients of an open accumulation window")
    if not run.lightning:
        missing.append("the schedule's code: fit moves your scheduler to this step, and compares the learning rate")
    if run.left_out:
        missing.append(some(run.left_out, 20))
    yield from (f"Not carried {what}" for what in missing)
