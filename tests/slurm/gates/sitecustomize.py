"""On a rank's PYTHONPATH, this holds its training at a step for as long as a test wants.

While the file GATES/RUN-STEP exists, each rank of that run waits before that step, and leaves its pid in
GATES/RUN-STEP.RANK. No loss changes.
"""

import json
import os
import sys
import time
from pathlib import Path


def add_gate(event, arguments):
    # A rank imports this module once it has its Megatron.
    if event != "import" or arguments[0] != "twinrun.harness.megatron.ranks":
        return
    if message := os.environ.get("REFUSE_WITH"):
        raise ValueError(message)
    spec = json.loads(Path(sys.orig_argv[-1]).read_text())["spec"]
    training = sys.modules["megatron.training.training"]
    train_step = training.train_step

    def gated(*positional, iteration, **named):
        gate = Path(os.environ["GATES"], f"{spec['arm']}-{iteration + 1}")
        if spec["purpose"] == "train" and gate.exists():
            gate.with_suffix(f".{os.environ['RANK']}").write_text(f"{os.getpid()}\n")
            while gate.exists():
                time.sleep(0.2)
        return train_step(*positional, iteration=iteration, **named)

    training.train_step = gated


if "twinrun.harness.rank" in sys.orig_argv:
    sys.addaudithook(add_gate)
