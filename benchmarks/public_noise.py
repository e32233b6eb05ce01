"""The false alarms of `--floor public`, with a set's own series left out. `--write` makes the table."""

import argparse
import csv
from importlib.resources import files
from pathlib import Path

import numpy as np
from verdicts import DATA, NO_MARGIN, Reruns, load

import twinrun
from twinrun.analysis.comparing.calibration import splits_of
from twinrun.analysis.comparing.rules import DIFFERENT
from twinrun.analysis.curves.scaled import curves_of
from twinrun.analysis.curves.window import parse_window
from twinrun.analysis.stats.public_noise import TABLE, public_floor, public_sets
from twinrun.formats.results import END

HEAD = """\
# Run-to-run noise in public reruns, which differ by seed and all finished. One row a set of reruns.
# Each figure is the sd between runs, in percent, of the mean log loss: over the second half of the stretch
# that the runs share, over its last 10 %, and of each run's own last value.
# speedrun, optimizers: KellerJordan/modded-nanogpt at f411b3d346aa, by Keller Jordan and contributors (MIT).
# llama8b: mlcommons/training_results_v5.1 at 441d65f4445c, by MLCommons and the submitters (Apache-2.0).
# moe: mlcommons/training at aa344c7fb900, by MLCommons (Apache-2.0).
family,series,kind,window,last_tenth,end
"""


def series_of(data: Path) -> dict[str, str]:
    """A set of training losses and its validation twin are the same runs, so they are one series."""
    with (data / "replicates.csv").open(newline="") as file:
        return {row["name"]: row["series"].removesuffix("-train") for row in csv.DictReader(file)}


def table(sets: list[Reruns], series: dict[str, str]) -> str:
    rows = []
    for run_set in sets:
        curves, name = curves_of(run_set.runs, parse_window(None)), series[run_set.name]
        levels = (
            run_set.means,
            curves.last_tenth.mean(curves.values),
            np.log([run.values[-1] for run in run_set.runs]),
        )
        sds = [f"{100 * level.std(ddof=1):.3g}" for level in levels]
        rows.append(",".join([name.partition("-")[0], name, run_set.runs[0].kind, *sds]) + "\n")
    return HEAD + "".join(sorted(rows))


def false_alarms(
    sets: list[Reruns], series: dict[str, str], left_out: str, at: str | None, splits: int
) -> np.ndarray:
    """(sets, 2), in percent at one run against one: false alarms, and a shift of 5 % found."""
    rates = []
    for seed, run_set in enumerate(sets):
        group = series[run_set.name] if left_out == "series" else series[run_set.name].partition("-")[0]
        others = [other for other in public_sets() if getattr(other, left_out) != group]
        floor = public_floor(run_set.runs[0], parse_window(at), others)
        found = []
        for first, second in splits_of(range(len(run_set.runs)), 1, splits, seed):
            pairs = [
                (run_set.shifted(first, 0), run_set.shifted(second, shift))
                if at
                else run_set.arms(first, second, shift)
                for shift in (0.0, np.log(1.05))
            ]
            same, shifted = (
                twinrun.compare(*pair, floor=floor, at=at, margin_pct=NO_MARGIN) for pair in pairs
            )
            found.append((same.verdict in DIFFERENT, shifted.verdict == "worse"))
        rates.append(100 * np.mean(found, axis=0))
    return np.array(rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA, help="holds replicates.csv and replicates/")
    parser.add_argument("--splits", type=int, default=30, help="for each set")
    parser.add_argument("--write", action="store_true", help="write the table that twinrun ships")
    arguments = parser.parse_args()
    if not (arguments.data / "replicates.csv").is_file():
        print(f"Skipped: {arguments.data} holds no replicates.csv.")
        return
    sets, series = load(arguments.data), series_of(arguments.data)
    if arguments.write:
        Path(str(files("twinrun.analysis.stats") / TABLE)).write_text(table(sets, series), encoding="utf-8")
        return
    print("| Left out | Compared | False alarms % | In the worst set % | Finds 5 % |\n|---|---|---|---|---|")
    for left_out, at in (("series", None), ("family", None), ("series", END)):
        rates = false_alarms(sets, series, left_out, at, arguments.splits)
        (alarms, power), worst = rates.mean(axis=0), rates[:, 0].max()
        compared = "The end" if at else "The window"
        print(f"| Its {left_out} | {compared} | {alarms:.1f} | {worst:.0f} | {power:.1f} |")


if __name__ == "__main__":
    main()
