"""One writer at a time.

A writer publishes a claim and then looks for others, so of two that start together at least one sees the other. That
needs no lock, rename or conditional write of the storage: only that a new file shows in the next listing.
"""

import os
import random
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from features.io.locations import DRAFT_PREFIX, Location
from features.runtime.errors import RecmillError
from features.runtime.sections import fingerprint
from features.store.manifest import Versioned

LEASE_SECONDS = 180
RENEWAL_SECONDS = 20
ATTEMPTS = 5

_held_here = set[str]()


class LeaseRecord(Versioned):
    job: str
    command: str
    host: str
    machine: str
    """The same for two processes only if they agree on what a process id means."""
    pid: int
    renewed: float
    replaces: list[str]
    """Dead writers, whose leftovers it must remove."""

    @property
    def alive(self) -> bool:
        if time.time() > self.renewed + LEASE_SECONDS:
            return False
        if self.machine != machine_id():
            return True
        return self.job in _held_here if self.pid == os.getpid() else is_running(self.pid)


def read_leases(root: Location) -> dict[str, LeaseRecord]:
    """By file name."""
    folder = root / "_writers"
    while True:
        with suppress(FileNotFoundError):  # one was renewed between the listing and the reading
            names = [info.base_name for info in folder.all_children() if info.base_name.startswith("claim-")]
            return {name: LeaseRecord.read(folder / name) for name in names}


class WriterLease:
    def __init__(self, root: Location, command: str) -> None:
        self.root, self.folder, self.command = root, root / "_writers", command
        self.job, self.replaces = uuid.uuid4().hex[:12], list[str]()
        self.untidy = False
        """While this is set the claim outlives its holder, which tells the next writer to clean up."""
        self._renewals, self._mutex = 0, threading.Lock()

    def held(self) -> bool:
        with self._mutex:
            found = read_leases(self.root).values()
        return any(own.job == self.job for own in found) and not any(self.job in other.replaces for other in found)

    def confirm(self) -> None:
        """To be called before anything is committed or removed."""
        if not self.held():
            raise RecmillError(
                f"This job has lost its claim on {self.root}, as happens if it stands still for {LEASE_SECONDS} s and "
                "another job starts. It has stopped. Run it again."
            )

    @property
    def _file(self) -> Location:
        return self.folder / f"claim-{self.job}-{self._renewals}.json"

    def _publish(self) -> None:
        record = LeaseRecord(
            job=self.job,
            command=self.command,
            host=socket.gethostname(),
            machine=machine_id(),
            pid=os.getpid(),
            renewed=time.time(),
            replaces=self.replaces,
        )
        self._file.publish(record.encode())

    def _take(self) -> None:
        for _ in range(ATTEMPTS):
            earlier = read_leases(self.root)
            if rival := next((other for other in earlier.values() if other.alive), None):
                raise RecmillError(
                    f"recmill {rival.command} is writing to {self.root}: process {rival.pid} on {rival.host}. Wait for "
                    f"it. If it has died, its claim ends in {rival.renewed + LEASE_SECONDS - time.time():.0f} s."
                )
            self.replaces = sorted({job for dead in earlier.values() for job in (dead.job, *dead.replaces)})
            with suppress(FileNotFoundError):  # a writer that has just ended took the folder away
                self.folder.make_folder()
                self._publish()
                # A listing that lacks this claim could lack a rival's too.
                if read_leases(self.root).keys() - earlier.keys() == {self._file.name}:
                    self.untidy = bool(earlier)
                    for info in self.folder.children():
                        if info.base_name in earlier or info.base_name.startswith(DRAFT_PREFIX):
                            (self.folder / info.base_name).remove()
                    return
                self._file.remove()
            time.sleep(random.random() / 2)
        raise RecmillError(
            f"Other jobs keep trying to write to {self.root}, or its listings leave out new files. Run one at a time."
        )

    def _renew_until(self, ended: threading.Event) -> None:
        while not ended.wait(RENEWAL_SECONDS):
            with self._mutex:
                old = self._file
                try:
                    if not old.exists():
                        return
                    self._renewals += 1
                    self._publish()
                except OSError:  # the lease outlasts several failures
                    self._renewals -= self._file != old
                    continue
                with suppress(OSError):
                    old.remove()

    def _release(self) -> None:
        for info in self.folder.all_children():
            if self.job in info.base_name:
                (self.folder / info.base_name).remove()
        if not self.root.scheme:
            self.folder.remove_if_empty()


@contextmanager
def hold_writer_lease(root: Location, command: str) -> Iterator[WriterLease]:
    claim, existed, ended = WriterLease(root, command), root.exists(), threading.Event()
    renewing = threading.Thread(target=claim._renew_until, args=(ended,), daemon=True)
    _held_here.add(claim.job)
    try:
        try:
            claim._take()
        except OSError as error:
            raise RecmillError(f"Cannot write to the store {root}: {error}") from None
        renewing.start()
        yield claim
    finally:
        ended.set()
        if renewing.is_alive():
            renewing.join()
        with suppress(OSError):  # whatever stopped the job is the error to report
            if not claim.untidy:
                claim._release()
            if not existed and not root.scheme:
                root.remove_if_empty()
        _held_here.discard(claim.job)


def machine_id() -> str:
    try:
        return fingerprint([Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")])
    except OSError:
        return fingerprint([socket.gethostname(), uuid.getnode()])


def is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except ProcessLookupError:
        return False
    except OSError:  # it is another user's, or there is no /proc
        return True
