"""Import one trainer once, then fork a process for each task. An import takes seconds, a fork none.

Standard input brings one JSON request a line: a function or a command to start, or `{"kill": id}`.
Standard output gets `{"id", "status"}` as each task ends. A task's result or error goes to the file that its
request names. No task outlives this process, and this process does not outlive its parent.
"""

import ctypes
import gc
import importlib
import json
import os
import pkgutil
import select
import signal
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from twinrun.errors import InputError, TwinrunError
from twinrun.formats.spec import Device
from twinrun.harness import record
from twinrun.harness.megatron import source
from twinrun.harness.megatron.bridge import source as bridge_source
from twinrun.harness.torchtitan import source as torchtitan_source
from twinrun.harness.witness.sitecustomize import Witness

_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.02


def serve(code: str, device: Device, options: list[str]) -> None:
    # Until there are tasks to end, this signal's default will do.
    _die_with_parent(signal.SIGTERM)
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    witness = Witness()
    # An import makes little garbage, and looking for it takes a tenth of the time.
    gc.disable()
    # CUDA does not survive a fork, and importing Transformer Engine starts it.
    if "torchtitan" in options:
        torchtitan_source.load(code, device)
    elif "bridge" in options:
        bridge_source.load(code, device, options[1:])
    elif "unadapted" in options:
        source.load_unadapted(code)
    elif device == "cpu" and "commands" not in options:
        source.load(code, device, stand_in="stand-in" in options)
        # Megatron would import this in every fork, and with it transformers, which takes seconds.
        with suppress(ImportError):
            importlib.import_module("megatron.core.tokenizers.text")
    gc.freeze()
    gc.enable()

    tasks: dict[int, int] = {}
    unread = b""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        while True:
            if select.select([0], [], [], _POLL_SECONDS)[0]:
                if not (received := os.read(0, 1 << 20)):
                    return
                *lines, unread = (unread + received).split(b"\n")
                for request in map(json.loads, lines):
                    if "kill" in request:
                        _kill([pid for pid, task in tasks.items() if task == request["kill"]])
                    elif pid := os.fork():
                        tasks[pid] = request["id"]
                    else:
                        replies.close()
                        _run(request, code, device, witness)
            while tasks and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if (task := tasks.pop(ended[0], None)) is not None:
                    print(
                        json.dumps({"id": task, "status": os.waitstatus_to_exitcode(ended[1])}), file=replies
                    )
    except SystemExit:
        return
    finally:
        _kill(list(tasks))
        for pid in tasks:
            os.waitpid(pid, 0)


def _run(request: dict[str, Any], code: str, device: Device, witness: Witness) -> NoReturn:
    status = 1
    try:
        os.setsid()
        _die_with_parent(signal.SIGKILL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        log = os.open(request["log"], os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.environ.update(request["env"])
        try:
            if command := request.get("command"):
                os.execvp(command[0], command)
            witness.report()
            if device != "cpu":
                source.load(code, device)
            record.install()
            outcome = {"value": pkgutil.resolve_name(request["target"])(**request["arguments"])}
            status = 0
        # torch's errors in loading a checkpoint are no Exception.
        except BaseException as error:
            with suppress(OSError):
                traceback.print_exc()
            is_bad_input = isinstance(error, InputError)
            message = str(error) if isinstance(error, TwinrunError) else f"{type(error).__name__}: {error}"
            outcome = {"error": message, "is_bad_input": is_bad_input}
        Path(request["outcome"]).write_text(json.dumps(outcome), encoding="utf-8")
    finally:
        os._exit(status)


def _kill(pids: list[int]) -> None:
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
        # Its own children too, if it has got as far as having a process group.
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)


def _die_with_parent(how: signal.Signals) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, how)


if __name__ == "__main__":
    serve(sys.argv[1], "cuda" if sys.argv[2] == "cuda" else "cpu", sys.argv[3:])
    # Tearing torch down would keep the launch waiting for seconds.
    os._exit(0)
