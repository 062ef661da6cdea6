"""Three ways to run the `recmill` command, the cheapest first. Each returns a `subprocess.CompletedProcess`."""

import logging
import os
import subprocess
import sys
import warnings
from contextlib import chdir
from unittest.mock import patch

from typer.testing import CliRunner

from recmill.cli import app
from tests.support.forking import ForkedProcess
from tests.support.spark import FAST_SUBMIT_ARGUMENTS


def recmill_in_process(*arguments, cwd=None, env=None):
    """Runs the command in this process, on the tests' Spark session. An unexpected exception is raised."""
    arguments = [str(argument) for argument in arguments]
    disabled_level = logging.root.manager.disable
    environment = dict(os.environ if env is None else env)
    try:
        with chdir(cwd or "."), patch.dict(os.environ, environment, clear=True), warnings.catch_warnings():
            result = CliRunner().invoke(app, arguments, prog_name="recmill", catch_exceptions=False)
    finally:
        logging.disable(disabled_level)  # the command silences the libraries' logs
    return subprocess.CompletedProcess(arguments, result.exit_code, result.stdout, result.stderr)


def start_recmill(*arguments, module="recmill", cwd=None, env=None):
    """Starts the command in a forked process, and returns that. `module` may be a script that wraps the command."""
    environment = dict(os.environ if env is None else env)
    if not any(str(argument).startswith("--master") for argument in arguments):
        environment["PYSPARK_SUBMIT_ARGS"] = FAST_SUBMIT_ARGUMENTS
    return ForkedProcess(module, *arguments, cwd=cwd, env=environment)


def recmill_in_fork(*arguments, module="recmill", cwd=None, env=None):
    """Runs the command in a forked process, which starts its own JVM if it needs Spark."""
    if env and any(name.startswith("PYTHON") and value != os.environ.get(name) for name, value in env.items()):
        # Python reads these variables only as it starts.
        return recmill_in_new_interpreter(*arguments, cwd=cwd, env=env)
    with start_recmill(*arguments, module=module, cwd=cwd, env=env) as process:
        return subprocess.CompletedProcess(process.args, process.wait(), process.stdout, process.stderr)


def recmill_in_new_interpreter(*arguments, cwd=None, env=None):
    """Runs the command as a user does, for tests of start-up and imports."""
    command = [sys.executable, "-P", "-m", "recmill", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=600)
