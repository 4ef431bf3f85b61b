"""Errors of torch that sharding or 16-bit weights cause, given their cause and their fix."""

import re

_READ_SHARD = (
    "A block's weight is gathered when a step passes it to a torch operation. In hooks, in compiled code outside its "
    "block, and for the `apply` of an autograd.Function that was looked up before the step, it is a shard.\n"
    "Use it in the step, pass weight.clone() to the function, leave its module out of FSDP2Strategy(blocks=...), or "
    "call weight.full_tensor() on every rank. For a penalty on experts that are split over ranks, use weight_decay."
)
SHARD_IN_LOSS = f"The loss was computed from a sharded weight. {_READ_SHARD}"

_SHARDED = (
    (r"mixed torch\.Tensor and DTensor", f"A sharded weight was used beside ordinary tensors. {_READ_SHARD}"),
    (
        r"storage of size 0|data is not allocated yet",
        "A block's weights were read after they were freed: through a view that was kept, or by a backward pass of "
        "your own that does not go through the block's output.\nKeep a clone, use "
        "FSDP2Strategy(reshard_after_forward=False), or leave the module out of blocks=.",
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
