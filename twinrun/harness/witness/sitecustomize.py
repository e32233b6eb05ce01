"""Note what a rank imports, reads, lists and writes. `launch/runs/ingredients.py` keeps what matters.

This runs in users' images, so it needs only the standard library. As a script's `sitecustomize`, it also
installs `twinrun_bridge`, and keeps a command inside its own copy of the code.

Each line of the notes is a JSON list of an event, its subject, a value, and `own` if the user's code caused
it rather than an installed package:

    import     a top-level name
    read       a file, with its digest
    probe      a path whose existence was tested, with its digest or `absent`
    list       a folder, with its listing as JSON
    write      a file or folder that the job made, replaced or removed
    variable   a variable's name, or `*` for all of them
    installed  a digest of the installed packages' names
    site       a folder of installed packages
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.machinery
import importlib.util
import json
import os
import re
import shutil
import site
import stat
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

NOTES = "TWINRUN_NOTES"
"""The variable that says where the notes go. Each rank adds its number to that name."""
WORKSPACE = "TWINRUN_WORKSPACE"
"""The variable that holds a command's code folder and its run's copy of that, as a JSON list."""
ABSENT = "absent"

_WHOLE_BYTES = 8 << 20
_END_BYTES = 1 << 20
_MOST_LISTED = 10_000
_FIRST_RANKS = 8
_STANDARD_LIBRARY = f"{Path(os.__file__).parent}/"
_HARNESS = f"{Path(__file__).parents[1]}/"
_OF_THE_SYSTEM = ("/proc/", "/sys/", "/dev/", "/usr/share/", _STANDARD_LIBRARY)
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/([^/]+)")
# These read settings on behalf of whoever calls them.
_CONFIG_LIBRARIES = frozenset(
    ("omegaconf", "hydra", "pydantic", "pydantic_settings", "dotenv", "click", "typer", "jsonargparse", "gin")
)


def digest(path: str | Path) -> str:
    """Hash a small file's contents. For a large one, hash its size and both ends, and append its time."""
    with Path(path).open("rb") as file:
        status = os.fstat(file.fileno())
        if status.st_size <= _WHOLE_BYTES:
            return hashlib.sha256(file.read(_WHOLE_BYTES)).hexdigest()[:16]
        content = file.read(_END_BYTES)
        file.seek(-_END_BYTES, os.SEEK_END)
        content += f"{status.st_size}".encode() + file.read()
    return f"{hashlib.sha256(content).hexdigest()[:16]}@{status.st_mtime_ns}"


def listing(folder: str | Path) -> dict[str, str]:
    """Map each name in a folder to its size and time. A very long listing is one digest, under `*`."""
    stamps = {}
    with os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                status = entry.stat()
                is_file = stat.S_ISREG(status.st_mode)
                stamps[entry.name] = f"{status.st_size}@{status.st_mtime_ns}" if is_file else "folder"
    if len(stamps) > _MOST_LISTED:
        return {"*": hashlib.sha256(ascii(sorted(stamps.items())).encode()).hexdigest()[:16]}
    return stamps


class Witness:
    """Keeps its notes in memory until `report`, so that a forked rank knows what its parent imported."""

    def __init__(self) -> None:
        self._seen: set[tuple[object, ...]] = set()
        self._unreported: list[tuple[str, ...]] = []
        self._notes: str | None = None
        self._is_on = True
        self._handed_over: dict[str, tuple[int, int] | None] = {}
        """The paths on child processes' command lines, each with its file's size and time just before."""
        self._iterated: dict[str, str] = {}
        self._handlers: dict[str, Callable[..., None]] = {
            "import": self._on_import,
            "open": self._on_open,
            "ctypes.dlopen": self._read,
            "sqlite3.connect": self._probe,
            "os.listdir": self._on_list,
            "os.scandir": self._on_list,
            "os.mkdir": self._on_mkdir,
            # A name that is relative to a descriptor has no path here.
            "os.remove": lambda path, folder: self._write(path if folder < 0 else None),
            "os.rename": lambda _, target, __, folder: self._write(target if folder < 0 else None),
            "subprocess.Popen": lambda _, words, *__: self._on_child(words),
            "os.system": self._on_child,
            "twinrun.probe": self._probe,
            "twinrun.variable": self._on_variable,
        }
        for name, module in list(sys.modules.items()):
            self._on_audit_event("import", (name, getattr(module, "__dict__", {}).get("__file__")))
        sys.addaudithook(self._on_audit_event)
        self._watch_variables()
        self._watch_probes()

    def report(self) -> None:
        """From now on, write the notes where the environment says. If it does not, stop taking them."""
        if (notes := _own_notes()) is None:
            self._is_on = False
            return
        self._notes = notes
        self._seen.add(("write", notes))
        installed = {record.name for folder in sys.path for record in Path(folder).glob("*.dist-info")}
        self._note("installed", hashlib.sha256(repr(sorted(installed)).encode()).hexdigest()[:16])
        for folder in site.getsitepackages():
            self._note("site", folder)

    def _on_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in self._handlers and self._is_on:
            # An error here would become that of the rank's own call.
            with contextlib.suppress(OSError, ValueError, TypeError):
                self._handlers[event](*arguments)

    def _watch_variables(self) -> None:
        """Patch `os.environ` to report each variable that is read.

        Python raises no audit event when a variable is read.
        """
        kind = type(os.environ)
        get, iterate, hear = kind.__getitem__, kind.__iter__, self._on_audit_event

        def heard(name: str) -> None:
            hear("twinrun.variable", (name,))

        # With this mark, torch.compile calls the function instead of tracing it.
        vars(heard)["_dynamo_marked_constant"] = True

        def watched_get(environ: Any, name: str) -> str:
            heard(name)
            return get(environ, name)

        def watched_iterate(environ: Any) -> Iterator[str]:
            heard("*")
            for name in iterate(environ):
                self._iterated[name] = name
                yield name

        kind.__getitem__, kind.__iter__ = watched_get, watched_iterate  # type: ignore[method-assign]

    def _watch_probes(self) -> None:
        """Patch `exists` and its like to report each path that is tested.

        Python raises no audit event for a test of whether a path exists.
        """

        def watched(test: Callable[..., bool]) -> Callable[..., bool]:
            @functools.wraps(test)
            def watched_test(*arguments: Any, **options: Any) -> bool:
                if arguments and _owner_of_source(sys._getframe(1).f_code.co_filename) != "python":
                    self._on_audit_event("twinrun.probe", arguments[:1])
                return test(*arguments, **options)

            return watched_test

        for owner, names in (
            (os.path, ("exists", "isfile", "isdir")),
            (Path, ("exists", "is_file", "is_dir")),
        ):
            for name in names:
                setattr(owner, name, watched(getattr(owner, name)))

    def _on_variable(self, name: object) -> None:
        # Whoever copies the environment asks with the very strings that its iterator gave.
        is_copied = not isinstance(name, str) or self._iterated.get(name) is name
        if (
            not is_copied
            and self._is_new("variable", name, cause := _owner_of_event())
            and cause != "witness"
        ):
            self._note("variable", str(name), "", cause)

    def _on_import(self, module: str, file: str | None, *_: object) -> None:
        if self._is_new("import", name := module.partition(".")[0]):
            self._note("import", name)
        self._read(file)

    def _on_open(self, named: Any, _: object, flags: int) -> None:
        with contextlib.suppress(OSError):
            # A nameless temporary file is opened by the name of its folder.
            if stat.S_ISDIR(os.stat(named).st_mode):  # noqa: PTH116
                return
        # numpy.memmap opens for both by default, and a lock file is empty.
        is_update = (
            flags & os.O_RDWR and not flags & (os.O_TRUNC | os.O_APPEND) and (_stamp(named) or (0,))[0]
        )
        if flags & (os.O_WRONLY | os.O_RDWR) and not is_update:
            self._write(named)
        else:
            self._read(named)

    def _on_list(self, named: Any) -> None:
        if "importlib" in sys._getframe(2).f_code.co_filename:
            return
        if (path := self._path("." if named is None else named)) and (
            cause := _owner_of_event()
        ) != "witness":
            is_search = cause != "own" and path in map(os.path.abspath, sys.path)
            if not is_search and self._is_new("list", path):
                self._note("list", path, json.dumps(listing(path)), cause)

    def _on_mkdir(self, named: Any, *_: object) -> None:
        if not os.path.lexists(named):
            self._write(named)

    def _on_child(self, words: Any) -> None:
        line = " ".join(map(os.fsdecode, words)) if isinstance(words, list) else os.fsdecode(words)
        for word in re.split(r"[\s=<>'\"]+", line):
            if "/" in word or "." in word:
                self._handed_over.setdefault(os.path.abspath(word), _stamp(word))  # noqa: PTH100

    def _read(self, named: Any, event: str = "read") -> None:
        path = self._path(named)
        if not path or path.endswith(".distcp") or ("read", path) in self._seen:
            return
        if (cause := _owner_of_event()) == "witness" or not self._is_new(
            event, path, *[cause] * (event != "read")
        ):
            return
        try:
            status = os.stat(path)  # noqa: PTH116
        except FileNotFoundError:
            # Libraries look for much that is nowhere, and so does Python when it looks for bytecode.
            if cause == "own" and "/__pycache__/" not in os.fsdecode(named):
                self._note("probe", path, ABSENT, cause)
            return
        if path in self._handed_over and self._handed_over[path] != _stamp(path):
            self._write(path)
        elif stat.S_ISREG(status.st_mode):
            self._note(event, path, digest(path), cause)

    def _probe(self, named: Any) -> None:
        self._read(named, "probe")

    def _write(self, named: Any) -> None:
        path = self._path(named)
        if path and "/__pycache__" not in os.fsdecode(named) and self._is_new("write", path):
            self._note("write", path)

    def _path(self, named: Any) -> str | None:
        """Return the absolute path, unless it belongs to the system or to an installed package."""
        if named is None or isinstance(named, int):
            return None
        path = os.path.abspath(os.fsdecode(named))  # noqa: PTH100
        if "/__pycache__/" in path:
            path = importlib.util.source_from_cache(path)
        # An installed package is known by its name, for which `importlib` raises no event of its own.
        if installed := _INSTALLED.match(path):
            self._on_import(installed[1], None)
        # Of a Megatron, the run's id covers only the source.
        is_megatrons_data = "/megatron/" in path and not path.endswith(".py")
        return None if (installed or path.startswith(_OF_THE_SYSTEM)) and not is_megatrons_data else path

    def _is_new(self, *key: object) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _note(self, *note: str) -> None:
        self._unreported.append(note)
        if self._notes:
            notes, self._unreported = self._unreported, []
            # Opened each time, since a script may close descriptors that it does not know.
            with Path(self._notes).open("a", encoding="utf-8") as file:
                file.write("".join(f"{json.dumps(line)}\n" for line in notes))


def _stamp(named: Any) -> tuple[int, int] | None:
    try:
        status = os.stat(named)  # noqa: PTH116
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


@functools.cache
def _owner_of_source(source: str) -> str:
    """Say whose code a source file is: `own`, `package`, `config` or `python`."""
    if installed := _INSTALLED.match(source):
        return "config" if installed[1] in _CONFIG_LIBRARIES else "package"
    if source == __file__ or source.startswith((_STANDARD_LIBRARY, "<frozen ")):
        return "python"
    return "package" if source.startswith(_HARNESS) else "own"


def _owner_of_event() -> str:
    """Say whose code led to the event being heard: `own`, `package`, or `witness` for this module's."""
    frame: FrameType | None = sys._getframe(1)
    hearings = 0
    while frame:
        source, function = frame.f_code.co_filename, frame.f_code.co_name
        if source == __file__:
            hearings += function == "_on_audit_event"
            if hearings > 1 or function in ("report", "_own_notes", "_unshare"):
                return "witness"
        elif (whose := _owner_of_source(source)) in ("own", "package"):
            return whose
        frame = frame.f_back
    return "package"


def _own_notes() -> str | None:
    """Return this rank's file of notes. Only the first few and the last have one, to spare the disks."""
    rank, last = os.environ.get("RANK", "0"), int(os.environ.get("WORLD_SIZE", "1")) - 1
    is_watched = rank in map(str, (*range(_FIRST_RANKS), last))
    return f"{os.environ[NOTES]}{rank}" if NOTES in os.environ and is_watched else None


def _stay_in_the_copy(origin: str, copy: str) -> None:
    """Import from the run's copy of the code, and never write through its links into the user's folder."""

    def moved(path: str) -> str:
        in_copy = f"{copy}{path[len(origin) :]}"
        is_code = f"{path}/".startswith(f"{origin}/") and not _INSTALLED.match(f"{path}/_")
        return in_copy if is_code and os.path.lexists(in_copy) else path

    sys.path[:] = map(moved, sys.path)
    # An editable install by setuptools maps each package to its folder.
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable__") and isinstance(places := getattr(module, "MAPPING", None), dict):
            places.update({package: moved(place) for package, place in places.items()})

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            with contextlib.suppress(OSError, ValueError, TypeError):
                _unshare(Path(os.fsdecode(arguments[0])), copy, is_emptied=bool(arguments[2] & os.O_TRUNC))

    sys.addaudithook(on_event)


def _unshare(link: Path, copy: str, *, is_emptied: bool) -> None:
    """Replace a link to the user's file by a file of the run's own. A large one is too costly to copy."""
    if not link.is_symlink() or not link.parent.resolve().is_relative_to(copy):
        return
    if (target := link.resolve()).is_relative_to(copy) or not stat.S_ISREG((status := target.stat()).st_mode):
        return
    if is_emptied:
        link.unlink()
    elif status.st_size <= _WHOLE_BYTES:
        Path(shutil.copy(target, f"{link}.{os.getpid()}")).replace(link)


def _run_the_hidden_sitecustomize() -> None:
    """Run the `sitecustomize` that this one hides.

    Python runs only the first on its path, and the user or the image may have one too.
    """
    others = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
    if (spec := importlib.machinery.PathFinder.find_spec("sitecustomize", others)) and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    _bridge = importlib.import_module("twinrun_bridge")
    _bridge.install()
    _bridge.shield_the_saver()
    if WORKSPACE in os.environ:
        _stay_in_the_copy(*json.loads(os.environ[WORKSPACE]))
    if _own_notes():
        Witness().report()
    _run_the_hidden_sitecustomize()
