"""`MemoryBudget`: for each batch, the fastest layout that fits. See Note [Forecasts].

Note [Agreeing on a layout]
    A block's second run repeats its collectives, and a kept copy saves one, so all ranks take the same layout. Before
    each batch they poll for the smallest that any of them needs. If one doubts that even the smallest will do, they
    poll twice more: at the first block, whose input shows the true size, and after the step. All then stop together.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from lightning_mixedprec.compat.lightning import LightningModule
from lightning_mixedprec.compat.modules import free_pinned_memory, without_torch_function
from lightning_mixedprec.compat.patch import Patch
from lightning_mixedprec.compat.trainer import ends_accumulation_window, place_in_window
from lightning_mixedprec.core.names import first_paths
from lightning_mixedprec.core.self_check import BATCHES
from lightning_mixedprec.memory.choice import Announcer, MemoryChoice
from lightning_mixedprec.memory.history import TOLERANCE, History, Record, Size, tensors_of
from lightning_mixedprec.memory.limits import Limit
from lightning_mixedprec.memory.meters import Allocator, LiveTensors
from lightning_mixedprec.memory.optimizer_state import ParkedState
from lightning_mixedprec.memory.profile import Layout, ladder
from lightning_mixedprec.memory.shortfall import Floor, fixed_in_head, fixes_for
from lightning_mixedprec.memory.step import Step
from lightning_mixedprec.parallelize.activation_checkpointing import blocks_of
from lightning_mixedprec.parallelize.parallelized import Parallelized
from lightning_mixedprec.planning.budget import gathered_bytes
from lightning_mixedprec.planning.plan import format_bytes

_MOST_TRIES = 6


class MemoryBudget:
    """Lives for one `fit`. `poll(activity, value)` gives every rank's value."""

    measures_all = False
    peak = 0  # of the latest batch that was measured

    def __init__(
        self, module: LightningModule, model: Parallelized, limit: Limit, poll: Callable[[str, int], list[int]]
    ) -> None:
        self._module, self._model, self.limit, self._poll = module, model, limit, poll
        options, plan = model.options, model.applied.plan
        left, device, paths = options.left_to_budget or frozenset(), options.device, first_paths(module)
        self.blocks, self._weights = blocks_of(module, plan), list(module.parameters())
        self._copies = [gathered_bytes(plan, plan.groups.get(paths[block], [])) for block in self.blocks]
        self._state = ParkedState(model.optimizers, device)
        self._meter = Allocator(device) if limit.on_gpu else LiveTensors(self._lasting_tensors, limit.has_host)
        self._state_is_on_host = limit.has_host and options.cpu_offload
        if isinstance(self._meter, LiveTensors) and self._state_is_on_host:
            self._meter.keep_on_host(self._weights)
        parks = "cpu_offload" in left and module.automatic_optimization and not options.cpu_offload
        self.layouts = ladder(
            len(self.blocks), "reshard_after_forward" in left, "activation_checkpointing" in left, limit.has_host, parks
        )
        # Whether a rank may recompute by itself, which repeats the collectives inside a block.
        self._may_differ = plan.mesh.tensor * plan.mesh.expert * plan.mesh.context == 1 and not any(
            isinstance(inner, nn.SyncBatchNorm) for inner in module.modules()
        )
        self._order: list[int] | None = None
        self._history = History()
        self._floor: Floor | None = None
        self._update: int | None = None  # the segment at which it begins
        self._levels: dict[Any, int] = {}  # the latest, for each kind of step
        self._update_peak = self._batches = self._depth = 0
        self._warm_up = BATCHES + 1 + BATCHES * (options.compile_blocks is not None)  # these check and compile
        assert model.steered is not None
        self._announcer = Announcer(limit.total, len(self.layouts) > 1, model.steered.tiling.describe)
        self._size: Size | None = None
        self._step: Step | None = None
        self.choice: MemoryChoice | None = None

    # A batch, in the order in which it goes.

    def begin_batch(self, batch: Any) -> None:
        self.end_batch()
        with without_torch_function():
            trained = sum([weight.requires_grad for weight in self._weights])
        # Gradients and their sums come to be held in the first two batches of a window.
        phase = min(place_in_window(self._module.trainer), 2), ends_accumulation_window(self._module), trained
        self._size, self._batches = Size.of(batch, phase), self._batches + 1
        self._batch_bytes = 0
        if isinstance(self._meter, LiveTensors):  # a batch may be a view of a whole data set
            self._meter.leave_out(tensors := tensors_of(batch))
            self._batch_bytes = sum(tensor.numel() * tensor.itemsize for tensor in tensors)
        self._measures = self.measures_all or not (
            self._history.is_known(self._size) or self._has_room_to_spare(self._size)
        )

    @contextmanager
    def part(self, may_end_batch: bool) -> Iterator[None]:
        """Surrounds the step method, the backward pass and the optimizer's step, which may lie within each other."""
        if self._size is None:
            yield
            return
        try:
            with Patch(self, "_depth", self._depth + 1), self._meter.watching() if self._measures else nullcontext():
                yield
        except torch.OutOfMemoryError as error:
            self._explain(error)
            raise
        if may_end_batch and not self._depth and self._step is not None:
            self._finish(self._size, self._step)
            self.end_batch()

    @contextmanager
    def training_step(self) -> Iterator[None]:
        """The last update's gradients have been cleared."""
        if self._size is not None and self._step is None:
            self._step = self._choose(self._size)
        if (step := self._step) is None:
            yield
            return
        kept = [block for block, (_, place) in self._places.items() if place >= len(self.blocks) - step.layout.kept]
        with self.part(may_end_batch=not self._module.automatic_optimization), _keeping_copies(kept):
            yield
            if step.before_first is not None:  # no block has run
                step.before_first = None
                self._stop_if_short(0, is_exact=False)

    def before_update(self) -> None:
        if self._step is not None and self._measures and self._module.automatic_optimization:
            self._update = self._meter.mark()
        self._meter.begin_update()
        self._state.bring_back()

    def end_batch(self) -> None:
        if self._step is not None:
            self._step.meter = None
        self._meter.stop()
        self._size = self._step = None

    def close(self) -> None:
        self.end_batch()
        self._state.bring_back()

    def steer(self, forward: Callable[..., Any], block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        recomputer = self._model.steered
        assert recomputer is not None
        if self._step is None:
            return recomputer.run(forward, block, recomputer.how, args, kwargs)
        return self._step.steer(forward, block, args, kwargs)

    # Choosing. See Note [Agreeing on a layout].

    def _choose(self, size: Size) -> Step:
        assert self._model.steered is not None
        if self._order is None:
            self._agree_on_order()
        self._record = record = self._history.closest(size) if self._order is not None else None
        level = self._meter.level() + self._state.parked_bytes + self._batch_bytes
        if not self.limit.on_gpu and self._batches > 1:  # it misses what a step that was not measured has left
            level = max(level, self._levels.get(size.kind, 0))
        self._levels[size.kind] = self._level = level
        self._vote = self._wanted(record, size, level)
        rung = max(self._poll("choosing how the batch fits the memory budget", self._vote))
        self._doubts, layout = rung >= len(self.layouts), self.layouts[min(rung, len(self.layouts) - 1)]
        (self._state.park if layout.parked else self._state.bring_back)()

        order = self._order or range(len(self.blocks))
        self._places = {self.blocks[number]: (number, place) for place, number in enumerate(order)}
        meter = self._meter if self._measures else None
        step = Step(self._model.steered, self._places, self._copies, layout, self.layouts[-1], meter)
        if record is not None and self._may_differ:
            growth, most = record.growth_to(size) * TOLERANCE, max(record.inputs.values(), default=0)
            step.allowed = [
                growth * record.inputs.get(number, 0 if number in record.profile.idle else most)
                for number in range(len(self.blocks))
            ]
        if self._doubts:
            step.before_first = self._check_first_block
        self._report(size, layout, record)
        if self._measures:
            self._meter.start()
            self._start, self._update, self._state_before = self._meter.level(), None, self._state.movable_bytes
        return step

    def _agree_on_order(self) -> None:
        record = self._history.latest
        if all(self._poll("asking whether all ranks have measured a step", record is not None)):
            assert record is not None
            order = record.profile.best_order(len(self.blocks)) if record.profile.calls else range(len(self.blocks))
            self._order = self._model.rank_group.broadcast(list(order))

    def _forecasts(self, record: Record, size: Size, level: int) -> np.ndarray:
        """For each layout, what would be used and what would be held."""
        assert self._order is not None
        forecasts = level + record.forecasts(size, self.layouts, self._order)
        calls = record.profile.calls
        if self._model.options.compile_blocks is not None and self._batches <= self._warm_up:  # its check holds a block
            extra = max((call.saved + call.hidden for call in calls if call.tiled), default=0)
            forecasts += extra * np.array([not layout.tiled for layout in self.layouts])
        if self.layouts[-1].parked and forecasts[0, -1] > self.limit.planned / 2:
            forecasts[:, -1] -= self._state.parked_bytes + self._state.movable_bytes
        return forecasts

    def _wanted(self, record: Record | None, size: Size, level: int) -> int:
        """The number of the fastest layout that fits, or one past the last."""
        if record is None or self._order is None:
            return len(self.layouts)
        used, held = self._forecasts(record, size, level) <= self.limit.planned
        # To empty the allocator's caches in each step costs more than recomputing a block, and less than what follows.
        is_last_resort = [
            layout.recomputed == self.layouts[-1].recomputed and not layout.kept for layout in self.layouts
        ]
        return int(np.argmax([*(held | (used & is_last_resort)), True]))

    def _has_room_to_spare(self, size: Size) -> bool:
        record = self._history.closest(size)
        if record is None or record.growth_to(size) > TOLERANCE or self._batches <= self._warm_up:
            return False
        return self._wanted(record, size, self._levels[size.kind]) == 0

    def _report(self, size: Size, layout: Layout, record: Record | None) -> None:
        """Blocks that do not run with gradients are not counted."""
        forecast = None
        running = [place for number, place in self._places.values() if record is None or number in record.inputs]
        if record is not None and record.growth_to(size) <= TOLERANCE:
            forecast = round(
                max(self._forecasts(record, size, self._level)[0, self.layouts.index(layout)], self._update_peak)
            )
        earlier, self.choice = self.choice, MemoryChoice.of(layout, running, len(self.blocks), forecast)
        if self.limit.on_gpu and self._batches == 2 and earlier and earlier.offloaded and not layout.offloaded:
            free_pinned_memory()
        is_exact = record is not None and (record.size, record.layout) == (size, layout)
        self._announcer.tell(self.choice, layout, size, len(running), is_exact)

    # Learning from a step.

    def _finish(self, size: Size, step: Step) -> None:
        if self._record is not None:
            self._record.allow_for(size, step.inputs)
        peaks = self._meter.peaks() if self._measures else None
        need = 0.0
        if peaks is not None:
            self.peak = int(peaks[0].max()) + self._batch_bytes
            if self._update is not None:
                self._update_peak = int(peaks[0, self._update :].max()) + self._batch_bytes
            profile = step.profile(peaks[:, : self._update] - self._start)
            record = self._history.add(Record(size, step.layout, profile, step.inputs))
            if self._batches >= self._warm_up and record.excess <= TOLERANCE:
                record.is_settled = record.tries >= _MOST_TRIES or self._wanted(record, size, self._level) == self._vote
            if step.layout == self.layouts[-1]:
                self._floor = Floor.of(size, profile, step, fixed_in_head(self._model))
                # The next step also has the state that this update has made.
                made = (
                    0
                    if step.layout.parked or self._state_is_on_host
                    else self._state.movable_bytes - self._state_before
                )
                in_step = self._start + self._batch_bytes + profile.peaks[0].max() + made * (self._update is not None)
                need = max(in_step, self._update_peak)
        if self._doubts:
            self._stop_if_short(need, is_exact=True)

    # Stopping.

    def _check_first_block(self, block: int, inputs: int) -> None:
        assert self._size is not None
        floor = self._floor
        least = 0.0 if floor is None else floor.for_batch(self._size, block, inputs)
        self._stop_if_short(least and least + self._level - self._state.parked_bytes, is_exact=False)
        if isinstance(self._meter, LiveTensors) and floor is not None:  # as a GPU's allocator would
            self._meter.on_rise = self._stop_if_over

    def _stop_if_over(self, level: int) -> None:
        if level + self._batch_bytes > self.limit.total:
            self._meter.stop()
            raise self._shortfall(level + self._batch_bytes, False, "")

    def _stop_if_short(self, need: float, is_exact: bool) -> None:
        needs = self._poll("asking whether the batch fits the memory budget", round(need) * (need > self.limit.total))
        if worst := max(needs):
            raise self._shortfall(
                worst, is_exact, f" on rank {needs.index(worst)}" * (len(needs) > 1), worst == round(need)
            )

    def _shortfall(self, need: float, is_exact: bool, where: str, is_own: bool = True) -> Exception:
        fixed = self._level - self._state.parked_bytes
        share = (self.limit.planned - fixed) / max(need - fixed, 1)
        what = f"Even in its smallest layout, {self._size if is_own else 'the batch'}{where}"
        return self.limit.shortfall(
            what, need, is_exact, fixes_for(self._model, self.limit, share if need > self._update_peak else 0)
        )

    def _explain(self, error: BaseException) -> None:
        if self._step is not None and not hasattr(error, "is_explained"):
            error.is_explained = True  # type: ignore[attr-defined]
            layout = "its smallest layout" if self._step.layout == self.layouts[-1] else "a layout that was to fit"
            fixes = [*fixes_for(self._model, self.limit, 1), "a larger memory_budget"]
            error.args = (
                f"In {layout}, {self._size} needs more than the memory_budget of {format_bytes(self.limit.total)}. "
                f"`lightning-mixedprec plan` tells how much more.\nTo close that, use "
                f"{', or '.join(fixes)}.\nThe error was: {error}",
            )

    def _lasting_tensors(self) -> Iterator[Any]:
        others = [held for each in self._module.trainer.callbacks for held in vars(each).values()]  # type: ignore[attr-defined]
        for module in (self._module, *(held for held in others if isinstance(held, nn.Module))):
            yield [(weight, weight.grad) for weight in module.parameters()], list(module.buffers())
        yield list(self._state.on_device())


@contextmanager
def _keeping_copies(blocks: list[nn.Module]) -> Iterator[None]:
    """Only in a training step: an evaluation would gather them all."""
    with ExitStack() as undo:
        for block in blocks:
            if isinstance(block, FSDPModule):
                block.set_reshard_after_forward(False)
                undo.callback(block.set_reshard_after_forward, True)
        yield
