"""The very command, environment and mounts that `device=cuda cluster=slurm` gives a rank, in every stage.

The machine is supplied from outside twinrun: tests/pretend_gpu is the GPU, and two scripts here are pyxis
and the image. In the image, nothing under the test's folder can be seen unless it is mounted.
"""

import os
import shlex
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest
from private_slurm import ON_SLURM, curves, until

from twinrun.frameworks.megatron.arms import sources
from twinrun.launch.slurm.records import Usage

pytestmark = pytest.mark.slurm

PRETEND_GPU = Path(__file__).parents[1] / "pretend_gpu"
NVRX = "0.7.1"

PYXIS = """#!/bin/bash
for word; do
    case $word in
    --container-mounts=*) export MOUNTS=${word#*=} ;;
    --container-*) ;;
    *) kept+=("$word") ;;
    esac
done
exec /usr/bin/srun "${kept[@]}"
"""
IMAGE = """#!/bin/bash -e
[[ $IN_IMAGE ]] || IN_IMAGE=1 exec unshare --mount "$0" "$@"
mount --rbind {root} {outside} && mount -t tmpfs tmpfs {root}
for each in ${{MOUNTS//,/ }}; do
    source={outside}/$(realpath -m --relative-to {root} "${{each%:*}}")
    mkdir -p "${{each#*:}}" && mount --bind "$source" "${{each#*:}}"
done
cd "$PWD" && PYTHONPATH=$PYTHONPATH:{packages} exec {python} "$@"
"""
RECIPE = (
    *("trainer=megatron", "optimizer=muon", "device=cuda", "arm=tp1", "replicates=1", "steps=6"),
    *("+flags.num-layers=1", "+flags.tokenizer-type=NullTokenizer", "+flags.vocab-size=256"),
    *("+flags.bf16=true", "+flags.use-distributed-optimizer=true", "+flags.exit-signal-handler=true"),
    *("+flags.async-save=true", "+flags.use-persistent-ckpt-worker=true", "+flags.num-workers=0"),
    *("+flags.global-batch-size=null", "+flags.step-batch-size-schedule='0:4 128:8'"),
    # The stand-ins have none of these kernels.
    *("+flags.no-rope-fusion=true", "+flags.no-masked-softmax-fusion=true", "+flags.split='100,0,0'"),
)


@pytest.fixture(scope="session")
def background_saver():
    """What `--async-save` needs. Only its profiler needs the newer glibc that its wheel asks for."""
    folder = sources.cache() / f"nvidia-resiliency-ext-{NVRX}"
    if not folder.is_dir():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
        platform = f"--platform=manylinux_2_39_{os.uname().machine}"
        subprocess.run([*pip, platform, f"nvidia-resiliency-ext=={NVRX}"], timeout=300, check=True)
    return folder


@pytest.fixture
def in_an_image(slurm, launch, in_ranks, background_saver, tmp_path, tmp_path_factory, monkeypatch):
    for folder in ("bin", "data", "scripts", "work"):
        (tmp_path / folder).mkdir()
    places = {"root": tmp_path, "packages": f"{PRETEND_GPU}:{background_saver}", "python": sys.executable}
    places["outside"] = tmp_path_factory.mktemp("outside")
    image = IMAGE.format(**{name: shlex.quote(str(place)) for name, place in places.items()})
    for name, text in {"srun": PYXIS, "python": image}.items():
        (tmp_path / "bin" / name).write_text(text)
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path / "work")
    in_ranks("rank_probes:write_indexed_dataset", prefix=str(tmp_path / "data/text"))
    # A user's script leaves it to Megatron to run `make`.
    ours = (files("twinrun") / "harness/megatron/scripts/pretrain_gpt.py").read_text()
    theirs = ours.replace("dataset_utils.compile_helpers = lambda: None", "")
    assert theirs != ours
    (tmp_path / "scripts/train.py").write_text(theirs)
    return lambda *overrides: launch(
        *RECIPE,
        *ON_SLURM,
        *("cluster.container.image=pretend", f"cluster.container.python={tmp_path}/bin/python"),
        *(f"trainer.script={tmp_path}/scripts/train.py", f"+flags.data-path={tmp_path}/data/text"),
        *overrides,
    )


def test_a_real_recipe_reaches_its_verdict_through_a_preemption_with_a_grace_time(
    slurm, in_an_image, tmp_path
):
    gate = tmp_path / "work/gate"
    gate.touch()
    ran = in_an_image("cluster.partition=graceful", f"+arm.env.GATE={gate}")
    assert ran.status == 0, ran.stderr
    (experiment,) = ran.out.glob("experiments/*")

    def states():
        assert not (stop := experiment / "slurm/stop.json").exists(), stop.read_text()
        return [run.manifest().state for run in ran.runs()]

    until(lambda: states() == ["finished", "running"] and gate.with_suffix(".reached").exists(), "the gate")
    slurm("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
    until(lambda: "running" not in states(), "the preempted ranks to save")
    gate.unlink()
    slurm.drain()

    assert states() == ["finished", "finished"]
    unbroken, preempted = ran.runs()
    assert [usage.saved_step for usage in Usage.of(unbroken)] == [4, 6]
    assert [usage.saved_step for usage in Usage.of(preempted)] == [2, 4, 6]
    assert slurm.job(Usage.of(preempted)[-1].job_id)["Restarts"] == "1"
    assert [row["samples"] for row in preempted.metrics()] == [4, 8, 12, 16, 24, 32]
    assert "scheduled an async checkpoint save" in preempted.log(1).read_text()
    assert len(set(map(tuple, curves(ran).values()))) == 1
    assert ran.comparison["verdict"] == "identical"


def test_data_that_the_image_cannot_see_stops_the_experiment_before_any_large_job(in_an_image, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "data/text.idx").rename(tmp_path / "elsewhere/text.idx")
    (tmp_path / "data/text.idx").symlink_to(tmp_path / "elsewhere/text.idx")
    ran = in_an_image("wait=true")
    assert ran.status == 2
    assert f"cannot start where it is to train: the ranks cannot see {tmp_path}/data/text.idx" in ran.stderr
    assert [job.name.partition("-")[0] for job in ran.out.glob("preparations/[!.]*")] == ["preflight"]
