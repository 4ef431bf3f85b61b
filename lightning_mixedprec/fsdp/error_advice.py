"""Errors of torch that sharding or 16-bit weights cause, given their cause and their fix."""

import re

_READ_SHARD = (
    "A block's weights are gathered only while that block runs, and anywhere else they are shards (DTensors).\n"
    "To read them in a step, as for an L2 penalty, leave their module out of FSDP2Strategy(blocks=...); blocks=[] "
    "keeps all weights gathered for the step. Read them from the module there: a list of parameters made earlier holds "
    "the shards. Otherwise use the optimizer's weight_decay, self.clip_gradients, or "
    "weight.full_tensor() on every rank."
)
SHARD_IN_LOSS = f"The loss was computed from a sharded weight. {_READ_SHARD}"

_SHARDED = (
    (r"mixed torch\.Tensor and DTensor", f"A sharded weight was used beside ordinary tensors. {_READ_SHARD}"),
    (
        r"Sharding propagation failed|does not have a sharding strategy",
        "An optimizer or a hook applied an operation that torch does not support on shards (DTensors).\n"
        "Use weight.full_tensor() on every rank to read a whole weight, or FSDP2Strategy(shard_optimizer=False).",
    ),
    (
        r"storage of size 0|data is not allocated yet",
        "The backward pass reached a block's weights by a path that does not go through that block's output, after "
        "they were freed.\nUse FSDP2Strategy(reshard_after_forward=False), or leave the module out of blocks=.",
    ),
)
_DTYPES = (
    r"(?=.*(BFloat16|Half|bfloat16|float16))(?=.*(Float\b|float\b|float32|FloatTensor)).*(dtype|type)",
    "A 16-bit weight or activation met an fp32 tensor in an operation that autocast does not cast.\n"
    "Pass the module to FSDP2Strategy(keep_fp32=[...]), or put the code under lightning_mixedprec.full_precision.",
)


def advice_for(error: BaseException, sharded: bool) -> str | None:
    if type(error) not in (RuntimeError, ValueError, NotImplementedError) or _is_ours(error):
        return None
    known = (*_SHARDED, _DTYPES) if sharded else (_DTYPES,)
    return next((advice for pattern, advice in known if re.search(pattern, str(error))), None)


def _is_ours(error: BaseException) -> bool:
    return "FSDP2Strategy(" in str(error) or "The error was: " in str(error)
