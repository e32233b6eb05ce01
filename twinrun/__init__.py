"""Did a change move the loss by more than run-to-run noise? The public API is what `__all__` lists."""

import importlib
from typing import TYPE_CHECKING, Any

from twinrun.errors import InputError, TwinrunError

if TYPE_CHECKING:
    from twinrun.analysis.comparing.comparison import Comparison
    from twinrun.analysis.comparing.procedure import compare
    from twinrun.analysis.curves.run import Run
    from twinrun.analysis.readers import read
    from twinrun.analysis.stats.floor import Floor, noise_floor

__version__ = "0.1.0"
__all__ = ["Comparison", "Floor", "InputError", "Run", "TwinrunError", "compare", "noise_floor", "read"]

# Imported on first use, so that `twinrun --help` and training jobs do not wait for SciPy.
_MODULES = {
    "Comparison": "comparing.comparison",
    "Floor": "stats.floor",
    "Run": "curves.run",
    "compare": "comparing.procedure",
    "noise_floor": "stats.floor",
    "read": "readers",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'twinrun' has no attribute {name!r}")
    return getattr(importlib.import_module(f"twinrun.analysis.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
