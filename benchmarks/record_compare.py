"""Time `diff --records` on 256 ranks that each hold a shard of every tensor of a 100-layer model."""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path

from _measure import observe

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from written_recordings import write


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        # The fault is in the last step, so that everything is read.
        arms = [
            write(Path(scratch, name), ranks=256, layers=100, last_update=scale)
            for name, scale in (("a", 1.0), ("b", 2.0))
        ]
        ran = observe(["-m", "twinrun", "diff", "--records", *map(str, arms), "--json"])
        found = [finding["parameter"] for finding in json.loads(ran.output)["findings"]]
        assert found == ["layers.99.w2.weight"], found
        cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        print(f"diff --records: {ran.seconds:.1f} s, {cpu:.1f} s of CPU, {ran.megabytes:.0f} MB")
        started = time.perf_counter()
        size = sum(len(file.read_bytes()) for arm in arms for file in arm.iterdir())
        print(f"Peer, only reading the {size / 1e9:.1f} GB: {time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    main()
