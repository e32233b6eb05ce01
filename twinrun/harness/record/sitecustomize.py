"""Switch the recorder on as Python starts, then run the `sitecustomize` that this one hides."""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path


def restore_image_path(root: Path = Path("/")) -> None:
    """In a pyxis container, swap the host's PYTHONPATH for the image's, which would have won without us."""
    host, environment = os.environ.get("TWINRUN_HOST_PATH"), root / "etc/environment"
    # enroot writes these two files into every image.
    if not host or not environment.is_file() or not (root / "etc/rc").is_file():
        return
    lines = environment.read_text(errors="replace").splitlines()
    image = next(
        (line.partition("=")[2].strip("\"'") for line in lines if line.startswith("PYTHONPATH=")), ""
    )
    if image and host in os.environ.get("PYTHONPATH", ""):
        recorder_path, *others = host.split(os.pathsep)
        del os.environ["TWINRUN_HOST_PATH"]
        os.environ["PYTHONPATH"] = os.environ["PYTHONPATH"].replace(
            host, f"{recorder_path}{os.pathsep}{image}"
        )
        sys.path[:] = [folder for folder in sys.path if folder not in others]
        after = sys.path.index(recorder_path) + 1 if recorder_path in sys.path else 0
        sys.path[after:after] = filter(None, image.split(os.pathsep))


if __name__ == "sitecustomize":
    try:
        restore_image_path()
        importlib.import_module("twinrun_recorder").install()
    finally:
        # Off the path, since the next one may search all of it for a third.
        sys.path[:] = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
        _hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
        if _hidden and _hidden.loader:
            sys.modules["sitecustomize"] = _module = importlib.util.module_from_spec(_hidden)
            _hidden.loader.exec_module(_module)
