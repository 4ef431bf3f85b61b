"""What to write in place of the arguments of Lightning's own strategies. The guide to migrating has the same table."""

import difflib
import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

from lightning_mixedprec.compat.lightning import lightning

F = TypeVar("F", bound=Callable[..., None])

TRANSLATIONS = {
    "FSDPStrategy": {
        "auto_wrap_policy": "nothing, or `blocks=[Block]`",
        "activation_checkpointing_policy": "`activation_checkpointing=True`, or `[Block]`",
        "sharding_strategy": (
            "nothing for FULL_SHARD, `reshard_after_forward=False` for SHARD_GRAD_OP, "
            "`replicate_size=num_nodes` for HYBRID_SHARD, and `replicate_size=world_size` for NO_SHARD"
        ),
        "mixed_precision": '`Trainer(precision=...)`, or `mp_policy={"param_dtype": ..., "reduce_dtype": ...}`',
        "state_dict_type": '`checkpoint_format="full"` for one file; our default is `"sharded"`',
        "ignored_modules ignored_states": "nothing; `keep_fp32=[...]` if they were ignored to stay in fp32",
        "forward_prefetch": "`prefetch=1`",
        "param_init_fn": "`reset_parameters()` on those modules",
        "backward_prefetch limit_all_gathers use_orig_params sync_module_states": "nothing",
    },
    "DDPStrategy": {
        "find_unused_parameters": "nothing, or `reshard_after_forward=False` if ranks skip different blocks",
        "static_graph gradient_as_bucket_view bucket_cap_mb": "nothing",
        "ddp_comm_hook": '`mp_policy={"reduce_dtype": "bf16"}` for 16-bit sums; there are no other hooks',
        "broadcast_buffers": "nothing, or `self._ddp_params_and_buffers_to_ignore` for those that each rank keeps",
    },
    "ModelParallelStrategy": {
        "data_parallel_size": "nothing: it is the ranks that remain",
        "save_distributed_checkpoint": '`checkpoint_format="full"` for False',
    },
    "DeepSpeedStrategy": {
        "stage zero_optimization": "nothing for stage 3, and `reshard_after_forward=False` for 1 and 2",
        "offload_optimizer offload_parameters": "`cpu_offload=True`",
        "partition_activations cpu_checkpointing": "`activation_checkpointing=True`",
        "loss_scale initial_scale_power loss_scale_window": (
            '`Trainer(plugins=MixedPrecisionPlugin("16-mixed", init_scale=2**power, growth_interval=window))`'
        ),
        "exclude_frozen_parameters": "`save_trainable_only=True`",
        "config": "arguments in place of the file; the optimizer comes from `configure_optimizers`",
    },
}


def translating(constructor: F) -> F:
    """Says what to do about an argument that `constructor` does not take."""
    known = list(inspect.signature(constructor).parameters)

    @wraps(constructor)
    def checked(*args: Any, **kwargs: Any) -> None:
        if unknown := [name for name in kwargs if name not in known]:
            raise TypeError(
                "\n".join(f"FSDP2Strategy has no argument {name}. {_advice(name, known)}" for name in unknown)
            )
        constructor(*args, **kwargs)

    return checked  # type: ignore[return-value]


def _advice(name: str, known: list[str]) -> str:
    for strategy, table in TRANSLATIONS.items():
        for names, advice in table.items():
            if name in names.split():
                return f"For {strategy}'s, write {advice}."
    for strategy in TRANSLATIONS:
        if name in inspect.signature(getattr(lightning.pytorch.strategies, strategy)).parameters:
            return f"It is {strategy}'s, and has no counterpart. Leave it out."
    close = difflib.get_close_matches(name, known, 1)
    return f"Did you mean {close[0]}?" if close else "Leave it out."
