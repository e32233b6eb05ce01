"""Memory and CPU time of checking a large shared init, beside torch's own reader."""

import subprocess
import sys
import tempfile
from pathlib import Path

SECONDS = 1800
# Layers are stacked on the first axis, as in Megatron's checkpoints. This one saves each tensor as one chunk.
WRITE = """
import sys, torch, torch.distributed.checkpoint as dcp
layer = torch.randn(8192, 4096).bfloat16()
stacked = layer.expand(int(sys.argv[2]), -1, -1).contiguous()
dcp.save({f"decoder.layers.fc{n}.weight": stacked for n in range(4)}, checkpoint_id=sys.argv[1], no_dist=True)
"""
READERS = {
    "twinrun": """
from twinrun.harness.saved_weights import loaded_fingerprint
loaded_fingerprint(sys.argv[1], sys.argv[1])
""",
    "peer: dcp.load and sha256, a tensor at a time": """
import hashlib, torch, torch.distributed.checkpoint as dcp
for key, entry in dcp.FileSystemReader(sys.argv[1]).read_metadata().state_dict_metadata.items():
    state = {key: torch.empty(entry.size, dtype=entry.properties.dtype)}
    dcp.load(state, checkpoint_id=sys.argv[1], no_dist=True)
    hashlib.sha256(state.pop(key).view(torch.uint8).numpy().data)
""",
    "importing torch alone": "import torch.distributed.checkpoint",
}
REPORT = """
status = dict(line.split(":", 1) for line in open("/proc/self/status"))
print(f"{int(status['VmHWM'].split()[0]) * 1024 / 1e6:8,.0f} MB {time.process_time():6.1f} CPU s")
"""


def python(code: str, *arguments: object) -> str:
    command = [sys.executable, "-W", "ignore", "-c", code, *map(str, arguments)]
    return subprocess.check_output(command, text=True, timeout=SECONDS).rstrip()


def main() -> None:
    for layers in (16, 32):
        with tempfile.TemporaryDirectory() as folder:
            python(WRITE, folder, layers)
            size = sum(file.stat().st_size for file in Path(folder).iterdir())
            for name, code in READERS.items():
                figures = python(f"import sys, time\n{code}\n{REPORT}", folder)
                print(f"{layers} layers, {size / 1e9:.1f} GB  {name:46}{figures}", flush=True)


if __name__ == "__main__":
    main()
