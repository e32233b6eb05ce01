"""The flags that several commands share, and what `--json` prints."""

import argparse
import json
from collections.abc import Mapping
from typing import Any

from twinrun.formats.stored_files import FORMAT_VERSION
from twinrun.secrets import redacted


def add_log_arguments(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--metric", metavar="NAME", help="the metric to read (default: the training loss)")
    parser.add_argument(
        "--pattern", metavar="REGEX", help="the lines to read, with the named groups `step` and `loss`"
    )
    parser.add_argument("--stitch", action="store_true", help="join the files of one requeued run")


def add_window_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--window",
        metavar="START:END",
        help="in tokens (4B:16.8B), steps (1000:5000) or percent (default: 50%%:100%%)",
    )


def add_at_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--at", choices=["end"], help="each run's final value, for runs of any length")


def add_varied_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--varied",
        choices=["rounding", "seed"],
        help="what differs between replicates, where the logs do not record it",
    )


def add_json_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")


def print_json(content: Mapping[str, Any], indent: int | None = 2) -> None:
    shown = redacted({"format_version": FORMAT_VERSION, **content})
    print(json.dumps(shown, indent=indent, allow_nan=False))
