"""Record a PyTorch job from inside its ranks: sketches of a few steps, and the facts of every step.

This runs in users' images: it needs torch and the standard library of Python 3.9, and nothing of twinrun.
"""

from __future__ import annotations

import importlib.util
import json
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

REQUEST = "TWINRUN_RECORD"
"""The variable that switches the recorder on. It holds the fields of `Request`, as JSON."""


def install() -> None:
    """Record this process if its environment asks for that. Call it once, before the first forward pass."""
    if REQUEST not in os.environ:
        return
    if "torch" in sys.modules:
        _start()
    else:
        sys.meta_path.insert(0, _AfterTorch())


def _start() -> None:
    try:
        from . import dropout
        from .hooks import Hooks
        from .writer import Request

        request = Request(**json.loads(os.environ[REQUEST]))
        if request.without_dropout:
            dropout.turn_off(request.out)
        Hooks(request).attach()
    except Exception as error:
        print(f"twinrun: the recorder could not start, and the job goes on: {error!r}", file=sys.stderr)


class _AfterTorch:
    """Waits for the job's own import of torch, since a script may set torch's variables before it."""

    def __init__(self) -> None:
        self._is_searching = False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != "torch" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_start(module: ModuleType) -> None:
                del loader.exec_module
                execute(module)
                sys.meta_path.remove(self)
                _start()

            loader.exec_module = execute_and_start
        return spec
