"""A run is reused only while all that went into it is unchanged."""

import dataclasses
import json
import os
import shutil
from pathlib import Path

import pytest
from plain_command import ALL_STEPS, Bench
from synthetic_runs import arm

import twinrun
from twinrun.configs.compose import compose
from twinrun.errors import InputError
from twinrun.formats.store import RunFolder
from twinrun.launch.plan.planner import plan
from twinrun.launch.runs import folders, reuse
from twinrun.launch.runs.ingredients import Ingredients
from twinrun.launch.slurm.snapshot import JobSnapshot

SHORT = ("steps=4", "+flags.num-layers=1")
READS_MUCH = """import importlib, pathlib, sys
here = pathlib.Path(__file__).parents[1]
sys.path.append(str(here / "elsewhere"))
import mine, outside
importlib.import_module("kernels")
try:
    import not_yet_installed
except ImportError:
    pass
(here / "code/megatron/core/table.json").read_text()
(here / "settings.yaml").read_text()
(here / "own.log").write_text("x")
(here / "own.log").read_text()
"""


@pytest.fixture
def bench(tmp_path, monkeypatch):
    made = Bench(tmp_path)
    for name in ("mine/__init__.py", "unused.py", "site-packages/kernels/__init__.py"):
        made.write(name if "site" in name else f"path/{name}", "")
    for name in ("elsewhere/outside.py", "code/megatron/core/table.json", "settings.yaml", "precision.yaml"):
        made.write(name, "")
    made.write("site-packages/kernels-1.0.dist-info/RECORD", "kernels/__init__.py,sha256=a,0\n")
    for name in ("corpus.idx", "corpus.bin"):
        made.write(name, "tokens")
    made.write("blend.txt", f"1.0 {tmp_path}/corpus")
    made.write("scripts/train.py", READS_MUCH + ALL_STEPS)
    made.overrides += [
        f"+arm.env.PYTHONPATH={tmp_path}/path:{tmp_path}/site-packages",
        f"+flags.data-args-path={tmp_path}/blend.txt",
        f"+flags.te-precision-config-file={tmp_path}/precision.yaml",
    ]
    monkeypatch.setenv("NVTE_FLASH_ATTN", "1")
    return made


def reasons(bench):
    return [stale.why for stale in reuse.stale_runs(*bench.plan())]


def test_each_change_to_what_a_plain_command_took_in_makes_it_stale_and_no_other(bench, monkeypatch):
    assert bench.attempt().stored.manifest().state == "finished"
    for name in ("path/unused.py", "own.log", "code/megatron/core/README.md"):
        bench.write(name, "changed = True")
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    assert reasons(bench) == []

    for name, said in {
        "path/mine/__init__.py": "mine/__init__.py has changed",
        "elsewhere/outside.py": "outside.py has changed",
        "code/megatron/core/table.json": "megatron/core/table.json has changed",
        "settings.yaml": "settings.yaml has changed",
        "precision.yaml": "what --te-precision-config-file names has changed",
        "corpus.bin": "what --data-args-path names has changed",
        "site-packages/kernels/__init__.py": "the package kernels was kernels-1.0",
        "site-packages/kernels-1.0.dist-info/RECORD": "the package kernels was kernels-1.0",
        "path/kernels.py": f"and is now in {bench.path}/path",
        "path/not_yet_installed.py": "the package not_yet_installed was absent",
    }.items():
        file, kept = bench.path / name, bench.path / "kept"
        if file.exists():
            file.rename(kept)
        file.write_text("kernels/__init__.py,sha256=b,1\n")
        assert said in "".join(reasons(bench)), name
        kept.replace(file) if kept.exists() else file.unlink()
    assert reasons(bench) == []

    monkeypatch.setenv("NVTE_FLASH_ATTN", "0")
    monkeypatch.setenv("NCCL_ALGO", "Tree")
    assert reasons(bench) == ["NVTE_FLASH_ATTN was 1 and is now 0, NCCL_ALGO was absent and is now Tree"]
    bench.cluster.ignore_changes = ["NVTE_*", "NCCL_ALGO"]
    assert reasons(bench) == []


def test_a_change_in_the_middle_of_a_large_dataset_makes_a_run_stale(bench):
    bench.write("corpus.bin", (half := "0" * (5 << 20)) + "a" + half)
    bench.attempt()
    assert reasons(bench) == []
    bench.write("corpus.bin", f"{half}b{half}")
    assert reasons(bench) == [f"{bench.path}/corpus.bin has changed"]


def test_arms_between_which_a_shared_file_changed_get_no_verdict(tmp_path):
    bench = Bench(tmp_path)
    bench.write("scripts/train.py", f"open({str(tmp_path / 'settings.yaml')!r}).close()\n{ALL_STEPS}")
    bench.write("settings.yaml", "a")
    bench.attempt(0), bench.attempt(1)
    experiment, folder = bench.plan()
    reuse.check_alike("c", experiment.runs(), experiment, folder)

    bench.write("settings.yaml", "b")
    folders.set_aside(experiment.runs()[1:], folder)
    bench.attempt(1)
    with pytest.raises(InputError, match=r"settings\.yaml changed between tp1-0 and tp1-changed-0"):
        reuse.check_alike("c", experiment.runs(), experiment, folder)


def test_in_a_container_only_mounted_files_count(tmp_path):
    bench = Bench(tmp_path)
    bench.overrides += ["cluster=slurm", "cluster.container.image=pytorch"]
    for name in ("inside/a.yaml", "host/a.yaml", "image/b.yaml"):
        bench.write(name, "a")
    reading = "".join(f"open('{tmp_path}/{name}').close()\n" for name in ("inside/a.yaml", "image/b.yaml"))
    bench.write("scripts/train.py", reading + ALL_STEPS)
    bench.attempt(mounts={f"{tmp_path}/inside": f"{tmp_path}/host"})
    shutil.rmtree(tmp_path / "image"), shutil.rmtree(tmp_path / "inside")
    assert reasons(bench) == []
    bench.write("host/a.yaml", "b")
    assert reasons(bench) == [f"{tmp_path}/host/a.yaml has changed"]


def test_the_users_own_sitecustomize_still_runs(bench):
    bench.write("path/sitecustomize.py", "print('mine ran')")
    assert bench.attempt().log.read_text().count("mine ran") == 1


def test_code_behind_a_link_is_in_the_id_and_a_snapshot_follows_data_files(tmp_path):
    bench = Bench(tmp_path)
    bench.write("linked/layer.py", "size = 1")
    (tmp_path / "code/megatron/core/linked").symlink_to(tmp_path / "linked")
    (tmp_path / "linked/loop").symlink_to(tmp_path / "code/megatron")
    first = bench.plan()[0].runs()[0].id
    bench.write("linked/layer.py", "size = 2")
    assert bench.plan()[0].runs()[0].id != first

    for table in ("1", "2"):
        bench.write("linked/table.json", table)
        arms = bench.plan()[0].arms()
        (snapshot := JobSnapshot.planned(tmp_path / "snapshots", arms)).take(arms)
        assert (
            Path(snapshot.relocated(arms[0]).code.path, "megatron/core/linked/table.json").read_text()
            == table
        )


def test_a_run_without_a_record_is_reused_with_a_warning_unless_it_tests_its_own_path(bench):
    bench.attempt().stored.ingredients.unlink()
    assert reasons(bench) == ["nothing records what it imported from its PYTHONPATH"]
    bench.overrides.pop(0)
    bench.write("scripts/train.py", ALL_STEPS)
    attempt, (experiment, folder) = bench.attempt(), bench.plan()
    assert list(reuse.caveats([attempt.run], experiment, folder)) == []
    attempt.stored.ingredients.unlink()
    assert reasons(bench) == []
    assert "fresh=true" in next(reuse.caveats([attempt.run], experiment, folder))


def test_the_ingredients_of_format_1_open():
    recorded = Ingredients.load(RunFolder(Path(__file__).parents[1] / "frozen/v1"))
    assert len(list(recorded.entries())) == 6


@pytest.mark.slow
def test_an_edit_on_an_arms_path_trains_that_arm_again(launch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os\nos.register_at_fork(after_in_child=lambda: __import__('tweak'))"
    )
    (tmp_path / "tweak.py").write_text("")
    job = ("arm=tp1", *SHORT, "replicates=2", f"+arm.env.PYTHONPATH={tmp_path}")
    before = launch(*job).comparison["delta_pct"]
    assert "Reusing 4 finished runs" in launch(*job).stderr

    (tmp_path / "tweak.py").write_text(
        "import sys\nif training := sys.modules.get('megatron.training.training'):\n"
        "    training.OptimizerParamScheduler.get_lr = lambda *_: 0.0\n"
    )
    ran = launch(*job)
    assert f"Not reusing tp1-changed-0, tp1-changed-1: {tmp_path}/tweak.py has changed" in ran.stderr
    assert "Reusing 2 finished runs" in ran.stderr
    assert abs(before) < 0.1 and ran.comparison["delta_pct"] > 5
    assert len(list(ran.out.glob("runs/*.replaced-*/metrics-001.jsonl"))) == 2


@pytest.mark.slow
def test_a_floor_counts_by_its_contents(launch, tmp_path):
    def changes(name):
        ran = launch("arm=gtp2", *SHORT, "replicates=1", "window=3:4", f"floor={tmp_path / name}")
        assert ran.status == 0, ran.stderr
        return [warning for warning in ran.comparison["warnings"] if "analysis was changed" in warning]

    def save_floor(sd):
        reruns = [
            twinrun.Run.from_arrays([1, 2, 3, 4], run.values[:4], name=run.name) for run in arm("a", sd=sd)
        ]
        twinrun.noise_floor(
            [[dataclasses.replace(run, metric="lm loss") for run in reruns]], window="3:4"
        ).save(tmp_path / "floor.json")

    save_floor(1e-4)
    assert changes("floor.json") == []
    os.link(tmp_path / "floor.json", tmp_path / "same.json")
    assert changes("same.json") == []
    save_floor(1e-2)
    assert "floor from" in changes("floor.json")[0]


def contrasted(folder, second):
    (folder / "experiment").mkdir(exist_ok=True)
    comparisons = {"a": ["+arm.flags.lr=0"], "b": ["+arm.flags.adam-beta2=0.9", *second], "c": []}
    content = {"name": "two", "comparisons": comparisons, "contrasts": {"a_less_b": ["a", "b"]}}
    (folder / "experiment/two.yaml").write_text(json.dumps(content))
    overrides = ["experiment=two", "arm=tp1", "vary=seed", "replicates=2", "max_replicates=4"]
    return plan(compose(overrides[:-1] if second else overrides, config_dir=folder), [])


def test_comparisons_that_a_contrast_pairs_by_seed_grow_together(tmp_path):
    experiment = contrasted(tmp_path, [])
    experiment.check_contrasts()
    assert experiment.next_look(experiment.first_look(), ["b"]) == {"a": 3, "b": 3, "c": 2}
    assert experiment.next_look(experiment.first_look(), ["c"]) == {"a": 2, "b": 2, "c": 3}
    with pytest.raises(InputError, match="needs the same `max_replicates`"):
        contrasted(tmp_path, ["max_replicates=3"]).check_contrasts()


@pytest.mark.slow
def test_a_paired_contrast_with_added_runs_has_a_result(launch, tmp_path):
    (tmp_path / "experiment").mkdir()
    comparisons = {"clear": ["+arm.flags.lr=0"], "unclear": ["+arm.flags.adam-beta2=0.9999"]}
    content = {"name": "two", "comparisons": comparisons, "contrasts": {"less": ["clear", "unclear"]}}
    (tmp_path / "experiment/two.yaml").write_text(json.dumps(content))
    looks = ("vary=seed", "replicates=3", "max_replicates=4", "margin=1e-9")
    ran = launch("--config-dir", str(tmp_path), "experiment=two", "arm=tp1", *SHORT, *looks)
    assert ran.status == 0, ran.stderr
    assert [len(comparison["candidate"]) for comparison in ran.result["comparisons"]] == [4, 4]
    assert ran.result["contrasts"][0]["verdict"] == "higher"
