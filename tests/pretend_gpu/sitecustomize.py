"""On a rank's PYTHONPATH, this has the CPU act as a GPU, so that a GPU's own command can run unchanged.

It supplies what a machine would: a device, NCCL and Transformer Engine. It mends nothing in Megatron that
would also be wrong on a GPU. PRETEND_ABSENT names a package that the machine lacks. While the file that
GATE names exists, a run waits before its second step until SIGTERM comes, and leaves GATE.reached.
"""

import os
import sys
import time
from pathlib import Path

ASK_FOR_A_GPU = ("__main__", "twinrun.harness.megatron.source", "megatron.training.initialize")
is_armed = True


def at_the_first_import_of_torch(event, arguments):
    global is_armed
    if is_armed and event == "import" and arguments[0].partition(".")[0] == "torch":
        is_armed = False
        if "RANK" in os.environ:
            pretend()


def pretend():
    os.environ.update(CUDA_VISIBLE_DEVICES="", TORCHDYNAMO_DISABLE="1", OMP_NUM_THREADS="1")
    import torch

    from twinrun.harness.cpu import packages
    from twinrun.harness.megatron import cpu
    from twinrun.harness.patching import replace, returning, wrap

    # torch's own code must go on finding none.
    torch.cuda.is_available = lambda: sys._getframe(1).f_globals["__name__"] in ASK_FOR_A_GPU
    wrap(torch.distributed, "init_process_group", lambda join: lambda backend, **more: join("gloo", **more))
    absent = os.environ.get("PRETEND_ABSENT")
    if absent == "transformer_engine":
        packages.install_stand_ins = returning()
    elif absent:
        sys.modules[absent] = None
        wrap(
            "importlib.metadata",
            "version",
            lambda version: lambda name: version("absent" if name.replace("-", "_") == absent else name),
        )
    cpu.adapt(stand_in=True)
    from twinrun.harness.megatron import cpu_pretrain

    cpu_pretrain.stand_in_for_the_device()
    if "GATE" in os.environ:
        wrap("megatron.training.training", "train_step", gated)
    # The process that saves in the background has these too.
    replace(torch.cuda, "empty_cache", returning())


def gated(train_step):
    from megatron.training.global_vars import get_signal_handler

    def step(*given, iteration, **more):
        gate = Path(os.environ["GATE"])
        while iteration == 1 and gate.exists() and not any(get_signal_handler().signals_received()):
            gate.with_suffix(".reached").touch()
            time.sleep(0.2)
        return train_step(*given, iteration=iteration, **more)

    return step


sys.addaudithook(at_the_first_import_of_torch)
