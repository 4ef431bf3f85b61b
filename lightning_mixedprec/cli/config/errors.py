"""An error from the user's code, in one line."""

import os
import sysconfig
import traceback

import lightning_mixedprec

_NOT_THE_USERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    os.path.dirname(lightning_mixedprec.__file__) + os.sep,
)


def causes(error: BaseException) -> list[BaseException]:
    """`error`, then whatever it was raised from."""
    chain = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) is not None and earlier not in chain:
        chain.append(earlier)
    return chain


def described(error: BaseException) -> str:
    """Its message and the user's line. For a wrapped RuntimeError, those of that error."""
    first = next((each for each in reversed(causes(error)) if isinstance(each, RuntimeError)), error)
    frames = [f for f in traceback.extract_tb(first.__traceback__) if not f.filename.startswith(_NOT_THE_USERS)]
    at = f" ({os.path.basename(frames[-1].filename)}:{frames[-1].lineno})" if frames else ""
    message = str(first).strip().partition("\n")[0]
    return f"{type(first).__name__}: {message}{at}"
