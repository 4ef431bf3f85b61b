"""Several optimizers as the one that automatic optimization asks for."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_mixedprec.planning.optimizer_kinds import kinds_of

MEMBERS = "chained_optimizers"


class ChainedOptimizer(Optimizer):
    """Steps several optimizers, each over parameters of its own, as one: Muon for matrices and AdamW for the rest.

    Its parameter groups are theirs, in order, so one scheduler drives them all.

    Args:
        optimizers: The members, in the order in which they step.
    """

    optimizers: list[Optimizer]

    def __init__(self, *optimizers: Optimizer) -> None:
        if not optimizers or not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
            raise TypeError("ChainedOptimizer takes optimizers, one an argument: ChainedOptimizer(muon, adamw).")
        members = [member for optimizer in optimizers for member in members_of(optimizer)]
        if any(isinstance(member, torch.optim.LBFGS) for member in members):
            raise ValueError("LBFGS evaluates the model again within its step, so it cannot be chained. Use it alone.")
        # Torch's constructor would make groups and state of its own; this sets up the hooks alone.
        self.__setstate__({"defaults": {}, "optimizers": members})
        self._refuse_repeats()

    def __getstate__(self) -> dict[str, Any]:
        return {"defaults": self.defaults, "optimizers": self.optimizers}

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for member in self.optimizers for group in member.param_groups]

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        """As `BaseFinetuning` does on a resume, with the groups that were added last."""
        for member in self.optimizers[:-1]:
            count = len(member.param_groups)
            member.param_groups, groups = groups[:count], groups[count:]
        self.optimizers[-1].param_groups = groups

    @property
    def state(self) -> "_State":  # type: ignore[override]
        return _State(self.optimizers)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizers[-1].add_param_group(param_group)
        try:
            self._refuse_repeats()
        except ValueError:
            self.optimizers[-1].param_groups.pop()
            raise

    def zero_grad(self, set_to_none: bool = True) -> None:
        for member in self.optimizers:
            member.zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for member in self.optimizers:
            member.step()
        return loss

    def state_dict(self) -> dict[str, Any]:
        return self.join([member.state_dict() for member in self.optimizers])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for member, part in zip(self.optimizers, self.split(state_dict), strict=True):
            member.load_state_dict(part)

    def join(self, parts: list[dict[str, Any]]) -> dict[str, Any]:
        """The members' state dicts as one in torch's form, with the parameters numbered through."""
        joined: dict[str, Any] = {"state": {}, "param_groups": [], MEMBERS: []}
        first = 0
        for member, part in zip(self.optimizers, parts, strict=True):
            rest = dict(part)
            state, groups = dict(rest.pop("state")), rest.pop("param_groups")
            indices = [index for group in groups for index in group["params"]]
            joined["state"] |= {first + index: state.pop(index) for index in indices if index in state}
            for group in groups:
                joined["param_groups"].append({**group, "params": [first + index for index in group["params"]]})
            joined[MEMBERS].append({"kinds": kinds_of(type(member)), "groups": len(groups), "state": state, **rest})
            first += len(indices)
        return joined

    def split(self, joined: Mapping[str, Any]) -> list[dict[str, Any]]:
        """One state dict for each member. Parameters keep their numbers."""
        saved = [member["groups"] for member in joined.get(MEMBERS, ())]
        live = [len(member.param_groups) for member in self.optimizers]
        if saved != live:
            raise ValueError(
                f"The saved optimizers have {saved} parameter groups, and those in this ChainedOptimizer have {live}. "
                "Chain the same optimizers, in the same order, as in the saved run."
            )
        parts, remaining = [], joined["param_groups"]
        for member in joined[MEMBERS]:
            groups, remaining = remaining[: member["groups"]], remaining[member["groups"] :]
            indices = [index for group in groups for index in group["params"] if index in joined["state"]]
            state = member["state"] | {index: joined["state"][index] for index in indices}
            rest = {key: value for key, value in member.items() if key not in ("kinds", "groups")}
            parts.append({**rest, "state": state, "param_groups": groups})
        return parts

    def _refuse_repeats(self) -> None:
        held = [parameter for group in self.param_groups for parameter in group["params"]]
        if len(set(held)) < len(held):
            raise ValueError(
                "A parameter is in ChainedOptimizer twice, and would be updated twice. Give each to one optimizer."
            )


def members_of(optimizer: Optimizer) -> list[Optimizer]:
    return optimizer.optimizers if isinstance(optimizer, ChainedOptimizer) else [optimizer]


class _State(MutableMapping[Any, Any]):
    """A view of the members' state."""

    def __init__(self, members: list[Optimizer]) -> None:
        self._members = members

    def _home(self, key: Any) -> dict[Any, Any]:
        for member in self._members:
            if key in member.state:
                return member.state
        for member in self._members:
            if any(key is parameter for group in member.param_groups for parameter in group["params"]):
                return member.state
        raise KeyError(key)

    def __contains__(self, key: Any) -> bool:
        return any(key in member.state for member in self._members)

    def get(self, key: Any, default: Any = None) -> Any:
        return self._home(key)[key] if key in self else default

    def __getitem__(self, key: Any) -> Any:
        return self._home(key)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._home(key)[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._home(key)[key]

    def __iter__(self) -> Iterator[Any]:
        return (key for member in self._members for key in member.state)

    def __len__(self) -> int:
        return sum(len(member.state) for member in self._members)
