"""Run `recorded_job` in forks of one process, since importing torch takes longer than the job does.

Each line of standard input is a request. Each line of standard output has its ranks' exit statuses.
"""

import contextlib
import gc
import json
import os
import signal
import sys
import traceback

import recorded_job
import torch._dynamo
import torch.distributed.fsdp
import torch.distributed.tensor.parallel  # noqa: F401

from twinrun.harness.record import install

SECONDS = 120


def fork(words, env, log):
    if pid := os.fork():
        return pid
    signal.alarm(SECONDS)
    for stream, suffix in ((1, "out"), (2, "err")):
        os.dup2(os.open(f"{log}.{suffix}", os.O_WRONLY | os.O_CREAT), stream)
    os.environ.update(env)
    try:
        install()
        recorded_job.train(*words)
        sys.stdout.flush()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


# What torch sets up at its first use is then done once.
with contextlib.redirect_stdout(None):
    recorded_job.train()
gc.freeze()
for line in sys.stdin:
    pids = [fork(*rank) for rank in json.loads(line)]
    print(json.dumps([os.waitpid(pid, 0)[1] for pid in pids]), flush=True)
