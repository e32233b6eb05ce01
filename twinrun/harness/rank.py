"""`python -m twinrun.harness.rank JOB.json`: one rank that a scheduler started.

torch.distributed's usual variables say which: RANK, LOCAL_RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT.
"""

import pkgutil
import sys
from pathlib import Path

from twinrun import store
from twinrun.harness.megatron import source
from twinrun.spec import RunSpec


def main(job_file: str) -> None:
    job = store.read_json(Path(job_file))
    run = RunSpec.from_json(job["spec"])
    source.load(run.code.path, run.device)
    pkgutil.resolve_name(job["target"])(spec=job["spec"], rendezvous="env://", **job["arguments"])


if __name__ == "__main__":
    main(sys.argv[1])
