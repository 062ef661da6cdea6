"""Runs a page's shell and Python fences as a reader's terminal would, but without starting an interpreter for each.

Bash runs the script. In it, `recmill` is a function that hands its arguments to this process, which has the libraries
imported and the tests' Spark session open.
"""

import io
import os
import re
import signal
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack, chdir, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from unittest.mock import patch

from tests.docs.pages import PageError
from tests.support.commands import recmill_in_fork, recmill_in_process, start_recmill
from tests.support.paths import ROOT
from tests.support.servers import eventually, free_port, http_request
from tests.support.spark import spark_environment

DEFAULT_PORTS = {"serve": "8000", "ui": "5000"}
BACKGROUND_COMMAND = re.compile(r"\brecmill ((?:.|\\\n)*?[^&])&[ \t]*(?:#.*)?$", re.MULTILINE)
PRELUDE = """
_save_state() { printf '%s\\0' "$PWD" "$@" > "$_scratch/arguments"; env -0 > "$_scratch/environment"; }
_call() {
    local status
    _save_state "$@"
    echo call >&"$_requests"
    read -r status <&"$_replies"
    cat "$_scratch/stderr" >&2 || true
    cat "$_scratch/stdout" || true
    return "$status"
}
recmill() { _call foreground "$@"; }
recmill_in_background() { _call background "$@"; }
kill() { _call kill; }
trap 'echo $? >> "$_scratch/failures"' ERR
trap '_save_state; echo exit >&"$_requests"' EXIT
"""


class Terminal(ExitStack):
    """Keeps the folder, variables and background processes from one fence to the next, and ends them on exit."""

    def __init__(self, folder, scratch):
        super().__init__()
        self.folder = folder
        self._scratch = scratch
        self._environment = spark_environment() | {"PYTHONPATH": str(ROOT), "no_proxy": "localhost,127.0.0.1"}
        self._python_variables = {"__name__": "__main__"}
        self._ports = defaultdict(free_port)
        self._background = []

    def background_output(self):
        return "".join(process.stderr + process.stdout for process in self._background)

    def run_python(self, code):
        """Returns what the code prints."""
        output = io.StringIO()
        with (
            chdir(self.folder),
            patch.dict(os.environ, self._environment, clear=True),
            patch.object(sys, "path", [str(self.folder), *sys.path]),
            redirect_stdout(output),
            redirect_stderr(output),
        ):
            exec(self._with_free_ports(code), self._python_variables)
        return output.getvalue()

    def run_shell(self, script, expected_code=0):
        """Returns the script's output. Raises unless all commands exit with 0, or just one with `expected_code`."""
        script = BACKGROUND_COMMAND.sub(r"recmill_in_background \1", self._with_free_ports(script))
        (self._scratch / "failures").write_text("")
        exit_code, recmill_codes = self._run_bash(script if expected_code else f"set -e\n{script}")
        self.folder, _, self._environment = self._saved_state()
        output = (self._scratch / "output").read_text(errors="replace")

        failures = [int(code) for code in (self._scratch / "failures").read_text().split()]
        handles_failures = re.search(r"\|\||\b(if|while|until) ", script)
        if not (failures or handles_failures):  # bash reports no failure before && or |
            failures = list(filter(None, recmill_codes))
        if not failures and exit_code:
            failures = [exit_code]
        if failures != ([expected_code] if expected_code else []):
            raise PageError(f"expected exit code {expected_code}, and got {failures or 0}:\n{output}")
        return output

    def _with_free_ports(self, text):
        return re.sub(r"(localhost|127\.0\.0\.1):(\d+)", lambda match: f"127.0.0.1:{self._ports[match[2]]}", text)

    def _run_bash(self, script):
        """Returns bash's exit code, and that of each `recmill` command."""
        request_reader, request_writer = os.pipe()
        reply_reader, reply_writer = os.pipe()
        variables = f"_scratch='{self._scratch}' _requests={request_writer} _replies={reply_reader}"
        with open(self._scratch / "output", "w") as output:
            bash = subprocess.Popen(
                ["bash", "-c", variables + PRELUDE + script],
                cwd=self.folder,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=(request_writer, reply_reader),
                start_new_session=True,
            )
        self.callback(_kill_group, bash)
        os.close(request_writer)
        os.close(reply_reader)
        recmill_codes = []
        with open(request_reader) as requests, open(reply_writer, "w") as replies:
            while requests.readline() == "call\n":
                result = self._answer_call()
                (self._scratch / "stdout").write_text(result.stdout)
                (self._scratch / "stderr").write_text(result.stderr)
                recmill_codes.append(result.returncode)
                print(result.returncode, file=replies, flush=True)
        return bash.wait(), recmill_codes

    def _saved_state(self):
        """The folder, arguments and exported variables that bash last wrote down."""
        folder, *arguments = (self._scratch / "arguments").read_text().split("\0")[:-1]
        variables = (self._scratch / "environment").read_text().split("\0")[:-1]
        return Path(folder), arguments, dict(variable.split("=", 1) for variable in variables)

    def _answer_call(self):
        folder, (mode, *arguments), environment = self._saved_state()
        if mode == "foreground":
            if arguments and arguments[0] in DEFAULT_PORTS and "--help" not in arguments:
                raise PageError(f"`recmill {arguments[0]}` does not return. End its line with &.")
            if "--nproc" in arguments:  # ranks write to the process's stderr, which only a fork captures
                return recmill_in_fork(*arguments, cwd=folder, env=environment)
            with patch("recmill.examples.datasets._download", side_effect=PageError("tests download nothing.")):
                return recmill_in_process(*arguments, cwd=folder, env=environment)
        if mode == "background":
            self._start_in_background(arguments, folder, environment)
        else:
            for process in self._background:
                process.signal_group(signal.SIGTERM)
                process.wait()
        return subprocess.CompletedProcess(arguments, 0, "", "")

    def _start_in_background(self, arguments, folder, environment):
        """Starts the command in a fork. A server gets a free port on loopback, and is waited for."""
        port = None
        if arguments[0] in DEFAULT_PORTS:
            shown_port = re.search(r"--port[ =](\d+)", " ".join(arguments))
            port = self._ports[shown_port[1] if shown_port else DEFAULT_PORTS[arguments[0]]]
            arguments = [*arguments, "--port", port]  # the last of a repeated option counts
        if arguments[0] == "serve":
            arguments += ["--host", "127.0.0.1"]
        process = self.enter_context(start_recmill(*arguments, cwd=folder, env=environment))
        self._background.append(process)
        if port:
            eventually(lambda: process.poll() is not None or http_request(port, "/health")[0] == 200)
            if process.poll() is not None:
                raise PageError(f"the server did not start:\n{process.stderr}")


def _kill_group(bash):
    """Ends bash, and whatever it left running in the background."""
    with suppress(ProcessLookupError):
        os.killpg(bash.pid, signal.SIGKILL)
    bash.wait()
