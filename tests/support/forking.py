"""Runs `python -m MODULE` in a real, separate process that has no libraries to import.

A new interpreter needs about 15 s for torch, torchrec and MLflow. These processes are forks of multiprocessing's fork
server, which is itself a fork of pytest's process, taken after the test modules were imported and before any test ran.
The ranks of `nproc` come from the same server.

A fork cannot show what a command imports or does at start-up, and it shares pytest's hash seed.
"""

import atexit
import logging
import multiprocessing
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import warnings
from contextlib import suppress
from multiprocessing import connection, forkserver, resource_tracker
from pathlib import Path


def start_fork_server():
    """Starts multiprocessing's fork server as a fork of this process, where it would start a new interpreter."""
    resource_tracker.ensure_running()
    address = connection.arbitrary_address("AF_UNIX")
    alive_reader, alive_writer = os.pipe()  # the server ends once no process holds the writing end
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        pid = os.fork()
        if pid == 0:
            try:
                os.close(alive_writer)
                _undo_pytest_capture()
                forkserver.main(listener.detach(), alive_reader, preload=[])
            finally:
                os._exit(0)
    os.close(alive_reader)
    server = forkserver._forkserver
    server._forkserver_address = address
    server._forkserver_alive_fd = alive_writer
    server._forkserver_pid = pid


def _undo_pytest_capture():
    """Sends logs and warnings to stderr, and not to the lists in which pytest collects them."""

    def show_warning(message, category, filename, lineno, file=None, line=None):
        sys.stderr.write(warnings.formatwarning(message, category, filename, lineno, line))

    logging.root.handlers.clear()
    warnings.showwarning = show_warning


class ForkedProcess:
    """Starts `python -m module arguments` in a new session, and has the methods of a `subprocess.Popen`.

    `stdout` and `stderr` are the text written so far. As a context manager, it kills its process group at the end.
    """

    def __init__(self, module, *arguments, cwd=None, env=None):
        self.args = [module, *map(str, arguments)]
        self._output = tempfile.TemporaryDirectory(prefix="forked-")
        self._stdout_path = Path(self._output.name, "stdout")
        self._stderr_path = Path(self._output.name, "stderr")
        self._stdout_path.touch()
        self._stderr_path.touch()
        environment = dict(os.environ if env is None else env)
        self._process = multiprocessing.get_context("forkserver").Process(
            target=_run_module,
            args=(self.args, cwd or os.getcwd(), environment, self._stdout_path, self._stderr_path),
            daemon=True,  # so that pytest does not wait at its exit for one that a failed test left running
        )
        self._process.start()
        self.pid = self._process.pid

    @property
    def stdout(self):
        return self._stdout_path.read_text()

    @property
    def stderr(self):
        return self._stderr_path.read_text()

    @property
    def returncode(self):
        """None while it runs, and minus the signal's number if a signal ended it."""
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=600):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout, self.stdout, self.stderr)
        return self.returncode

    def communicate(self, timeout=600):
        self.wait(timeout)
        return self.stdout, self.stderr

    def send_signal(self, number):
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def signal_group(self, number):
        """Signals the process and its descendants, as a terminal does on Ctrl-C."""
        with suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.returncode is None:
            self.signal_group(signal.SIGKILL)
            self.kill()  # it may not have made its group yet
            self.wait()


def _run_module(argv, cwd, environment, stdout_path, stderr_path):
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None  # TMPDIR is read again
    for number, stream, path in ((1, sys.stdout, stdout_path), (2, sys.stderr, stderr_path)):
        file = os.open(path, os.O_WRONLY | os.O_APPEND)
        os.dup2(file, number)
        os.dup2(file, stream.fileno())  # pytest's own stream, which libraries' log handlers hold

    multiprocessing.current_process().daemon = False  # a daemon may not have children
    if any(argument.startswith("--nproc") for argument in argv):
        start_fork_server()  # of its own, so that the ranks are its descendants and write to its output

    sys.argv = argv
    # runpy warns about a module that is imported already. A package must stay, as it runs its `__main__`.
    is_package = hasattr(sys.modules.get(argv[0]), "__path__")
    sys.modules.pop(f"{argv[0]}.__main__" if is_package else argv[0], None)
    try:
        runpy.run_module(argv[0], run_name="__main__", alter_sys=True)
    finally:
        atexit._run_exitfuncs()  # multiprocessing ends a child without them
