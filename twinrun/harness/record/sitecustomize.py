"""Switch the recorder on as Python starts, then run the `sitecustomize` that this one hides."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path

if __name__ == "sitecustomize":
    try:
        importlib.import_module("twinrun_recorder").install()
    finally:
        # Off the path, since the next one may search all of it for a third.
        sys.path[:] = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
        _hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
        if _hidden and _hidden.loader:
            sys.modules["sitecustomize"] = _module = importlib.util.module_from_spec(_hidden)
            _hidden.loader.exec_module(_module)
