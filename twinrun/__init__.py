"""Did a change move the loss by more than run-to-run noise? The public API is what `__all__` lists."""

import importlib
from typing import TYPE_CHECKING, Any

from twinrun.errors import InputError, RunFailedError, TwinrunError

if TYPE_CHECKING:
    from twinrun.analysis.comparing.comparison import Comparison
    from twinrun.analysis.comparing.procedure import compare
    from twinrun.analysis.curves.run import Run
    from twinrun.analysis.readers import read
    from twinrun.analysis.stats.floor import Floor, noise_floor
    from twinrun.processes.workers import Workers
    from twinrun.workflows.audit import audit
    from twinrun.workflows.diff import diff
    from twinrun.workflows.experiment import run_experiment

__version__ = "0.1.0"
__all__ = [
    "Comparison",
    "Floor",
    "InputError",
    "Run",
    "RunFailedError",
    "TwinrunError",
    "Workers",
    "audit",
    "compare",
    "diff",
    "noise_floor",
    "read",
    "run_experiment",
]

# Imported on first use, so that `twinrun --help` and ranks do not wait for SciPy or Hydra.
_MODULES = {
    "Comparison": "analysis.comparing.comparison",
    "Floor": "analysis.stats.floor",
    "Run": "analysis.curves.run",
    "Workers": "processes.workers",
    "audit": "workflows.audit",
    "compare": "analysis.comparing.procedure",
    "diff": "workflows.diff",
    "noise_floor": "analysis.stats.floor",
    "read": "analysis.readers",
    "run_experiment": "workflows.experiment",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'twinrun' has no attribute {name!r}")
    return getattr(importlib.import_module(f"twinrun.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
