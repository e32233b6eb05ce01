"""`twinrun audit`: does any weight get another update rule in the candidate?"""

import argparse

from rich.console import Console

from twinrun.analysis.tensors.terminal import print_audit
from twinrun.cli._audit import audit
from twinrun.cli._flags import add_json_argument, print_json
from twinrun.cli._overrides import add_override_arguments, one_comparison
from twinrun.launch.portable import arms_to_audit
from twinrun.launch.workers import Workers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_override_arguments(parser)
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    baseline, candidate = arms_to_audit(one_comparison(arguments))
    with Workers() as workers:
        result = audit(workers, baseline, candidate)
    if arguments.json:
        print_json(result)
    else:
        print_audit(Console(), result)
    return int(bool(result["findings"]))
