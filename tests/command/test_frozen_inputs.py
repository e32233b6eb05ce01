"""A command's run is reused only while all its inputs are unchanged, and then it always is."""

import contextlib
import json
import os
import sys
from pathlib import Path

import pytest
from histories import History
from hypothesis import given, settings
from hypothesis import strategies as st

from twinrun.configs.schema import Code
from twinrun.errors import InputError, RunFailedError
from twinrun.formats.store import RunFolder
from twinrun.frameworks import revisions
from twinrun.frameworks.frozen import code_folder, wrappers
from twinrun.launch.runs import reuse
from twinrun.launch.runs.ingredients import Ingredients
from twinrun.workflows.experiment import checked_launch, planned_launch

LOSSES = "for step in range(1, 5): print(f'step {step}: loss {level + 1 / step:.6f}')\n"
LARGE = code_folder.LARGE_BYTES + 1
TAKES_IN_MUCH = """import glob, os, pathlib, shutil, subprocess, sys, tempfile, helper
outside = pathlib.Path(sys.argv[1])
tempfile.TemporaryFile(dir=outside).close()
read = [open(name).read() for name in ("config.yaml", "../sibling.txt", outside / "settings.json")]
subprocess.run(["cat", "ignored/table.bin", "corpus.bin"], stdout=subprocess.DEVNULL)
glob.glob("shards/*"), glob.glob(f"{outside}/shards/*.bin"), os.path.exists("local.yaml")
os.path.exists(outside / "override.yaml"), open(outside / "large.bin", "r+b").close()
os.environ.get("DATA_DIR"), os.getenv("UNSET_SO_FAR")
shutil.get_terminal_size(), os.environ.get("SLURMD_NODENAME"), os.environ.get("HOSTNAME")
with tempfile.TemporaryDirectory() as scratch:
    subprocess.run(["sh", "-c", f"echo $$ > {scratch}/kernel.o"])
    open(f"{scratch}/kernel.o").read()
subprocess.run(["sh", "-c", f"echo $$ > {outside}/made.txt"])
open(outside / "made.txt").read()
open("train.log", "a").write("started"), open(outside / "shards/read.log", "a").write("started")
level = 3
"""


class Project:
    def __init__(self, root, workers):
        self.root, self.workers = root, workers
        self.folder, self.outside = root / "my project", root / "outside"
        self.command = f"{sys.executable} train.py"

    def write(self, name, text="a"):
        (file := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)

    def plan(self, *overrides):
        words = "trainer=command", f"trainer.command={self.command}", "steps=4", "replicates=1"
        return planned_launch([*words, f"code.path={self.folder}", f"out={self.folder}/outputs", *overrides])

    def train(self, *overrides):
        with checked_launch(self.plan(*overrides), self.workers) as launch:
            return launch.start().comparisons[0]

    def reused(self, *overrides):
        request = self.plan(*overrides).request
        return [request.has_arrived(run) for run in request.experiment.runs()]

    def runs(self, *overrides):
        request = self.plan(*overrides).request
        return [request.folder.run(run.id) for run in request.experiment.runs()]


@pytest.fixture
def scratch(tmp_path, workers, monkeypatch):
    # One run after the other.
    monkeypatch.setattr("twinrun.processes.machine.cores", lambda: 1)
    (made := Project(tmp_path, workers)).outside.mkdir()
    return made


@pytest.fixture(scope="module")
def trained(tmp_path_factory, workers):
    made = Project(tmp_path_factory.mktemp("inputs"), workers)
    for name in (
        *(
            "config.yaml",
            "src/helper.py",
            "unused.py",
            "ignored/table.bin",
            "shards/0.bin",
            "checkpoints/0.pt",
        ),
        *("train.log", "README.md", "../sibling.txt", "../outside/settings.json", "../outside/shards/0.bin"),
    ):
        made.write(name, "0")
    for name in ("corpus.bin", "../outside/large.bin"):
        made.write(name, "0" * LARGE)
    made.write(".gitignore", "ignored\nshards\ncheckpoints\nlocal.yaml\n")
    made.write("settings.sh", "RATE=1")
    made.write("../outside/site.sh", "SITE=$FROM_THE_SHELL")
    made.write("train.py", TAKES_IN_MUCH + LOSSES)
    wrapper = f'. ./settings.sh\nSITE_FILE={made.outside}/site.sh\n. "$SITE_FILE"\n'
    made.write("run.sh", f"{wrapper}{sys.executable} train.py {made.outside} | tee shell.log")
    History(made.folder).commit("Start")
    made.command = "env PYTHONPATH=src sh run.sh"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DATA_DIR", "a")
        made.train()
        yield made


INPUTS = [
    *("train.py", "unused.py", "src/helper.py", "src/new.py", "run.sh", "settings.sh", "config.yaml"),
    *("corpus.bin", "ignored/table.bin", "ignored/more.bin", "shards/0.bin", "shards/1.bin", "local.yaml"),
    *("../sibling.txt", "../outside/settings.json", "../outside/site.sh", "../outside/override.yaml"),
    *("../outside/large.bin", "../outside/shards/0.bin", "../outside/shards/1.bin"),
    *("$DATA_DIR", "$UNSET_SO_FAR", "$FROM_THE_SHELL", "$NCCL_ALGO", "$PYTHONHASHSEED"),
]
NO_INPUTS = [
    *("train.log", "shell.log", "slurm-7.out", "nohup.out", "logs/run.txt", "scratch.tmp", ".train.py.swp"),
    *("README.md", "checkpoints/0.pt", "checkpoints/1.pt", "wandb/debug.log", "outputs/notes.txt"),
    *("../outside/made.txt", "../outside/shards/read.log", "../outside/shards/part.tmp", "../unread.txt"),
    *("$COLUMNS", "$LINES", "$SLURMD_NODENAME", "$HOSTNAME", "$NEVER_READ", "$WANDB_API_KEY"),
]


@contextlib.contextmanager
def changed(project, name):
    """One byte in the middle of a file, or a new file or variable, and afterwards all as it was."""
    if name.startswith("$"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(name[1:], "123456789012")
            yield
    elif not (file := project.folder / name).exists():
        project.write(name)
        try:
            yield
        finally:
            file.unlink()
    else:
        status = file.stat()
        with file.open("r+b") as opened:
            middle = os.pread(opened.fileno(), 1, status.st_size // 2)
            os.pwrite(opened.fileno(), b"#", status.st_size // 2)
        try:
            yield
        finally:
            with file.open("r+b") as opened:
                os.pwrite(opened.fileno(), middle, status.st_size // 2)
            os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("name", INPUTS)
def test_a_change_to_any_input_trains_again(trained, name):
    with changed(trained, name):
        assert trained.reused() == [False, False]


@settings(derandomize=True, max_examples=8, deadline=None)
@given(st.sampled_from(INPUTS), st.sets(st.sampled_from(NO_INPUTS), min_size=3))
def test_only_inputs_decide_on_reuse(trained, name, harmless):
    with contextlib.ExitStack() as changes:
        for other in sorted(harmless):
            changes.enter_context(changed(trained, other))
        assert trained.reused() == [True, True]
        with changed(trained, name):
            assert trained.reused() == [False, False]


def test_nothing_else_trains_again_and_the_users_folder_is_untouched(trained):
    with contextlib.ExitStack() as changes, (trained.folder / "said.txt").open("w"):
        for name in NO_INPUTS:
            changes.enter_context(changed(trained, name))
        changes.callback((trained.folder / "said.txt").unlink)
        assert trained.reused() == [True, True]
    assert (trained.folder / "train.log").read_text() == "0" and not (trained.folder / "shell.log").exists()
    kept = [file.name for file in trained.runs()[0].workspace.rglob("*") if not file.is_dir()]
    assert sorted(kept) == ["shell.log", "train.log"]


def test_without_access_times_all_that_is_linked_counts(scratch, monkeypatch):
    monkeypatch.setattr("twinrun.frameworks.frozen.workspace.Workspace._was_accessed", lambda *_: False)
    scratch.write("train.py", f"level = 3\n{LOSSES}")
    scratch.write("corpus.bin", "0" * LARGE)
    scratch.train()
    scratch.write("train.log")
    assert scratch.reused() == [True, True]
    with changed(scratch, "corpus.bin"):
        assert scratch.reused() == [False, False]


CACHING = """import os, sys
cache = sys.argv[1]
if not os.path.exists(cache) or not open(cache).read():
    open(cache, "w").write(sys.argv[2])
level = float(open(cache).read())
"""


@pytest.mark.parametrize("cache", ["cache.txt", "ignored/empty.txt", "ignored/new.txt", "../new.txt"])
def test_a_cache_that_one_arm_writes_in_the_code_folder_is_its_own(scratch, cache):
    scratch.write("train.py", CACHING + LOSSES)
    scratch.write("ignored/empty.txt", "")
    scratch.write(".gitignore", "ignored")
    History(scratch.folder).commit("Start")
    arms = f"+baseline.args=[{cache},3]", f"+arm.args=[{cache},4]"
    assert scratch.train(*arms).delta_pct > 20
    assert (scratch.folder / "ignored/empty.txt").read_text() == "" and scratch.reused(*arms) == [True, True]


def test_a_cache_that_the_arms_share_elsewhere_gets_no_verdict(scratch):
    scratch.write("train.py", CACHING + LOSSES)
    arms = f"args=[{scratch.outside}/cache]", "+baseline.args=[3]", "+arm.args=[4]"
    with pytest.raises(InputError, match=r"candidate-0 read .*/cache, which baseline-0 wrote"):
        scratch.train(*arms)
    with pytest.raises(InputError, match=r"both arms read .*/cache, which an earlier run wrote"):
        scratch.train(*arms, "fresh=true")
    assert scratch.train(*arms, f"cluster.ignore_changes=[{scratch.outside}/cache]").delta_pct == 0
    scratch.write("../outside/cache", "5")
    assert scratch.train(*arms).delta_pct == 0


@pytest.mark.parametrize("way", ["relative", "absolute", "on the path"])
def test_an_edit_while_runs_wait_does_not_reach_them(scratch, monkeypatch, way):
    sources = f"{scratch.root}/my*/train.py {scratch.root}/my*/lib/chosen.py"
    edits = f"import os\nos.system('echo level = 9 | tee {sources}')\n"
    scratch.write("lib/chosen.py", "level = 3")
    start = "from chosen import level\n" if way == "on the path" else "level = 3\n"
    scratch.write("train.py", start + LOSSES + edits)
    monkeypatch.setenv("PYTHONPATH", str(scratch.folder / "lib"))
    if way == "absolute":
        scratch.command = f"{sys.executable} '{scratch.folder}/train.py'"
    assert scratch.train().delta_pct == 0
    assert (scratch.folder / "train.py").read_text() == "level = 9\n"


def test_a_shard_that_arrives_between_the_arms_gets_no_verdict(scratch):
    adds = f"import os\nos.listdir('{scratch.outside}'), os.system('cd {scratch.outside}; touch shard-$$')\n"
    scratch.write("train.py", f"{adds}level = 3\n{LOSSES}")
    with pytest.raises(InputError, match=r"shard-\d+ changed between baseline-0 and candidate"):
        scratch.train()


@pytest.mark.parametrize(
    ("wrapper", "why"),
    [
        ('awk \'BEGIN {{ for (i = 1; i < 5; i++) print "step " i ": loss " 3 + 1 / i }}\'', "not Python"),
        ("PYTHONPATH=src {python} train.py", "replaces PYTHONPATH"),
        ('. "$(echo /dev/null)"\n{python} train.py', "only known when it runs"),
    ],
)
def test_a_run_that_could_not_be_watched_only_resumes_its_own_experiment(scratch, monkeypatch, wrapper, why):
    scratch.write("train.py", f"level = 3\n{LOSSES}")
    scratch.write("run.sh", f'[ "$1" = "$FAILING" ] && exit 1\n{wrapper.format(python=sys.executable)}')
    scratch.command, arms = (
        "sh run.sh",
        ("+baseline.args=[a]", "+arm.args=[b]", "cluster.ignore_changes=[FAILING]"),
    )
    monkeypatch.setenv("FAILING", "b")
    with pytest.raises(RunFailedError):
        scratch.train(*arms)
    monkeypatch.delenv("FAILING")
    assert scratch.reused(*arms) == [True, False]
    assert scratch.reused(arms[0], "+arm.args=[c]", arms[2]) == [False, False]
    assert any(why in warning for warning in scratch.train(*arms).warnings)
    request = scratch.plan(*arms).request
    assert [why in stale.why for stale in reuse.stale_runs(request.experiment, request.folder)] == [
        True,
        True,
    ]


def test_a_file_that_only_the_nodes_have_is_not_gone(scratch):
    scratch.write("../outside/libnode.so")
    scratch.write("train.py", f"open('{scratch.outside}/libnode.so').close()\nlevel = 3\n{LOSSES}")
    scratch.train()
    (scratch.outside / "libnode.so").unlink()

    def reused_if(**as_recorded):
        for stored in scratch.runs():
            Ingredients(**{**vars(Ingredients.load(stored)), **as_recorded}).save(stored)
        return scratch.reused()

    assert reused_if(host="node7") == [False, False]
    # As on a login node whose folders have not changed since before the runs.
    assert reused_if(started_ns=2**62) == [True, True]


@pytest.mark.slow
def test_compiling_leaves_a_run_reusable_and_a_saved_model_stays_in_its_run(scratch, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(scratch.root / "triton"))
    scratch.write("model.pt", "0" * LARGE)
    scratch.write(
        "train.py",
        f"""import os, sys
if sys.argv[1:]:
    import torch, triton
    from triton import language
    from triton.backends.compiler import GPUTarget

    @triton.jit
    def kernel(pointer):
        language.store(pointer, 1.0)

    source = triton.compiler.ASTSource(kernel, {{"pointer": "*fp32"}})
    triton.compile(source, target=GPUTarget("cuda", 90, 32))
    scaled = torch.compile(lambda x: x * int(os.environ.get("SCALE", 2)), fullgraph=True, backend="eager")
    torch.save(scaled(torch.ones(1)), "model.pt")
level = 3
{LOSSES}""",
    )
    scratch.train("+arm.args=[compile]")
    assert scratch.reused("+arm.args=[compile]") == [True, True]
    assert (scratch.folder / "model.pt").stat().st_size == LARGE
    monkeypatch.setenv("SCALE", "3")
    assert scratch.reused("+arm.args=[compile]") == [True, False]


def test_no_secret_in_the_code_folder_is_copied(scratch, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", exported := "correct-horse-battery-staple")
    secrets = {".env": "PASSWORD=tr0ub4dor", "config.yaml": exported, "hub.txt": f"hf_{'a' * 34}"}
    for name, secret in secrets.items():
        scratch.write(name, secret)
    scratch.write("train.py", f"level = len([open(name).read() for name in {list(secrets)}])\n{LOSSES}")
    scratch.train()
    files = (
        file for file in (scratch.folder / "outputs").rglob("*") if file.is_file() and not file.is_symlink()
    )
    stored = b"".join(file.read_bytes() for file in files)
    assert not any(secret.encode() in stored for secret in secrets.values())


def test_an_edited_export_or_frozen_copy_is_noticed(scratch, monkeypatch):
    monkeypatch.setenv("TWINRUN_CACHE", str(scratch.root / "cache"))
    scratch.write("train.py", script := f"level = 3\n{LOSSES}")
    History(scratch.folder).commit("Start")
    code = Code(path=str(scratch.folder), rev="HEAD")
    export = Path(revisions.exported(code).path)
    first = (export / "train.py").stat().st_ino
    (export / "__pycache__").mkdir()
    assert revisions.exported(code) and (export / "train.py").stat().st_ino == first
    for name in ("train.py", "added.py"):
        (export / name).write_text("level = 4")
        revisions.exported(code)
        assert (export / "train.py").read_text() == script and not (export / "added.py").exists()

    scratch.train()
    (frozen,) = scratch.folder.glob("outputs/snapshots/code-*/train.py")
    frozen.write_text(script.replace("3", "4"))
    with pytest.raises(InputError, match="frozen copy that has changed"):
        scratch.train("fresh=true")


def test_data_is_linked_and_a_folder_past_the_limit_is_refused(scratch, monkeypatch):
    for name, limit in {"_MOST_MIRRORED": 3, "_DATA_FILES": 3}.items():
        monkeypatch.setattr(code_folder, name, limit)
    for index in range(5):
        (
            scratch.write(f"texts/{index}.txt"),
            scratch.write(f"../outside/{index}.txt"),
            scratch.write(f"lib/{index}.py"),
        )
    scratch.write(".venv/pyvenv.cfg")
    scratch.write("result.json", json.dumps({"format_version": 1}))
    for name, target in {"data": scratch.outside, "alias": "lib", "up": ".."}.items():
        (scratch.folder / name).symlink_to(target)
    scratch.write("train.py", f"import alias\nlevel = len(open('data/0.txt').read())\n{LOSSES}")
    contents = code_folder.scan(scratch.folder, scratch.folder / "outputs")
    assert (len(contents.frozen), len(contents.linked), contents.trees) == (6, 6, ["data"])
    assert (contents.aliases, sorted(contents.tools)) == ({"alias": "lib"}, [".venv", "up"])

    scratch.train()
    with changed(scratch, "texts/0.txt"):
        assert scratch.reused() == [True, True]
    with changed(scratch, "data/3.txt"):
        assert scratch.reused() == [False, False]
    monkeypatch.setattr(code_folder, "MOST_ENTRIES", 10)
    with pytest.raises(InputError, match="too large to copy"):
        scratch.plan()


def test_a_wrapper_is_read_for_its_files_and_variables(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/run").write_text(
        '#!/usr/bin/env bash\n# source $COMMENTED\nHERE="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"\n'
        'source "$HERE/${PROFILE:-small}.sh"\nexport PYTHONPATH=src:$PYTHONPATH\n'
        'python train.py --data "$HERE/bin" --save-dir "$HERE" --lr $RATE >> said.txt'
    )
    (tmp_path / "small.sh").write_text("RATE=${GIVEN_RATE:-1}")
    found = wrappers.mentions(["bin/run"], tmp_path, {})
    assert found == wrappers.Mentions(
        files={tmp_path / "bin/run", tmp_path / "small.sh"},
        folders={tmp_path / "bin"},
        outputs={tmp_path / "said.txt"},
        variables={"TWINRUN_HERE", "PROFILE", "GIVEN_RATE", "PYTHONPATH", wrappers.PYTHON_ON_PATH},
    )


def test_the_stored_index_and_ingredients_of_a_command_open():
    frozen = Path(__file__).parents[1] / "frozen/command-v1"
    assert code_folder.Snapshot.load(frozen / "code").digest == "b82c907c92fddf3f"
    assert Ingredients.load(RunFolder(frozen)).listings == {"/data": {"0.bin": "4@1700000000000000000"}}
