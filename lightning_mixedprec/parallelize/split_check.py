"""Holding a split block against the whole one, when the first of its kind is first called. See Note [Self-checks].

Only then is it known what the block takes. Both are copies in fp32, since the rounding of 16 bits hides real faults.
Each argument is tried by itself, so that an error can name it.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_mixedprec.compat.autograd import (
    in_backward,
    in_transform,
    leaves_of,
    next_node_number,
    path_taken,
    reachable_nodes,
    saving_plainly,
)
from lightning_mixedprec.compat.modules import never_compiled
from lightning_mixedprec.compat.operations import without_dispatch_modes
from lightning_mixedprec.compat.patch import Patch
from lightning_mixedprec.compat.process_groups import backend_for
from lightning_mixedprec.core import tf32
from lightning_mixedprec.core.containers import tensors_in
from lightning_mixedprec.core.draws import random_state, seeded
from lightning_mixedprec.core.dtensors import local
from lightning_mixedprec.core.names import join, modules_by_path, some
from lightning_mixedprec.core.overrides import Forward, override_forward
from lightning_mixedprec.core.self_check import SelfCheckError, Sketch
from lightning_mixedprec.fsdp.sharded_model import unsharded_class
from lightning_mixedprec.parallelize.context.attention import StandIn, reach_back_ends
from lightning_mixedprec.parallelize.context.blocks import kind_of, main_input, value_at
from lightning_mixedprec.parallelize.twins import noise, on_meta, short_inputs, twin_of, with_noise

# Right gradients have stayed below 1e-4, and the smallest faults were 0.07.
_LIMIT = 2e-3
_FLOOR = 1e-3  # of the largest gradient. Some, such as that of the keys' bias, are nothing but rounding.
_MOST_EXPERT_ELEMENTS = 2**28
_SMALL_INPUT = 2**20  # elements
_INPUT = "its input"

Modules = Mapping[str, nn.Module]
Results = dict[str, Sketch]


class Technique(ABC):
    """One argument's way of splitting a block."""

    argument: str  # as the user wrote it
    group: dist.ProcessGroup
    units: set[str]  # the paths of the modules to check
    ranks_share_input = True
    checks_new_paths = False  # its ranks all build the same graph, and so agree on what is new
    outputs: int | None = None  # how many of a block's are compared, if not all

    def is_due(self) -> bool:
        return True

    @abstractmethod
    def splitting(self, twins: Modules, originals: Modules | None) -> Any:
        """A context in which the first of `twins` runs split. `originals` is None if they are in another mode."""

    def input_for_whole(self, tensor: Tensor) -> Tensor:
        return tensor

    def input_for_split(self, call: Any, given: Any) -> Any:
        """`call` is what the whole block took, and `given` that before `input_for_whole`."""
        return call

    def expected(self, name: str, gradient: Tensor) -> Tensor:
        """What this rank should have of the whole block's gradient."""
        return gradient

    def found(self, name: str, gradient: Tensor) -> Tensor:
        return local(gradient)

    @abstractmethod
    def advice(self, names: list[str]) -> str:
        """`names` are the parameters whose gradients differ, if nothing else does."""


class SplitCheck:
    def __init__(
        self, techniques: list[Technique], quantized: set[nn.Module], experts: Modules, device: torch.device
    ) -> None:
        self._techniques, self._quantized, self._experts, self.device = techniques, quantized, experts, device
        self._passed: set[tuple[Technique, Hashable]] = set()
        self.paths: set[Hashable] = set()  # that calls have taken
        reach_back_ends()

    @property
    def passed(self) -> int:
        return len(self._passed)

    def install(self, path: str, block: nn.Module) -> None:
        if techniques := [technique for technique in self._techniques if path in technique.units]:
            waiting = {training: list(techniques) for training in (False, True)}
            override_forward(block, _checked_first, self, path, block, waiting)
            for technique in techniques:
                if technique.checks_new_paths:
                    override_forward(block, _checked_if_new, self, technique, path, block)

    def run(self, technique: Technique, path: str, block: nn.Module, args: Any, kwargs: Any) -> None:
        if (key := (technique, kind_of(block))) not in self._passed:
            with self._apart():
                _Trial(self, technique, path, block).judge(args, kwargs)
            self._passed.add(key)

    @never_compiled
    def run_again(
        self, technique: Technique, path: str, block: nn.Module, args: Any, kwargs: Any, is_first: bool
    ) -> None:
        """At the call's own length, if a short input would take another path."""
        with self._apart():
            trial = _Trial(self, technique, path, block)
            if trial.depends_on_length(args, kwargs):
                trial.judge(args, kwargs, whole_length=True)
            elif not is_first:
                trial.judge(args, kwargs)

    @contextmanager
    def _apart(self) -> Iterator[None]:
        with (
            without_dispatch_modes(),
            torch.inference_mode(False),
            torch.enable_grad(),
            saving_plainly(),
            torch.autocast(self.device.type, enabled=False),
            tf32.switch_off(),
            seeded(0, self.device),
        ):
            yield

    def twins(self, path: str, block: nn.Module, ranks: int) -> dict[str, nn.Module]:
        inside, sizes = {join(path, name): module for name, module in modules_by_path(block).items()}, {}
        for module in (module for name, module in self._experts.items() if name in inside):
            count, elements = len(next(module.parameters())), sum(weight.numel() for weight in module.parameters())
            if elements > _MOST_EXPERT_ELEMENTS:
                sizes[module] = min(count, max(count * _MOST_EXPERT_ELEMENTS // elements // ranks, 1) * ranks)
        twin = twin_of(block, self._quantized, sizes, self.device)
        twins = {join(path, name): module for name, module in modules_by_path(twin).items()}
        for name in (name for name, module in inside.items() if module in sizes):
            vars(twins[name])["num_experts"] = count = sizes[inside[name]]
            twins[name].register_forward_pre_hook(lambda _, a, count=count: (a[0], a[1] % count, *a[2:]))
        return twins


def _checked_first(
    forward: Forward,
    check: SplitCheck,
    path: str,
    block: nn.Module,
    waiting: dict[bool, list[Technique]],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if waiting[block.training]:
        _check_now(check, path, block, waiting[block.training], args, kwargs)
    return forward(*args, **kwargs)


def _checked_if_new(
    forward: Forward, check: SplitCheck, technique: Technique, path: str, block: nn.Module, /, *args: Any, **kwargs: Any
) -> Any:
    if torch.compiler.is_compiling() or not torch.is_grad_enabled() or in_backward() or in_transform():
        return forward(*args, **kwargs)
    start, passed = next_node_number(), check.passed
    output = forward(*args, **kwargs)
    if (taken := path_taken(tensors_in(output), start)) not in check.paths:
        check.paths.add(taken)
        check.run_again(technique, path, block, args, kwargs, is_first=check.passed > passed)
    return output


@never_compiled
def _check_now(check: SplitCheck, path: str, block: nn.Module, waiting: list[Technique], *call: Any) -> None:
    for technique in [] if in_backward() or in_transform() else list(waiting):
        if technique.is_due():
            check.run(technique, path, block, *call)
            waiting.remove(technique)


class _Trial:
    def __init__(self, check: SplitCheck, technique: Technique, path: str, block: nn.Module) -> None:
        self._check, self._technique, self._path, self._block = check, technique, path, block
        self._device, self._group = check.device, technique.group
        self._stands_in = self._in_eval = False

    def depends_on_length(self, args: Any, kwargs: Any) -> bool:
        """Told on the meta device. Where the block needs values, it is taken to if its input is small."""
        main = main_input(args, kwargs)
        short, _ = self._input(args, kwargs)
        if (
            main is None
            or (hidden := value_at(args, kwargs, main[0])).shape == value_at(short[0], short[1], main[0]).shape
        ):
            return False
        try:
            twin, paths = self._twins()[self._path].to("meta"), []
            for call in (short, (args, kwargs)):
                positional, named, _ = with_noise(on_meta(call), 0)
                with Patch(StandIn, "is_on", self._stands_in):
                    start = next_node_number()
                    paths.append(path_taken(tensors_in(twin(*positional, **named)), start))
        except Exception:
            return hidden.numel() <= _SMALL_INPUT
        return paths[0] != paths[1]

    def judge(self, args: Any, kwargs: Any, whole_length: bool = False) -> None:
        call, given = self._input(args, kwargs, whole_length)
        # Rounding may send a token to another expert, but not on two inputs.
        for attempt in range(2):
            number = attempt * self._group.size() + (0 if self._technique.ranks_share_input else self._group.rank())
            expected = self._run(call, number, whole=True)
            try:
                found = self._run(self._technique.input_for_split(call, given), number, whole=False)
            except Exception as error:
                raise self._error(f"fails ({type(error).__name__}: {_first_line(error)})", []) from error
            gaps = self._gaps(found, expected)
            # Torch's fake backend plays one rank of many, and brings no values.
            if not gaps or backend_for(self._device.type, self._group) == "fake":
                return
        outputs = [name for name in gaps if name.startswith("output")]
        if outputs:
            raise self._error(f"gives an output that is {_off(gaps[outputs[0]])}", [])
        names = sorted(gaps.keys() - {_INPUT}, key=lambda name: -gaps[name]) or [_INPUT]
        more = f", as are those of {some(names[1:])}" if names[1:] else ""
        found_text = f"gives {names[0]} a gradient that is {_off(gaps[names[0]])}{more}"
        raise self._error(found_text, [] if _INPUT in gaps else names)

    def _error(self, found: str, names: list[str]) -> SelfCheckError:
        block = f"{self._path} ({unsharded_class(self._block).__name__})"
        argument, advice = self._technique.argument, self._technique.advice(names)
        return SelfCheckError(f"Under {argument}, {block} {found}. No update was made with it.\n{advice}")

    def _input(self, args: Any, kwargs: Any, whole_length: bool = False) -> tuple[Any, Any]:
        """The first short call that the whole block takes, as it takes it and as it was given."""
        ranks, failure = self._group.size(), None
        ways = (
            short_inputs(args, kwargs, ranks, self._technique.input_for_whole, whole_length),
            short_inputs(args, kwargs, ranks, _same, whole_length),
        )
        names = {str(getattr(vars(m).get("config"), "_attn_implementation", "")) for m in self._block.modules()}
        needs_stand_in = any(re.search("flash|flex", name) for name in names)
        for call, given in zip(*ways, strict=True):
            for self._stands_in in (True,) if needs_stand_in else (False, True):
                try:
                    twin, before = self._twins()[self._path], random_state(self._device)
                    with torch.no_grad(), Patch(StandIn, "is_on", self._stands_in):
                        positional, named, _ = with_noise(call, 0)
                        twin(*positional, **named)
                except Exception as error:
                    failure = failure or error
                else:
                    self._in_eval = not torch.equal(before, random_state(self._device))
                    return call, given
        assert failure is not None
        found = f"cannot be checked, since a copy of it does not run on a short input ({_first_line(failure)})"
        raise self._error(found, []) from failure

    def _twins(self) -> dict[str, nn.Module]:
        twins = self._check.twins(self._path, self._block, self._group.size())
        for module in twins.values() if self._in_eval else ():
            module.training = isinstance(module, nn.RNNBase)  # cuDNN has no backward pass otherwise
        return twins

    def _run(self, call: Any, number: int, whole: bool) -> Results:
        technique, twins = self._technique, self._twins()
        originals = {join(self._path, name): module for name, module in modules_by_path(self._block).items()}
        args, kwargs, leaves = with_noise(call, number)
        with (
            nullcontext() if whole else technique.splitting(twins, None if self._in_eval else originals),
            Patch(StandIn, "is_on", self._stands_in),
            seeded(0, self._device),
        ):
            outputs = [t for t in tensors_in(twins[self._path](*args, **kwargs)) if t.is_floating_point()]
            outputs = [output.clone() for output in outputs[: technique.outputs]]
            if ends := [output for output in outputs if output.requires_grad]:
                _differentiate(ends, [*leaves, *(p for p in twins[self._path].parameters() if p.requires_grad)])
        results = {f"output {index}": Sketch.of(output) for index, output in enumerate(outputs)}
        if leaves and leaves[0].grad is not None:
            results[_INPUT] = Sketch.of(leaves[0].grad)
        for name, weight in twins[self._path].named_parameters(self._path):
            if weight.requires_grad:
                gradient, weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad, None
                results[name] = Sketch.of((technique.expected if whole else technique.found)(name, gradient.detach()))
        return results

    def _gaps(self, found: Results, expected: Results) -> dict[str, float]:
        """Those over the limit on any rank."""
        sizes = {name: float(sketch.values[0].norm()) for name, sketch in expected.items()}
        floor = _FLOOR * max((size for name, size in sizes.items() if not name.startswith("output")), default=0)
        gaps = []
        for name, sketch in expected.items():
            if name not in found or found[name].shape != sketch.shape:
                gaps.append(torch.inf)
            else:
                error = float((found[name].values - sketch.values).abs().amax(0).norm())
                gaps.append(error and error / (sizes[name] + (0 if name.startswith("output") else floor) or error))
        largest = torch.tensor(gaps, dtype=torch.float32, device=self._device)
        dist.all_reduce(largest, dist.ReduceOp.MAX, self._group)
        return {name: gap for name, gap in zip(expected, largest.tolist(), strict=True) if gap > _LIMIT}


def _differentiate(ends: list[Tensor], own: list[Tensor]) -> None:
    """A copy may have reached the real graph, as through a global. Reentrant checkpointing takes no `inputs`."""
    reached = {id(leaf) for end in ends for leaf in leaves_of(reachable_nodes(end))}
    gradients = [noise(end.shape, 99, end.device).to(end.dtype) for end in ends]
    torch.autograd.backward(ends, gradients, inputs=None if reached <= set(map(id, own)) else own)


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _off(gap: float) -> str:
    return "not of the whole block's shape" if gap == torch.inf else f"about {gap:.1%} off the whole block's"


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]
