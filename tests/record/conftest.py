import functools
import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from twinrun.processes.recording import recording_variables

TWO_RANKS = {"ddp", "fsdp1", "fsdp2", "tp"}


@dataclass(frozen=True)
class Job:
    folder: Path
    losses: list[str]
    stderr: str


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    """Run `recorded_job` with these words, once. It is recorded unless `steps` is 0."""
    folder = tmp_path_factory.mktemp("jobs")
    command = [sys.executable, Path(__file__).parents[1] / "forked_jobs.py"]

    @functools.cache
    def run(words="", *, nudge=0, steps=3, out=None):
        own = Path(tempfile.mkdtemp(dir=folder))
        out = out or own / "recording"
        env = recording_variables(out, steps, nudge)[0] if steps else {}
        ranks = [{"RANK": rank, "WORLD_SIZE": "2", "RENDEZVOUS": (own / "meet").as_uri()} for rank in "01"]
        ranks = ranks if TWO_RANKS & set(words.split()) else [{}]
        request = [[words.split(), env | rank, f"{own}/{index}"] for index, rank in enumerate(ranks)]
        print(json.dumps(request), file=server.stdin, flush=True)
        statuses, stderr = json.loads(server.stdout.readline()), (own / "0.err").read_text()
        assert not any(statuses), stderr
        return Job(out, (own / "0.out").read_text().split(), stderr)

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        yield run
