"""The tracer, the audit and the comparison of precisions. Nothing in a run depends on them.

Other packages take only the names below. Diagnostics reach the run only through `training`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_mixedprec.diagnostics.audit.callback import PrecisionAudit as PrecisionAudit
    from lightning_mixedprec.diagnostics.compare.meter import Meter as Meter
    from lightning_mixedprec.diagnostics.compare.modes import MODES as MODES
    from lightning_mixedprec.diagnostics.compare.modes import Mode as Mode
    from lightning_mixedprec.diagnostics.compare.results import Comparison as Comparison
    from lightning_mixedprec.diagnostics.compare.results import Outcome as Outcome
    from lightning_mixedprec.diagnostics.report.text import printable as printable
    from lightning_mixedprec.diagnostics.report.text import starred as starred
    from lightning_mixedprec.diagnostics.report.text import table as table
    from lightning_mixedprec.diagnostics.tracer.callback import NonFiniteTracer as NonFiniteTracer

# Each is imported on first use, so that a command that prints a table does not wait for FSDP2.
_HOMES = {
    "PrecisionAudit": "audit.callback",
    "NonFiniteTracer": "tracer.callback",
    "Meter": "compare.meter",
    "MODES": "compare.modes",
    "Mode": "compare.modes",
    "Comparison": "compare.results",
    "Outcome": "compare.results",
    "printable": "report.text",
    "starred": "report.text",
    "table": "report.text",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
