"""An fsspec file system, `faulty://`, on which a chosen write goes wrong halfway, in whichever process makes it.

A test sets the fault by writing `fault.json` beside the store.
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
    """Each action, with a pattern of the path whose first write it befalls. A full disk stays full."""
    Path(folder, "fault.json").write_text(json.dumps(faults))


def struck(folder):
    return sorted(path.suffix[1:] for path in Path(folder).glob("struck.*"))


class FaultyDisk(LocalFileSystem):
    protocol = "faulty"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("faulty://"))

    def _open(self, path, mode="rb", **options):
        file, folder = super()._open(path, mode, **options), Path(path.rpartition("/store/")[0])
        faults = json.loads(text.read_text()) if "w" in mode and (text := folder / "fault.json").exists() else {}
        for action, pattern in faults.items():
            if re.search(pattern, path) and _first_time(folder / f"struck.{action}"):
                return _Faulty(file, action, folder)
        return _Faulty(file, "full", folder) if "full" in faults and "full" in struck(folder) else file


def _first_time(marker):
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class _Faulty:
    def __init__(self, file, action, folder):
        self.file, self.action, self.folder = file, action, folder

    def __getattr__(self, name):
        return getattr(self.file, name)

    def write(self, content):
        content = bytes(content)
        self.file.write(content[: len(content) // 2]), self.file.flush()
        if self.action == "full":
            raise OSError(errno.ENOSPC, "No space left on device")
        if self.action.startswith("kill_executor"):  # a worker's parent is the daemon, whose parent is the JVM
            executor = int(Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(")")[2].split()[1])
            assert b"CoarseGrainedExecutorBackend" in Path(f"/proc/{executor}/cmdline").read_bytes()
            os.kill(executor, signal.SIGKILL)
        if self.action.startswith("kill"):
            os.kill(os.getpid(), signal.SIGKILL)
        if self.action == "stall":  # for longer than a test waits, so that only another attempt can end the job
            time.sleep(700)
        return self.file.write(content[len(content) // 2 :])


fsspec.register_implementation("faulty", FaultyDisk, clobber=True)
