"""The gathered copy of a parameter, made to behave as far as it can like the parameter itself."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.tensor import DTensor
from typing_extensions import override

from lightning_mixedprec.compat.autograd import in_dispatch
from lightning_mixedprec.compat.dtensor import own_slices
from lightning_mixedprec.compat.modules import TENSOR_DATA, TENSOR_GRAD
from lightning_mixedprec.compat.patch import Patch, do_nothing
from lightning_mixedprec.core.dropped_bits import DROPPED
from lightning_mixedprec.core.dtensors import exact, laid_out_as, local, write_part
from lightning_mixedprec.core.packing import PACKING
from lightning_mixedprec.fsdp.copy_edits import IN_PLACE_METHODS, expect_edits
from lightning_mixedprec.fsdp.parameter_class import inherit_noted_class
from lightning_mixedprec.fsdp.shard_tensor import ShardTensor
from lightning_mixedprec.fsdp.step_state import BACKWARD_PHASES

_MOST_EDITS_ON_DEVICE = 2**28  # bytes


class WorkingCopy(nn.Parameter):
    """Edits through `.data` can be detected, and a step's own code reaches the real gradient through `.grad`."""

    _slot: "PlannedParam | None" = None
    _alias: Tensor | None = None

    @property
    def data(self) -> Tensor:
        if torch.compiler.is_compiling():
            return self.detach()
        if in_dispatch():
            return TENSOR_DATA.__get__(self)  # torch's own modes accept no subclass
        # `.data` has a version counter of its own, so always hand out the same one.
        if self._alias is None:
            self._alias = TENSOR_DATA.__get__(self)
        if self._slot is not None and self._slot.is_narrow:
            vars(self._alias)["_slot"] = self._slot
            expect_edits(self._alias)
        return self._alias

    @data.setter
    def data(self, value: Tensor) -> None:
        if self._slot is None:
            self._alias = None
            TENSOR_DATA.__set__(self, value)
        elif value is not self._alias:
            self._slot.part_from_alias()
            self.data.copy_(value.detach())

    @property
    def grad(self) -> Tensor | None:
        is_fsdps = (
            self._slot is None or torch.compiler.is_compiling() or self._slot.group.state.phase in BACKWARD_PHASES
        )
        return TENSOR_GRAD.__get__(self if is_fsdps else self._gradient_owner())

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        is_fsdps = (
            self._slot is None or torch.compiler.is_compiling() or self._slot.group.state.phase in BACKWARD_PHASES
        )
        owner = self if is_fsdps else self._gradient_owner()
        if owner is not self and value is not None and not isinstance(value, DTensor):
            raise RuntimeError(
                "A gradient was assigned to a gathered weight inside a step, where no other rank would see it. "
                "Call self.manual_backward(loss), and edit gradients after it or in on_before_optimizer_step."
            )
        TENSOR_GRAD.__set__(owner, value)

    def _gradient_owner(self) -> Tensor:
        """Outside a backward pass, in which FSDP2 reads every gradient several times."""
        slot = self._slot
        return self if slot is None or slot.group.state.depth else slot.sharded_param

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_slot", "_alias")}


def _first_edit(name: str) -> Any:
    def method(copy: WorkingCopy, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and copy._slot is not None and copy._slot.is_narrow:
            expect_edits(copy)
        return getattr(Tensor, name)(copy, *args, **kwargs)

    return method


for _name in IN_PLACE_METHODS.split():
    setattr(WorkingCopy, _name, _first_edit(_name))


class PlannedParam(FSDPParam):
    """FSDP2's record of one parameter, with a compute dtype of its own."""

    sharded_param: Any  # a parameter that is a DTensor
    group: Any  # its `PlannedGroup`
    name: str
    compute_dtype: torch.dtype
    has_copy = False
    is_watched = False  # for the arrival of its gradient
    _seen = 0  # the copy's version when it last equalled the shard
    _attributes: dict[str, Any]  # as the shard and the copy last had them in common
    _private_names: frozenset[str] = frozenset()  # among the attributes of either
    trainable = True  # as the shard and the copy last had it in common
    shares_memory = False  # see Note [One rank]
    _relaying = False
    edits: dict["PlannedParam", Tensor] | None = None  # see Note [Edits by some ranks]
    written_when_gathered = 0  # the shard's count of edits
    own_value: Tensor | None = None  # see Note [A rank's own gradients]
    largest_own: Tensor
    _upload: Any = None  # the event after the latest copy of an offloaded shard to the device

    @property
    def working_copy(self) -> Tensor:
        return self._unsharded_param

    @property
    def is_narrow(self) -> bool:
        return self.compute_dtype.itemsize < self.orig_dtype.itemsize or DROPPED in vars(self.sharded_param)

    @override
    def to_sharded_dtensor(self, tensor: Tensor) -> DTensor:
        gradient = super().to_sharded_dtensor(tensor)
        gradient.__class__ = ShardTensor
        return gradient

    @override
    def _setattr_on_modules(self, param: nn.Parameter) -> None:
        info, shard, copy = self._module_info, self.sharded_param, self._unsharded_param if self.has_copy else None
        table = info.module._parameters
        present = dict.get(table, info.param_name)
        if present is not shard and present is not copy:
            return  # a weight that `functional_call` has put there stays
        if param is not copy and param is getattr(self, "_sharded_post_forward_param", None):
            param = shard  # an edit of the shard that is kept over fewer ranks would be lost
        if info.shared_modules or type(info.module).__setattr__ is not nn.Module.__setattr__:
            FSDPParam._setattr_on_modules(self, param)
        else:
            table[info.param_name] = param

    @property
    @override
    def all_gather_inputs(self) -> list[Tensor]:
        if self.has_copy and self.group.is_whole and not (self.offload_to_cpu or self.gathers_itself):
            return [self._sharded_param_data]  # FSDP2 only copies it, and the copy casts
        inputs = super().all_gather_inputs
        if self.offload_to_cpu:
            self.wait_for_upload()
            self._upload = torch.get_device_module(self.device).Event()
            self._upload.record()
        return inputs if self.gathers_itself else [inputs[0].to(self.compute_dtype)]

    @property
    def gathers_itself(self) -> bool:
        """Whether the shard is sent as it is, being packed, or is a tensor subclass that chooses what is sent."""
        return hasattr(self._sharded_local_tensor, "fsdp_pre_all_gather") or PACKING in vars(self.sharded_param)

    def wait_for_upload(self) -> None:
        """The device reads an offloaded shard in its own time, and the host must not write to it before then."""
        if self._upload is not None:
            self._upload.synchronize()
            self._upload = None

    def share_memory(self) -> None:
        """Before a gather, which then copies nothing. See Note [One rank]."""
        data, outputs = self._sharded_param_data, self.all_gather_outputs
        if outputs and (not self.shares_memory or outputs[0].untyped_storage() is data.untyped_storage()):
            return
        is_plain = type(data) is Tensor and not (self.is_dtensor or self.offload_to_cpu or self.gathers_itself)
        fills = is_plain and data.nbytes == data.untyped_storage().nbytes() and data.numel() == self._orig_size.numel()
        self.shares_memory = fills and self.compute_dtype == self.orig_dtype and not self.is_narrow
        if self.shares_memory or outputs:  # a load may have given the shard other memory
            self.all_gather_outputs = [data.data if self.shares_memory else data[: self._orig_size.numel()].clone()]
        if outputs:
            TENSOR_DATA.__set__(self._unsharded_param, self.all_gather_outputs[0].view(self._orig_size))
            vars(self._unsharded_param).pop("_alias", None)
        vars(self).pop("free_unsharded_param", None)
        if self.shares_memory:
            Patch(self, "free_unsharded_param", do_nothing)

    def add_to_shard(self, gradient: Tensor) -> None:
        """In place of a reduction. See Note [One rank]."""
        shard, gradient = self.sharded_param, gradient.detach().to(self.orig_dtype).contiguous()
        if shard.grad is None:
            shard.grad = self.to_sharded_dtensor(gradient)
        else:
            local(shard.grad).add_(gradient)
        for hook in (shard._post_accumulate_grad_hooks or {}).values():
            hook(shard)

    def _fit_copy(self) -> None:
        if not self.has_copy:
            self._adopt_copy()
        shard, copy = self.sharded_param, self._unsharded_param
        self._sync_attributes()
        if self.own_value is not None:
            self.largest_own = self.largest_own.maximum(self.own_value.abs().max())
            local(TENSOR_DATA.__get__(copy)).copy_(local(laid_out_as(copy, self.own_value)))
        if shard.requires_grad and shard._backward_hooks and not self._relaying:
            self._relaying = True
            # Weakly, because the collector cannot see through a tensor's hooks.
            copy.requires_grad_(True).register_hook(partial(_relay, weakref.ref(shard)))

    def _adopt_copy(self) -> None:
        shard, self.has_copy = self.sharded_param, True
        if packing := vars(shard).get(PACKING):  # see Note [Packed weights]
            self._unsharded_param = nn.Parameter(packing.unpack(self._unsharded_param.detach()), requires_grad=False)
        copy = self._unsharded_param
        vars(copy).update({name: value for name, value in vars(shard).items() if name not in (*vars(copy), DROPPED)})
        if type(copy) is nn.Parameter:
            copy.__class__ = WorkingCopy
            copy._slot = self  # type: ignore[attr-defined]
        inherit_noted_class(copy)
        self._attributes = dict(vars(shard))

    def _copy_version(self) -> int:
        copy = self._unsharded_param
        alias = copy.__dict__.get("_alias")
        return copy._version if alias is None else copy._version + alias._version

    def _sync_attributes(self) -> None:
        """A public attribute that was set on the shard or on the copy passes to the other."""
        shard, copy = vars(self.sharded_param), vars(self._unsharded_param)
        self._private_names = private = frozenset(name for name in (*shard, *copy) if name.startswith("_"))
        if not isinstance(self._unsharded_param, WorkingCopy):
            return
        known = self._attributes
        for side in (copy, shard):
            for name in side.keys() - private:
                if name not in known or known[name] is not side[name]:
                    shard[name] = copy[name] = known[name] = side[name]

    def sync_settings(self) -> None:
        """Whichever of the shard and the copy had `requires_grad` changed passes it to the other."""
        shard, copy = self.sharded_param, self._unsharded_param
        if (trainable := shard.requires_grad) != copy.requires_grad:
            trainable = not self.trainable
            shard.requires_grad_(trainable)
            copy.requires_grad_(trainable)
        self.trainable = trainable
        self._sync_attributes()

    def keep_edits(self) -> None:
        """What was written to the copy alone goes to the shard. See Note [Edits of working copies]."""
        self.sync_settings()
        if self._copy_version() == self._seen:
            return
        copy = self._unsharded_param
        with self._editing_shard():
            shard, edited = local(exact(self.sharded_param)), local(laid_out_as(self.sharded_param, copy.detach()))
            write_part(self.sharded_param, merged(shard, edited))
            self._keep_for_other_ranks(copy.detach())
        if self.is_narrow and isinstance(copy, WorkingCopy):
            expect_edits(copy)

    def _keep_for_other_ranks(self, edited: Tensor) -> None:
        if self.edits is not None:
            many = sum(value.nbytes for value in self.edits.values()) > _MOST_EDITS_ON_DEVICE
            self.edits[self] = edited.to("cpu" if many else edited.device, non_blocking=True, copy=True)

    def part_from_alias(self) -> None:
        """Before `.data` is assigned. What it gave until now keeps its values, as in torch."""
        copy: Any = self._unsharded_param
        if (alias := copy._alias) is not None:
            with torch._C.DisableTorchFunction():
                self.keep_edits()
                TENSOR_DATA.__set__(alias, self.widened().clone() if self.is_narrow else copy.detach().clone())
            vars(alias).pop("_slot", None)
            copy._alias = None
            self._seen = self._copy_version()

    def widened(self) -> Tensor:
        """The working copy in the storage dtype, exact in this rank's part."""
        with torch.no_grad(), torch._C.DisableTorchFunction():
            copy, shard = self._unsharded_param.detach(), local(exact(self.sharded_param))
            wide, own = copy.to(shard.dtype), own_slices(self.sharded_param)
            if shard.numel():
                wide[own] = merged(shard.to(copy.device), copy[own])
        return wide

    def write(self, wide: Tensor) -> None:
        with self._editing_shard():
            if local(self.sharded_param).numel():
                write_part(self.sharded_param, wide[own_slices(self.sharded_param)])
            copy, earlier = TENSOR_DATA.__get__(self._unsharded_param), (self.edits or {}).get(self)
            self._keep_for_other_ranks(wide if earlier is None else earlier.to(wide.device) + (wide - copy))
            # Unseen by autograd, which under DDP's autocast would have saved a cast and not the weight.
            copy.copy_(wide)

    @contextmanager
    def _editing_shard(self) -> Iterator[None]:
        """For an edit that the copy has too, and so needs no gather for."""
        with torch.no_grad(), torch._C.DisableTorchFunction():
            before = version_of([self])
            yield
            torch.autograd.graph.increment_version(self.sharded_param)  # also where this rank's part is empty
            self.group.gathered_version += version_of([self]) - before
            self._seen = self._copy_version()


# These run for every parameter several times a step, so they call nothing for one that is as it was.


def unsettled(params: Iterable[PlannedParam]) -> list[PlannedParam]:
    """Those for which `keep_edits` may have work to do."""
    found = []
    for param in params:
        shard, copy, private = param.sharded_param, param._unsharded_param, param._private_names
        alias = copy.__dict__.get("_alias")
        if not (
            shard.requires_grad == copy.requires_grad == param.trainable
            and copy._version + (0 if alias is None else alias._version) == param._seen
            and private.issuperset(shard.__dict__)
            and private.issuperset(copy.__dict__)
        ):
            found.append(param)
    return found


def note_gathered(params: Iterable[PlannedParam]) -> None:
    for param in params:
        shard, copy, private = param.sharded_param, param._unsharded_param, param._private_names
        is_plain = param.has_copy and private.issuperset(shard.__dict__) and private.issuperset(copy.__dict__)
        if not is_plain or param.own_value is not None or shard._backward_hooks:
            param._fit_copy()
            copy = param._unsharded_param
        alias = copy.__dict__.get("_alias")
        param._seen, param.trainable = copy._version + (0 if alias is None else alias._version), shard.requires_grad
        param.written_when_gathered = shard._version + shard._local_tensor._version


def version_of(params: Iterable[PlannedParam]) -> int:
    """Grows with each edit of their shards. A DTensor and its local part count their edits separately."""
    total = 0
    for param in params:
        shard = param.sharded_param
        total += shard._version + shard._local_tensor._version
    return total


def merged(shard: Tensor, copy: Tensor) -> Tensor:
    """The shard's elements, but for those in which the copy differs by more than its rounding."""
    return torch.where(shard.to(copy.dtype) == copy, shard, copy.to(shard.dtype))


def _relay(reference: "weakref.ref[Tensor]", gradient: Tensor) -> Tensor:
    """Run a shard's hooks on this rank's whole gradient, as DDP would."""
    shard = reference()
    if shard is None:
        return gradient
    value = gradient.to(shard.dtype)
    for hook in list((shard._backward_hooks or {}).values()):
        changed = hook(value)
        value = value if changed is None else changed
    return value.to(gradient.dtype)
