"""Results and experiment folders made from arrays, for the tests of the reports and of W&B."""

import dataclasses

import numpy as np
from synthetic_runs import STEPS, arm, edited, pct

from twinrun import compare
from twinrun.analysis.comparing.result import result_of, with_command
from twinrun.formats.spec import RunSpec, Source
from twinrun.launch.plan.experiment import Analysis, Experiment, PlannedComparison, WandbProject
from twinrun.launch.runs import folders
from twinrun.workflows.verdict import judge

TOKENS_A_STEP = 16.8e6
VERDICTS = ("worse", "equivalent", "inconclusive", "diverged")


def noisy_arm(prefix, offset=0.0, sd=2e-4, settings=None):
    """Runs that share their batches' noise, as on one data order, and wander a little on their own."""
    batches = np.random.default_rng(0).normal(0, 0.01, STEPS.size)
    random = np.random.default_rng(list(prefix.encode()))
    return [
        dataclasses.replace(
            run,
            values=run.values * np.exp(batches + random.normal(0, 4e-4, STEPS.size)),
            guards={"grad_norm": random.uniform(0.9, 1.1, STEPS.size)},
            step_seconds=random.uniform(2.5, 2.55, STEPS.size),
            settings=settings or {},
        )
        for run in arm(prefix, offset, sd=sd, tokens=STEPS * TOKENS_A_STEP)
    ]


def comparison(verdict, **options):
    sd = 2e-3 if verdict == "inconclusive" else 2e-4
    baseline = noisy_arm("old", sd=sd, settings={"tensor_parallel_size": "1"})
    offset = pct(0.1731 if verdict == "worse" else -0.02)
    candidate = noisy_arm("new", offset, sd, settings={"tensor_parallel_size": "64"})
    if verdict == "diverged":
        candidate[1] = edited(candidate[1], slice(700, None), np.nan)
    made = compare(baseline, candidate, varied="rounding", interleaved=True, **options)
    assert made.verdict == verdict
    return made


def stored(comparisons, contrasts=()):
    return with_command(result_of(comparisons, contrasts, curves=True), ["compare", "-a", "old", "-b", "new"])


def declare_experiment(out, *, mode="off", replicates=2, steps=20):
    """A planned comparison of two arms, with no run started."""
    analysis = Analysis(
        window=None, margin_pct=0.1, floor=None, replicates=replicates, max_replicates=replicates
    )

    def specs(name, release):
        return [
            RunSpec(
                arm=name,
                replicate=replicate,
                flags={"seed": 1, "lr": 0.01},
                env={},
                trainer="builtin",
                ranks="real",
                device="cpu",
                world_size=1,
                varied="rounding",
                code=Source(name=f"megatron-{release}", path="megatron", digest=release),
                pad_for_alignment=None,
                versions={"torch": "2.14.1"},
                last_step=steps,
            )
            for replicate in range(replicates)
        ]

    planned = PlannedComparison(
        name="before",
        baseline=specs("tp1", "0.19.2"),
        candidate=specs("gtp64", "0.21.0"),
        analysis=analysis,
        first_declared=analysis,
        notes=[],
    )
    experiment = Experiment(
        name="study",
        command=["arm=gtp64"],
        launched_at="2026-01-01T00:00:00+00:00",
        comparisons=[planned],
        contrasts={},
        mirror=WandbProject(mode=mode, project="pretraining", entity=None),
    )
    folder = experiment.folder(out)
    return experiment.declare(folder, anew=False), folder


def loss_of(run, step, attempt=1):
    """Each attempt rounds a little differently, as on a GPU."""
    return (2 + 8 / step) * (1.01 if run.arm == "gtp64" else 1) * (1 + 1e-4 * run.replicate + 1e-7 * attempt)


def record_attempt(experiment, folder, run, first=1, last=None):
    """Write what one attempt at the run would. It finishes if it reaches the last step."""
    last, run_folder = last or run.last_step, folder.run(run.id)
    folders.create(run, run_folder, {}, experiment.launched_at)
    run_folder.update(fingerprints={"init": "same", "data": "same"})
    attempt = run_folder.begin_attempt()
    with run_folder.recorder(attempt) as record:
        for step in range(first, last + 1):
            record(
                {"step": step, "tokens": 1024 * step, "loss": loss_of(run, step, attempt), "batch_hash": 7}
            )
    if last == run.last_step:
        run_folder.update(state="finished")


def finished_experiment(out, **options):
    experiment, folder = declare_experiment(out, **options)
    for run in experiment.runs():
        record_attempt(experiment, folder, run)
    return experiment, folder


def judged(experiment, folder):
    """The experiment's result, stored as a launch would store it."""
    result = judge(experiment, folder).result
    result.save(folder.result)
    return result
