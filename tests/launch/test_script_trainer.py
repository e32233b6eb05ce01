"""`trainer=megatron`: a script on `megatron.training.pretrain()`, on real ranks."""

import hashlib
import shlex
import shutil
from importlib.resources import files

import pytest

from twinrun.cli import main
from twinrun.configs.compose import compose
from twinrun.frameworks.megatron.attempts import checkpoints
from twinrun.launch.plan.planner import plan

OUR_SCRIPT = files("twinrun") / "harness/megatron/scripts/pretrain_gpt.py"
SCRIPTED = ("trainer=megatron", "+flags.tokenizer-type=NullTokenizer", "+flags.vocab-size=256")
SMALL = (*SCRIPTED, "+flags.num-layers=1", "+flags.global-batch-size=8")
ONE_RANK = (*SMALL, "arm=tp1", "+arm.flags.adam-beta2=0.99", "replicates=1", "steps=3")

JOB = r"""#!/bin/bash
#SBATCH --nodes=1
export CUDA_DEVICE_MAX_CONNECTIONS=1
torchrun --nproc_per_node=2 "{script}" \
  --num-layers=1 --hidden-size 64 --ffn-hidden-size 128 --num-attention-heads 32 --kv-channels 32 \
  --group-query-attention --num-query-groups 1 --disable-bias-linear \
  --attention-dropout 0 --hidden-dropout 0 \
  --position-embedding-type rope --untie-embeddings-and-output-weights --use-flash-attn \
  --seq-length 32 --max-position-embeddings 32 --micro-batch-size 4 --global-batch-size 8 \
  --train-iters 30 --lr 1e-2 --lr-decay-style linear --lr-warmup-iters 3 \
  --optimizer muon --muon-tp-mode duplicated --muon-num-ns-steps 16 --muon-coefficient-type polar_express \
  --muon-extra-scale-factor 0.2 --mock-data --tokenizer-type NullTokenizer --vocab-size 256 \
  --log-interval 10 --save "/my checkpoints" --load "/my checkpoints"
"""


@pytest.fixture(scope="module")
def corpus(in_ranks, tmp_path_factory):
    """A small indexed dataset. The index of Megatron's mock data takes seconds to build."""
    prefix = tmp_path_factory.mktemp("data") / "my corpus"
    in_ranks("rank_probes:write_indexed_dataset", prefix=str(prefix))
    return f"+flags.data-path={prefix}", "+flags.split='100,0,0'"


@pytest.fixture
def launch_script(launch, corpus):
    return lambda *overrides, **options: launch(*corpus, *overrides, **options)


@pytest.fixture
def script(tmp_path):
    (tmp_path / "my scripts").mkdir()
    return shutil.copy(str(OUR_SCRIPT), tmp_path / "my scripts/train.py")


def losses(run):
    return {row["step"]: row["loss"] for row in run.metrics()}


def digests(folder):
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_init_and_one_launch_find_the_fault(launch, script, tmp_path, capsys):
    """The next test shows that the fixed release trains this layout as it does one rank."""
    (tmp_path / "job.sh").write_text(JOB.format(script=script))
    assert (
        main(["init", "--from-args", str(tmp_path / "job.sh"), "--name", "job", "--out", str(tmp_path)]) == 0
    )
    following = shlex.split(capsys.readouterr().out.partition("Next: ")[2])
    ran = launch(*following[2:], "code=megatron-0.19.2")
    assert ran.status == 0, ran.stderr
    assert (ran.comparison["verdict"], ran.comparison["paired"]) == ("worse", True)
    assert "Left out: --use-flash-attn" in ran.stdout and "transformer-impl" not in ran.stdout
    assert [path.name for path in script.parent.iterdir()] == ["train.py"]


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.19.2", "0.21.0"])
def test_arms_branched_at_step_10_continue_the_unbroken_run(launch_script, tmp_path, release):
    both = (*SMALL, f"code=megatron-{release}", "replicates=1")
    plain = (*both, "arm=tp1", "+arm.flags.adam-beta2=0.99")
    unbroken = losses(launch_script(*plain, "steps=14", out=tmp_path / "unbroken").runs("tp1")[0])
    source = launch_script(*plain, "steps=10", out=tmp_path / "source").runs("tp1")[0].checkpoints
    before = digests(source)

    ran = launch_script(*both, "arm=gtp2", "steps=14", f"branch_from={source}")
    assert ran.status == 0, ran.stderr
    for run in ran.runs("tp1") + ran.runs("gtp2") * (release == "0.21.0"):
        assert losses(run) == pytest.approx({step: unbroken[step] for step in range(11, 15)}, rel=2e-4)
    # The layout with the fault shares the first step, which no update of its own has touched yet.
    assert losses(ran.runs("gtp2")[0])[11] == pytest.approx(unbroken[11], rel=1e-6)
    assert digests(source) == before

    misfit = launch_script(
        *plain, "steps=14", f"branch_from={source}", "+flags.ffn-hidden-size=64", out=tmp_path / "misfit"
    )
    assert (misfit.status, misfit.runs()) == (2, [])
    assert "Arm tp1 could not load the checkpoint" in misfit.stderr and "linear_fc" in misfit.stderr


@pytest.mark.slow
def test_a_script_that_exits_0_early_has_failed_and_then_resumes_to_the_unbroken_curve(
    launch_script, script, tmp_path
):
    # On this release, the second line after each start prints the mean of two steps.
    script.write_text(
        "import os\nfrom megatron.training import training\nstep = training.train_step\n"
        "def stopping(*given, iteration, **more):\n"
        f"    if iteration == 5 and os.path.exists({str(tmp_path / 'stop')!r}):\n        os._exit(0)\n"
        "    return step(*given, iteration=iteration, **more)\n"
        "training.train_step = stopping\n" + script.read_text()
    )
    job = (*ONE_RANK, "steps=8", "+flags.save-interval=3", "code=megatron-0.19.2", f"trainer.script={script}")
    job += (f"cluster.ignore_changes=['{tmp_path / 'stop'}']",)
    (tmp_path / "stop").touch()
    stopped = launch_script(*job)
    assert stopped.status == 3
    assert "stopped at step 5 of 8" in stopped.stderr
    (tmp_path / "stop").unlink()
    resumed, unbroken = launch_script(*job), launch_script(*job, out=tmp_path / "unbroken")
    assert [losses(run) for run in resumed.runs()] == [losses(run) for run in unbroken.runs()]
    assert list(losses(resumed.runs()[0])) == list(range(1, 9))
    assert checkpoints.saved_step(resumed.runs()[0].checkpoints) == 8


@pytest.mark.parametrize("check", ["false", "true"], ids=["checked", "unchecked"])
def test_a_nan_is_diverged_with_or_without_megatrons_own_check(launch_script, check):
    ran = launch_script(
        *ONE_RANK, "steps=6", "+arm.flags.lr=1e30", f"+flags.no-check-for-nan-in-loss-and-grad={check}"
    )
    assert ran.status == 0, ran.stderr
    assert ran.comparison["verdict"] == "diverged"


def test_an_indexed_dataset_has_its_index_built_once(launch_script):
    ran = launch_script(*ONE_RANK, "+flags.logging-level=20")
    assert ran.status == 0, ran.stderr
    builders = [log for log in ran.out.rglob("attempt-*.log") if "Build and save the" in log.read_text()]
    assert [log.parent.name.partition("-")[0] for log in builders] == ["init"]
    assert len(list((ran.out / "data-cache").glob("*sample_index.npy"))) == 1


def test_a_layout_that_loads_other_weights_is_refused_before_any_run(launch_script, script):
    script.write_text(
        "from megatron.training import training\nload = training.load_checkpoint\n"
        "def faulty(model, *given, **more):\n    loaded = load(model, *given, **more)\n"
        "    next(model[0].parameters()).data[0, 0] += 1e-3 * (training.get_args().adam_beta2 == 0.99)\n"
        "    return loaded\n"
        "training.load_checkpoint = faulty\n" + script.read_text()
    )
    ran = launch_script(*ONE_RANK, f"trainer.script={script}")
    assert (ran.status, ran.runs()) == (2, [])
    assert "did not start from the same weights" in ran.stderr


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("+arm.flags.no-such-flag=1", "Arm tp1-changed: Megatron: unrecognized arguments: --no-such-flag"),
        ("+flags.global-batch-size=null", "Arm tp1: global-batch-size is not set"),
        ("+arm.flags.init-method-std=0.1", "would not start from the same weights"),
        ("+arm.flags.use-flash-attn=true", "That change cannot be tested here"),
        ("+flags.data-path=/no/such/corpus", "/no/such/corpus.idx"),
        ("trainer.script=/no/such.py", "no training script"),
        ("branch_from=/tmp", "no Megatron checkpoint"),
    ],
)
def test_bad_input_is_refused_before_any_job(launch_script, overrides, message):
    ran = launch_script(*ONE_RANK[:-1], "+flags.train-iters=3", *overrides.split(" "))
    assert (ran.status, ran.out.exists()) == (2, False)
    assert message in ran.stderr


def test_a_scripts_own_flags_are_accepted(launch_script, script):
    adding = "parse_and_validate_args(lambda parser: parser.add_argument('--mine') and parser)"
    script.write_text(script.read_text().replace("parse_and_validate_args()", adding))
    job = (*ONE_RANK, f"trainer.script={script}", "+arm.flags.mine=7", "dry_run=true")
    assert launch_script(*job).status == 0
    assert launch_script(*job, "trainer.check_script=false").status == 2


def test_what_a_script_imports_beside_it_is_part_of_the_id(script):
    def run_id():
        return plan(compose([*ONE_RANK, f"trainer.script={script}"]), []).runs()[0].id

    script.write_text("import builders\n" + script.read_text())
    (script.parent / "builders.py").write_text("size = 1")
    first = run_id()
    (script.parent / "notes.py").write_text("unrelated = True")
    assert run_id() == first
    (script.parent / "builders.py").write_text("size = 2")
    assert run_id() != first


@pytest.mark.parametrize(
    ("overrides", "varied", "note"),
    [
        ("device=cuda", "rounding", None),
        ("device=cuda +flags.deterministic-mode=true", "seed", "its own seed"),
        ("device=cuda +flags.deterministic-mode=true vary=rounding", "rounding", "nudged as rounding would"),
        ("device=cpu", "seed", "its own seed"),
    ],
)
def test_deterministic_settings_are_announced_and_get_paired_seeds(overrides, varied, note):
    comparison = plan(compose([*ONE_RANK, *overrides.split()]), []).comparisons[0]
    said = [text for text in comparison.notes if "bitwise equal" in text]
    assert comparison.baseline[0].varied == varied
    assert note in said[0] if note else not said


@pytest.mark.slow
def test_the_study_at_256_gpus_passes_megatrons_checks_and_is_a_plain_command(launch):
    ran = launch("experiment=muon_qkv_256gpu", "dry_run=true")
    assert (ran.status, ran.out.exists()) == (0, False), ran.stderr
    assert "27 runs, 256 GPUs a run" in ran.stdout
    assert ran.stdout.count("--pretrained-checkpoint") >= 27
    assert f"-u {OUR_SCRIPT} " in ran.stdout and "--transformer-impl" not in ran.stdout
