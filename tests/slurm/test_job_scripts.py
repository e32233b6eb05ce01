"""Job scripts, srun lines, budgets and bad settings. None of this needs a controller, or Megatron."""

import dataclasses
import io
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from rich.console import Console

from twinrun.configs.compose import compose
from twinrun.errors import InputError
from twinrun.formats import store
from twinrun.launch.plan.planner import plan
from twinrun.launch.runs import folders
from twinrun.launch.slurm import endings
from twinrun.launch.slurm.shape import shape_of
from twinrun.launch.slurm.snapshot import JobSnapshot
from twinrun.report.preview import print_dry_run
from twinrun.workflows.experiment import planned_launch

IMAGE = "cluster.container.image=registry.example#team/pytorch:25.06"
ON_GPUS = (
    "arm=gtp8",
    "trainer=megatron",
    "+flags.mock-data=true",
    "world_size=16",
    "cluster.gpus_per_node=8",
)
HOSTILE = 'it\'s "a" $(touch hacked) `touch hacked`; b'


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def planned(*overrides):
    composed = compose(["cluster=slurm", *overrides])
    experiment = plan(composed, [])
    return composed.shared, experiment, experiment.folder(Path(composed.shared.out).resolve())


def dry_run(*overrides):
    cluster = planned_launch(["cluster=slurm", "dry_run=true", *overrides])
    if (shown := cluster.dry_run()).refusal:
        raise InputError(shown.refusal)
    console = Console(file=io.StringIO())
    print_dry_run(console, shown)
    return "\n".join([*cluster.cost(), console.file.getvalue()])


def srun_words(printed, name):
    return shlex.split(printed.partition(f"# {name} (")[2].partition("# Its ranks: ")[2].partition("\n")[0])


def test_a_dry_run_prints_every_script_in_order_and_writes_nothing(tmp_path):
    settings = ("cluster.account=research", "cluster.qos=high", "+cluster.sbatch.exclusive=true")
    printed = dry_run(
        *ON_GPUS, *settings, "cluster.setup=['module load cuda']", "cluster.smoke_steps=5", "replicates=2"
    )

    scripts = printed.split("#!/bin/bash\n")[1:]
    assert [script.partition("--job-name=")[2].partition(".")[0] for script in scripts] == [
        *[
            "tp1-preflight",
            "gtp8-preflight",
            "tp1-init",
            "tp1-check",
            "gtp8-check",
            "tp1-smoke",
            "gtp8-smoke",
        ],
        *["tp1-0", "gtp8-0", "tp1-1", "gtp8-1", "analysis"],
    ]
    shared = {"#SBATCH --account=research", "#SBATCH --qos=high", "#SBATCH --requeue", "module load cuda"}
    for_runs = {
        "#SBATCH --nodes=2",
        "#SBATCH --ntasks-per-node=8",
        "#SBATCH --gpus-per-node=8",
        "#SBATCH --exclusive",
    }
    assert shared | for_runs <= set(scripts[-2].splitlines())
    assert (shared | for_runs) & set(scripts[-1].splitlines()) == shared
    assert {"#SBATCH --nodes=1", "#SBATCH --ntasks=1", "#SBATCH --time=30"} < set(scripts[0].splitlines())
    assert "--exit-interval 5 " in shlex.join(srun_words(printed, "gtp8-smoke"))
    assert list(tmp_path.iterdir()) == []


def test_the_container_line_on_gpus_needs_no_twinrun_in_the_image(tmp_path, tmp_path_factory):
    data = tmp_path_factory.mktemp("data")
    for suffix in ("bin", "idx"):
        (data / f"books.{suffix}").touch()
    settings = (IMAGE, "cluster.container.mounts=['/scratch:/scratch:ro']", "cluster.cpus_per_task=12")
    arm = (*ON_GPUS[:2], *ON_GPUS[3:], f"+flags.data-path={data}/books", "+arm.env.NCCL_ALGO=Ring")
    words = srun_words(dry_run(*arm, *settings, "+cluster.srun.mpi=pmix"), "gtp8-0")

    run = planned(*arm, *settings)[1].comparisons[0].candidate[0]
    snapshot = JobSnapshot.planned(tmp_path / "outputs/snapshots", [run])
    code, script = snapshot.relocated(run).code.path, f"{snapshot.folder}/script-{run.script.digest}"
    mounts = sorted(f"{folder}:{folder}" for folder in (data, tmp_path))
    harness = f"{snapshot.twinrun}/twinrun/harness"
    shell = words.index("/bin/sh")
    assert words[:shell] == [
        *[
            "srun",
            "--nodes=2",
            "--ntasks=16",
            "--ntasks-per-node=8",
            "--gpus-per-node=8",
            "--cpus-per-task=12",
        ],
        *["--distribution=block", "--kill-on-bad-exit=1", "--export=ALL"],
        "--container-image=registry.example#team/pytorch:25.06",
        f"--container-mounts={mounts[0]},{mounts[1]},/scratch:/scratch:ro",
        *[f"--container-workdir={tmp_path}", "--mpi=pmix"],
    ]
    assert words[shell + 4 : shell + 8] == [
        *[
            f"{harness}/record:{harness}/witness:{code}:{script}",
            "NCCL_ALGO=Ring",
            "PYTHONSAFEPATH=1",
        ],
        f"TWINRUN_NOTES={tmp_path}/outputs/runs/{run.id}/.notes-001-",
    ]
    port = words.index("MASTER_PORT=PORT")
    assert words[port - 1 : port + 4] == [
        *["MASTER_ADDR=FIRST_NODE", "MASTER_PORT=PORT"],
        *["python", "-u", f"{script}/pretrain_gpt.py"],
    ]
    assert words[words.index("--exit-duration-in-mins") + 1] == "230"


def test_an_arms_environment_wins_over_the_images_and_stays_text(tmp_path):
    (tmp_path / "python").write_text(
        f"#!{sys.executable}\nimport json, os\nprint(json.dumps(dict(os.environ)))"
    )
    (tmp_path / "python").chmod(0o755)
    overrides = (f"+arm.env.NCCL_ALGO={json.dumps(HOSTILE)}", "+arm.env.PYTHONPATH=/arms/own")
    printed = dry_run(*ON_GPUS, IMAGE, f"cluster.container.python={tmp_path}/python", *overrides)
    # What pyxis hands a task.
    image = {
        "NCCL_ALGO": "Tree",
        "PYTHONPATH": "/image",
        "RANK": "0",
        "SLURM_PROCID": "11",
        "SLURM_LOCALID": "3",
        "SLURM_NODEID": "1",
    }

    def seen_by(name):
        words = srun_words(printed, name)
        task = words[words.index("/bin/sh") :]
        return json.loads(subprocess.run(task, env=image, capture_output=True, timeout=60, check=True).stdout)

    baseline, candidate = seen_by("tp1-0"), seen_by("gtp8-0")
    assert (baseline["NCCL_ALGO"], candidate["NCCL_ALGO"]) == ("Tree", HOSTILE)
    assert [env["PYTHONPATH"].split(":")[4:] for env in (baseline, candidate)] == [["/image"], ["/arms/own"]]
    assert (candidate["RANK"], candidate["LOCAL_RANK"], candidate["WORLD_SIZE"]) == ("11", "3", "16")
    assert [candidate[name] for name in ("GROUP_RANK", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE")] == [
        "1",
        "8",
        "2",
    ]
    assert not (tmp_path / "hacked").exists()


def test_the_image_is_part_of_a_runs_id_and_no_other_cluster_setting_is(tmp_path):
    def run_id(*overrides):
        return planned(*overrides)[1].runs()[0].id

    local = plan(compose([]), []).runs()[0].id
    assert (
        run_id(
            "cluster.partition=a", "cluster.gpus_per_node=4", "budget.gpu_hours=9", "cluster.smoke_steps=2"
        )
        == local
    )
    file = tmp_path / "my image.sqsh"
    file.write_text("one")
    one = run_id(f"cluster.container.image={file}")
    file.write_text("two")
    assert len({local, run_id(IMAGE), one, run_id(f"cluster.container.image={file}")}) == 4


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["ranks=real", "arm=gtp8"], ("cpu", 1, 8, 0)),
        (["ranks=real", "arm=gtp8", "cluster.nodes=2"], ("cpu", 2, 4, 0)),
        (["ranks=real", "arm=gtp8", "cluster.gpus_per_node=3"], ("cuda", 4, 2, 2)),
        (["ranks=real", "arm=gtp8", "cluster.gpus_per_node=4", "device=cpu"], ("cpu", 2, 4, 4)),
        (["ranks=real", "arm=gtp64", "device=cuda"], ("cuda", 8, 8, 8)),
        (["ranks=emulated", "arm=gtp64"], ("cpu", 1, 1, 0)),
    ],
)
def test_the_device_and_the_nodes_follow_the_gpus_asked_for(overrides, expected):
    config, experiment, _ = planned(*overrides)
    run = experiment.runs()[1]
    assert (run.device, *dataclasses.astuple(shape_of(run, config.cluster))[:3]) == expected


def test_the_estimate_goes_by_the_best_step_time_there_is():
    # Six runs of 100 steps on 16 GPUs.
    assert "Estimate: 384 GPU-hours, going by one full time limit a run." in dry_run(*ON_GPUS)
    guessed = (*ON_GPUS, "budget.step_seconds=9", "max_replicates=4")
    assert "Estimate: 24 GPU-hours (up to 32 with added runs), going by budget.step_seconds." in dry_run(
        *guessed
    )

    _, experiment, folder = planned(*guessed)
    for run in experiment.runs()[:2]:
        folders.create(run, stored := folder.run(run.id), {}, "")
        with stored.recorder(stored.begin_attempt()) as record:
            for step, seconds in enumerate([500, 18, 18], 1):
                record({"step": step, "loss": 1, "step_seconds": seconds})
        stored.update(state="finished")
    assert "Estimate: 32 GPU-hours (up to 48 with added runs), going by the arms' own" in dry_run(*guessed)


def test_early_looks_lower_the_estimate_and_the_budget_must_still_cover_the_end():
    early = (*ON_GPUS, "budget.step_seconds=9", "stop_early=true")
    shown = dry_run(*early)
    assert "Estimate: 24 GPU-hours" in shown and "stops the runs, 2.4 GPU-hours." in shown
    with pytest.raises(InputError, match="would take 24,"):
        dry_run(*early, "budget.gpu_hours=23.9")


def test_a_plan_is_refused_over_its_budget_and_not_at_it():
    dry_run(*ON_GPUS, "budget.step_seconds=9", "budget.gpu_hours=24", "budget.max_nodes=2")
    with pytest.raises(InputError, match=r"budget\.gpu_hours is 23\.9, .* would take 24,"):
        dry_run(*ON_GPUS, "budget.step_seconds=9", "budget.gpu_hours=23.9")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([*ON_GPUS, "budget.max_nodes=1"], "needs 2 nodes"),
        ([*ON_GPUS, "cluster.nodes=1"], "cannot share evenly"),
        ([*ON_GPUS, "+cluster.sbatch.gres=gpu:4"], "needs 8 GPUs a node"),
        (["+flags.non-persistent-global-ckpt-dir=/mine"], "in its own folder"),
        (["+flags.save-retain-interval=100"], "in its own folder"),
        (["cluster.stall_minutes=0"], "above 0"),
        (["cluster.nodes=2"], "one process for all its emulated ranks"),
        (["ranks=real", "device=cuda", "cluster.gpus_per_node=0"], "needs cluster.gpus_per_node"),
        (["cluster=local", "cluster.partition=batch"], "Add cluster=slurm"),
        (["cluster=local", "budget.gpu_hours=5"], "Add cluster=slurm"),
        (["cluster.time_minutes=0"], "must be 1 or more"),
        (["budget.gpu_hours=nan"], "must be 0 or more"),
        (["cluster.time_minutes=5", "cluster.save_minutes=5"], "less than"),
        (["+cluster.sbatch.time=10"], "Use cluster.time_minutes"),
        (["+cluster.srun.container-image=other"], "Use cluster.container"),
        (["+cluster.sbatch.N=2"], "long flags"),
        (["cluster.partition='a\ntouch hacked'"], "line break"),
        (["cluster.setup=['export HF_TOKEN=abcdef']"], "holds a secret"),
        (["+cluster.sbatch.export='ALL,WANDB_API_KEY=abcdef'"], "holds a secret"),
        (["cluster.container.mounts=['/a:/a']"], "need cluster.container.image"),
        (["cluster.container.image=/no/such.sqsh"], "not a file"),
        ([IMAGE, "out=/a,b"], "pyxis cannot mount"),
        ([IMAGE, "out=/a $(b)"], "pyxis cannot mount"),
        (["out=100%j"], "cannot hold %"),
    ],
)
def test_bad_settings_get_one_error(overrides, message):
    with pytest.raises(InputError, match=message) as raised:
        dry_run(*overrides)
    assert "abcdef" not in str(raised.value)


def test_a_setup_line_may_read_a_secret_from_elsewhere():
    assert "$(cat ~/.token)" in dry_run("cluster.setup=['export HF_TOKEN=$(cat ~/.token)']")


def test_without_sbatch_nothing_runs_locally(launch, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    launched = launch("cluster=slurm")
    assert launched.status == 2
    assert "There is no `sbatch` on the PATH" in launched.stderr
    assert not launched.out.exists()


def test_a_snapshot_holds_a_scripts_siblings_and_refuses_code_that_changed(tmp_path):
    checkout = tmp_path / "checkout"
    files = {
        "pretrain_gpt.py": "import builders",
        "builders.py": "",
        "megatron/core/a.py": "",
        "megatron/training/b.py": "",
    }
    for name, text in {**files, "unrelated.bin": ""}.items():
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (checkout / name).write_text(text)
    run = planned(*ON_GPUS, f"code.path={checkout}")[1].runs()[0]
    snapshot = JobSnapshot.planned(tmp_path / "snapshots")
    snapshot.take([run])

    copy = snapshot.relocated(run)
    assert copy.id == run.id
    assert sorted(file.name for file in Path(copy.script.path).parent.iterdir()) == [
        "builders.py",
        "pretrain_gpt.py",
    ]
    assert [folder.name for folder in Path(copy.code.path).iterdir()] == ["megatron"]
    assert (snapshot.twinrun / "twinrun/formats/store.py").read_text() == Path(store.__file__).read_text()

    shutil.rmtree(copy.code.path)
    (checkout / "megatron/core/a.py").write_text("edited = True")
    with pytest.raises(InputError, match="changed during the launch"):
        snapshot.take([run])
    assert not Path(copy.code.path).exists()


@pytest.mark.parametrize(
    ("log", "is_infrastructure_failure"),
    [
        ("srun: error: n2: task 1: Killed\nsrun: error: n1: task 0: Exited with exit code 1", True),
        ("srun: error: n1: task 0: Exited with exit code 2\nsrun: error: n2: task 1: Killed", False),
        ("DistNetworkError: timed out\nsrun: error: n1: tasks 0-7: Exited with exit code 1", True),
        ("srun: error: Node failure on n2", True),
        ("srun: unrecognized option '--container-image=a'", False),
    ],
)
def test_only_ranks_that_were_killed_or_cut_off_deserve_another_start(
    tmp_path, log, is_infrastructure_failure
):
    (tmp_path / "log").write_text(log)
    assert endings.is_infrastructure_failure(tmp_path / "log", 1) == is_infrastructure_failure


@pytest.mark.parametrize(
    ("sbatch_option", "asked"),
    [
        ("gres=gpu:h100:8", ["--gres=gpu:h100:8"]),
        ("gpus_per_node=h100:8", ["--gpus-per-node=h100:8"]),
        ("gpus-per-node=false", []),
        ("gres=scratch:1", ["--gpus-per-node=8", "--gres=scratch:1"]),
    ],
)
def test_a_request_for_gpus_of_the_users_own_replaces_ours(sbatch_option, asked):
    printed = dry_run(*ON_GPUS, f"+cluster.sbatch.{sbatch_option}")
    script = printed.split("#!/bin/bash\n")[1]
    assert [
        line[8:] for line in script.splitlines() if line.startswith(("#SBATCH --gpus", "#SBATCH --gres"))
    ] == asked
    assert ("--gpus-per-node=8" in srun_words(printed, "gtp8-0")) == ("scratch" in sbatch_option)


def test_all_that_the_flags_name_is_mounted(tmp_path_factory):
    cache, corpus, lists = (tmp_path_factory.mktemp(name) for name in ("cache", "corpus", "lists"))
    (corpus / "books.idx").touch()
    (lists / "blend.json").write_text(json.dumps({"train": f"1 {corpus}/books", "valid": None}))
    flags = f"+flags.data-cache-path={cache}/new", f"+flags.per-split-data-args-path={lists}/blend.json"
    words = srun_words(dry_run(*ON_GPUS[:2], *ON_GPUS[3:], IMAGE, *flags), "gtp8-0")
    (mounts,) = (word.partition("=")[2].split(",") for word in words if "--container-mounts" in word)
    assert {f"{path}:{path}" for path in (cache / "new", corpus, lists)} < set(mounts)


@pytest.mark.parametrize(("name", "connections"), [("tp1-0", "1"), ("gtp8-0", "8")])
def test_only_fsdp_gets_more_than_one_connection(name, connections):
    words = srun_words(dry_run(*ON_GPUS, "+arm.flags.use-megatron-fsdp=true"), name)
    task = [*words[words.index("/bin/sh") :][:5], "printenv", "CUDA_DEVICE_MAX_CONNECTIONS"]
    assert subprocess.check_output(task, env={}, text=True, timeout=60).strip() == connections


def test_a_variable_that_an_arm_unsets_is_neither_inherited_nor_given_a_default():
    printed = dry_run(*ON_GPUS, "+arm.env.CUDA_DEVICE_MAX_CONNECTIONS=null", "+arm.env.NCCL_ALGO=null")

    def seen_by(name):
        words = srun_words(printed, name)
        task = [*words[words.index("/bin/sh") : words.index(sys.executable)], "printenv"]
        return set(subprocess.check_output(task, env={"NCCL_ALGO": "Tree"}, text=True, timeout=60).split())

    assert {"NCCL_ALGO=Tree", "CUDA_DEVICE_MAX_CONNECTIONS=1"} < seen_by("tp1-0")
    assert not any(variable.startswith(("NCCL", "CUDA")) for variable in seen_by("gtp8-0"))


def test_only_a_check_job_saves_in_the_foreground():
    printed = dry_run(*ON_GPUS, "+flags.async-save=true")
    names = ("tp1-init", "gtp8-check", "gtp8-0")
    assert ["--async-save" in srun_words(printed, name) for name in names] == [True, False, True]
