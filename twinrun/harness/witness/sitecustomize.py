"""Note what a rank imports and reads, as it does so. `launch/runs/ingredients.py` keeps what matters.

This runs in users' images, so it needs only the standard library, and it changes nothing that a rank does.
As a script's `sitecustomize`, it also installs `twinrun_bridge`.
Each line of its notes is a JSON list: `["import", name]`, `["read", path, digest]`, `["write", path]` or
`["installed", digest]`.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib.machinery
import importlib.util
import json
import os
import re
import sys
from pathlib import Path
from typing import Any

NOTES = "TWINRUN_NOTES"
"""The variable that says where the notes go. Each rank adds its number to that name."""

_WHOLE_BYTES = 8 << 20
_END_BYTES = 1 << 20
_LIBRARY = f"{Path(os.__file__).parent}/"
_OF_THE_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/share/", _LIBRARY)
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/([^/]+)")


def digest(path: str | Path) -> str:
    """Of a small file's contents, or of a large one's size and both its ends."""
    with Path(path).open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        content = file.read(_WHOLE_BYTES if size <= _WHOLE_BYTES else _END_BYTES)
        if size > _WHOLE_BYTES:
            file.seek(-_END_BYTES, os.SEEK_END)
            content += f"{size}".encode() + file.read()
    return hashlib.sha256(content).hexdigest()[:16]


class Witness:
    """Keeps its notes in memory until `report`, so that a forked rank knows what its parent imported."""

    def __init__(self) -> None:
        self._seen: set[tuple[str, str]] = set()
        self._unreported: list[tuple[str, ...]] = []
        self._notes: str | None = None
        self._is_on = True
        for name, module in list(sys.modules.items()):
            self._hear("import", (name, getattr(module, "__dict__", {}).get("__file__")))
        sys.addaudithook(self._hear)

    def report(self) -> None:
        """From now on, write the notes where the environment says. If it does not, stop taking them."""
        if (notes := _own_notes()) is None:
            self._is_on = False
            return
        self._notes = notes
        self._seen.add(("write", notes))
        installed = {each.name for folder in sys.path for each in Path(folder).glob("*.dist-info")}
        self._note("installed", hashlib.sha256(repr(sorted(installed)).encode()).hexdigest()[:16])

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in {"open", "import", "ctypes.dlopen"} or not self._is_on:
            return
        # An error here would become that of the rank's own call.
        with contextlib.suppress(OSError, ValueError, TypeError):
            if event == "import":
                if self._is_new("import", name := arguments[0].partition(".")[0]):
                    self._note("import", name)
                self._opened(arguments[1], "read")
            else:
                writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
                self._opened(arguments[0], "write" if writes else "read")

    def _opened(self, named: Any, how: str) -> None:
        if named is None or isinstance(named, int):
            return
        path = os.path.abspath(os.fsdecode(named))  # noqa: PTH100
        if "/__pycache__/" in path:
            if how == "write":
                return
            path = importlib.util.source_from_cache(path)
        # An installed package is known by its name, for which `importlib` raises no event of its own.
        if installed := _INSTALLED.match(path):
            self._hear("import", (installed[1], None))
        # Of a Megatron, the run's id covers only the source.
        is_megatrons_data = "/megatron/" in path and not path.endswith(".py")
        if (installed or path.startswith(_OF_THE_SYSTEM)) and not is_megatrons_data:
            return
        if how == "write":
            if self._is_new(how, path):
                self._note(how, path)
        elif not path.endswith(".distcp") and Path(path).is_file() and self._is_new(how, path):
            self._note(how, path, digest(path))

    def _is_new(self, kind: str, name: str) -> bool:
        is_new = (kind, name) not in self._seen
        self._seen.add((kind, name))
        return is_new

    def _note(self, *note: str) -> None:
        self._unreported.append(note)
        if self._notes:
            notes, self._unreported = self._unreported, []
            # Opened each time, since a script may close descriptors that it does not know.
            with Path(self._notes).open("a", encoding="utf-8") as file:
                file.write("".join(f"{json.dumps(each)}\n" for each in notes))


def _own_notes() -> str | None:
    """The first and the last rank hold both ends of a pipeline. Hundreds would load the file system."""
    rank, last = os.environ.get("RANK", "0"), int(os.environ.get("WORLD_SIZE", "1")) - 1
    return f"{os.environ[NOTES]}{rank}" if NOTES in os.environ and rank in ("0", str(last)) else None


def _run_the_hidden_sitecustomize() -> None:
    """Python runs only the first on its path, and the user or the image may have one too."""
    others = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
    if (spec := importlib.machinery.PathFinder.find_spec("sitecustomize", others)) and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    _bridge = importlib.import_module("twinrun_bridge")
    _bridge.install()
    _bridge.shield_the_saver()
    if _own_notes():
        Witness().report()
    _run_the_hidden_sitecustomize()
