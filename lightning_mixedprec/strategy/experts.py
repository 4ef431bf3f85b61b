"""What a run under expert parallelism adds: each expert's share of the tokens, for the loggers."""

from collections.abc import Callable
from typing import Any

from lightning_mixedprec.compat.lightning import Trainer
from lightning_mixedprec.compat.patch import MethodPatch, Patch
from lightning_mixedprec.distributed.rank_group import RankGroup
from lightning_mixedprec.errors import SetupError
from lightning_mixedprec.fsdp.runtime import Runtime
from lightning_mixedprec.parallelize.expert_dispatch import Dispatch
from lightning_mixedprec.precision.plugin import MixedPrecisionPlugin


def logging_expert_shares(trainer: Trainer, dispatch: Dispatch, hosts: RankGroup) -> Patch:
    """They go past `self.log`, which would take a second for the thousands that a large model has."""
    is_wanted = any(hosts.all_gather(bool(trainer.loggers)))

    def then_log(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output, every = step(*args, **kwargs), trainer.log_every_n_steps  # type: ignore[attr-defined]
        if is_wanted and every and (trainer.global_step + 1) % every == 0 and (shares := dispatch.take_shares(hosts)):
            for logger in trainer.loggers:
                logger.log_metrics({**shares, "expert_share/max": max(shares.values())}, trainer.global_step)
        return output

    return MethodPatch(trainer.strategy, "optimizer_step", then_log)


def check_token_weights(plugin: MixedPrecisionPlugin, runtime: Runtime | None) -> None:
    """See Note [Weights of sent tokens]."""
    if plugin.token_weights and runtime and runtime.sent_tokens and runtime.sent_tokens.weights is None:
        raise SetupError(
            "TokenWeightedLoss cannot weigh the gradients of experts to which the model routes tokens itself, since "
            "those come from many ranks' batches. Leave the routing to expert_parallel_size, or remove the callback."
        )
