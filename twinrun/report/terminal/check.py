"""Show a check, or a search, on the terminal."""

from collections.abc import Iterable

from rich.console import Console

from twinrun.formats.check import Check
from twinrun.report.terminal import print_line, print_result, print_table, print_warnings
from twinrun.report.terminal.audit import print_audit
from twinrun.report.terminal.diff import print_findings
from twinrun.report.words import bisection, check


def print_check(console: Console, result: Check) -> None:
    """Print a check's evidence and answer.

    The answer comes last, where the eye is when a long command ends.
    """
    _print_evidence(console, result)
    print_table(console, check.HEADINGS, check.rows(result))
    console.print()
    _print_facts(console, check.facts(result))
    console.print()
    print_line(console, check.headline(result), "bold green" if result.passed else "bold red")
    print_line(console, check.lead(result))
    print_warnings(console, result.warnings)


def print_bisection(console: Console, result: bisection.Found) -> None:
    if result.check:
        print_line(console, f"{bisection.check_title(result)}:", "bold")
        if not result.check.differs:
            print_line(console, " ".join(result.check.checks[0].reason.split()))
        _print_evidence(console, result.check)
        print_line(console, f"To see that again: {bisection.command(result)}", "dim")
        console.print()
    print_line(console, bisection.headline(result), "bold")
    console.print()
    print_table(console, *bisection.answer(result))
    console.print()
    _print_facts(console, bisection.facts(result))
    for remark in bisection.remarks(result):
        print_line(console, remark)
    print_warnings(console, filter(None, [result.unfinished]))


def _print_evidence(console: Console, result: Check) -> None:
    if result.diff and result.diff.findings:
        print_line(console, f"The first stage that differs is {result.diff.stage}.")
        print_findings(console, result.diff.findings)
        console.print()
    elif result.audit and result.audit.findings:
        print_audit(console, result.audit, brief=True)
    if result.loss:
        print_result(result.loss, console)
        console.print()


def _print_facts(console: Console, facts: Iterable[tuple[str, str]]) -> None:
    # Not a table, since a narrow column would break a hash or a tensor's name in two.
    for label, fact in facts:
        print_line(console, f"{label:<11}{fact}")
