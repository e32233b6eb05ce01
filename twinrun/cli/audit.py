"""`twinrun audit`: does any weight get another update rule in the candidate?"""

import argparse

from rich.console import Console

from twinrun.cli._flags import add_json_argument, print_json
from twinrun.cli._overrides import add_override_arguments, one_comparison
from twinrun.frameworks.megatron.probes.portable import arms_to_audit
from twinrun.processes.workers import Workers
from twinrun.report.tensors import print_audit
from twinrun.workflows.audit import audit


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
