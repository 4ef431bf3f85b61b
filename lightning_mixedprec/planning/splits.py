"""Reading tensor- and expert-parallel plans, which map patterns of names to styles as transformers' do."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from lightning_mixedprec.core.names import first_paths, join, lineage, modules_by_path, nearest, parameter_aliases, some
from lightning_mixedprec.core.parsing import is_unset
from lightning_mixedprec.planning.freeze import is_quantized
from lightning_mixedprec.planning.module_kinds import language_models
from lightning_mixedprec.planning.plan import Plan
from lightning_mixedprec.planning.settings import MeshShape

COLUMNS, GATHERED_COLUMNS, ROWS, SPLIT_ROWS = "colwise", "colwise_gather_output", "rowwise", "rowwise_split_input"
SUMMED, LATENT_KEYS, OWN_PARTS = "replicated_with_grad_allreduce", "mla_kv_a_proj", "local_params"
EMBEDDING, _WHOLE, _WHOLE_EXPERTS = "embedding_colwise", "replicate", "moe_tp_experts"
_DISPATCH, _STACKED = "ep_dispatch_experts", "grouped_gemm"
_SYNONYMS = {
    "unit_colwise": COLUMNS,
    "unit_rowwise": ROWS,
    "colwise_rep": GATHERED_COLUMNS,
    "rowwise_rep": SPLIT_ROWS,
    "embedding_rowwise": EMBEDDING,  # torch's split by rows takes `padding_idx` for a row of each rank's part
}
_TENSOR_STYLES = (COLUMNS, GATHERED_COLUMNS, ROWS, SPLIT_ROWS, EMBEDDING, SUMMED, LATENT_KEYS, OWN_PARTS, _WHOLE)
_EXPERT_STYLES = (_DISPATCH, _STACKED)
_KNOWN = (*_TENSOR_STYLES, *_EXPERT_STYLES, _WHOLE_EXPERTS)
_LONGEST_PLAN = 10_000

Entries = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Splits:
    layers: dict[str, str] = field(default_factory=dict)  # each module's style under tensor parallelism
    weights: dict[str, int | None] = field(default_factory=dict)  # the dimension that it splits, or None for none
    experts: dict[str, tuple[str, ...]] = field(default_factory=dict)  # modules of stacked experts, with their weights
    # Where keys have fewer heads than there are ranks: their layers' heads, and a rank's queries in each attention.
    few_heads: dict[str, int] = field(default_factory=dict)
    query_heads: dict[str, int] = field(default_factory=dict)

    @property
    def expert_weights(self) -> list[str]:
        return [join(path, name) for path, names in self.experts.items() for name in names]

    def added_to(self, plan: Plan) -> Plan:
        mesh, rows = plan.mesh, {row.name: row for row in plan.rows}
        for name in (name for name, dim in self.weights.items() if dim is not None):
            rows[name] = replace(rows[name], split=mesh.tensor)
        for name in self.expert_weights if mesh.expert > 1 else ():
            # A rank's few experts may not go round the ranks that share them.
            ranks, (count, *rest) = mesh.shard // mesh.expert, rows[name].shape
            dim = int(bool(count // mesh.expert % ranks and rest and not rest[0] % ranks))
            rows[name] = replace(rows[name], expert_split=mesh.expert, shard_dim=dim)
        return replace(plan, rows=tuple(rows.values()))


def keeps_activations_whole(style: str) -> bool:
    """Such a layer is right by itself, split or not."""
    return style in (GATHERED_COLUMNS, SPLIT_ROWS, EMBEDDING)


def parse_parallel_plan(value: object) -> Entries:
    if is_unset(value):
        return ()
    if not (isinstance(value, Mapping) and all(isinstance(text, str) for pair in value.items() for text in pair)):
        raise ValueError(f'parallel_plan={value!r} must map names to styles, as {{"layers.*.up": "colwise"}} does.')
    if len(value) > _LONGEST_PLAN:
        raise ValueError(f"parallel_plan has over {_LONGEST_PLAN:,} entries. Write * in place of a layer's number.")
    return tuple((name.strip(), _known(style.strip().lower(), name, "parallel_plan")) for name, style in value.items())


def _known(style: object, name: str, source: str) -> str:
    if (known := _SYNONYMS.get(str(style), str(style))) not in _KNOWN:
        raise ValueError(
            f"{source} gives {name!r} the style {style!r}, which is not one of {', '.join(_KNOWN)}. "
            f'Give it one of those in FSDP2Strategy(parallel_plan=...): "{_WHOLE}" leaves it whole.'
        )
    return known


def read_splits(root: nn.Module, given: Entries, mesh: MeshShape) -> Splits:
    """From `given`, and where that is silent from each module's own `tp_plan` and `ep_plan`."""
    if not given and mesh.tensor * mesh.expert * mesh.context == 1:
        return Splits()
    reader = _Reader(root, mesh)
    styles = reader.given(given)
    if mesh.tensor > 1:
        reader.split_layers(reader.own("tp_plan") | {n: s for n, s in styles.items() if s not in _EXPERT_STYLES})
    if mesh.expert * mesh.context > 1:
        # Earlier releases of transformers keep this plan private, and have other words in it.
        earlier = {name: _DISPATCH for name, style in reader.own("_ep_plan").items() if style == _WHOLE_EXPERTS}
        reader.find_experts(
            earlier | reader.own("ep_plan") | {n: s for n, s in styles.items() if s in (*_EXPERT_STYLES, _WHOLE)}
        )
    splits = reader.splits
    if mesh.tensor > 1 and all(dim is None for dim in splits.weights.values()):
        raise ValueError(
            f"tensor_parallel_size={mesh.tensor} asks for that many ranks, but no weight is split over them: no module "
            'has a tp_plan that splits one. Pass parallel_plan={"layers.*.up": "colwise", "layers.*.down": "rowwise"} '
            "with your own names, or call parallelize_module in configure_model, or leave the argument out."
        )
    if mesh.expert > 1 and not splits.experts:
        raise ValueError(
            f"expert_parallel_size={mesh.expert} asks for a dimension of experts, but no weight is split over it: no "
            f'module has an ep_plan that names any. Pass parallel_plan={{"layers.*.experts": "{_DISPATCH}"}} with your '
            "own names, or make them DTensors on that dimension, or use a GroupedLinear, or leave the argument out."
        )
    return splits


class _Reader:
    def __init__(self, root: nn.Module, mesh: MeshShape) -> None:
        self.splits, self._root, self._mesh = Splits(), root, mesh
        self._modules, self._first = modules_by_path(root), first_paths(root)
        self._aliases = parameter_aliases(root)
        self._weights = {name: weight for weight, names in self._aliases.items() for name in names}
        self._names = [*self._modules, *self._weights]

    def _matching(self, pattern: str, prefix: str) -> list[str]:
        matches = re.compile(prefix + re.escape(pattern).replace(r"\*", "[^.]+")).fullmatch
        return [name for name in self._names if matches(name)]

    def given(self, entries: Entries) -> dict[str, str]:
        """A pattern may start anywhere below the root."""
        styles: dict[str, str] = {}
        for pattern, style in entries:
            if not (names := self._matching(pattern, r"(.*\.)?")):
                raise ValueError(
                    f"parallel_plan names {pattern!r}, which is not there. {nearest(pattern, self._names)}"
                )
            styles |= dict.fromkeys(names, style)
        return styles

    def own(self, attribute: str) -> dict[str, Any]:
        """An outer module's word counts over an inner one's. Wrappers forward `getattr`, so that alone would not do."""
        styles: dict[str, Any] = {}
        for module, path in self._first.items():
            plan = inspect.getattr_static(module, attribute, None) and getattr(module, attribute)
            for pattern, style in plan.items() if isinstance(plan, Mapping) else ():
                styles |= dict.fromkeys(self._matching(pattern, re.escape(f"{path}.") if path else ""), style)
        return styles

    # Tensor parallelism.

    def split_layers(self, styles: dict[str, Any]) -> None:
        whole = {path for path, style in styles.items() if style == _WHOLE_EXPERTS}
        # The fused loss needs all of the head, and models read both by name.
        for model, head in language_models(self._root).values():
            whole.add(self._first[head])
            whole.update(self._first[m] for m in model.modules() if _is_vocabulary(m, head))
        for name, style in styles.items():
            if not whole.isdisjoint(lineage(name)):
                continue
            style = _known(style, name, "The model's tp_plan")
            if name in self._weights:
                self._split_bare(name, style)
            elif style in (COLUMNS, GATHERED_COLUMNS, ROWS, SPLIT_ROWS, EMBEDDING):
                self._split_layer(path := self._first[self._modules[name]], style)
                if style == COLUMNS:
                    self._share_key_heads(path)
            elif style == LATENT_KEYS:
                self.splits.layers[name] = style
            elif style == SUMMED:
                holders = (m for m in self._modules[name].modules() if next(m.parameters(False), None) is not None)
                self.splits.layers.update({self._first[holder]: style for holder in holders})

    def _split_bare(self, name: str, style: str) -> None:
        if style == _WHOLE:
            return
        if style not in (COLUMNS, ROWS):
            raise ValueError(f"The plan gives the parameter {name} the style {style!r}, which is for a module.")
        ndim = self._weights[name].ndim
        self._split_weights({name: ndim - 1 if style == ROWS else max(ndim - 2, 0)})
        self.splits.layers[name.rpartition(".")[0]] = OWN_PARTS

    def _split_layer(self, path: str, style: str) -> None:
        layer = self._modules[path]
        if join(path, "base_layer") in self._modules and style != EMBEDDING:
            # Of LoRA's two matrices, the one that meets the split features is split as its base is.
            self._split_layer(join(path, "base_layer"), style)
            half = self._modules.get(join(path, "lora_B" if style in (COLUMNS, GATHERED_COLUMNS) else "lora_A"))
            for adapter in half.children() if half is not None else ():
                self._split_layer(self._first[adapter], style)
            return
        dims: dict[str, int | None] = {"weight": 0, "bias": 0} if "colwise" in style else {"weight": 1, "bias": None}
        fits = isinstance(layer, nn.Linear)
        if style == EMBEDDING:
            dims = {"weight": 1}
            fits = type(layer).forward is nn.Embedding.forward and not (layer.max_norm or layer.sparse)
        dims = {join(path, name): dim for name, dim in dims.items() if join(path, name) in self._weights}
        try:
            if not (fits and join(path, "weight") in dims):
                raise self._refusal(path, f"it is a {type(layer).__name__}, and {style!r} is for a plain nn.Linear")
            self._split_weights(dims)
        except ValueError:
            if not keeps_activations_whole(style):
                raise
        else:
            self.splits.layers[path] = style

    def _share_key_heads(self, path: str) -> None:
        """Neighbouring ranks then use the same one."""
        attention, ranks = path.rpartition(".")[0], self._mesh.tensor
        width, groups = (vars(self._modules[attention]).get(name) for name in ("head_dim", "num_key_value_groups"))
        if type(width) is not int or type(groups) is not int:
            return
        heads, left = divmod(getattr(self._modules[path], "out_features", 0), width)
        if not left and 0 < heads < ranks and not ranks % heads and not heads * groups % ranks:
            self.splits.few_heads.update({name: heads for name in self.splits.layers if path in lineage(name)})
            self.splits.query_heads[attention] = heads * groups // ranks

    def _split_weights(self, dims: dict[str, int | None]) -> None:
        for name, dim in dims.items():
            if obstacle := self._obstacle(self._weights[name], dim, self._mesh.tensor):
                raise self._refusal(name, obstacle)
        self.splits.weights.update({self._aliases[self._weights[name]][0]: dim for name, dim in dims.items()})

    def _obstacle(self, weight: Tensor, dim: int | None, ranks: int) -> str | None:
        if len({self._modules[name.rpartition(".")[0]] for name in self._aliases[weight]}) > 1:
            return f"it is tied ({some(self._aliases[weight])})"
        if is_quantized(weight):
            return "it is quantized"
        if dim is not None and (not weight.ndim or weight.shape[dim] % ranks):
            return f"{ranks} does not divide dimension {dim} of its shape, {tuple(weight.shape)}"
        return None

    def _refusal(self, name: str, reason: str) -> ValueError:
        return ValueError(
            f"tensor_parallel_size={self._mesh.tensor} cannot split {name}: {reason}. Change that size, or give this "
            f'layer and its partners the style "{_WHOLE}" in FSDP2Strategy(parallel_plan=...).'
        )

    # Expert parallelism. Context parallelism too must know the experts, which take each token by itself.

    def find_experts(self, styles: dict[str, Any]) -> None:
        size = self._mesh.expert
        for path, style in styles.items():
            if (_known(style, path, "The model's ep_plan") if size > 1 else style) != _DISPATCH:
                continue
            if path not in self._modules:
                raise ValueError(f"The plan gives the parameter {path} the style {style!r}, which is for a module.")
            weights = dict(self._modules[path].named_parameters())
            if size > 1 and (obstacle := self._expert_obstacle(path, weights)):
                raise ValueError(
                    f"expert_parallel_size={size} cannot split {path}: {obstacle}. Change that, or leave the argument "
                    "out."
                )
            self.splits.experts[self._first[self._modules[path]]] = tuple(weights)
        if size > 1 and (stray := {n for n, s in styles.items() if s == _STACKED} - {*self.splits.expert_weights}):
            owners = {name.rpartition(".")[0] for name in stray}
            if any(styles.get(owner) != _WHOLE for owner in owners):
                raise ValueError(
                    f'The plan stacks {some(sorted(stray))}, so give their module the style "{_DISPATCH}".'
                )

    def _expert_obstacle(self, path: str, weights: dict[str, Any]) -> str | None:
        if join(path, "base_layer") in self._modules:
            return "it has an adapter. Give adapters to other layers only"
        if inner := [name for name in weights if "." in name]:
            return f"it must hold its stacked weights itself, and {inner[0]} is in a module inside it"
        if len({weight.shape[:1] for weight in weights.values()}) != 1:
            return "its weights must all be stacks of the same number of experts"
        return next(filter(None, (self._obstacle(weight, 0, self._mesh.expert) for weight in weights.values())), None)


def _is_vocabulary(module: nn.Module, head: Any) -> bool:
    """Some have a few more words than the head."""
    words: int = getattr(head, "out_features", 0)
    return isinstance(module, nn.Embedding) and words <= module.num_embeddings <= 2 * words
