"""Print what a launch is about to do."""

import functools
import operator
import re
from collections import Counter

from rich.console import Console

from twinrun.formats.preview import DryRun, Preview
from twinrun.report.terminal import print_line, print_plain, print_table
from twinrun.report.terminal.audit import print_audit

_LONG_COMMAND = 240
# With its quotes, so that what is printed can be pasted.
_SHELL_WORD = re.compile(r"""(?:'[^']*'|"[^"]*"|\S)+""")


def print_preview(console: Console, preview: Preview) -> None:
    for comparison in preview.comparisons:
        print_line(console, comparison.title, "bold")
        for note in comparison.notes:
            print_line(console, note)
        if comparison.differences:
            print_table(
                console,
                ["resolved setting", comparison.baseline, comparison.candidate],
                comparison.differences,
            )
        else:
            print_line(console, "The arms resolve to the same settings, so this measures run-to-run noise.")
        console.print()
        if comparison.audit:
            print_audit(console, comparison.audit, brief=True)
            console.print()
    for line in preview.cost:
        print_line(console, line)


def print_dry_run(console: Console, dry_run: DryRun) -> None:
    """Print what would start. The options that long commands have in common are printed only once."""
    commands = [_options(run.command) for run in dry_run.commands]
    shared = functools.reduce(operator.and_, map(Counter, commands)) if len(commands) > 1 else Counter()
    if sum(map(len, shared.elements())) < _LONG_COMMAND:
        for run in dry_run.commands:
            print_line(console, run.title, "bold")
            print_line(console, f"  {run.command}")
    else:
        print_line(console, "Every run's command has:", "bold")
        print_line(console, f"  {' '.join(_without(commands[0], Counter(commands[0]) - shared))}")
        for run, options in zip(dry_run.commands, commands, strict=True):
            print_line(console, run.title, "bold")
            if extra := _without(options, shared):
                print_line(console, f"  and {' '.join(extra)}")
    for script in dry_run.scripts:
        print_plain(console, script)
    if not dry_run.refusal:
        print_line(console, dry_run.summary)


def _options(command: str) -> list[str]:
    """Split a command into its leading words and its long options, each with its values."""
    parts: list[str] = []
    for word in _SHELL_WORD.findall(command):
        if parts and parts[-1].startswith("--") and not word.startswith("--"):
            parts[-1] += f" {word}"
        else:
            parts.append(word)
    return parts


def _without(parts: list[str], dropped: Counter[str]) -> list[str]:
    """Remove each part as often as `dropped` counts it, and keep the order of the rest."""
    seen, kept = Counter[str](), []
    for part in parts:
        seen[part] += 1
        if seen[part] > dropped[part]:
            kept.append(part)
    return kept
