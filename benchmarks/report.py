"""Time and size of a report for 20 runs of a million points, one of which has a spike of one step."""

import argparse
import io
import tempfile
import time
from pathlib import Path

import numpy as np

from twinrun import Run, compare
from twinrun.analysis.comparing.result import result_of
from twinrun.report import write_report

RUNS_AN_ARM, POINTS = 10, 1_000_000
SPIKE_STEP, SPIKE_LOSS = 777_777, 6.0


def arm(name: str, offset: float, random: np.random.Generator) -> list[Run]:
    steps = np.arange(1.0, POINTS + 1)
    curve = (2 + 8 * steps**-0.2) * (1 + offset)
    return [
        Run.from_arrays(
            steps,
            curve * (1 + random.normal(0, 2e-4) + random.normal(0, 0.01, POINTS)),
            name=f"{name}{index}",
            tokens=steps * 4e6,
        )
        for index in range(RUNS_AN_ARM)
    ]


def measure(folder: Path) -> None:
    random = np.random.default_rng(0)
    baseline, candidate = arm("a", 0, random), arm("b", 0.002, random)
    candidate[3].values[SPIKE_STEP - 1] = SPIKE_LOSS

    wall, cpu = time.perf_counter(), time.process_time()
    result = result_of([compare(baseline, candidate)], curves=True)
    result.save(folder / "result.json")
    write_report(result, folder)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu

    print(f"verdict and reports, with matplotlib's import: {wall:.1f} s wall, {cpu:.1f} s CPU")
    for path in sorted(folder.iterdir()):
        print(f"{path.name}: {path.stat().st_size / 1e6:.2f} MB")
    drawn = result.comparisons[0].curves.candidate[3].max
    print(f"the spike of {SPIKE_LOSS:g} is drawn at {max(drawn[len(drawn) // 2 :]):g}")
    seconds, megabytes = plot_every_point([*baseline, *candidate])
    print(f"  peer: matplotlib on every point, one SVG and no verdict: {seconds:.1f} s, {megabytes:.2f} MB")


def plot_every_point(runs: list[Run]) -> tuple[float, float]:
    from matplotlib.figure import Figure  # Not at the top, so that the report pays for it.

    started, figure, drawn = time.perf_counter(), Figure(), io.BytesIO()
    axes = figure.subplots()
    for run in runs:
        axes.plot(run.steps, run.values)
    figure.savefig(drawn, format="svg")
    return time.perf_counter() - started, drawn.tell() / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="write the report there, to look at it")
    with tempfile.TemporaryDirectory() as scratch:
        folder = parser.parse_args().keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        measure(folder)


if __name__ == "__main__":
    main()
