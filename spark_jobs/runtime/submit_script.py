"""What the scripts for spark-submit share: their common options, and their output and exit codes."""

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from features.runtime.errors import RecmillError, print_error, print_traceback


def common_parser(script: str, description: str) -> ArgumentParser:
    """Returns a parser with the options that every script has."""
    parser = ArgumentParser(prog=f"spark-submit {script}", description=description)
    parser.add_argument("--config", required=True, help="the pipeline file")
    parser.add_argument("--date", help="one day, as YYYY-MM-DD")
    parser.add_argument("--start", help="the first day")
    parser.add_argument("--end", help="the last day, inclusive")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override a key")
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    parser.add_argument("--verbose", action="store_true", help="keep Spark's own log")
    return parser


def run_job(parser: ArgumentParser, job: Callable[[Namespace], dict[str, Any]]) -> int:
    """Runs `job` on the command line's arguments. Returns the exit code: 2 for a user's mistake, 1 for a fault."""
    arguments = parser.parse_args()
    if arguments.json:
        _restore_stderr()
    try:
        result = job(arguments)
    except (RecmillError, OSError) as error:
        print_error(error)
        return 2
    except ModuleNotFoundError as error:
        print_error(f"{sys.executable} lacks what this job needs ({error}). See docs/install.md.")
        return 2
    except Exception:
        print_traceback()
        return 1
    if arguments.json:
        print(json.dumps(result))
    return 0


def _restore_stderr() -> None:
    """spark-submit merges a script's stderr into its stdout, which would spoil the JSON. On Linux, this undoes that."""
    if "PYSPARK_GATEWAY_PORT" in os.environ:
        with suppress(OSError):
            os.dup2(os.open(f"/proc/{os.getppid()}/fd/2", os.O_WRONLY | os.O_APPEND), 2)
