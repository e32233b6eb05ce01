"""Freeze a git checkout of 5,000 files beside 10 GB of ignored data, and give one run its own copy."""

import random
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from twinrun.configs.compose import compose
from twinrun.frameworks.frozen import code_folder
from twinrun.frameworks.frozen.workspace import Workspace
from twinrun.launch.plan.planner import plan

FILES, BYTES_A_FILE = 5_000, 12_000
SHARDS, BYTES_A_SHARD = 100, 100_000_000
SECONDS = 600


def write_checkout(folder: Path) -> None:
    text = random.Random(0)
    for index in range(FILES):
        (file := folder / f"package/part_{index // 25}/module_{index}.py").parent.mkdir(
            parents=True, exist_ok=True
        )
        file.write_text(text.randbytes(BYTES_A_FILE // 2).hex())
    (folder / "data").mkdir()
    for index in range(SHARDS):
        # Sparse, since freezing never opens them.
        with (folder / f"data/{index}.bin").open("wb") as shard:
            shard.truncate(BYTES_A_SHARD)
    (folder / ".gitignore").write_text("data\n")
    for words in (["init", "--quiet"], ["add", "--all"]):
        subprocess.run(["git", "-C", folder, *words], check=True, timeout=SECONDS)


def timed(task: str, work: Callable[[], object]) -> None:
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    print(
        f"{task}: {time.perf_counter() - wall:.2f} s "
        f"({time.process_time() - cpu:.2f} s of this process's CPU)"
    )


def main(scratch: Path) -> None:
    write_checkout(folder := scratch / "project")
    out = scratch / "out"

    def freeze() -> None:
        code_folder.forget()
        code_folder.freeze(code_folder.source(folder, "project", out), out)

    timed("Freezing, the first time", freeze)
    timed("Freezing again", freeze)
    words = "trainer=command", "trainer.command=true", "steps=1", f"code.path={folder}", f"out={out}"
    experiment = plan(compose(words), [])
    workspace = Workspace(experiment.runs()[0], experiment.folder(out))
    timed("One run's own copy", workspace.open)
    timed("Clearing it away", lambda: list(workspace.close()))
    copying = ["cp", "-a", folder / "package", scratch / "copy"]
    timed("cp -a of the code alone", lambda: subprocess.run(copying, check=True, timeout=SECONDS))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
