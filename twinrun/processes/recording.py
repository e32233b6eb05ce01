"""Switch the recorder on in the ranks of any command, and run one."""

import contextlib
import json
import os
import signal
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from twinrun.errors import InputError
from twinrun.secrets import redactor

_RECORDER = Path(__file__).parent.parent / "harness" / "record"
_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_EXIT_SECONDS = 35
"""torchrun gives its ranks 30."""
_DRAIN_SECONDS = 2
_GUARD = (
    'read -r _; kill -TERM "-$1"; '
    'for _ in $(seq "$2"); do kill -0 "-$1" || exit; sleep 1; done; kill -KILL "-$1"'
)
_LONGEST_LINE = 1 << 20


def recording_variables(
    out: Path,
    steps: int,
    nudge: int = 0,
    *,
    start: int = 1,
    stop_after: int = 0,
    resumed_at: int = 0,
    without_dropout: bool = False,
) -> tuple[dict[str, str], str]:
    """Return the variables for a rank's environment, and the folder to put first on its PYTHONPATH.

    The job's facts are recorded at every step, and its tensors at `steps` steps from step `start`. `nudge`
    seeds a nudge of the weights as that step begins. With `stop_after`, every rank exits with 0 when the next
    step begins. `resumed_at` gives the steps that an earlier attempt took, which `stop_after` counts too.
    """
    request = {"out": str(out.absolute()), "steps": steps, "nudge": nudge, "start": start}
    request |= {"stop_after": stop_after, "resumed_at": resumed_at, "without_dropout": without_dropout}
    return {"TWINRUN_RECORD": json.dumps(request)}, str(_RECORDER)


def run_aloud(words: Sequence[str], env: Mapping[str, str], log: Path, seconds: float | None) -> int | None:
    """Show a command's output, and keep it in `log`. Returns its status, or None if its time ran out."""
    try:
        process = subprocess.Popen(
            words, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True
        )
    except OSError as error:
        raise InputError(f"{words[0]} cannot be run: {error.strerror}.") from None
    streams = {1: process.stdout, 2: process.stderr}
    copiers = [threading.Thread(target=_copy, args=(*ends, log), daemon=True) for ends in streams.items()]
    with _ending_with_us(process), _passing_signals_to(process):
        for copier in copiers:
            copier.start()
        try:
            return process.wait(seconds)
        except subprocess.TimeoutExpired:
            _signal(process, signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)
            _signal(process, signal.SIGKILL)
            process.wait()
            return None
        finally:
            # A process that the command left behind may hold the pipes open for good.
            for copier in copiers:
                copier.join(_DRAIN_SECONDS)


def _copy(descriptor: int, pipe: IO[bytes], log: Path) -> None:
    """Copy a command's output to the terminal and to its log.

    Neither a full disk nor a closed terminal may stop the reading, or the job would block.
    """
    hide, unfinished = redactor(), b""
    with pipe:
        while (received := os.read(pipe.fileno(), 1 << 16)) or unfinished:
            with contextlib.suppress(OSError), open(descriptor, "wb", closefd=False) as shown:
                shown.write(received)
            # Whole lines, so that no secret is cut in two.
            unfinished += received
            end = (
                unfinished.rfind(b"\n") + 1
                if received and len(unfinished) < _LONGEST_LINE
                else len(unfinished)
            )
            lines, unfinished = unfinished[:end], unfinished[end:]
            with contextlib.suppress(OSError), log.open("a", encoding="utf-8") as file:
                file.write(hide(lines.decode(errors="replace")))


@contextlib.contextmanager
def _ending_with_us(process: subprocess.Popen[bytes]) -> Iterator[None]:
    """Have a guard end the command's process group if this process dies, which closes its input."""
    words = ["/bin/sh", "-c", _GUARD, "twinrun", str(process.pid), str(_EXIT_SECONDS)]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        words, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    ) as guard:
        yield
        guard.kill()


@contextlib.contextmanager
def _passing_signals_to(process: subprocess.Popen[bytes]) -> Iterator[None]:
    earlier = {kind: signal.signal(kind, lambda number, _: _signal(process, number)) for kind in _PASSED_ON}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _signal(process: subprocess.Popen[bytes], number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)
