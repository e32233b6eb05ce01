"""Time and memory at ten times the usual runs, steps and comparisons: each alone, and all at once."""

import tempfile
from pathlib import Path

from _measure import measure
from _run_folders import record_runs, seconds_to_parse

from twinrun.configs.compose import compose
from twinrun.launch.plan.planner import plan

# Runs an arm, steps, comparisons.
TRAINED = [(3, 100, 1), (30, 100, 1), (3, 1000, 1), (3, 10, 10), (3, 10, 100)]
RECORDED = [(3, 100, 10), (30, 100, 10), (3, 1000, 10), (3, 100, 100), (30, 1000, 100)]
# So that a run costs little more than twinrun's own work around it.
SMALLEST_MODEL = ["+flags.num-layers=1", "+flags.num-attention-heads=2", "+flags.global-batch-size=4"]


def overrides(runs: int, steps: int, comparisons: int) -> list[str]:
    decays = ",".join(f"{0.1 + number / 1000:.3f}" for number in range(1, comparisons + 1))
    return ["arm=tp1", f"replicates={runs}", f"steps={steps}", f"+arm.flags.weight-decay={decays}"]


def launch(size: tuple[int, int, int], out: Path) -> str:
    command = ["-m", "twinrun", "launch", "-m", *overrides(*size), *SMALLEST_MODEL, f"out={out}"]
    return "{:8.1f}{:9.0f}".format(*measure(command))


def judge(size: tuple[int, int, int], out: Path) -> str:
    experiment = plan(compose(overrides(*size), sweep=True), [])
    folder = experiment.folder(out)
    record_runs(experiment.declare(folder, anew=True), folder, finished=True)
    seconds, megabytes = measure(["-m", "twinrun", "report", str(folder.path)])
    return f"{seconds:8.1f}{megabytes:9.0f}{seconds_to_parse(out):26.2f}"


def main() -> None:
    tables = [
        ("launch, with real training", launch, TRAINED, ""),
        ("verdict and reports, from run folders", judge, RECORDED, "  peer: parse the JSON, s"),
    ]
    for title, job, sizes, peer in tables:
        print(f"{title}\nruns an arm  steps  comparisons  wall s  peak MB {peer}")
        for size in sizes:
            with tempfile.TemporaryDirectory() as out:
                print("{:11}{:7}{:13}".format(*size) + job(size, Path(out)), flush=True)


if __name__ == "__main__":
    main()
