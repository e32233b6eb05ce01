"""Run harness functions in other processes, so that the launcher itself never imports torch."""

import contextlib
import dataclasses
import itertools
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from twinrun.errors import InputError, RunFailedError
from twinrun.formats.spec import RunSpec
from twinrun.processes.programs import Call, Command, Program
from twinrun.processes.variables import GPU_VARIABLE, device_connections

_EXIT_SECONDS = 30
# Each holds about a gigabyte, and a sweep over code or environments asks for any number of them.
_MOST_SERVERS = 8
# Freed tensors otherwise go back to the system, and every step pays to fault their pages in again.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}


@dataclass(frozen=True)
class Task:
    """One function call in a process of its own. Its future raises InputError or RunFailedError."""

    id: int
    server: "_Server"
    future: Future[Any] = field(default_factory=Future)

    def result(self, seconds: float) -> Any:
        try:
            return self.future.result(seconds)
        except TimeoutError:
            self.kill()
            raise RunFailedError(f"its process did not answer within {seconds:g} s") from None

    def kill(self) -> None:
        self.server.send({"kill": self.id})


class Workers:
    """Processes that have imported Megatron or torchtitan, which takes seconds, and fork for each task.

    One starts for each Megatron, device and environment that is asked for. All end with the `with` block.
    """

    def __init__(self) -> None:
        self._servers: dict[str, _Server] = {}
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self.scratch = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="twinrun-")))
        return self

    def __exit__(self, *_: object) -> None:
        for server in self._servers.values():
            self._cleanup.callback(server.close)
        self._cleanup.close()

    @contextlib.contextmanager
    def lent(self) -> Iterator[Self]:
        """Have `started(None)` give these workers within this block, as to a trainer that plans its arms."""
        earlier = _lent.set(self)
        try:
            yield self
        finally:
            _lent.reset(earlier)

    def start(
        self, run: RunSpec, program: Program, *, log: Path | None = None, env: Mapping[str, str] | None = None
    ) -> Task:
        """Start a process that cannot outlive the launch. A call runs under the Megatron of `run`."""
        return self._start(run, program, ["stand-in"] * run.stand_in, log, env)

    def start_without_a_gpu(self, run: RunSpec, call: Call) -> Task:
        """Start a call that only reads flags or checkpoints. A GPU run gets its Megatron unadapted."""
        if run.device == "cpu":
            return self.start(run, call)
        return self._start(dataclasses.replace(run, device="cpu"), call, ["unadapted"], None, None)

    def close_idle(self, is_spent: Callable[[Path], bool]) -> None:
        """End the idle processes of each folder of code that will not be needed again."""
        for key, server in list(self._servers.items()):
            if server.is_idle and is_spent(server.folder):
                self._servers.pop(key).close()

    def _start(
        self,
        run: RunSpec,
        program: Program,
        options: list[str],
        log: Path | None,
        env: Mapping[str, str] | None,
    ) -> Task:
        request: dict[str, Any]
        if isinstance(program, Command) and program.forked and run.device == "cpu":
            program = program.forked
        if isinstance(program, Call):
            if program.target.startswith("twinrun.harness.torchtitan."):
                options = ["torchtitan"]
            elif program.target.startswith("twinrun.harness.megatron.bridge."):
                options = ["bridge", *program.arguments["folders"]]
            request = {"target": program.target, "arguments": program.arguments}
        else:
            request, options, env = {"command": program.words}, ["commands"], {**(env or {}), **program.env}
        # No import on a CPU reads a GPU library's variables, so recipes that differ in them share a server.
        gpu_variables = {name: value for name, value in run.env.items() if GPU_VARIABLE.fullmatch(name)}
        if run.device == "cpu":
            run = dataclasses.replace(run, env={k: v for k, v in run.env.items() if k not in gpu_variables})
        # A command gets the launch's variables as they are now, and its server imports nothing slow.
        environment = (
            run.env,
            run.unset,
            device_connections(run),
            dict(os.environ) if "command" in request else {},
        )
        key = json.dumps([run.code.path, run.code.digest, run.device, options, *environment])
        if key not in self._servers:
            idle = [other for other, server in self._servers.items() if server.is_idle]
            if idle and len(self._servers) >= _MOST_SERVERS:
                self._servers.pop(idle[0]).close()
            self._servers[key] = _Server(run, options, Path(tempfile.mkdtemp(dir=self.scratch)))
        # The most recently used comes last.
        self._servers[key] = self._servers.pop(key)
        return self._servers[key].start(
            {**request, "log": str(log or os.devnull), "env": {**gpu_variables, **(env or {})}}
        )


_lent: ContextVar[Workers | None] = ContextVar("workers", default=None)


def started(shared: Workers | None) -> contextlib.AbstractContextManager[Workers]:
    """Use the caller's workers, or else start new ones that end with the block."""
    shared = shared or _lent.get()
    return contextlib.nullcontext(shared) if shared else Workers()


class _Server:
    def __init__(self, run: RunSpec, options: list[str], scratch: Path) -> None:
        self._code = f"{'torchtitan' if 'torchtitan' in options else 'Megatron'} in {run.code.name}"
        self.folder, self._scratch = Path(run.code.path), scratch
        self._ids = itertools.count()
        self._waiting: dict[int, Task] = {}
        self._exit_error: Exception | None = None
        self._lock = threading.Lock()
        defaults = {**_KEEP_FREED_MEMORY, "CUDA_DEVICE_MAX_CONNECTIONS": device_connections(run)}
        inherited = {name: value for name, value in (defaults | os.environ).items() if name not in run.unset}
        with (scratch / "server.log").open("w") as log:
            self._process = subprocess.Popen(
                # -P keeps the user's own modules in the working folder from shadowing anything.
                [
                    sys.executable,
                    "-P",
                    "-u",
                    "-m",
                    "twinrun.harness.server",
                    run.code.path,
                    run.device,
                    *options,
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                env=inherited | run.env,
                start_new_session=True,
            )
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    @property
    def is_idle(self) -> bool:
        return not self._waiting

    def start(self, request: dict[str, Any]) -> Task:
        task = Task(next(self._ids), self)
        with self._lock:
            if self._exit_error:
                raise self._exit_error
            self._waiting[task.id] = task
        self.send({**request, "id": task.id, "outcome": str(self._outcome_file(task))})
        return task

    def send(self, message: dict[str, Any]) -> None:
        assert self._process.stdin
        # If the server has died, the listener tells each task why.
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(message).encode() + b"\n")

    def close(self) -> None:
        self._process.terminate()
        try:
            self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
        self._listener.join(_EXIT_SECONDS)
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            pipe.close()

    def _listen(self) -> None:
        for reply in map(json.loads, self._process.stdout or ()):
            self._resolve_future(self._waiting.pop(reply["id"]), reply["status"])
        status = self._process.wait()
        last_line = (self._scratch / "server.log").read_text(errors="replace").strip().rpartition("\n")[2]
        with self._lock:
            self._exit_error = (
                RunFailedError(f"The process that starts ranks was killed by signal {-status}.")
                if status < 0
                else InputError(f"The {self._code} could not be imported. {last_line}")
            )
        for task in self._waiting.values():
            task.future.set_exception(self._exit_error)

    def _resolve_future(self, task: Task, status: int) -> None:
        try:
            outcome = json.loads(self._outcome_file(task).read_bytes())
        except (OSError, ValueError):
            ending = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
            outcome = {"error": f"its process {ending}", "is_bad_input": False} if status else {"value": None}
        if "error" in outcome:
            task.future.set_exception(
                (InputError if outcome["is_bad_input"] else RunFailedError)(outcome["error"])
            )
        else:
            task.future.set_result(outcome["value"])

    def _outcome_file(self, task: Task) -> Path:
        return self._scratch / f"{task.id}.json"
