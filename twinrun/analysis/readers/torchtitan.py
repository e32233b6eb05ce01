"""torchtitan's standard output."""

import re
from array import array
from collections.abc import Iterable

import numpy as np

from twinrun.analysis.readers.log import Log, Recorder, Series
from twinrun.megatron_output import strip_colours

FORMAT = "torchtitan output"
_GAP = r"(?: |\x1b\[[0-9;]*+m)++"
_NUMBER = r" *+(-?(?:\d++\.\d++|nan|inf))(?![\w.])"
MARK = re.compile(rf"step: *+(\d{{1,15}}){_GAP}loss:{_NUMBER}(?:{_GAP}grad_norm:{_NUMBER})?{_GAP}memory:")
WHOLE_LINE = MARK

_TRAINING = re.compile(MARK.pattern.replace("step:", "step:(?<!validate step:)", 1))
_VALIDATION = re.compile(f"validate {MARK.pattern}")
_START_UP = {
    "Trainer is initialized": {
        "local_batch_size": r"local batch size (\d+)",
        "global_batch_size": r"global batch size (\d+)",
        "seq_len": r"(?:sequence|maximum context) length (\d+)",
        "tokens_per_step": r" (\d{1,15}) tokens per train step",
        "steps": r"total steps (\d+)",
        "warmup_steps": r"\(warmup (\d+)\)",
    },
    "Building ": {"flavor": r"Building (\w{1,80} [\w.-]{1,80})(?: with \S|\n)(?<!mesh with \S)"},
    "Preparing ": {"dataset": r"Preparing (\S{1,200}) dataset from"},
}


def read(blocks: Iterable[str], metric: str | None) -> Log:
    steps, losses, norms = array("d"), array("d"), array("d")
    validation = Recorder()
    settings: dict[str, str] = {}
    completed = False
    for block in blocks:
        if not steps:
            settings |= _settings(block)
        parts = _TRAINING.split(block)
        completed = "Training completed" in parts[-1] or (completed and len(parts) == 1)
        steps.frombytes(np.array(parts[1::4], dtype=np.float64).tobytes())
        losses.frombytes(np.array(parts[2::4], dtype=np.float64).tobytes())
        norms.frombytes(np.array([norm or "0" for norm in parts[3::4]], dtype=np.float64).tobytes())
        for step, loss, _ in _VALIDATION.findall("".join(parts[::4])):
            validation.add("validation loss", float(step), float(loss))

    axis = np.frombuffer(steps)
    series = {"loss": Series(axis, np.frombuffer(losses)), **validation.series()}
    if np.frombuffer(norms).any():
        series["grad_norm"] = Series(axis, np.frombuffer(norms))
    batch = float(settings.get("global_batch_size", 0))
    per_step = {
        "samples": batch,
        "tokens": float(settings.get("tokens_per_step", 0)) or batch * float(settings.get("seq_len", 0)),
    }
    beside = {role: Series(axis, axis * count) for role, count in per_step.items() if count}
    return Log(
        format=FORMAT,
        series=series,
        beside=beside,
        sampling="single_step",
        settings=settings,
        planned_steps=float(settings.get("steps", 0)) or None,
        ended_on_purpose=completed,
    )


def _settings(block: str) -> dict[str, str]:
    text = strip_colours(block)
    return {
        name: found[1]
        for marker, patterns in _START_UP.items()
        if marker in text
        for name, pattern in patterns.items()
        if (found := re.search(pattern, text))
    }
