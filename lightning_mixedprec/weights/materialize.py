"""Giving values to the tensors that were placed without any: from their files, or by initialising them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from lightning_mixedprec.compat.dtensor import own_slices
from lightning_mixedprec.compat.process_groups import broadcast_tensors
from lightning_mixedprec.core.draws import seeded
from lightning_mixedprec.core.dtensors import laid_out_as, like, local, whole, write_part
from lightning_mixedprec.core.dtypes import holds_exactly
from lightning_mixedprec.core.names import buffer_aliases, parameter_aliases, some
from lightning_mixedprec.core.packing import QUANTIZER, packing_of
from lightning_mixedprec.distributed.rank_group import RankGroup
from lightning_mixedprec.planning.plan import Plan, Row
from lightning_mixedprec.precision.master_seeds import MasterSeeds, needs_seed
from lightning_mixedprec.precision.storage import to_storage
from lightning_mixedprec.weights.file_tensors import FileTensor
from lightning_mixedprec.weights.lazy_tensor import take_origin
from lightning_mixedprec.weights.meta_init import Initializers, ReadsOtherTensors, passes
from lightning_mixedprec.weights.meta_writes import Writes

T = TypeVar("T")


@torch.no_grad()
def fill_blanks(
    root: nn.Module,
    plan: Plan,
    device: torch.device,
    blank: set[str],
    seeds: MasterSeeds,
    rank_group: RankGroup,
    writes: Mapping[str, Writes],
) -> None:
    """`blank` names the parameters that are allocated but have no values. Buffers may still be on the meta device.

    `writes` says what was done to each tensor there.
    """
    filler = _Filler(root, plan, device, seeds, rank_group, writes)
    origins = {name: origin for name, tensor in filler.tensors.items() if (origin := take_origin(tensor))}
    hollow = [row for row in plan.rows if filler.tensors[row.name].is_meta]
    views = rank_group.all_gather((set(origins), {row.name for row in hollow}))
    in_files, everywhere = views[0][0], set.intersection(*(names for names, _ in views))
    for row in hollow:
        filler.allocate(row)

    to_quantize = [row for row in plan.rows if row.quantized and row.name in blank & in_files]
    filler.quantize(to_quantize, origins, shared=everywhere.issuperset(row.name for row in to_quantize))
    rows = [row for row in plan.rows if not row.quantized]

    def read_own_parts() -> None:
        for row in rows:
            if row.name in everywhere:
                read = filler.read if row.name in blank else filler.restore_bits
                read(row, origins[row.name])

    filler.together(read_own_parts)
    for row in rows:
        if row.name in blank and row.name in in_files - everywhere:
            filler.relay(row, origins.get(row.name))
    unset = (blank - in_files) | views[0][1]
    if unset:
        filler.initialise([row for row in plan.rows if row.name in unset])


class _Filler:
    def __init__(
        self,
        root: nn.Module,
        plan: Plan,
        device: torch.device,
        seeds: MasterSeeds,
        rank_group: RankGroup,
        writes: Mapping[str, Writes],
    ) -> None:
        self.plan, self.device, self.seeds, self.rank_group = plan, device, seeds, rank_group
        self.tensors = {names[0]: t for t, names in (parameter_aliases(root) | buffer_aliases(root)).items()}
        self.initialisers = Initializers(root, plan, device, writes)

    def together(self, work: Callable[[], T]) -> T:
        """A file may be unreadable, or a value out of range, on one rank alone."""
        return self.rank_group.on_each("A rank could not fill its part of the model", work)

    def allocate(self, row: Row) -> None:
        self.tensors[row.name] = torch.zeros(row.shape, dtype=row.storage, device=self.device)
        self.initialisers.install(row, self.tensors[row.name])

    def read(self, row: Row, source: FileTensor) -> None:
        self._write(row, _own_part(self.tensors[row.name], source))

    def restore_bits(self, row: Row, source: FileTensor) -> None:
        """A tensor that was read early arrived rounded. Its elements that nothing has changed get their bits back."""
        tensor, floats = self.tensors[row.name], row.arrived.is_floating_point and source.dtype.is_floating_point
        if not floats or holds_exactly(row.arrived, source.dtype) or source.shape[1:] != row.shape[1:]:
            return
        if (row.storage == row.arrived and not needs_seed(row, source.dtype)) or len(source.shape) != len(row.shape):
            return
        if isinstance(tensor, DTensor) and _own_rows(tensor) is None and source.shape != row.shape:
            return
        exact = torch.atleast_1d(_own_part(tensor, source)).to(self.device)
        part = local(self.seeds.value_of(row.name, tensor)).to(self.device, exact.dtype, copy=True)
        rows = min(len(exact), len(torch.atleast_1d(part)))  # an embedding may have been resized
        exact, shared = exact[:rows], torch.atleast_1d(part)[:rows]
        shared.copy_(torch.where(exact.to(row.arrived) == shared, exact, shared))
        self._write(row, part)

    def quantize(self, rows: Sequence[Row], origins: Mapping[str, FileTensor], shared: bool) -> None:
        """A quantizer needs a whole weight. Ranks that all have the files take one each, and send its bytes."""
        readers = self.rank_group.size if shared else 1
        for start in range(0, len(rows), readers):
            turn = rows[start : start + readers]
            own = turn[self.rank_group.rank : self.rank_group.rank + 1]
            made = self.together(partial(self._quantized, own, origins))
            for reader, row in enumerate(turn):
                assert row.quantized is not None
                data = made.pop(row.name, None)
                if data is None:
                    data = torch.empty(row.quantized.data_bytes, dtype=torch.uint8, device=self.device)
                if self.rank_group.size > 1:
                    dist.broadcast(data, src=reader)
                self._write_packed(row, data)
        for tensor in self.tensors.values():
            vars(tensor).pop(QUANTIZER, None)

    def _quantized(self, rows: Sequence[Row], origins: Mapping[str, FileTensor]) -> dict[str, Tensor]:
        made = {}
        for row in rows:
            tensor = self.tensors[row.name]
            packing = packing_of(tensor)
            assert packing is not None
            value = origins[row.name].read().to(self.device, packing.dtype)
            made[row.name] = packing.pack(vars(tensor)[QUANTIZER](value))
        return made

    def _write_packed(self, row: Row, data: Tensor) -> None:
        tensor = self.tensors[row.name]
        if isinstance(tensor, DTensor):
            local(tensor).copy_(local(laid_out_as(tensor, data)))
        elif packing := packing_of(tensor):
            tensor.copy_(packing.unpack(data))

    def relay(self, row: Row, source: FileTensor | None) -> None:
        """For ranks that built the model on the meta device while rank 0 loaded it."""
        value = torch.empty(
            row.shape, dtype=self.rank_group.broadcast(source.dtype if source else None), device=self.device
        )
        self.together(lambda: None if source is None else value.copy_(source.read()))
        self._write_whole({row.name: value})

    def initialise(self, rows: Sequence[Row]) -> None:
        """Every rank runs the initialisers, for their side effects, and rank 0's values count."""
        seed = self.rank_group.broadcast(int(torch.randint(2**62, (), device="cpu")))
        with seeded(seed, self.device):
            try:
                unset = [name for batch in passes(rows) for name in self._run(batch, {})]
            except ReadsOtherTensors:
                names = {row.name for row in rows}
                others = {name: whole(t).to(self.device, copy=True) for name, t in self.tensors.items()}
                unset = self._run(rows, {name: value for name, value in others.items() if name not in names})
        if unset := unset + self.rank_group.broadcast(self.initialisers.stranded()):
            raise ValueError(
                f"Nothing gives values to {some(unset)}, built on the meta device, so training would start from "
                "garbage.\nSet them in a reset_parameters() method of their module, or build that module outside "
                'torch.device("meta"). For adapters other than plain LoRA, build the base with from_pretrained.'
            )

    def _run(self, rows: Sequence[Row], known: Mapping[str, Tensor]) -> list[str]:
        def attempt() -> dict[str, Tensor] | None:
            try:
                return self.initialisers.run(rows, known)
            except ReadsOtherTensors as error:
                if known or len(rows) == len(self.tensors):
                    raise ValueError(
                        "An initialiser reads a tensor on the meta device that is neither a parameter nor a buffer. "
                        "Compute it in the initialiser."
                    ) from error
                return None

        values = self.together(attempt)
        found: list[Any] = self.rank_group.all_gather(None if values is None else set(values))
        if values is None or None in found:
            raise ReadsOtherTensors
        done = set.intersection(*found)
        self._write_whole({name: value.to(self.device).contiguous() for name, value in values.items() if name in done})
        return [row.name for row in rows if row.name not in done]

    def _write_whole(self, values: Mapping[str, Tensor]) -> None:
        if self.rank_group.group is not None:
            broadcast_tensors(list(values.values()))

        def write() -> None:
            for name, value in values.items():
                tensor = self.tensors[name]
                rows = _own_rows(tensor)
                self._write(self.plan[name], local(laid_out_as(tensor, value)) if rows is None else value[rows])

        self.together(write)

    def _write(self, row: Row, part: Tensor) -> None:
        tensor = self.tensors[row.name]
        # Only fp16 can overflow. The others are cast as they are copied, with no temporary.
        local(tensor).copy_(to_storage(part, row) if row.storage == torch.float16 else part)
        if row.lowered:
            write_part(tensor, part)
        elif needs_seed(row, part.dtype):
            self.seeds.keep(row.name, tensor, like(tensor, part))


def _own_rows(tensor: Tensor) -> slice | None:
    """This rank's rows, where it holds nothing but a range of them."""
    if not isinstance(tensor, DTensor):
        return None
    split = [(axis, how) for axis, how in enumerate(tensor.placements) if not isinstance(how, Replicate)]
    if len(split) != 1 or type(split[0][1]) is not Shard or not split[0][1].is_shard(0):
        return None
    mesh, axis = tensor.device_mesh, split[0][0]
    start = min(-(-len(tensor) // mesh.size(axis)) * mesh.get_local_rank(axis), len(tensor))
    return slice(start, start + len(local(tensor)))


def _own_part(tensor: Tensor, source: FileTensor) -> Tensor:
    if (rows := _own_rows(tensor)) or not isinstance(tensor, DTensor):
        return source.read(rows)
    rows, *others = own_slices(tensor)
    return source.read(rows)[(slice(None), *others)]
