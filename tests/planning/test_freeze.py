"""The freeze rules over random module trees, against a short model of them."""

from fnmatch import fnmatchcase

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from lightning_mixedprec import FreezeConfig, ModuleSelector, make_plan
from lightning_mixedprec.planning.freeze import apply_decisions, decide

pytestmark = pytest.mark.cpu_only


class Node(nn.Module):
    def forward(self, x):
        return x


class Compiled(nn.Module):
    """Has the shape of what `torch.compile` returns, which is slow to make."""

    def __init__(self, module):
        super().__init__()
        self._orig_mod = module


@st.composite
def trees(draw):
    """A module, and the paths of its modules and its parameters as they would be with no wrappers."""
    made, finished = [], []

    def grow(depth):
        node, paths, named = Node(), [""], {}
        for name in draw(st.lists(st.sampled_from(["w", "b"]), unique=True)):
            if made and draw(st.integers(0, 3)) == 0:
                parameter = draw(st.sampled_from(made))
            else:
                dtype = draw(st.sampled_from([torch.float32] * 5 + [torch.int8]))
                trainable = dtype.is_floating_point and draw(st.booleans())
                made.append(parameter := nn.Parameter(torch.zeros(2, dtype=dtype), trainable))
            node.register_parameter(name, named.setdefault(name, parameter))
        # "a" is a prefix of "aa", which a careless match would confuse.
        for name in draw(st.lists(st.sampled_from(["a", "aa", "0"]), unique=True, min_size=1)) if depth else ():
            shared = finished and draw(st.integers(0, 5)) == 0
            child, below, theirs = draw(st.sampled_from(finished)) if shared else grow(draw(st.integers(0, depth - 1)))
            for wrap in draw(st.lists(st.sampled_from([checkpoint_wrapper, Compiled]), max_size=2)):
                child = wrap(child)
            node.add_module(name, child)
            paths += [f"{name}.{path}".rstrip(".") for path in below]
            named.update({f"{name}.{key}": value for key, value in theirs.items()})
        finished.append((node, paths, named))
        return finished[-1]

    return grow(3)


def picks(selector, paths):
    return [path for path in paths if (fnmatchcase(path, selector.glob) if selector.glob else path == selector.path)]


def expected(paths, named, rules):
    state = {parameter: parameter.requires_grad for parameter in named.values()}
    for field, value in (("freeze_modules", False), ("unfreeze_modules", True)):
        for path in (path for selector in rules[field] for path in picks(selector, paths)):
            state.update({p: value for name, p in named.items() if not path or name.startswith(f"{path}.")})
    for field, value in (("unfreeze_parameters", True), ("freeze_parameters", False)):
        state.update({named[name]: value for name in rules[field]})
    return {name: state[p] and p.is_floating_point() for name, p in named.items()}


@settings(max_examples=150)
@given(trees(), st.data())
def test_the_rules_agree_with_their_model(tree, data):
    root, paths, named = tree
    selectors = [ModuleSelector(path=path) for path in paths if path]
    selectors += [ModuleSelector(glob=glob) for glob in ("*", "a*", "*.0", "*a", "?", "a.*", "*.[a0].*")]
    selectors = [selector for selector in selectors if picks(selector, paths)]
    choices = {
        "freeze_modules": selectors,
        "unfreeze_modules": selectors,
        "freeze_parameters": list(named),
        "unfreeze_parameters": [name for name, parameter in named.items() if parameter.is_floating_point()],
    }
    rules = {
        field: data.draw(st.lists(st.sampled_from(options), unique=True, max_size=3)) if options else []
        for field, options in choices.items()
    }
    wanted, before = expected(paths, named, rules), {name: p.requires_grad for name, p in named.items()}

    plan = make_plan(root, "bf16-mixed", ranks=2, freeze=rules)
    assert {name: plan[name].trainable for name in named} == wanted
    assert {name: p.requires_grad for name, p in named.items()} == before
    for _ in range(2):
        apply_decisions(root, decide(root, [FreezeConfig(**rules)]))
        assert {name: p.requires_grad for name, p in named.items()} == wanted


class Declaring(nn.Module):
    always_frozen = ["table"]

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(2, 2), nn.Linear(2, 2)
        self.codes = nn.Parameter(torch.zeros(2, dtype=torch.int8), requires_grad=False)


def test_a_selector_passes_over_what_cannot_train():
    plan = make_plan(nn.ModuleDict({"net": Declaring()}), freeze={"unfreeze_modules": "*"})
    assert [row.name for row in plan.rows if row.trainable] == ["net.head.weight", "net.head.bias"]


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"unfreeze_parameters": "codes"}, "integer or quantized"),
        ({"unfreeze_parameters": "table.weight"}, "always frozen"),
        ({"freeze_parameters": "head.wieght"}, "Nearest names: head.weight"),
        ({"freeze_parameters": "head.*"}, "use freeze_modules"),
        ({"freeze_modules": "haed"}, "matches no module. Nearest names: head"),
        ({"freeze_modules": "head.weight"}, "use freeze_parameters"),
        ({"freeze_modules": ["head", {"path": "head"}]}, "duplicate"),
        ({"freeze_modules": [{"glob": "*", "path": "head"}]}, "exactly one"),
        ({"freeze": "head"}, "no field 'freeze'"),
    ],
)
def test_a_bad_rule_says_why(rules, message):
    with pytest.raises(ValueError, match=message):
        make_plan(Declaring(), freeze=rules)


def test_rules_may_be_typed_as_text():
    typed = FreezeConfig.parse({"freeze_modules": " head , t* ", "unfreeze_parameters": "head._orig_mod.bias"})
    assert typed == FreezeConfig([ModuleSelector(path="head"), ModuleSelector(glob="t*")], None, None, ["head.bias"])
