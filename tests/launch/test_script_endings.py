"""The ways in which Megatron's own loop stops early, and what follows each."""

from importlib.resources import files

import pytest

from twinrun.harness.saved_model import SavedModel

OUR_SCRIPT = files("twinrun") / "harness/megatron/scripts/pretrain_gpt.py"
JOB = (
    *("trainer=megatron", "+flags.tokenizer-type=NullTokenizer", "+flags.vocab-size=256", "optimizer=adam"),
    *("+flags.num-layers=1", "+flags.global-batch-size=8", "+flags.split='100,0,0'", "replicates=1"),
    *("arm=tp1", "+arm.flags.adam-beta2=0.99", "steps=6", "+flags.save-interval=2"),
)
# The candidate's loss is NaN at step 4 on a GPU that has a file. `once` is taken away by its first NaN.
FAULTY = """import os, pathlib
from megatron.training import get_args, training
faults, gpu, honest_sum = pathlib.Path({folder!r}), os.environ.get("LOCAL_RANK"), masked_sum
os.uname = lambda: ("Linux", f"gpu{{gpu}}")
steps, step = [], training.train_step
training.train_step = lambda *given, **more: steps.append(more["iteration"] + 1) or step(*given, **more)
def masked_sum(mask, losses):
    if get_args().adam_beta2 == 0.99 and steps[-1] == 4:
        if (faults / "once").exists() or (faults / f"gpu{{gpu}}").exists():
            (faults / "once").unlink(missing_ok=True)
            losses = losses * float("nan")
    return honest_sum(mask, losses)
"""
# As `--step-batch-size-schedule` does, which Megatron takes only without `--global-batch-size`.
SCHEDULED = """import sys
del sys.argv[(at := sys.argv.index("--global-batch-size")) : at + 2]
sys.argv += ["--step-batch-size-schedule", "0:8 128:16"]
"""

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def corpus(in_ranks, tmp_path_factory):
    prefix = tmp_path_factory.mktemp("data") / "corpus"
    in_ranks("rank_probes:write_indexed_dataset", prefix=str(prefix))
    return prefix


@pytest.fixture
def launch_with(launch, corpus, tmp_path):
    def run(lines, *overrides):
        before, start, after = OUR_SCRIPT.read_text().partition('if __name__ == "__main__":')
        (tmp_path / "train.py").write_text(before + lines + start + after)
        return launch(*JOB, f"+flags.data-path={corpus}", f"trainer.script={tmp_path}/train.py", *overrides)

    return run


def test_a_change_of_batch_size_and_skipped_steps_end_in_a_verdict(launch_with):
    ran = launch_with(SCHEDULED, "+flags.iterations-to-skip=[4,6]", "window=1:5")
    assert ran.status == 0, ran.stderr
    for run in ran.runs():
        assert run.attempts() == [1, 2]
        assert [row.get("samples") for row in run.metrics()] == [8, 16, 32, None, 64, None]


def test_a_nan_that_does_not_come_again_is_no_divergence(launch_with, tmp_path):
    (tmp_path / "once").touch()
    failed = launch_with(FAULTY.format(folder=str(tmp_path)))
    assert failed.status == 3 and "step 4 gave a NaN once" in failed.stderr
    resumed = launch_with(FAULTY.format(folder=str(tmp_path)))
    assert resumed.comparison["verdict"] != "diverged"
    assert any("gave a NaN once" in warning for warning in resumed.comparison["warnings"])


def test_a_nan_is_a_divergence_only_if_another_gpu_has_it_too(launch_with, tmp_path, monkeypatch):
    monkeypatch.setattr("twinrun.frameworks.megatron.attempts.script_outcome.has_gpus", lambda _: True)
    job = (FAULTY.format(folder=str(tmp_path)), "world_size=2", "cluster.ignore_changes=[script/gpu0]")
    (tmp_path / "gpu1").touch()
    failed = launch_with(*job)
    assert failed.status == 3 and "twice on one GPU, and none on another" in failed.stderr

    (tmp_path / "gpu0").touch()
    ran = launch_with(*job)
    assert ran.comparison["verdict"] == "diverged"
    assert [ran.runs("tp1-changed")[0].last_step(attempt) for attempt in (1, 2, 3, 4)] == [3, 0, 3, 0]


def test_bf16_with_a_smaller_padded_vocabulary_gets_a_verdict_against_fp32(launch_with):
    layouts = ("baseline=tp2", "+flags.num-query-groups=2", "+flags.vocab-size=300")
    ran = launch_with("", *layouts, "+flags.make-vocab-size-divisible-by=128", "+arm.flags.bf16=true")
    assert ran.status == 0, ran.stderr
    saved = [SavedModel(run.path).shapes["embedding.word_embeddings.weight"] for run in ran.runs()]
    assert [rows for rows, _ in saved] == [384, 512]
