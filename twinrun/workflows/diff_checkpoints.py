"""Compare two saved checkpoints. This needs torch, and neither Megatron nor ranks."""

import dataclasses
import importlib.util
from pathlib import Path

from twinrun.analysis.tensors.checkpoints import Saved, compare_checkpoints
from twinrun.errors import missing_extra
from twinrun.formats.diff import Diff


def diff_checkpoints(baseline: Path, candidate: Path) -> Diff:
    if importlib.util.find_spec("torch") is None:
        raise missing_extra("torch")
    from twinrun.harness.saved_files import SavedFiles, is_saved_as_files
    from twinrun.harness.saved_model import SavedModel

    def opened(path: Path) -> Saved:
        return SavedFiles(path) if is_saved_as_files(path) else SavedModel(path)

    result = compare_checkpoints(opened(baseline), opened(candidate))
    return dataclasses.replace(result, baseline=str(baseline), candidate=str(candidate))
