import re
from pathlib import Path

from twinrun.cli import main

PAGE = Path(__file__).parents[2] / "docs" / "verdicts.md"


def test_the_worked_example_prints_what_the_page_shows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    section = PAGE.read_text(encoding="utf-8").split("\n## A worked example")[1].split("\n## ")[0]
    script, session, api = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)
    command, expected = session.split("\n", 1)
    exec(script, {})

    words = command.removeprefix("$ twinrun ").split()
    assert main([str(path) for word in words for path in sorted(Path().glob(word)) or [word]]) == 0
    assert capsys.readouterr().out.split() == expected.split()
    exec(api, {})
    assert capsys.readouterr().out.startswith("worse 0.1733")
