"""An fsspec file system, `faulty://`, on which a chosen write goes wrong halfway, in whichever process makes it.

The faults are set, and recorded once they have happened, in files beside the store, which every process can see.
"""

import errno
import json
import os
import re
import signal
import time
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem


def set_faults(folder, **faults):
    """Sets faults as `action=regex`. The action strikes halfway through the first write to a path that matches.

    The actions are `full` (the disk then stays full), `stall`, `kill_executor`, and any other `kill…`, which kills
    the writing process.
    """
    Path(folder, "fault.json").write_text(json.dumps(faults))


def triggered_faults(folder):
    """The actions that have happened, sorted."""
    return sorted(path.suffix[1:] for path in Path(folder).glob("triggered.*"))


class FaultyDisk(LocalFileSystem):
    protocol = "faulty"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("faulty://"))

    def _open(self, path, mode="rb", **options):
        file = super()._open(path, mode, **options)
        folder = Path(path.rpartition("/store/")[0])
        if "w" not in mode or not (folder / "fault.json").exists():
            return file
        faults = json.loads((folder / "fault.json").read_text())
        for action, pattern in faults.items():
            if re.search(pattern, path) and _is_first_to_create(folder / f"triggered.{action}"):
                return _FaultyFile(file, action)
        if "full" in faults and "full" in triggered_faults(folder):
            return _FaultyFile(file, "full")
        return file


def _is_first_to_create(marker):
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class _FaultyFile:
    def __init__(self, file, action):
        self.file = file
        self.action = action

    def __getattr__(self, name):
        return getattr(self.file, name)

    def write(self, content):
        content = bytes(content)
        half = len(content) // 2
        self.file.write(content[:half])
        self.file.flush()
        if self.action == "full":
            raise OSError(errno.ENOSPC, "No space left on device")
        if self.action.startswith("kill_executor"):
            os.kill(_executor_pid(), signal.SIGKILL)
        if self.action.startswith("kill"):
            os.kill(os.getpid(), signal.SIGKILL)
        if self.action == "stall":  # for longer than a test waits, so that only another attempt can end the job
            time.sleep(700)
        return self.file.write(content[half:])


def _executor_pid():
    """A Python worker's parent is Spark's daemon, whose parent is the executor's JVM."""
    pid = int(Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(")")[2].split()[1])
    assert b"CoarseGrainedExecutorBackend" in Path(f"/proc/{pid}/cmdline").read_bytes()
    return pid


fsspec.register_implementation("faulty", FaultyDisk, clobber=True)
