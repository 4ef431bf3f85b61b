"""Running any optimizer on other tensors than the model's: whole ones, fp32 ones, or both.

Note [Stand-ins]
    Between steps an optimizer lists the model's own parameters, so that clipping, `zero_grad`, `add_param_group` and
    hooks need know nothing of this. For the length of a step each reference to one is replaced by a stand-in, and
    afterwards this rank's part is copied back. The state fits the stand-ins for good. A master is the exception: it
    stays sharded, in the state under `MASTER`, where checkpoints and exports look for one, and is taken out for the
    step, since most optimizers start a parameter's state when they find it empty.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_mixedprec.compat.modules import times_written
from lightning_mixedprec.compat.optim import step_with_hooks_outside
from lightning_mixedprec.compat.patch import Patch
from lightning_mixedprec.core.dtensors import laid_out_as, like, local
from lightning_mixedprec.optim.conversion import exact_value, shard_for
from lightning_mixedprec.optim.eight_bit import Blocks, is_cut_by_rows
from lightning_mixedprec.optim.families import GIVEN_MASTERS, Family, family_of, given_master_dtype, parameters_of
from lightning_mixedprec.optim.formats import MASTER, split
from lightning_mixedprec.optim.layouts import Layout, Whole, gathered
from lightning_mixedprec.optim.references import replace_references
from lightning_mixedprec.optim.stock_adam import suits_our_kernels, use_our_kernels
from lightning_mixedprec.planning.optimizer_kinds import TORCHAO_8_BIT, tested_kind

_ATTRIBUTE = "_mixedprec_stand_ins"


class Binding:
    """One parameter and its stand-in, for one step."""

    stand_in: Tensor

    def __init__(self, layout: Layout, group: dict[str, Any], master_dtype: torch.dtype | None) -> None:
        self.parameter, self.layout, self.group, self.master_dtype = layout.parameter, layout, group, master_dtype

    @torch.no_grad()
    def fill(self, stored: Tensor | None) -> None:
        parameter = self.parameter
        value = parameter.detach()
        if self.master_dtype is not None:
            stored = None if stored is None else shard_for(parameter, stored)
            value = like(parameter, exact_value(local(value), stored))
        value = self.layout.take(value)
        if hasattr(self, "stand_in"):
            local(self.stand_in).copy_(local(value))
        else:
            self.stand_in = nn.Parameter(value, parameter.requires_grad)
            vars(self.stand_in).update({k: v for k, v in vars(parameter).items() if not k.startswith("_")})
        if parameter.grad is not None:  # under tensor parallelism it may still be a partial sum
            parameter.grad = laid_out_as(parameter, parameter.grad)
        gradient = None if parameter.grad is None else self.layout.take(parameter.grad)
        if gradient is not None and gradient.dtype != value.dtype:
            gradient = like(gradient, local(gradient).to(value.dtype))
        self.stand_in.grad = gradient
        self.writes = times_written(parameter)

    @torch.no_grad()
    def copy_back(self) -> Tensor | None:
        """Returns what to store beside the weight."""
        parameter, stored = self.parameter, None
        weight = self.layout.part(self.stand_in.detach())
        if self.master_dtype is not None:
            weight, stored = split(weight, parameter.dtype, self.master_dtype)
            stored = like(parameter, stored.clone() if stored.is_floating_point() else stored)
        local(parameter).copy_(weight)
        torch.autograd.graph.increment_version(parameter)
        if self.stand_in.grad is None:
            parameter.grad = None
        elif parameter.grad is not None:
            local(parameter.grad).copy_(self.layout.part(self.stand_in.grad))
        return stored


class StandIns:
    """See Note [Stand-ins]. It lives as long as its optimizer, whose state needs it."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.tested = tested_kind(type(optimizer), optimizer.defaults if hasattr(optimizer, "defaults") else {})
        self.whole = False
        self._bound = False

    @staticmethod
    def of(optimizer: Optimizer) -> "StandIns | None":
        return vars(optimizer).get(_ATTRIBUTE)

    @classmethod
    def give_to(cls, optimizer: Optimizer, shard: bool | None, masters: bool) -> "StandIns | None":
        """None if the optimizer needs none."""
        earlier = cls.of(optimizer)
        self = earlier or cls(optimizer)
        sharded = any(isinstance(parameter, DTensor) for parameter in parameters_of(optimizer))
        self.whole = self.tested is None if shard is None else not shard
        as_it_is = not self.whole and self.tested not in (None, "torch.Muon", *TORCHAO_8_BIT)
        if earlier is None and not masters and (as_it_is or not sharded):
            return None
        if masters and (not hasattr(optimizer, "state") or optimizer.state is not optimizer.state):
            raise ValueError(
                f"{type(optimizer).__name__} has no `state` of its own in which to keep masters. Give it one, "
                "`self.state = defaultdict(dict)`, or join optimizers with lightning_mixedprec.ChainedOptimizer."
            )
        Patch(optimizer, GIVEN_MASTERS, masters)
        Patch(optimizer, _ATTRIBUTE, self)
        if earlier is None and masters and not self.whole and suits_our_kernels(optimizer, self.tested):
            use_our_kernels(optimizer)
            return self
        # A wrapper such as SAM steps the optimizer inside it from methods of its own.
        for found in replace_references(optimizer, lambda tensor: tensor, {}):
            if earlier is None:
                self._wrap_step(found)
            self._widen_first_state(found)
        return self

    def layout_of(self, parameter: Tensor) -> Layout:
        if not isinstance(parameter, DTensor):
            return Layout(parameter)
        if self.whole or (self.tested == "torch.Muon" and _leaves_a_rank_empty(parameter)):
            return Whole(parameter)
        if self.tested in TORCHAO_8_BIT:
            block_size = self.optimizer.block_size  # type: ignore[attr-defined]
            return Blocks(parameter, block_size) if is_cut_by_rows(parameter) else Whole(parameter)
        return Layout(parameter)

    def bindings(self, wanted: Callable[[Tensor], bool]) -> list[Binding]:
        found = {}
        for group in self.optimizer.param_groups:
            for parameter in filter(wanted, group["params"]):
                layout, dtype = self.layout_of(parameter), given_master_dtype(self.optimizer, group, parameter.dtype)
                if type(layout) is not Layout or dtype is not None:
                    found[parameter] = Binding(layout, group, dtype)
        return list(found.values())

    @contextmanager
    def masters_taken_out(self) -> Iterator[dict[Tensor, Tensor]]:
        masters = self._take_masters()
        try:
            yield masters
        finally:
            self._put_masters(masters)

    @contextmanager
    def bound(self, bindings: list[Binding]) -> Iterator[dict[Tensor, Tensor]]:
        """A collective. Yields the masters of the parameters that are not bound."""
        with self.masters_taken_out() as masters:
            self._bind(bindings, masters)
            try:
                yield masters
            finally:
                self._unbind(bindings, masters)

    def _take_masters(self) -> dict[Tensor, Tensor]:
        masters = {}
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                given = given_master_dtype(self.optimizer, group, parameter.dtype) is not None
                if given and MASTER in self.optimizer.state.get(parameter, ()):
                    masters[parameter] = self.optimizer.state[parameter].pop(MASTER)
                    if not self.optimizer.state[parameter]:
                        del self.optimizer.state[parameter]
        return masters

    def _put_masters(self, masters: dict[Tensor, Tensor]) -> None:
        for parameter, stored in masters.items():
            if self.optimizer.state.setdefault(parameter, {}).setdefault(MASTER, stored) is not stored:
                raise RuntimeError(
                    f"{type(self.optimizer).__name__} keeps its own masters. Pass FSDP2Strategy(master_weights=False)."
                )

    def _bind(self, bindings: list[Binding], masters: dict[Tensor, Tensor]) -> None:
        for binding in bindings:
            binding.fill(masters.get(binding.parameter))
        for binding in bindings:
            masters.pop(binding.parameter, None)
        if family_of(self.optimizer) is Family.BITSANDBYTES and not getattr(self.optimizer, "initialized", True):
            # Its first step looks for the parameters of modules that asked for 32-bit state.
            self.optimizer.check_overrides()  # type: ignore[attr-defined]
        self._replace({binding.parameter: binding.stand_in for binding in bindings}, gather=self.whole)
        self._bound = True

    def _unbind(self, bindings: list[Binding], masters: dict[Tensor, Tensor]) -> None:
        if not self._bound:  # the closure raised
            return
        self._bound = False
        self._replace({binding.stand_in: binding.parameter for binding in bindings}, gather=False)
        went_round = self.tested is None and any(times_written(b.parameter) != b.writes for b in bindings)
        for binding in bindings:
            if (stored := binding.copy_back()) is not None:
                masters[binding.parameter] = stored
        if went_round:
            raise RuntimeError(
                f"{type(self.optimizer).__name__} changed weights that it did not take from its param_groups, while it "
                "was stepping copies of them. Take them from param_groups, or use FSDP2Strategy(shard_optimizer=True) "
                "with fp32 storage."
            )

    def _replace(self, new: dict[Tensor, Tensor], gather: bool) -> None:
        by_memory = {_memory(old): tensor for old, tensor in new.items()} if self.tested is None else {}

        def replace(tensor: Tensor) -> Tensor:
            if tensor in new:
                return new[tensor]
            if isinstance(tensor, nn.Parameter):
                return tensor
            if by_memory and (owner := by_memory.get(_memory(tensor))) is not None:
                return owner.detach()  # a `parameter.data` that was kept
            # State that the constructor made from shards.
            return gathered(tensor) if gather and isinstance(tensor, DTensor) else tensor

        replace_references(self.optimizer, replace, {id(old): id(tensor) for old, tensor in new.items()})

    def _widen_first_state(self, optimizer: Optimizer) -> None:
        """State that the constructor made, as Adagrad's does, has the 16 bits of the weights."""
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if given_master_dtype(self.optimizer, group, parameter.dtype) is None:
                    continue
                entry = getattr(optimizer, "state", {}).get(parameter, {})
                for name, value in entry.items():
                    if isinstance(value, Tensor) and value.dtype == parameter.dtype:
                        entry[name] = like(value, local(value).float())

    def _wrap_step(self, optimizer: Optimizer) -> None:
        inner = optimizer.step

        # A method, with the attributes of the one that it wraps: torch's schedulers rely on both.
        @wraps(inner)
        def step(_: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
            if self._bound:
                return inner(*args, **kwargs)
            return step_with_hooks_outside(optimizer, partial(self._step, inner), args, kwargs)

        Patch(optimizer, "step", MethodType(step, optimizer))

    def _step(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Frozen weights, such as the base under LoRA, stay shards. LBFGS alone reads those that have no gradient.
        everything = isinstance(self.optimizer, torch.optim.LBFGS)
        bindings = self.bindings(lambda p: everything or p.requires_grad or p.grad is not None)
        own_losses: list[tuple[Any, Any]] = []

        def evaluate(closure: Callable[[], Any]) -> Any:
            if getattr(closure, "has_result", False):  # the model will not run
                loss = closure()
            else:
                self._unbind(bindings, masters)
                loss = closure()
                self._bind(bindings, masters)
            own_losses.append((self._mean_over_ranks(loss, bindings), loss))
            return own_losses[-1][0]

        if kwargs.get("closure") is not None:
            kwargs["closure"] = partial(evaluate, kwargs["closure"])
        elif args and callable(args[0]):
            args = (partial(evaluate, args[0]), *args[1:])
        with self.bound(bindings) as masters:
            if self.tested:
                self._fit_state(bindings)
            result = step(*args, **kwargs)
        return next((own for mean, own in own_losses if mean is result), result)

    def _fit_state(self, bindings: list[Binding]) -> None:
        for binding in bindings:
            if binding.stand_in.grad is None:
                continue
            entry = self.optimizer.state[binding.stand_in]
            if not entry:
                entry.update(binding.layout.first_state(binding.group, binding.stand_in))
            for name, value in entry.items():
                if isinstance(value, DTensor):  # an optimizer that is used again has had its state cut into shards
                    entry[name] = binding.layout.loaded(value)

    def _mean_over_ranks(self, loss: Any, bindings: list[Binding]) -> Any:
        """A line search must take the same path on every rank."""
        sharded = [binding.parameter for binding in bindings if isinstance(binding.parameter, DTensor)]
        if self.tested or not sharded:
            return loss
        mesh = sharded[0].device_mesh
        counts = isinstance(loss, float) or (type(loss) is Tensor and loss.numel() == 1)
        with torch.no_grad():
            sums = torch.zeros(2, dtype=torch.float64, device=mesh.device_type)
            if counts:
                sums[0], sums[1] = loss, 1
            for dimension in range(mesh.ndim):
                dist.all_reduce(sums, group=mesh.get_group(dimension))
        total, count = sums
        if not counts:
            return loss
        return (total / count).to(loss).view_as(loss) if isinstance(loss, Tensor) else float(total / count)


def _leaves_a_rank_empty(parameter: DTensor) -> bool:
    ranks, rows = parameter.device_mesh.shape[-1], len(parameter)
    return -(-rows // ranks) * (ranks - 1) >= rows


def _memory(tensor: Tensor) -> object:
    """Equal for tensors that are the same elements of the same memory, even if there are none on this rank."""
    part = local(tensor)
    if type(part) not in (Tensor, nn.Parameter) or part.layout != torch.strided:
        return id(tensor)
    return part.untyped_storage(), part.storage_offset(), part.stride(), tensor.shape, tensor.dtype
