"""`pytorch_lightning` and `lightning.pytorch` are two sets of classes, and we subclass the second."""

import sys
from functools import wraps
from typing import Any

_MESSAGE = (
    "{found} was passed to pytorch_lightning.Trainer, but lightning_mixedprec is built on lightning.pytorch, whose "
    "classes that Trainer does not recognise.\nReplace `import pytorch_lightning as pl` with "
    "`import lightning.pytorch as pl`, for the Trainer, the module and the callbacks alike."
)


def explain_old_namespace() -> None:
    """That Trainer rejects our objects with no word of why, and has no hook, so its constructor is wrapped."""
    trainer = getattr(sys.modules.get("pytorch_lightning"), "Trainer", None)
    if trainer is None or hasattr(trainer.__init__, "explains_mixedprec"):
        return
    original = trainer.__init__

    @wraps(original)
    def checked(self: Any, *args: Any, **kwargs: Any) -> None:
        for given in (kwargs.get(name) for name in ("strategy", "plugins", "callbacks")):
            for item in given if isinstance(given, (list, tuple)) else [given]:
                if isinstance(item, str) and item == "mixedprec_fsdp2":
                    raise TypeError(_MESSAGE.format(found=f"strategy={item!r}"))
                if any(base.__module__.startswith("lightning_mixedprec.") for base in type(item).__mro__):
                    raise TypeError(_MESSAGE.format(found=type(item).__name__))
        original(self, *args, **kwargs)

    checked.explains_mixedprec = True  # type: ignore[attr-defined]
    trainer.__init__ = checked
