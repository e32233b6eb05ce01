"""The docs' links lead somewhere, and their commands run."""

import argparse
import importlib
import re
import shlex
import shutil
from importlib.resources import files
from pathlib import Path

import pytest
from sample_logs import MEGATRON_DONE, megatron_log

from twinrun.cli import COMMANDS, main
from twinrun.configs.compose import compose
from twinrun.frameworks.megatron.arms import sources

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"^```\w*\n(.*?)^```", re.DOTALL | re.MULTILINE)
ON_LOGS = ("read", "compare", "track", "floor", "plan", "calibrate", "init")
JOB_SCRIPT = (
    "torchrun pretrain_gpt.py --num-layers 1 --hidden-size 64 --num-attention-heads 2 --seq-length 8 "
    "--max-position-embeddings 8 --global-batch-size 256 --train-iters 5000 --lr 1e-3 --mock-data "
    "--tokenizer-type NullTokenizer --vocab-size 256 --untie-embeddings-and-output-weights"
)


def commands(page, names=COMMANDS):
    """The words after `twinrun`, less synopses with [brackets] or an ellipsis, and the worked example."""
    code = "\n".join(CODE_BLOCK.findall(page.read_text(encoding="utf-8"))).replace("\\\n", " ")
    code = re.sub(r"^.* launch\.py ", "twinrun launch ", code, flags=re.MULTILINE)
    lines = re.findall(r"^twinrun (.*)", code, re.MULTILINE)
    found = [shlex.split(line, comments=True) for line in lines if not re.search(r" \[|\.\.\.", line)]
    return [words for words in found if words[0] in names or names is COMMANDS]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", CODE_BLOCK.sub("", page.read_text(encoding="utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture
def desk(tmp_path, monkeypatch):
    """A folder with the files that the docs' commands name."""
    monkeypatch.chdir(tmp_path)
    names = [f"{arm}{index}.log" for arm in ("old", "new", "rerun") for index in range(4)]
    for number, name in enumerate([*names, "old.log", "new.log"]):
        Path(name).write_text(
            megatron_log(range(1, 101), offset=1.13e-4 * (1 + number * 7 % 15)) + MEGATRON_DONE
        )
    for number, arm in enumerate(("old", "new")):
        Path(arm).mkdir()
        for part, steps in enumerate((range(1, 51), range(51, 101))):
            Path(arm, f"slurm-{part}.out").write_text(megatron_log(steps, offset=1e-3 * number))
    Path("train.sbatch").write_text(JOB_SCRIPT)
    Path("train.py").touch()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for target in re.findall(
        r"\]\((?!https?:)([^)]+)\)", CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))
    ):
        name, _, anchor = target.partition("#")
        linked = page.parent / name if name else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), target


def test_the_readme_lists_every_page_and_the_reference_every_command():
    readme, reference = ((ROOT / name).read_text() for name in ("README.md", "docs/reference.md"))
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
    assert [name for name in COMMANDS if f"`{name}" not in reference] == []


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_every_command_parses(page):
    for name, *words in commands(page):
        parser = argparse.ArgumentParser(allow_abbrev=False)
        importlib.import_module(f"twinrun.cli.{name.replace('-', '_')}").add_arguments(parser)
        parsed = parser.parse_intermixed_args(words)
        if getattr(parsed, "overrides", None) and not parsed.config_dir:
            assert compose(parsed.overrides, sweep=getattr(parsed, "multirun", False)).comparisons


@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands(page, ON_LOGS)], ids=lambda page: page.name
)
def test_the_commands_on_logs_run(page, desk, capsys):
    for words in commands(page, ON_LOGS):
        expanded = [str(each) for word in words for each in sorted(Path().glob(word)) or [word]]
        assert main(expanded) == 0, capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands(page, ["launch"])], ids=lambda page: page.name
)
def test_every_launch_passes_a_dry_run(page, desk, launch, tmp_path, monkeypatch):
    release = Path(sources.megatron(compose([]).shared.code).path)
    for checkout in ("base", "change"):
        Path(checkout).symlink_to(release)
    Path("Megatron-LM").mkdir()
    Path("Megatron-LM/megatron").symlink_to(release / "megatron")
    shutil.copy(str(files("twinrun") / "harness/megatron/scripts/pretrain_gpt.py"), "Megatron-LM")
    assert main(["init", "--from-args", "train.sbatch", "--name", "mine", "--out", "recipes"]) == 0
    Path("image.sqsh").touch()

    for _, *words in commands(page, ["launch"]):
        here = [re.sub(r"=/.*\.sqsh", "=image.sqsh", word.replace("=~/", "=")) for word in words]
        if "--require" in here:  # A dry run has no verdict to require.
            at = here.index("--require")
            del here[at : at + 2]
        ran = launch(*here, "dry_run=true")
        assert ran.status == 0, (words, ran.stderr)


def test_every_path_on_the_architecture_page_exists():
    page = (ROOT / "docs/architecture.md").read_text()
    paths = [
        each for each in re.findall(r"`([a-z_]+(?:/[a-z_0-9]+)*(?:/|\.py|\.yaml))`", page) if "/" in each
    ]
    assert len(paths) > 20
    assert [
        each for each in paths if not ((ROOT / "twinrun" / each).exists() or (ROOT / each).exists())
    ] == []
