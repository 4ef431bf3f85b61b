"""DeepSpeed's folders. Its optimizer steps flat fp32 buffers, out of which each parameter's master and state are cut.

Note [Flat buffers]
    Each rank saves a part of each buffer. Up to ZeRO stage 2 a buffer is its parameters end to end, and the ranks'
    parts follow each other. In stage 3 every parameter is padded and split evenly, and a rank's part is its pieces
    end to end. `param_shapes` has the names in that order. Without ZeRO there are no names, and each master is found
    by the 16-bit weight that it rounds to. Wherever such weights were saved, each master is checked against its own.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_mixedprec.checkpoint.errors import CheckpointError, damaged
from lightning_mixedprec.checkpoint.format.foreign import DEEPSPEED
from lightning_mixedprec.checkpoint.importing.run import WITHOUT_OPTIMIZER, Run, Unread, read_all, unpickled
from lightning_mixedprec.checkpoint.storage.memory import host_empty
from lightning_mixedprec.core.names import some

_FILE = re.compile(r"(?:(?:bf16_)?zero_pp_rank_(\d+)_)?mp_rank_00_(model|optim)_states\.pt")
_ADAMS_SETTINGS = {"lr", "initial_lr", "betas", "eps", "weight_decay", "bias_correction", "amsgrad", "step"}
_OWN_TO_ENGINE = ("ds_version", "universal_checkpoint_info")


@dataclass(frozen=True)
class _Slot:
    """Where a parameter lies in its buffer. See Note [Flat buffers]."""

    name: str
    shape: tuple[int, ...]
    start: int
    per_rank: int | None = None  # in stage 3

    @property
    def end(self) -> int:
        return self.start + (math.prod(self.shape) if self.per_rank is None else self.per_rank)

    def of(self, parts: Sequence[Unread]) -> Unread:
        sizes = [math.prod(part.shape) for part in parts]
        if (held := sum(sizes) if self.per_rank is None else min(sizes)) < self.end:
            raise CheckpointError(
                f"{self.name} should end at element {self.end} of a buffer that has {held}. A rank's file is from"
                f" another save, or the state was offloaded to NVMe. {WITHOUT_OPTIMIZER}"
            )
        return Unread(parts[0].dtype, self.shape, partial(self._read, parts))

    def _read(self, parts: Sequence[Unread]) -> Tensor:
        result, filled, first = host_empty((math.prod(self.shape),), parts[0].dtype), 0, 0
        for part in parts:
            low, high = max(self.start - first, 0), min(self.end - first, math.prod(part.shape))
            if (count := min(high - low, len(result) - filled)) > 0:
                assert part.read_range is not None
                result[filled : (filled := filled + count)] = part.read_range(low, count)
            first += math.prod(part.shape) if self.per_rank is None else 0
        return result.view(self.shape)


def tagged_folder(path: Path) -> Path | None:
    """The folder with the engine's files: this one, the one that "latest" names, or Lightning's or Accelerate's."""
    tags = [(path / "latest").read_text(encoding="utf-8").strip()] if (path / "latest").is_file() else []
    folders = [path / tag for tag in tags or ("", "checkpoint", "pytorch_model")]
    found = next((folder for folder in folders if any(folder.glob("*model_states.pt"))), None)
    if tags and found is None:
        raise damaged(str(path / "latest"), f"names {tags[0]!r}, which holds no save of DeepSpeed's")
    return found


def read_deepspeed(path: Path, trusted: bool, with_optimizer: bool) -> Run:
    models, ranks = _files(path, trusted)
    first = models[0]
    states = [rank["optimizer_state_dict"] for rank in ranks] or [first["optimizer"] or {}]
    is_split = "fp32_flat_groups" in states[0]
    expected = states[0].get("partition_count", 1)
    if (expected := max(expected) if isinstance(expected, list) else expected) != len(states):
        raise damaged(str(path), f"has the optimizer files of {len(ranks)} rank(s) instead of {expected}")
    weights = {**first["module"], **_frozen(models, first["dp_world_size"] if is_split else None)}
    buffers = _buffers(states)
    slots = _slots(first, states, buffers, is_split)
    for parts, held in zip(buffers, slots, strict=True):
        for slot in held:
            weights[slot.name] = slot.of(parts) if is_split else _checked(slot, parts, weights[slot.name], path)
    for alias, name in (first.get("shared_params") or _aliases(first["module"], is_split)).items():
        if name in weights:
            weights[alias] = weights[name]
        elif is_split:  # `exclude_frozen_parameters` leaves the empty second name of a tied weight behind
            weights.pop(alias, None)
    if hollow := [name for name, value in weights.items() if is_split and _is_hollow(name, value, first)]:
        raise CheckpointError(f"{path} has no values for {some(hollow)}: ZeRO-3 saved no rank's part of them.")

    run = Run(DEEPSPEED, [weights], step=first["global_steps"], loss_scale=_loss_scale(states[0]))
    run.schedulers = [read_all(first["lr_scheduler"])] if first.get("lr_scheduler") else []
    if with_optimizer and states[0]:
        saved = _cut_optimizer(states, slots) if buffers else states[0]
        groups = [_in_torchs_words(group, first["ds_config"]) for group in saved["param_groups"]]
        run.optimizers = [{**saved, "param_groups": groups}]
    # The caller's own entries follow the engine's.
    added = list(first)[list(first).index("ds_version") :]
    client = {key: first[key] for key in added if key not in _OWN_TO_ENGINE}
    if "pytorch-lightning_version" in client:
        run.lightning = read_all(client)
    else:
        run.left_out = list(client)
    return run


def _files(path: Path, trusted: bool) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The models' files and the optimizers', by rank."""
    matches = {file: _FILE.fullmatch(file.name) for file in path.glob("*_states.pt")}
    if others := sorted(file.name for file, match in matches.items() if match is None):
        raise CheckpointError(
            f"{path} is from a run with DeepSpeed's tensor, pipeline or expert parallelism ({some(others)}), whose"
            " files do not say how the model was split. Merge its weights with the code that trained it."
        )
    in_order = sorted((int(match[1] or 0), match[2], file) for file, match in matches.items() if match)
    models, ranks = (
        [unpickled(file, trusted) for _, of, file in in_order if of == kind] for kind in ("model", "optim")
    )
    if not ranks and models[0].get("param_shapes"):
        raise damaged(str(path), "has none of the *_optim_states.pt files, which hold the fp32 weights")
    return models, ranks


def _buffers(states: Sequence[Mapping[str, Any]]) -> list[list[Unread]]:
    """For each buffer of masters, the ranks' parts. With no ZeRO and no 16 bits there is none."""

    def own(state: Mapping[str, Any]) -> list[Unread]:
        if "fp32_groups" in state:  # a buffer for each parameter
            return [master for group in state["fp32_groups"] for master in group]
        keys = ("fp32_flat_groups", "single_partition_of_fp32_groups", "fp32_groups_flat")
        return next((state[key] for key in keys if key in state), [])

    return [list(parts) for parts in zip(*map(own, states), strict=True)]


def _slots(
    model: Mapping[str, Any], states: Sequence[Mapping[str, Any]], buffers: list[list[Unread]], is_split: bool
) -> list[list[_Slot]]:
    if not model.get("param_shapes"):
        named = {value: name for name, value in reversed(model["module"].items()) if isinstance(value, Unread)}
        unclaimed = {name: value for value, name in reversed(named.items()) if name not in model["buffer_names"]}
        return [list(_recognised(parts, unclaimed, 2 * len(states))) for parts in buffers]
    slots: list[list[_Slot]] = []
    for number, (shapes, parts) in enumerate(zip(model["param_shapes"], buffers, strict=True)):
        gaps = (states[0].get("param_alignment_paddings") or {number: [0] * len(shapes)})[number]
        slots.append([])
        start = 0
        for (name, shape), gap in zip(shapes.items(), gaps, strict=True):
            per_rank = -(-math.prod(shape) // len(parts)) if is_split else None
            slots[-1].append(_Slot(name, tuple(shape), start, per_rank))
            start = slots[-1][-1].end + gap
        if is_split and any(part.shape != (start,) for part in parts):
            raise CheckpointError(
                f"The parameters from {next(iter(shapes))} on need {start} elements on each rank, and the files have"
                f" {sorted({part.shape[0] for part in parts})}. They are not of one save, or not split evenly."
            )
    return slots


def _recognised(parts: list[Unread], unclaimed: dict[str, Unread], padding: int) -> Iterator[_Slot]:
    """Takes the weights that it finds out of `unclaimed`."""
    start, size = 0, sum(math.prod(part.shape) for part in parts)
    while start < size:
        slots = (_Slot(name, value.shape, start) for name, value in unclaimed.items())
        fitting = [slot for slot in slots if start < slot.end <= size and _begins_as(slot, parts, unclaimed[slot.name])]
        found = [slot for slot in fitting if _rounds_to(slot.of(parts).read(), unclaimed[slot.name].read())]
        if not found and start and size - start < padding:
            return
        if len(found) != 1:
            raise CheckpointError(
                "Without ZeRO, DeepSpeed does not name its fp32 weights, and one of them matches "
                f"{some(slot.name for slot in found) or 'none'} of the saved model. Save the run with ZeRO stage 1."
            )
        yield found[0]
        del unclaimed[found[0].name]
        start = found[0].end


def _begins_as(slot: _Slot, parts: list[Unread], weight: Unread) -> bool:
    count = min(16, math.prod(slot.shape))
    head = weight.read_range(0, count) if weight.read_range else weight.read().flatten()[:count]
    return _rounds_to(_Slot(slot.name, (count,), slot.start).of(parts).read(), head)


def _rounds_to(master: Tensor, weight: Tensor) -> bool:
    """Kernels break ties in different ways, so this takes either neighbour."""
    if not weight.is_floating_point():
        return False
    limits = torch.finfo(weight.dtype)
    return torch.allclose(weight.float(), master.float(), limits.eps, limits.tiny * limits.eps, equal_nan=True)


def _checked(slot: _Slot, parts: list[Unread], weight: Unread, path: Path) -> Unread:
    master = slot.of(parts)

    def read() -> Tensor:
        if not _rounds_to(value := master.read(), weight.read()):
            raise CheckpointError(
                f"In {path}, the fp32 master of {slot.name} is not the weight that the model's file has, so nothing"
                " was written. Its files are not all of one save. Use another."
            )
        return value

    return Unread(master.dtype, master.shape, read)


def _frozen(models: Sequence[Mapping[str, Any]], ranks: int | None) -> dict[str, Unread]:
    """`ranks` is given for stage 3. The other stages have these whole in the module's state."""
    shapes = models[0].get("frozen_param_shapes")
    if ranks is None or not shapes:
        return {}
    if len(models) != ranks:
        raise CheckpointError(
            f"The frozen weights are in the model files of {ranks} ranks, and {len(models)} are here."
        )
    slots = [_Slot(name, tuple(shape), 0, -(-math.prod(shape) // ranks)) for name, shape in shapes.items()]
    return {slot.name: slot.of([model["frozen_param_fragments"][slot.name] for model in models]) for slot in slots}


def _aliases(module: Mapping[str, Any], is_split: bool) -> dict[str, str]:
    """Names that share their values with an earlier one."""
    first: dict[Unread, str] = {}
    pairs = {name: first.setdefault(value, name) for name, value in module.items() if isinstance(value, Unread)}
    return {} if is_split else pairs


def _is_hollow(name: str, value: Any, model: Mapping[str, Any]) -> bool:
    return isinstance(value, Unread) and value.shape == (0,) and name not in model["buffer_names"]


def _cut_optimizer(states: Sequence[Mapping[str, Any]], slots: list[list[_Slot]]) -> dict[str, Any]:
    inner = [state.get("base_optimizer_state", state.get("optimizer_state_dict")) for state in states]
    if not isinstance(inner[0], dict):
        raise CheckpointError(f"An elastic checkpoint does not hold its optimizer's settings. {WITHOUT_OPTIMIZER}")
    keys = [key for group in inner[0]["param_groups"] for key in group["params"]]
    held = dict(zip(keys, slots, strict=True))
    state: dict[str, dict[str, Any]] = {slot.name: {} for buffer in slots for slot in buffer}
    for key in keys:
        for field, value in inner[0]["state"].get(key, {}).items():
            parts = [rank["state"][key][field] for rank in inner]
            if field == "step" and len(steps := set(map(int, read_all(parts)))) > 1:
                raise CheckpointError(f"The ranks' files are from the steps {sorted(steps)}, not of one save.")
            is_flat = isinstance(value, Unread) and value.shape != () and field != "step"
            for slot in held[key]:
                state[slot.name][field] = slot.of(parts) if is_flat else value
    groups = [
        {key: value for key, value in group.items() if key != "param_names"}
        | {"params": [slot.name for key in group["params"] for slot in held[key]]}
        for group in inner[0]["param_groups"]
    ]
    return {"state": state, "param_groups": groups}


def _in_torchs_words(group: dict[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """For `FusedAdam` and `DeepSpeedCPUAdam`, which keep the kind of weight decay in the config alone."""
    if "bias_correction" not in group:
        return group
    numbers = {key for key, value in group.items() if isinstance(value, float)}
    if others := sorted(numbers - _ADAMS_SETTINGS):
        raise CheckpointError(f"The optimizer has {some(others)}, so it is not Adam. {WITHOUT_OPTIMIZER}")
    group, named = dict(group), config.get("optimizer") or {}
    if kind := named.get("type", "").lower():
        group["decoupled_weight_decay"] = kind == "adamw" or named.get("params", {}).get("adam_w_mode", True)
    if group["bias_correction"]:
        del group["bias_correction"]
        group |= {"amsgrad": False, "maximize": False}
    return group


def _loss_scale(state: Mapping[str, Any]) -> dict[str, Any] | None:
    if not state.get("dynamic_loss_scale"):
        return None
    scaler = vars(state["loss_scaler"]) if "loss_scaler" in state else state
    return {
        "scale": float(scaler["cur_scale"]),
        "growth_factor": float(scaler["scale_factor"]),
        "backoff_factor": 1 / scaler["scale_factor"],
        "growth_interval": scaler["scale_window"],
        "_growth_tracker": (scaler["cur_iter"] - scaler["last_overflow_iter"] - 1) % scaler["scale_window"],
    }
