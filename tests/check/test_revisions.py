"""`code.rev`: each arm trains its own commit, and the user's repository stays as it was."""

import sys
from pathlib import Path

import pytest
from histories import History

from twinrun.configs.schema import Code
from twinrun.errors import InputError
from twinrun.frameworks import revisions

RATE = "train.py", "default=20", "default=15"


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def export(history, rev, inside=""):
    return Path(revisions.exported(Code(path=str(history.folder / inside), rev=rev)).path)


def test_each_arm_trains_its_commit_and_the_reports_name_both(history, project, launch):
    old, new = history.git("rev-parse", "HEAD"), history.commit("Lower the rate", *RATE)
    history.git("tag", "--annotate", "v1.0", "--message", "A tag", old)
    Path("train.py").write_text("an edit that is not committed")
    before = files_in(history.folder)

    ran = launch(*project, "code.rev=v1.0", "arm.code.rev=main~0", "replicates=2", "--require", "not-worse")
    assert (ran.status, ran.comparison["verdict"]) == (1, "worse")
    assert "--require not-worse failed" in ran.stderr
    assert files_in(history.folder) == before
    for name in ("report.html", "report.md"):
        report = next(ran.out.rglob(name)).read_text()
        assert old in report and new in report

    swapped = launch(*project, "code.rev=main", "arm.code.rev=v1.0", "replicates=2", "--require", "not-worse")
    assert (swapped.status, "Reusing 4 finished runs" in swapped.stderr) == (0, True)


def test_an_export_is_whole(history, tmp_path):
    (inner := tmp_path / "inner").mkdir()
    library = History(inner)
    pinned = library.commit("The pinned one")
    library.commit("A later one")
    history.git("-c", "protocol.file.allow=always", "submodule", "--quiet", "add", inner, "vendor/library")
    history.git("-C", "vendor/library", "checkout", "--quiet", pinned)
    Path(".gitattributes").write_text("train.py export-ignore\n")
    history.commit("Add a submodule")
    history.git("-C", "vendor/library", "checkout", "--quiet", "main")

    assert (export(history, "HEAD", "vendor") / "library/notes.txt").read_text() == "The pinned one\n"
    assert (export(history, "HEAD") / "train.py").is_file()
    history.git("clone", "--quiet", "--bare", ".", bare := tmp_path / "bare.git")
    assert (export(history, "HEAD~", bare) / "train.py").is_file()


def test_a_script_in_the_repository_is_the_commits_own(history, tmp_path):
    code = Code(path=".", rev="HEAD")
    assert revisions.exported_file(code, "train.py") == str(export(history, "HEAD") / "train.py")
    assert revisions.exported_file(code, str(tmp_path / "mine.py")) == str(tmp_path / "mine.py")
    with pytest.raises(InputError, match="Commit it, or keep it outside"):
        revisions.exported_file(code, "untracked.py")


def test_a_commits_package_wins_over_the_working_trees(history, project, launch, monkeypatch):
    Path("src").mkdir()
    Path("src/settings.py").write_text("RATE = 20\n")
    history.commit("Move the rate", "train.py", "default=20", "default=__import__('settings').RATE")
    Path("src/settings.py").write_text("RATE = None\n")
    monkeypatch.setenv("PYTHONPATH", str(Path("src").resolve()))
    assert launch(*project, "code.rev=HEAD", "replicates=1").status == 0


@pytest.mark.parametrize("way", ["PYTHONPATH", "cd"])
def test_a_run_that_read_another_version_from_the_working_tree_has_no_verdict(
    way, history, project, launch, monkeypatch
):
    Path("lib").mkdir()
    Path("lib/settings.py").write_text("RATE = 20\n")
    history.commit("Move the rate", "train.py", "default=20", "default=__import__('settings').RATE")
    history.commit("Harmless")
    history.commit(
        "Lower it",
        *(("lib/settings.py", "20", "2") if way == "PYTHONPATH" else ("train.py", "RATE", "RATE/9")),
    )
    monkeypatch.setenv("PYTHONPATH", str(Path("lib").resolve()))
    wrapper = f"trainer.command=sh -c 'cd \"{Path.cwd()}\" && exec {sys.executable} train.py --seed {{seed}}'"
    words = *project, *[wrapper] * (way == "cd"), "replicates=1"

    ran = launch(*words, "code.rev=HEAD~", "arm.code.rev=HEAD")
    assert (ran.status, "from the working tree" in ran.stderr) == (2, True), ran.stderr
    history.commit("Harmless too")
    assert launch(*words, "code.rev=HEAD~", "arm.code.rev=HEAD").status == 0


def test_a_check_says_what_it_did_not_test(history, project, command):
    forgot = command("check", *project, "code.rev=HEAD")
    assert (forgot.status, "arm.code.rev=REV" in forgot.stderr) == (2, True)

    def warnings(*words):
        return command("check", *project, *words, "window=500:600", "--json").json["warnings"]

    history.commit("Harmless")
    assert warnings("code.rev=HEAD~", "arm.code.rev=HEAD") == []
    Path("train.py").write_text("an edit")
    unchanged = command("check", *project)
    assert (unchanged.status, "baseline.code.rev=HEAD" in unchanged.stderr) == (2, True)
    assert "not committed" in warnings("code.rev=HEAD~", "arm.code.rev=HEAD")[0]


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["code.rev=nowhere"], "has no commit, branch or tag `nowhere`"),
        (["code.rev=--all"], "has no commit, branch or tag `--all`"),
        (["code.rev=0012e45"], "has no commit, branch or tag `0012e45`"),
        (["code.rev=HEAD", "code.path=.."], "cannot read a repository"),
        (["arm.code.rev=HEAD", "code.path=null"], "Add code.path=DIR"),
        (["code.rev=HEAD", "code.path=untracked"], "does not have the folder"),
        (["code.rev=HEAD", "+args=[--note,{here}/train.py]"], "is in the working tree"),
        (["--require", "no-regression"], "no change would be tested"),
        (["--require", "equivalent", "dry_run=true"], "A dry run has no verdict"),
    ],
)
def test_what_cannot_be_trained_as_asked_is_refused(overrides, said, history, project, launch):
    Path("untracked").mkdir()
    ran = launch(*project, *(override.format(here=Path.cwd()) for override in overrides))
    assert (ran.status, said in ran.stderr) == (2, True), ran.stderr
    assert not ran.out.exists()
