"""Run a script's `train` in forks of one process, since importing torch takes longer than the job does.

`forked_jobs` starts this file. Each line of its standard input is a request, and each line of its output
has the ranks' exit statuses.
"""

import contextlib
import functools
import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path

SECONDS = 300
TWO_RANKS = {"ddp", "fsdp1", "fsdp2", "tp"}


@dataclass(frozen=True)
class Job:
    folder: Path
    losses: list[str]
    stderr: str


@contextlib.contextmanager
def forked_jobs(script, folder, env=None):
    """Yield a function that runs the module `script` with some words, once. `steps=None` records nothing."""
    from twinrun.processes.recording import recording_variables

    @functools.cache
    def run(words="", *, nudge=0, steps=3, out=None, **request):
        job_folder = Path(tempfile.mkdtemp(dir=folder))
        out = out or job_folder / "recording"
        asked = {} if steps is None else recording_variables(out, steps, nudge, **request)[0]
        ranks = [
            {"RANK": rank, "WORLD_SIZE": "2", "RENDEZVOUS": (job_folder / "meet").as_uri()} for rank in "01"
        ]
        ranks = ranks if TWO_RANKS & set(words.split()) else [{}]
        calls = [[words.split(), asked | rank, f"{job_folder}/{index}"] for index, rank in enumerate(ranks)]
        print(json.dumps(calls), file=server.stdin, flush=True)
        statuses, stderr = json.loads(server.stdout.readline()), (job_folder / "0.err").read_text()
        assert not any(statuses), stderr
        return Job(out, (job_folder / "0.out").read_text().split(), stderr)

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, __file__, script], env=os.environ | (env or {}), **pipes
    ) as server:
        yield run


def fork(train, words, env, log):
    if pid := os.fork():
        return pid
    signal.alarm(SECONDS)
    for stream, suffix in ((1, "out"), (2, "err")):
        os.dup2(os.open(f"{log}.{suffix}", os.O_WRONLY | os.O_CREAT), stream)
    os.environ.update(env)
    os.chdir(Path(log).parent)
    try:
        importlib.import_module("twinrun.harness.record").install()
        train(*words)
        sys.stdout.flush()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def serve(script):
    for name in ("torch._dynamo", "torch.distributed.fsdp", "twinrun.harness.record.twinrun_recorder.hooks"):
        importlib.import_module(name)
    train = importlib.import_module(script).train
    # What torch sets up at its first use is then done once.
    with (
        contextlib.redirect_stdout(sys.stderr),
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
    ):
        train()
    gc.freeze()
    for line in sys.stdin:
        pids = [fork(train, *rank) for rank in json.loads(line)]
        print(json.dumps([os.waitpid(pid, 0)[1] for pid in pids]), flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
