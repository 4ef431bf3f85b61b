"""Torch's own samples of each of its operators, on shards and on whole tensors.

`EXHAUSTIVE=1 pytest tests/fsdp/test_shard_operators.py -s` runs every operator, and prints the counts.
"""

import copy
import os
import random
import warnings
from collections import Counter
from itertools import islice

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_mixedprec.core.dtensors import whole
from lightning_mixedprec.fsdp.shard_tensor import ShardTensor
from tests.device import DEVICE, SIMULATED
from tests.ranks import rank
from tests.training import Task, batches, loader, make_trainer

EXHAUSTIVE = bool(os.environ.get("EXHAUSTIVE"))
OPERATORS, SAMPLES = (None, 40) if EXHAUSTIVE else (60, 4)
# These have rules of their own, so they are always drawn.
WITH_RULES = "sum mean var std amax min any all count_nonzero linalg.vector_norm transpose view mm dot equal add where"


def is_undefined(operator):
    """It gives memory that was never written, or reads around its input in memory."""
    return "empty" in operator.name or operator.name.startswith(("as_strided", "resize", "jiterator"))


def as_shard(tensor, mesh, draw):
    """Rows are cut, as FSDP2 cuts them. With fewer rows than ranks some parts are empty."""
    if tensor.layout != torch.strided or not tensor.ndim or tensor.device.type != DEVICE or tensor.is_conj():
        return tensor
    inner = [draw.choice([Replicate(), Shard(tensor.ndim - 1)])] if tensor.ndim > 1 else [Replicate()]
    placements = [Shard(0), *inner][: mesh.ndim]
    stock = distribute_tensor(tensor.contiguous(), mesh, placements, src_data_rank=None)
    return ShardTensor.with_part(stock.to_local().clone(), stock._spec)


def values(tree):
    def ordinary(tensor):
        tensor = whole(tensor)
        return tensor if tensor.layout == torch.strided else tensor.to_dense()

    return tree_leaves(tree_map_only(torch.Tensor, ordinary, tree))


def forms_of(operator):
    forms = {"function": operator.op, "method": operator.method_variant, "in place": operator.inplace_variant}
    forms["out="] = operator.op if operator.supports_out else None
    return {name: function for name, function in forms.items() if function}


def call(function, arguments, mode):
    torch.manual_seed(0)
    first, args, kwargs = arguments
    with mode():
        return values((function(first, *args, **kwargs), arguments))


def verdict(function, form, sample, mesh, draw):
    """None where the call fails on whole tensors too."""

    def fresh(tensor):
        return tensor.clone(memory_format=torch.contiguous_format) if tensor.layout == torch.strided else tensor

    mode = draw.choice([torch.no_grad, torch.enable_grad, torch.inference_mode])
    plain = tree_map_only(torch.Tensor, fresh, (sample.input, sample.args, dict(sample.kwargs)))
    try:
        if form == "out=":
            plain[2]["out"] = tree_map_only(torch.Tensor, torch.zeros_like, function(plain[0], *plain[1], **plain[2]))
        expected = call(function, copy.deepcopy(plain), mode)
    except Exception:
        return None
    rest = tree_map_only(torch.Tensor, lambda t: as_shard(t, mesh, draw) if draw.random() < 0.7 else t, plain[1:])
    sharded = tree_map_only(torch.Tensor, lambda t: as_shard(t, mesh, draw), plain[0]), *rest
    try:
        found = call(function, sharded, mode)
    except Exception as error:
        return f"loud: {type(error).__name__}: {str(error)[:100]}"
    if not (gap := difference(found, expected)):
        return "right"
    with Passing():
        return "wrong in torch" if difference(call(function, plain, mode), expected) else f"wrong: {gap}"


class Passing(TorchDispatchMode):
    """Under any mode torch takes the paths that it has for all tensor subclasses, and a few of those are wrong."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def difference(found, expected):
    try:
        for ours, theirs in zip(found, expected, strict=True):
            if torch.is_tensor(theirs):
                assert ours.device == theirs.device
                torch.testing.assert_close(ours.cpu(), theirs.cpu(), rtol=1e-4, atol=1e-4, equal_nan=True)
            else:
                assert repr(ours) == repr(theirs), f"{ours!r} is not {theirs!r}"
    except (AssertionError, TypeError, ValueError) as error:
        return str(error)[:200]
    return None


class Sweeping(Task):
    def on_train_batch_end(self, *unused):
        with pytest.MonkeyPatch.context() as patch:  # the import would freeze torch's flags for later tests
            patch.setattr(torch.backends, "disable_global_flags", lambda: None)
            from torch.testing._internal.common_methods_invocations import op_db

        draw, mesh, self.verdicts = random.Random(0), self.device_mesh, Counter()
        mesh = mesh[tuple(name for name in mesh.mesh_dim_names if mesh[name].size() > 1)]
        operators = [o for o in op_db if not is_undefined(o) and o.supports_dtype(torch.float32, DEVICE)]
        operators = [o for o in operators if not (SIMULATED and "sparse" in o.name)]  # it has no such tensors
        drawn = draw.sample(operators, OPERATORS or len(operators))
        for operator in [o for o in operators if o in drawn or o.name in WITH_RULES.split()]:
            torch.manual_seed(0)
            samples = list(islice(operator.sample_inputs(DEVICE, torch.float32), 200))
            for sample in draw.sample(samples, min(SAMPLES, len(samples))):
                for form, function in forms_of(operator).items():
                    if found := verdict(function, form, sample, mesh, draw):
                        self.verdicts[operator.full_name, form, found] += 1


def is_known(name, form, found):
    """Torch runs both before any subclass is asked. The manual lists them."""
    if found == "wrong in torch" or (name.startswith("linalg.matrix_rank") and form == "out="):
        return True
    return name == "tensor_split" and found.startswith("loud")


def sweep(strategy):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        make_trainer(strategy=strategy).fit(module := Sweeping(), loader(batches(1)))
    kinds = Counter(found.partition(":")[0] for _, _, found in module.verdicts.elements())
    if rank() == 0:
        print(f"{len({name for name, *_ in module.verdicts})} operators: {dict(kinds)}")
    return kinds["right"], [case for case in module.verdicts if case[2] != "right" and not is_known(*case)]


@pytest.mark.parametrize(
    ("size", "strategy"),
    [pytest.param(2, {}, marks=pytest.mark.core), pytest.param(4, {"replicate_size": 2}, marks=pytest.mark.long)],
    ids=["rows", "two dimensions"],
)
@pytest.mark.timeout(7200 if EXHAUSTIVE else 300)
def test_operators_give_on_shards_what_they_give_on_whole_tensors(ranks, size, strategy):
    for right, others in ranks(size, sweep, strategy):
        assert not others, "\n".join(map(str, others))
        assert right > 400
