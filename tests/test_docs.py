"""The docs' links lead somewhere, and the commands of the docs and of `--help` run."""

import argparse
import importlib
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from sample_logs import MEGATRON_DONE, megatron_log
from tensor_commands import command as command

from twinrun.cli import COMMANDS, main
from twinrun.configs.compose import compose
from twinrun.frameworks.megatron.arms import sources

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"^```\w*\n(.*?)^```", re.DOTALL | re.MULTILINE)
ON_LOGS = ("read", "compare", "track", "floor", "plan", "calibrate", "init")
ON_AN_EXPERIMENT = ("status", "cancel", "report", "sync")
FLAGS = (
    "--num-layers 1 --hidden-size 64 --num-attention-heads 2 --seq-length 8 --max-position-embeddings 8 "
    "--global-batch-size 256 --train-iters 5000 --lr 1e-3 --mock-data --tokenizer-type NullTokenizer "
    "--vocab-size 256 --untie-embeddings-and-output-weights"
)
TRAIN_PY = """
import argparse, torch
parser = argparse.ArgumentParser()
for flag, default in {"--seed": 0, "--max-steps": 8, "--lr": 0.003, "--accumulate": 1}.items():
    parser.add_argument(flag, type=type(default), default=default)
given = parser.parse_args()
torch.manual_seed(given.seed)
model = torch.nn.Sequential(torch.nn.Embedding(32, 16), torch.nn.Linear(16, 32))
optimizer = torch.optim.AdamW(model.parameters(), given.lr)
for step in range(1, given.max_steps + 1):
    total = 0
    for rows in ((torch.randint(32, (8, 1)) + torch.arange(9)) % 32).chunk(given.accumulate):
        loss = torch.nn.functional.cross_entropy(model(rows[:, :-1]).mT, rows[:, 1:]) / given.accumulate
        loss.backward()
        total += loss.item()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}/{given.max_steps}: loss {total:.6f}")
"""


def commands_in(code):
    """The words after each `twinrun`. The worked example, which follows a `$`, has its own test."""
    code = re.sub(r"^.* launch\.py ", "twinrun launch ", code.replace("\\\n", " "), flags=re.MULTILINE)
    lines = re.findall(
        r"^twinrun (.*)", code.replace("pretrain_gpt.py ...", f"pretrain_gpt.py {FLAGS}"), re.M
    )
    return [tuple(shlex.split(line, comments=True)) for line in lines]


BY_PAGE = {
    page.name: commands_in("\n".join(CODE_BLOCK.findall(page.read_text(encoding="utf-8")))) for page in PAGES
}
BY_PAGE["--help"] = commands_in(
    "\n".join(f"twinrun {line}" for help in COMMANDS.values() for line in (help.megatron, help.other) if line)
)
ALL = list(dict.fromkeys(words for page in BY_PAGE.values() for words in page))


def kind(words):
    line = " ".join(words)
    if words[0] in ON_LOGS:
        return "logs"
    if words[0] in ON_AN_EXPERIMENT:
        return "experiment"
    if re.search(r"--good |code\.rev=| -- torchrun|trainer=bridge", line):
        # These need a history or a whole framework. Their own tests run them on one.
        return "parsed only"
    return "own trainer" if re.search(r"train\.py|--records", line) else "framework"


def of_kind(wanted, among=ALL):
    return [words for words in among if kind(words) == wanted]


def expanded(words):
    """As a shell would pass them on."""
    return [str(path) for word in words for path in ("*" in word and sorted(Path().glob(word))) or [word]]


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
            text = megatron_log(steps, offset=1e-3 * number) + MEGATRON_DONE * part
            Path(arm, f"slurm-{part}.out").write_text(text)
    Path("train.sbatch").write_text(f"torchrun pretrain_gpt.py {FLAGS}")
    Path("train.py").write_text(TRAIN_PY)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("WANDB_MODE", "offline")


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


def test_the_help_leads_with_the_questions_and_each_command_shows_its_examples(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    overview = capsys.readouterr().out
    assert overview.index("I have logs") < overview.index("  compare ") < overview.index("  newton-schulz ")
    with pytest.raises(SystemExit):
        main(["diff", "--help"])
    assert "twinrun diff --records before after" in capsys.readouterr().out


def test_every_command_parses():
    for name, *words in ALL:
        parser = argparse.ArgumentParser(allow_abbrev=False)
        importlib.import_module(f"twinrun.cli.{name.replace('-', '_')}").add_arguments(parser)
        parsed = parser.parse_intermixed_args(words)
        if getattr(parsed, "overrides", None) and kind((name, *words)) == "parsed only":
            assert compose(parsed.overrides, sweep=getattr(parsed, "multirun", False)).comparisons


@pytest.mark.parametrize("page", [page for page, found in BY_PAGE.items() if of_kind("logs", found)])
def test_the_commands_on_logs_run(page, desk, capsys):
    for words in of_kind("logs", BY_PAGE[page]):
        # A page may show several ways to make one config.
        shutil.rmtree("recipes", ignore_errors=True)
        assert main(expanded(words)) == 0, (words, capsys.readouterr().err)


@pytest.mark.slow
def test_the_commands_on_an_experiment_run(desk, capsys):
    out = shutil.copytree(ROOT / "tests/frozen/v1/out", Path("outputs"))
    next(out.glob("experiments/*")).rename(out / "experiments/gtp64-muon-4a843856")
    assert main(["report"]) == 0
    for words in of_kind("experiment"):
        status, error = main(expanded(words)), capsys.readouterr().err
        # This one ran locally. tests/slurm cancels real jobs.
        assert "not launched on SLURM" in error if words[0] == "cancel" else status == 0, (words, error)


@pytest.mark.slow
def test_the_commands_on_a_users_trainer_run(desk, command):
    for words in of_kind("own trainer"):
        shorter = ["replicates=1"] * (words[0] in ("launch", "check"))
        is_tuned = any(word.startswith("+tune.") for word in words)
        ran = command(*words, *shorter, *["dry_run=true"] * is_tuned)
        assert ran.status == 0, (words, ran.stdout, ran.stderr)


@pytest.mark.slow
@pytest.mark.parametrize("words", of_kind("framework"), ids=" ".join)
def test_a_launch_of_a_framework_passes_a_dry_run_and_other_commands_answer(words, desk, command, launch):
    # The installed release stands for the checkout, and so needs no import of its own.
    release = sources.megatron(compose([]).shared.code).path
    here = [re.sub(r"=/.*\.sqsh", "=image.sqsh", word.replace("~/Megatron-LM", release)) for word in words]
    Path("image.sqsh").touch()
    if "--config-dir" in here:
        assert main(["init", "--from-args", "train.sbatch", "--name", "mine", "--out", "recipes"]) == 0
        if f"code.path={release}" in here:
            here.append(f"trainer.script={ROOT}/twinrun/harness/megatron/scripts/pretrain_gpt.py")
    if here[0] == "launch":
        ran = launch(*here[1:], "dry_run=true")
        assert ran.status == 0, ran.stderr
    else:
        shorter = ["steps=4", "replicates=1"] * (here[0] in ("check", "bisect"))
        ran = command(*here, *shorter)
        assert ran.status in (0, 1) and ran.stdout, ran.stderr


def test_every_path_on_the_architecture_page_exists():
    page = (ROOT / "docs/architecture.md").read_text()
    paths = [
        path for path in re.findall(r"`([a-z_]+(?:/[a-z_0-9]+)*(?:/|\.py|\.yaml))`", page) if "/" in path
    ]
    assert len(paths) > 20
    assert [
        path for path in paths if not ((ROOT / "twinrun" / path).exists() or (ROOT / path).exists())
    ] == []
