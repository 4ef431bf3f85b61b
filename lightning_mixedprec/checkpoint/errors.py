"""What can be wrong with a checkpoint."""

import torch.distributed as dist

from lightning_mixedprec.distributed.rank_group import RankGroup

FORMAT_VERSION = 1


class CheckpointError(RuntimeError):
    """A checkpoint could not be saved, read or resumed."""


class CheckpointNotFoundError(CheckpointError, FileNotFoundError):
    """Nothing is at the path."""


class CheckpointReplacedError(CheckpointError):
    """A save took the place of a checkpoint that was being read."""


def damaged(file: str, how: str) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint file {file} {how}. Nothing was loaded. Restore it from a copy, or use another checkpoint."
    )


def check_version(version: object, path: str) -> None:
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has checkpoint format {version}, and this lightning-mixedprec reads up to format {FORMAT_VERSION}."
            " Upgrade lightning-mixedprec to open it."
        )


def checkpoint_ranks(group: dist.ProcessGroup | None = None) -> RankGroup:
    """Ranks whose failures are raised as `CheckpointError`."""
    return RankGroup(group, CheckpointError)
