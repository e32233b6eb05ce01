"""`python -m twinrun.harness.rank CALL.json`: one rank that a scheduler started.

torch.distributed's usual variables say which: RANK, LOCAL_RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT.
"""

import gc
import os
import pkgutil
import sys
from pathlib import Path

from twinrun.formats.spec import RunSpec
from twinrun.formats.stored_files import read_json
from twinrun.harness import record
from twinrun.harness.megatron import source
from twinrun.harness.witness.sitecustomize import Witness


def main(call_file: str) -> None:
    Witness().report()
    call = read_json(Path(call_file))
    run = RunSpec.from_json(call["spec"])
    # The imports make objects that nearly all stay, and collecting among them only costs time.
    gc.disable()
    source.load(run.code.path, run.device, stand_in=run.stand_in)
    gc.freeze()
    gc.enable()
    record.install()
    pkgutil.resolve_name(call["target"])(spec=call["spec"], rendezvous="env://", **call["arguments"])


if __name__ == "__main__":
    main(sys.argv[1])
    # As for a local rank: tearing torch down takes seconds, and can abort a process that has done its work.
    os._exit(0)
