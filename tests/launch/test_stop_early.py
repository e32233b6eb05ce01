"""`stop_early=true`: real runs pause and go on, and the loop takes its looks as declared."""

import contextlib
import math
import random

import pytest
from report_reading import read_reports

import twinrun
from twinrun.cli import main
from twinrun.formats.preview import DryRun
from twinrun.formats.spec import RunSpec, Source
from twinrun.frameworks import trainers
from twinrun.frameworks.protocol import ArmPair, Trainer
from twinrun.launch import clusters
from twinrun.launch.protocol import Cluster, Runner
from twinrun.launch.runs import folders
from twinrun.workflows.experiment import checked_launch, planned_launch

SMALL = ("arm=tp1", "+flags.num-layers=1", "+flags.global-batch-size=8", "replicates=2")
FASTER = (*SMALL, "+arm.flags.lr=3e-2", "+flags.lr-warmup-fraction=0", "steps=20")
CONTRAST = ("+experiment.comparisons={a:[seed\\=1],b:[seed\\=2]}", "+experiment.contrasts={c:[a,b]}")
SCRIPTED = ("trainer=megatron", "+flags.tokenizer-type=NullTokenizer", "+flags.vocab-size=256")


def losses(launched):
    return {run.path.name: [(row["step"], row["loss"]) for row in run.metrics()] for run in launched.runs()}


def states(launched):
    return {(run.manifest().state, run.last_step(), len(run.attempts())) for run in launched.runs()}


def test_real_runs_stop_at_a_look_and_every_report_says_so(launch, capsys):
    stopped = launch(*FASTER, "stop_early=true")
    assert stopped.status == 0, stopped.stderr
    early = stopped.comparison
    assert (early["verdict"], early["stopped_early"]["step"]) == ("lower", 2)
    assert all("guard" in warning for warning in early["warnings"])
    assert states(stopped) == {("paused", 2, 1)}

    assert main(["status", str(stopped.out)]) == 0
    status = capsys.readouterr().out
    assert "Runs: 4 paused." in status
    (folder,) = stopped.out.glob("experiments/*")
    for shown in (stopped.stdout, status, *read_reports(folder)[1:]):
        assert "by step 2 of 20" in shown and "which would end better" in shown
        assert not any(
            words in shown
            for words in ("last 10", "final value", "tokens behind", "tokens ahead", "all of training")
        )

    again = launch(*FASTER, "stop_early=true")
    assert (again.comparison, states(again)) == (early, {("paused", 2, 1)})


@pytest.mark.slow
def test_stopped_runs_go_on_to_the_unbroken_losses(launch, tmp_path):
    assert states(launch(*FASTER, "stop_early=true")) == {("paused", 2, 1)}
    continued = launch(*FASTER)
    assert states(continued) == {("finished", 20, 2)}
    assert "stopped_early" not in continued.comparison and "tested at 4 %" in continued.stdout
    assert all("guard" in warning for warning in continued.comparison["warnings"])
    unbroken = launch(*FASTER, "replicates=1", out=tmp_path / "unbroken")
    assert len(losses(unbroken)) == 2 and losses(unbroken).items() <= losses(continued).items()
    assert "Early looks" not in unbroken.stdout


@pytest.mark.slow
def test_a_script_pauses_twice_and_ends_with_the_unbroken_losses(launch, in_ranks, tmp_path):
    in_ranks("rank_probes:write_indexed_dataset", prefix=str(tmp_path / "corpus"))
    data = (f"+flags.data-path={tmp_path / 'corpus'}", "+flags.split='100,0,0'", "vary=rounding")
    arms = (*SCRIPTED, *data, *SMALL, "optimizer=adam", "+arm.flags.adam-eps=1.1e-8", "steps=20")
    looked = launch(*arms, "stop_early=true")
    assert looked.status == 0, looked.stderr
    assert "stopped_early" not in looked.comparison and states(looked) == {("finished", 20, 3)}
    unbroken = losses(launch(*arms, "replicates=1", out=tmp_path / "unbroken"))
    assert len(unbroken) == 2 and unbroken.items() <= losses(looked).items()


class Formula(Trainer):
    """Its loss is `gap` percent higher from step `since` on. `Scribe` writes it."""

    name = "formula"
    fingerprints = ("data",)
    can_pause = True

    def arms(self, config):
        def first_run(name, arm):
            arm_flags = {flag: value for flag, value in arm.flags.items() if value is not None}
            return RunSpec(
                **{"arm": name, "replicate": 0, "flags": {"seed": 1, **arm_flags}, "env": {}, "versions": {}},
                **{"trainer": self.name, "ranks": "real", "device": "cpu", "world_size": 1},
                **{"varied": config.vary or "rounding", "pad_for_alignment": None},
                first_step=config.flags.get("first", 0),
                last_step=arm.flags.get("steps", config.steps or 100),
                code=Source(name="formula", path="", digest="0"),
            )

        return [ArmPair(first_run("old", config.baseline), first_run("new", config.arm))]

    def check_metric(self, name, run, settings): ...

    def saved_step(self, folder):
        return int(folder.read_text()) if folder.exists() else None

    program = shown = watch = None


class Scribe(Runner):
    def train(self, needed):
        for run in needed:
            folders.create(run, stored := self.folder.run(run.id), {}, self.experiment.launched_at)
            flags, first, state = run.flags, stored.last_step() or run.first_step, "paused"
            with stored.recorder(stored.begin_attempt()) as record:
                for step in range(first + 1, run.next_stop + 1):
                    noise = random.Random(f"{run.id}{step}").gauss(0, 1e-4) + flags["seed"] / 10
                    gap = float(flags.get("gap", 0)) / 100 if step >= flags.get("since", 0) else 0
                    loss = (2 + 1 / step) * math.exp(noise + gap)
                    other = step >= flags.get("other_data", math.inf)
                    record({"step": step, "loss": loss, "validation_loss": loss, "batch_hash": step + other})
                    if not math.isfinite(loss):
                        state = "diverged"
                        break
            stored.checkpoints.write_text(str(run.next_stop))
            if state == "paused" and not run.pause_at:
                stored.update(state="finished", fingerprints={"data": "all"})
            else:
                stored.update(state=state)
        return True


class Desk(Cluster):
    name = "desk"

    def dry_run(self):
        return DryRun()

    def start(self, start):
        return contextlib.nullcontext(Scribe(start.declare(), self.request.folder))


@pytest.fixture
def looked(monkeypatch, tmp_path):
    """Launch with no reports. Gives the comparisons, and the step that each run has reached."""
    monkeypatch.setattr(trainers, "TRAINERS", [*trainers.TRAINERS, Formula()])
    monkeypatch.setattr(clusters, "CLUSTERS", [*clusters.CLUSTERS, Desk])

    def run(*overrides, early=True):
        fixed = ["trainer.name=formula", "cluster.name=desk", f"out={tmp_path}", f"stop_early={early}"]
        cluster = planned_launch([*fixed, "arm=tp1", *overrides], sweep=True)
        with checked_launch(cluster) as launch:
            comparisons = launch.start().comparisons
        stored = (launch.folder.run(spec.id) for spec in cluster.request.experiment.runs())
        return comparisons, [run_folder.last_step() for run_folder in stored]

    return run


def outcome(comparison):
    return comparison.verdict, comparison.stopped_early and comparison.stopped_early.step


@pytest.mark.parametrize(
    ("overrides", "verdict", "step"),
    [
        ("+arm.flags.gap=1", "higher", 10),
        ("+arm.flags.gap=-1 +arm.flags.since=11", "lower", 20),
        ("+arm.flags.gap=1 vary=seed", "higher", 10),
        ("+arm.flags.gap=1 +flags.first=1000 steps=1100", "higher", 1010),
        ("+arm.flags.gap=1 steps=19", "higher", 3),
        ("+arm.flags.gap=1 +arm.flags.since=21", "worse", None),
        ("+arm.flags.gap=0.05", "equivalent", None),
    ],
)
def test_all_runs_stop_together_at_the_first_look_that_shows_a_difference(looked, overrides, verdict, step):
    (comparison,), reached = looked(*overrides.split())
    assert (outcome(comparison), reached) == ((verdict, step), [step or 100] * 6)


def test_a_nan_stops_the_other_runs_at_the_next_look(looked):
    (comparison,), reached = looked("+arm.flags.gap='inf'", "+arm.flags.since=13")
    assert (outcome(comparison), reached) == (("diverged", 20), [20, 13] * 3)


def test_one_comparison_stops_and_another_trains_their_baseline_on(looked):
    (stopped, other, validation), reached = looked("+arm.flags.gap=1,0.01", "metric=[loss,validation_loss]")
    assert [outcome(comparison) for comparison in (stopped, other)] == [("higher", 10), ("equivalent", None)]
    assert reached == [100, 10, 100] * 3
    assert (stopped.stopped_early.level, other.family_size) == (
        0.005 / 2 / 2,
        3,
    )  # two comparisons, two windows
    assert validation.name == f"{other.name}: validation_loss"
    assert "validation_loss got no verdict" in stopped.notes[-1]


def test_finished_runs_are_read_up_to_the_look(looked):
    looked("+arm.flags.gap=2", early=False)
    (comparison,), reached = looked("+arm.flags.gap=1")
    assert (outcome(comparison), reached) == (("higher", 10), [100, 10] * 3)
    assert comparison.window.ends == (6, 10) and comparison.curves.baseline[0].x[-1] == 10
    assert not any("planned" in warning or "finished" in warning for warning in comparison.warnings)
    assert comparison.settings == []


def test_runs_are_added_only_after_the_looks(looked):
    (comparison,), reached = looked("+arm.flags.gap=0", "margin=1e-6", "replicates=2", "max_replicates=3")
    assert (outcome(comparison), reached) == (("inconclusive", None), [100] * 6)
    assert "tested at 2.3 %" in comparison.notes[-1]


def test_looks_that_were_declared_late_are_marked(looked):
    (first,), _ = looked("+arm.flags.gap=1", early=False)
    (later,), _ = looked("+arm.flags.gap=1")
    late = "The early looks were declared after the first launch."
    assert (late in first.warnings, late in later.warnings) == (False, True)


def test_the_data_must_match_up_to_the_look(looked):
    with pytest.raises(twinrun.InputError, match="did not see the same data"):
        looked("+arm.flags.gap=1", "+arm.flags.other_data=10")


@pytest.mark.parametrize("override", ["steps=9", "record=21"])
def test_a_look_that_cannot_be_taken_is_said_to_be_left_out(looked, override):
    words = ["trainer.name=formula", "cluster.name=desk", "stop_early=true", override]
    (planned,) = planned_launch(words).request.experiment.comparisons
    assert planned.analysis.early_looks == [] and "No early look is taken" in planned.notes[-1]


def test_arms_of_different_lengths_are_refused(looked):
    with pytest.raises(twinrun.InputError, match="the same steps and batch size"):
        looked("+arm.flags.steps=200")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["stop_early=true", "trainer=command", "trainer.command=true {seed}", "steps=60"], "cannot resume"),
        (["stop_early=true", *CONTRAST], "needs both its comparisons at one step"),
        (["stop_early=true", "metric=throughput"], "looks at the training loss"),
        (["-m", "stop_early=true,false"], "holds for a whole launch"),
    ],
)
def test_what_cannot_stop_early_is_refused(launch, overrides, message):
    refused = launch(*overrides, "dry_run=true")
    assert (refused.status, refused.out.exists()) == (2, False)
    assert message in refused.stderr
