"""The part of the strategy that runs steps, and keeps the ranks together between them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins import Precision
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_mixedprec.compat import trainer as private
from lightning_mixedprec.errors import SetupError
from lightning_mixedprec.fsdp.error_advice import advice_for
from lightning_mixedprec.fsdp.runtime import Session
from lightning_mixedprec.parallelize.parallelized import Applied
from lightning_mixedprec.precision.plugin import MixedPrecisionPlugin
from lightning_mixedprec.strategy.checkpointing import SAVING
from lightning_mixedprec.strategy.checks import as_our_plugin
from lightning_mixedprec.strategy.frozen_check import ThawCheck
from lightning_mixedprec.strategy.ranks import RanksStrategy
from lightning_mixedprec.strategy.signals import take_over_sigterm


class SteppingStrategy(RanksStrategy):
    reduce_every: str
    _thaws: ThawCheck

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._applied: Applied | None = None
        self._until_teardown = ExitStack()
        self._counted_epoch: object = None
        self._batch_counts_differ = False

    @property
    @override
    def precision_plugin(self) -> MixedPrecisionPlugin:
        return self._precision_plugin  # type: ignore[return-value]

    @precision_plugin.setter
    def precision_plugin(self, plugin: Precision | None) -> None:
        # The Trainer builds its own plugin from `precision=` for a strategy that it does not know.
        self._precision_plugin = plugin and as_our_plugin(plugin)

    @property
    def _session(self) -> Session | None:
        return self._applied.session if self._applied else None

    def _begin_run(self, trainer: Trainer) -> None:
        if session := self._session:
            session.begin_run()
            session.patience = self.timeout or session.patience
            self._until_teardown.callback(
                private.hook_evaluation_loops(trainer, self._sync_buffers, session.serve_others, session.end_evaluation)
            )
            self._until_teardown.callback(session.end_evaluation, wait=False)
        if trainer.state.fn == "fit":
            if self.reduce_every == "step" and not self._checkpointed.automatic_optimization:
                raise SetupError('reduce_every="step" needs automatic optimization. Leave it out.')
            if session and self.is_distributed:
                self._until_teardown.callback(take_over_sigterm(session.stop, trainer))

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        trainer, session = self._trainer, self._session
        self._thaws.check(trainer)
        if session is None or not self.is_distributed:
            return
        with self._explaining():
            if self._counted_epoch != (epoch := (trainer.current_epoch, id(trainer.train_dataloader))):
                self._counted_epoch = epoch
                self._batch_counts_differ = session.lockstep.counts_may_differ(trainer.num_training_batches)
            if self._batch_counts_differ:
                session.lockstep.insist_on_batch(trainer.is_last_batch or batch_idx + 1 >= trainer.num_training_batches)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        session = self._session
        try:
            with self._naming_lost_contact():
                yield
        except Exception as error:
            if advice := advice_for(error, session is not None):
                raise RuntimeError(f"{advice}\nThe error was: {error}") from error
            raise

    def _run_step(self, step: Callable[..., Any], args: Any, kwargs: Any, training: bool = False) -> Any:
        assert self._applied is not None
        with self._explaining(), self._applied.step(training):
            output = step(*args, **kwargs)
            return self._session.model.without_working_copies(output) if self._session else output

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        assert self._applied is not None
        if private.starts_accumulation_window(self._trainer) and not self.precision_plugin.reads_old_gradients:
            # Lightning clears them after the forward pass, when they have added to its peak.
            self._checkpointed.optimizer_zero_grad(self._trainer.current_epoch, 0, self.optimizers[0])
        if self._roll_call is not None:
            self._roll_call.announce("starting a training step")  # whose first collective may be for the buffers
        return self._run_step(super().training_step, args, kwargs, training=True)

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        return self._run_step(super().validation_step, args, kwargs)

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        return self._run_step(super().test_step, args, kwargs)

    @override
    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run_step(super().predict_step, args, kwargs)

    @override
    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        assert self._applied is not None
        with self._explaining(), self._applied.not_direct():
            return super().backward(closure_loss, optimizer, *args, **kwargs)

    @override
    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        with self._explaining():
            return super().optimizer_step(optimizer, closure, model, **kwargs)

    @override
    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        session = self._session
        if session is None or self.reduce_every == "microbatch":
            yield
            return
        if private.starts_accumulation_window(self._trainer):
            session.model.drop_unreduced_gradients()
        session.reduce = False
        try:
            yield
        finally:
            session.reduce = True

    @override
    @contextmanager
    def _collective(self, activity: str | None, poll: bool = False) -> Iterator[None]:
        if self._session is not None:
            with self._explaining():
                self._session.serve_others()
        with super()._collective(activity, poll):
            yield

    def _sync_buffers(self, activity: str = "starting to evaluate", poll: bool = False) -> None:
        if self._applied is not None and self._applied.buffers is not None:
            with self._collective(activity, poll):
                self._applied.buffers.before_reading()

    def _begin_evaluation(self) -> None:
        self._sync_buffers()
        if self._session is not None:
            self._session.begin_evaluation()

    on_validation_start = on_test_start = on_predict_start = _begin_evaluation

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        self._sync_buffers(SAVING, poll=True)
        return super().lightning_module_state_dict()

    @override
    def on_train_end(self) -> None:
        self._sync_buffers("ending training")
        super().on_train_end()

    @override
    def teardown(self) -> None:
        self._finish_run()
        self._until_teardown.close()
        self._counted_epoch = None
        # Shards stay on their devices, where the next run or a direct call finds them.
        with private.staying_in_place(self) if self._session else nullcontext():
            super().teardown()
