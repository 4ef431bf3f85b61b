"""A module's state under canonical names, and loading it into whatever dtypes and layout the module has now."""

from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_mixedprec.checkpoint.errors import CheckpointError
from lightning_mixedprec.checkpoint.format.record import saved_rows
from lightning_mixedprec.compat.bitsandbytes import load_scales
from lightning_mixedprec.core.dtensors import exact, exact_dtype, laid_out_as, local
from lightning_mixedprec.core.dtypes import HALF_DTYPES, dtype_name, holds_exactly
from lightning_mixedprec.core.names import canonical, parameter_aliases, some
from lightning_mixedprec.core.packing import PACKING, Packing, is_quantized_wrapper, packed
from lightning_mixedprec.distributed.rank_group import RankGroup
from lightning_mixedprec.planning.plan import Plan
from lightning_mixedprec.precision.master_seeds import MasterSeeds


def canonical_state(module: nn.Module) -> dict[str, Any]:
    state = module.state_dict()
    renamed = OrderedDict(
        (canonical(key), exact(value, "cpu") if isinstance(value, Tensor) else value) for key, value in state.items()
    )
    return _with_versions(renamed, {canonical(path): entry for path, entry in _versions(state).items()})


def check_planned(module: nn.Module, plan: Plan) -> None:
    """A sharded checkpoint is read into the model's layout, so its hook runs after sharding."""
    shapes = {names[0]: tuple(parameter.shape) for parameter, names in parameter_aliases(module).items()}
    if late := [name for name, shape in shapes.items() if name not in plan or plan[name].shape != shape]:
        raise CheckpointError(
            f"{some(late)} appeared or changed shape after the model was sharded, probably in on_load_checkpoint."
            " Build the whole model in __init__ or configure_model, or resume from a single file, which"
            " consolidate(path, file) makes."
        )


def load_weights(
    module: nn.Module,
    saved: Mapping[str, Any],
    record: dict[str, Any],
    *,
    plan: Plan | None,
    master_seeds: MasterSeeds,
    rank_group: RankGroup,
    strict: bool,
    training: bool,
) -> list[str]:
    """Load `saved` into `module`, and return a line for each way in which this run differs from the saved one."""
    state = module.state_dict()
    keys = {canonical(key): key for key in state}
    live = {name: state[key] for name, key in keys.items() if isinstance(state[key], Tensor)}
    values = {canonical(key): value for key, value in saved.items()}
    shared = [name for name in live if isinstance(values.get(name), Tensor)]
    parameters = {name: (p, names[0]) for p, names in parameter_aliases(module).items() for name in names}
    _check_formats(record, plan, shared)
    values.update({name: _packed_as(parameters[name][0], values[name]) for name in shared if name in parameters})
    # A buffer may be resized by its module while it loads, as quantization observers are.
    if wrong := [name for name in shared if name in parameters and values[name].shape != live[name].shape]:
        sizes = [f"{name} {tuple(values[name].shape)} against {tuple(live[name].shape)}" for name in wrong]
        raise CheckpointError(
            f"The checkpoint's shapes differ from the model's: {some(sizes)}. Nothing was loaded."
            " Build the same model, or fit the tensors to it in on_load_checkpoint."
        )
    omitted = {name: entry for name, entry in record.get("omitted", {}).items() if name not in values}
    values.update(
        {
            name: laid_out_as(live[name], values[name], move=False)
            for name in shared
            if values[name].shape == live[name].shape
        }
    )

    changed = [name for name in shared if values[name].dtype != exact_dtype(live[name])]
    trainable = {name for name, (parameter, _) in parameters.items() if parameter.requires_grad}
    distinct = [name for name in changed if name not in parameters or parameters[name][1] == name]
    lines = _judge(
        {name: (values[name], exact_dtype(live[name])) for name in distinct}, trainable, rank_group, training
    )

    values.update({name: live[name] for entry in omitted.values() for name in entry["names"] if name in live})
    versions = {canonical(path): entry for path, entry in _versions(saved).items()}
    paths = {path: versions.get(canonical(path), entry) for path, entry in _versions(state).items()}
    renamed = OrderedDict((keys.get(name, name), value) for name, value in values.items())
    for key in load_scales(module, renamed):
        del renamed[key]
    module.load_state_dict(_with_versions(renamed, {**paths, **versions}), strict=strict)

    for name in shared:
        if name in parameters:
            master_seeds.discard(parameters[name][1])
    for name in changed:
        if name in trainable and live[name].dtype in HALF_DTYPES:
            parameter, first_name = parameters[name]
            master_seeds.keep(first_name, parameter, values[name])
    return [*_plan_changes(record, plan, parameters), *lines] if training else lines


def _check_formats(record: dict[str, Any], plan: Plan | None, names: list[str]) -> None:
    """Bytes of one quantized format would load into another of the same size."""
    rows = saved_rows(record)
    for name in names:
        saved = rows.get(name, {}).get("quantized")
        if saved is None or plan is None or name not in plan:
            continue
        quantized = plan[name].quantized
        if quantized is None or quantized.format != saved:
            raise CheckpointError(
                f"The checkpoint holds {name} as {saved}, but in this model it is "
                f"{quantized.format if quantized else 'not quantized'}. Nothing was loaded. Quantize the model as the"
                " saved run did."
            )


def _packed_as(parameter: Tensor, value: Tensor) -> Tensor:
    """Shards hold a quantized weight's bytes, and one device the weight itself. See Note [Packed weights]."""
    if PACKING in vars(parameter):
        return packed(value)
    if is_quantized_wrapper(parameter) and type(value) is Tensor and value.dtype == torch.uint8:
        packing = Packing.of(parameter)
        if value.shape == (packing.nbytes,):
            return packing.unpack(value.to(parameter.device, copy=True))
    return value


def _judge(
    changes: Mapping[str, tuple[Tensor, torch.dtype]],
    trainable: set[str],
    rank_group: RankGroup,
    training: bool,
) -> list[str]:
    """Describe the changes of dtype, or refuse those that lose something."""
    lossy = {name for name, (value, dtype) in changes.items() if not _survives(local(value), dtype)}
    lossy = set().union(*rank_group.all_gather(lossy))
    counts: Counter[str] = Counter()
    refused = []
    for name, (value, dtype) in changes.items():
        change = f"from {dtype_name(value.dtype)} to {dtype_name(dtype)}"
        if name not in lossy:
            counts[f"{change}, exactly"] += 1
        elif not training:
            counts[f"{change} for evaluation"] += 1
        elif name in trainable:
            # Whether the lost bits have a home is known once the optimizer exists.
            counts[f"{change}, with the rest left for the optimizer's masters"] += 1
        else:
            refused.append(f"{name} {change}")
    if refused:
        raise CheckpointError(
            f"Resuming would round {len(refused)} saved tensor(s) that this run does not train: {some(refused)}."
            " Nothing was loaded. Resume with the saved precision and freeze rules, or name them in keep_fp32."
        )
    return [f"Converted {count} tensor(s) {change}." for change, count in counts.items()]


def _survives(value: Tensor, dtype: torch.dtype) -> bool:
    if value.dtype in (*HALF_DTYPES, torch.float32) and dtype.itemsize > 1 and holds_exactly(dtype, value.dtype):
        return True
    return bool(((value.to(dtype).to(value.dtype) == value) | value.isnan()).all())


def _plan_changes(record: dict[str, Any], plan: Plan | None, parameters: Mapping[str, tuple[Tensor, str]]) -> list[str]:
    if plan is None or not record.get("plan"):
        return []
    lines, rows = [], saved_rows(record)
    if record["plan"]["precision"] != plan.precision:
        lines.append(f"The checkpoint was trained with {record['plan']['precision']}; this run uses {plan.precision}.")
    now = {name: parameter.requires_grad for parameter, name in parameters.values() if name in rows}
    for state, wording in ((True, "frozen in the checkpoint are trained"), (False, "trained there are frozen")):
        if names := [name for name in now if now[name] == state and rows[name]["trainable"] != state]:
            lines.append(f"{len(names)} parameter(s) {wording} in this run: {some(names)}.")
    return lines


def _versions(state: Mapping[str, Any]) -> Mapping[str, Any]:
    return getattr(state, "_metadata", None) or {}


def _with_versions(state: "OrderedDict[str, Any]", versions: Mapping[str, Any]) -> dict[str, Any]:
    """Modules such as BatchNorm and `spectral_norm` read their version from this attribute while they load."""
    vars(state)["_metadata"] = OrderedDict(versions)
    return state
