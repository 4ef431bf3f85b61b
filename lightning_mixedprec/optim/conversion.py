"""Turning a saved optimizer state into the one that a live optimizer would hold, bit for bit."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial
from torch.optim import Optimizer

from lightning_mixedprec.core.dtensors import laid_out_as, like, local
from lightning_mixedprec.core.dtypes import HALF_DTYPES, dtype_name, holds_exactly
from lightning_mixedprec.optim.families import Family, family_of, master_dtype, moment_dtypes
from lightning_mixedprec.optim.formats import MASTER, MOMENTS, join, round_bf16, split
from lightning_mixedprec.optim.saved_groups import live_adam_family, saved_adam_family, translate_group

# torch keeps these as scalars in a dtype of their own, even for a parameter that is a scalar too.
_COUNTERS = ("step", "mu_product", "eta", "mu")


def shard_for(parameter: Tensor, value: Tensor) -> Tensor:
    """The part of `value` that belongs with this rank's part of `parameter`."""
    if value.shape != parameter.shape:
        raise ValueError(
            f"A value of shape {tuple(value.shape)} does not fit a parameter of shape {tuple(parameter.shape)}. "
            "Give the optimizer the same parameters, in the same order, as the one that the value came from."
        )
    return local(laid_out_as(parameter, value)).detach()


def exact_value(weight: Tensor, stored: Tensor | None) -> Tensor:
    if weight.dtype not in HALF_DTYPES:
        # Transformer Engine also stores a master for an fp32 weight, and never updates it.
        return weight
    if stored is None:
        return weight.float()
    if stored.dtype == torch.int16 and weight.dtype != torch.bfloat16:
        raise ValueError("Remainders belong to bf16 weights, but this weight is fp16. Use the weight as it was saved.")
    return join(weight, stored if stored.dtype == torch.int16 else stored.float())


class Conversion:
    """Works out the new state and weights on construction. Nothing changes until they are installed."""

    @torch.no_grad()
    def __init__(self, optimizer: Optimizer, saved: Mapping[str, Any], saved_weights: Mapping[int, Tensor]) -> None:
        sizes = [[len(group["params"]) for group in side] for side in (saved["param_groups"], optimizer.param_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"The saved optimizer has parameter groups of sizes {sizes[0]}, but this one has {sizes[1]}. "
                "Build the optimizer with the same groups as in the saved run."
            )
        self._optimizer, self._family = optimizer, family_of(optimizer)
        self._parameters: dict[int, Tensor] = {}
        self._weights: dict[Tensor, Tensor] = {}
        self._counts: Counter[str] = Counter()
        self._state = dict(saved["state"])
        groups = []
        for live, old in zip(optimizer.param_groups, saved["param_groups"], strict=True):
            groups.append(translate_group(optimizer, live, old))
            for index, parameter in zip(old["params"], live["params"], strict=True):
                self._parameters[index] = parameter
                self._state[index] = self._entry(live, parameter, self._state.get(index, {}), saved_weights.get(index))
            self._move_steps(old, groups[-1])
        self._state = {index: entry for index, entry in self._state.items() if index not in self._parameters or entry}
        self.state_dict = {**saved, "state": self._state, "param_groups": groups}

    def lines(self) -> list[str]:
        return [f"Converted {change} exactly, for {n} parameter{'s' * (n > 1)}." for change, n in self._counts.items()]

    def install_state(self, copy: bool = False) -> None:
        for index, entry in self._state.items():
            if copy and index in self._parameters:
                entry = {name: value.clone() if isinstance(value, Tensor) else value for name, value in entry.items()}
            self._optimizer.state[self._parameters.get(index, index)] = entry

    def undo_casts(self) -> None:
        """Torch's loader has cast all state to the parameter's dtype."""
        for index, parameter in self._parameters.items():
            for name, value in self._state.get(index, {}).items():
                entry = self._optimizer.state.get(parameter, {})
                if name in entry and name != "step":
                    entry[name] = _uncast(value, entry[name])

    @torch.no_grad()
    def install_weights(self) -> None:
        for parameter, weight in self._weights.items():
            local(parameter).copy_(weight)

    def _entry(
        self, group: Mapping[str, Any], parameter: Tensor, saved: Mapping[str, Any], weight: Tensor | None
    ) -> dict[str, Any]:
        entry = dict(saved)
        # An optimizer of unknown make may use the same key for a master of its own, which is left to it.
        is_remainder = getattr(entry.get(MASTER), "dtype", None) == torch.int16
        ours_to_convert = (self._family is not Family.UNKNOWN or is_remainder) and parameter.is_floating_point()
        stored = entry.pop(MASTER, None) if ours_to_convert else None
        chosen = moment_dtypes(self._optimizer, group)
        for name, value in entry.items():
            if isinstance(value, Tensor) and name not in _COUNTERS:
                entry[name] = self._tensor(parameter, name, value, chosen.get(name), weight)
        if ours_to_convert and (parameter.requires_grad or saved):
            stored = self._master(group, parameter, weight, stored)
            if stored is not None:
                entry[MASTER] = like(parameter, stored)
        if entry and live_adam_family(self._optimizer) is Family.TRANSFORMER_ENGINE:
            self._complete_for_transformer_engine(parameter, entry)
        return entry

    def _tensor(
        self, parameter: Tensor, name: str, value: Tensor, dtype: torch.dtype | None, weight: Tensor | None
    ) -> Tensor:
        elementwise = value.shape == parameter.shape or (name in MOMENTS and dtype is not None)
        if elementwise:
            value = like(parameter, shard_for(parameter, value))
        if dtype is None and value.is_floating_point():
            followed_weight = weight is not None and value.dtype == weight.dtype
            stock = self._family in (Family.TORCH, Family.OPTIMI) and elementwise
            dtype = parameter.dtype if followed_weight or stock else None
        if dtype is None or dtype == value.dtype:
            return value
        change = f"{name} from {dtype_name(value.dtype)} to {dtype_name(dtype)}"
        if not _fits(value, local(value), dtype):
            if not parameter.requires_grad:
                return value
            raise ValueError(
                f"Converting the saved {change} would lose bits. Keep it as it was saved: use "
                f"{dtype_name(value.dtype)} storage, or MasterAdamW with a wide enough exp_avg_dtype and "
                "exp_avg_sq_dtype."
            )
        self._counts[change] += 1
        return value.to(dtype)

    def _master(
        self, group: Mapping[str, Any], parameter: Tensor, weight: Tensor | None, stored: Tensor | None
    ) -> Tensor | None:
        """What to store beside `parameter`. Notes a new visible weight where the format changes."""
        if weight is None and stored is not None and stored.is_floating_point():
            weight = like(parameter, _weight_as_saved(local(parameter), shard_for(parameter, stored).float()))
        saved_dtype = _saved_dtype(parameter, weight, stored)
        stored = shard_for(parameter, stored) if stored is not None and saved_dtype in HALF_DTYPES else None
        wanted = master_dtype(self._optimizer, group, parameter.dtype)
        if stored is None and holds_exactly(parameter.dtype, saved_dtype):
            return None
        if stored is not None and (saved_dtype, stored.dtype) == (parameter.dtype, wanted):
            return stored

        if weight is not None:
            exact = exact_value(shard_for(parameter, weight), stored)
        else:
            exact = exact_value(round_bf16(local(parameter).float()), stored)
        before = _describe(saved_dtype, None if stored is None else stored.dtype)
        change = f"{before} to {_describe(parameter.dtype, wanted)}"
        if not _fits(parameter, exact, parameter.dtype if wanted is None else torch.float32):
            if not parameter.requires_grad:
                return None
            raise ValueError(
                f"Converting the saved {change} would lose bits. Resume with storage as wide as the saved values, "
                "or with an optimizer that keeps masters, such as MasterAdamW."
            )
        self._counts[change] += 1
        if wanted is None:
            self._weights[parameter] = exact
            return None
        self._weights[parameter], stored = split(exact.float(), parameter.dtype, wanted)
        return stored

    def _complete_for_transformer_engine(self, parameter: Tensor, entry: dict[str, Any]) -> None:
        """It expects all of its state or none, with a master even beside an fp32 weight."""
        weight = self._weights.get(parameter, local(parameter))
        for name in MOMENTS:
            if name not in entry:
                entry[name] = like(parameter, torch.zeros_like(weight, dtype=torch.float32))
        if vars(self._optimizer)["master_weights"] and MASTER not in entry:
            dtype = master_dtype(self._optimizer, {}, parameter.dtype) or torch.float32
            entry[MASTER] = like(parameter, split(weight.float(), parameter.dtype, dtype)[1])

    def _move_steps(self, old: Mapping[str, Any], new: dict[str, Any]) -> None:
        """Transformer Engine counts steps by group, the others by parameter."""
        source, target = saved_adam_family(old), live_adam_family(self._optimizer)
        if source is None or target is None or source is target is Family.TRANSFORMER_ENGINE:
            return
        entries = [self._state[index] for index in old["params"] if "exp_avg" in self._state[index]]
        if target is Family.TRANSFORMER_ENGINE:
            counts = {i: int(self._state[i].pop("step")) for i in old["params"] if "step" in self._state[i]}
            # A frozen parameter's count falls behind, and no update reads it.
            steps = {n for i, n in counts.items() if self._parameters[i].requires_grad} or set(counts.values())
            if len(steps) > 1:
                raise ValueError(
                    f"The parameters of one saved group have taken different numbers of steps, {sorted(steps)}, but "
                    "Transformer Engine keeps one count a group. Resume with MasterAdamW."
                )
            new["step"] = max(steps, default=0)
        else:
            for entry in entries:
                entry["step"] = torch.tensor(float(entry.get("step", old.get("step", 0))), dtype=torch.float32)
        if entries and Family.TRANSFORMER_ENGINE in (source, target):
            by_group, by_parameter = "one a group", "one a parameter"
            ends = (by_parameter, by_group) if target is Family.TRANSFORMER_ENGINE else (by_group, by_parameter)
            self._counts["step counts from {} to {}".format(*ends)] += len(entries)


def _uncast(saved: Any, loaded: Any) -> Any:
    """`saved`, with its tensors on the devices of those in `loaded`."""
    if isinstance(saved, Tensor) and (type(loaded) is Tensor or isinstance(loaded, DTensor)):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
    if type(saved) is type(loaded) is dict and saved.keys() == loaded.keys():
        return {key: _uncast(saved[key], loaded[key]) for key in saved}
    if type(saved) is type(loaded) and type(saved) in (list, tuple) and len(saved) == len(loaded):
        return type(saved)(map(_uncast, saved, loaded))
    # Torch's loader takes a string for a container, and garbles it.
    return saved if isinstance(saved, str) else loaded


def _weight_as_saved(loaded: Tensor, master: Tensor) -> Tensor:
    """The weight that was saved beside a full `master`, which loading the model may have cast to another dtype."""
    # Transformer Engine rounds ties to even.
    for rounded in (round_bf16(master), master.bfloat16(), master.half()):
        if torch.equal(rounded.to(loaded.dtype), loaded):
            return rounded
    # It was edited after the last step, or it is an fp32 weight beside Transformer Engine's stale master.
    narrowed = (loaded.to(dtype) for dtype in (torch.bfloat16, torch.float16) if loaded.dtype not in HALF_DTYPES)
    return next((weight for weight in narrowed if torch.equal(weight.to(loaded.dtype), loaded)), loaded)


def _saved_dtype(parameter: Tensor, weight: Tensor | None, stored: Tensor | None) -> torch.dtype:
    if weight is not None:
        return weight.dtype
    return torch.bfloat16 if stored is not None and stored.dtype == torch.int16 else parameter.dtype


def _describe(dtype: torch.dtype, stored_dtype: torch.dtype | None) -> str:
    beside = {None: "", torch.int16: " with remainders"}.get(stored_dtype, " with full masters")
    return f"{dtype_name(dtype)} weights{beside}"


def _fits(layout: Tensor, shard: Tensor, dtype: torch.dtype) -> bool:
    """Whether `dtype` holds every value, on every rank that has a part of `layout`."""
    if not dtype.is_floating_point or holds_exactly(dtype, shard.dtype):
        return dtype.is_floating_point
    lost = ((shard.to(dtype) != shard) & ~shard.isnan()).any().float()
    if isinstance(layout, DTensor):
        mesh = layout.device_mesh
        lost = DTensor.from_local(lost, mesh, [Partial()] * mesh.ndim).full_tensor()
    return not lost
