"""What a loop prints after its last loss: a report of a NaN in words, or a crash."""

import re
from collections import deque
from itertools import takewhile

import numpy as np

from twinrun.analysis.readers.files import LogFile
from twinrun.analysis.readers.log import Log, Series
from twinrun.formats.megatron_output import strip_colours
from twinrun.secrets import scrub

TAIL = 2**16
"""How many characters of a log's end are looked at."""

_HAS_LOSS = re.compile(r"(?:loss|trl|nll)\w{0,40}\W{1,8}\d+\.\d", re.IGNORECASE)
# Each rank prints a traceback of its own.
_CRASH_TAIL = 2**18
_CRASH = re.compile(
    r"Traceback \(most recent call last\)|[a-z]Error: |KeyboardInterrupt|[Oo]ut of memory|oom.kill|\bKilled\b"
    r"|Segmentation fault|core dumped|\bSIG(?:KILL|SEGV|ABRT|BUS)\b"
    r"|(?:slurmstepd\S*|srun): error|terminate called"
    r"|Watchdog caught|NCCL (?:error|timeout)|CUDA error|\bAborted\b|\bFATAL\b"
    r"|exit(?:ed with)? ?code:? -?[1-9]"
)
# Python reports an error in a destructor or an exit handler with this, and exits with 0.
_AT_EXIT = "Exception ignored"
_SHOWN = 200
_NAN = r"(?:nan|inf|non-?finite|not finite)"
_NAN_REPORT = re.compile(
    rf"\bloss (?:is|was|became|went) {_NAN}\b"
    rf"|\b{_NAN} (?:loss|(?:found|detected|encountered) in (?:the )?loss)\b",
    re.IGNORECASE,
)
# A check that passed, a count of none, or a batch that the loop left out and survived.
_NOT_A_NAN_REPORT = re.compile(
    rf"\b(?:no|0|if|without|for) {_NAN}|\bif loss|skip|[:=] *(?:0|false)\b", re.IGNORECASE
)


def apply(log: Log, tail: str) -> None:
    """Add a NaN that the log reports to its loss."""
    found = [name for name in log.training_loss_names() if name in log.series]
    lines = strip_colours(tail).splitlines()
    last = max((at for at, line in enumerate(lines) if _HAS_LOSS.search(line)), default=None)
    if len(found) != 1 or last is None:
        return
    records, after = log.series[found[0]], lines[last + 1 :]
    if not records.steps.size or not np.isfinite(records.values[-1]):
        return
    if said := next(
        (line for line in after if _NAN_REPORT.search(line) and not _NOT_A_NAN_REPORT.search(line)), None
    ):
        log.warnings.append(f"After its last loss, the log reports a NaN: {scrub(said).strip()[:_SHOWN]!r}.")
        gap = np.ptp(records.steps[-2:]) or 1
        log.series[found[0]] = Series(
            np.append(records.steps, records.steps[-1] + gap),
            np.append(records.values, np.nan),
            None if records.places is None else np.append(records.places, records.places[-1]),
        )


def ends_in_a_crash(file: LogFile) -> bool:
    """Tell whether an error or a kill follows the last loss in a file. The run may still have been whole."""
    with file.binary() as content:
        if content.seekable():
            content.seek(max(0, file.size() - _CRASH_TAIL))
        tail = b"".join(deque(iter(lambda: content.read(_CRASH_TAIL), b""), maxlen=2))
    lines = strip_colours(tail.decode(errors="replace")).splitlines()
    after = "\n".join(reversed([*takewhile(lambda line: not _HAS_LOSS.search(line), reversed(lines))]))
    return bool(_CRASH.search(after.partition(_AT_EXIT)[0]))
