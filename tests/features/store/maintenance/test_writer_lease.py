"""Only one process at a time holds a store's lease, whether others race for it, die or stand still."""

import json
import subprocess
import sys
import time

import pytest

from features.io.locations import Location
from features.runtime.errors import RecmillError
from features.store.maintenance import writer_lease
from features.store.maintenance.writer_lease import hold_writer_lease, read_leases

HOLDER_SCRIPT = """
import sys
from features.io.locations import Location
from features.store.maintenance.writer_lease import hold_writer_lease
with hold_writer_lease(Location.of(sys.argv[1]), "fg") as lease:
    print(lease.job, flush=True)
    sys.stdin.read()
"""
RIVAL_SCRIPT = """
import os, sys, time
from features.runtime.errors import RecmillError
from features.io.locations import Location
from features.store.maintenance.writer_lease import hold_writer_lease
print(flush=True)
sys.stdin.read()  # so that all rivals start together
turns = 0
while turns < 15:
    try:
        with hold_writer_lease(Location.of(sys.argv[1]), "fg"):
            os.mkdir(sys.argv[2])  # fails if another rival holds the lease too
            time.sleep(0.002)
            os.rmdir(sys.argv[2])
            turns += 1
    except RecmillError as error:
        assert "Cannot write" not in str(error), error
"""


def start_python(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize("scheme", ["", "local://"])
def test_a_second_writer_is_refused_until_the_first_is_killed(tmp_path, scheme):
    root = Location.of(f"{scheme}{tmp_path}")
    with start_python(HOLDER_SCRIPT, f"{scheme}{tmp_path}") as holder:
        job = holder.stdout.readline().strip()
        with (
            pytest.raises(RecmillError, match=f"recmill fg is writing to .*process {holder.pid}"),
            hold_writer_lease(root, "gc"),
        ):
            pass
        holder.kill()
    with hold_writer_lease(root, "gc") as lease:
        assert (lease.replaces, lease.needs_cleanup) == ([job], True)
    with hold_writer_lease(root, "gc") as third:  # the second did not clean up, so the third inherits that duty
        assert third.replaces == sorted([job, lease.job])
        third.needs_cleanup = False
    assert read_leases(root) == {}


def test_no_two_writers_that_race_hold_the_store_together(tmp_path):
    rivals = [start_python(RIVAL_SCRIPT, tmp_path / "store", tmp_path / "inside") for _ in range(3)]
    for rival in rivals:
        rival.stdout.readline()
    for rival in rivals:
        rival.stdin.close()
    assert [rival.wait(120) for rival in rivals] == [0] * 3


def test_a_writer_on_another_machine_holds_until_its_lease_ends_and_then_cannot_commit(tmp_path):
    root = Location.of(tmp_path)
    with hold_writer_lease(root, "fg") as first:
        (path,) = tmp_path.glob("_writers/*")
        record = json.loads(path.read_text()) | {"machine": "another", "pid": 2**22 + 1}
        path.write_text(json.dumps(record))
        with pytest.raises(RecmillError, match=r"its claim ends in 1\d\d s"), hold_writer_lease(root, "fg"):
            pass
        first.require_held()
        path.write_text(json.dumps(record | {"renewed": time.time() - writer_lease.LEASE_SECONDS - 1}))
        with hold_writer_lease(root, "fg") as second:
            path.write_text(json.dumps(record))  # as if it had woken in the middle of a renewal
            second.require_held()
            with pytest.raises(RecmillError, match="has lost its claim"):
                first.require_held()


def test_a_lease_is_renewed_and_a_newer_format_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(writer_lease, "RENEWAL_SECONDS", 0.01)
    root = Location.of(tmp_path)
    renewal_times = set()
    with hold_writer_lease(root, "fg") as lease:
        for _ in range(2000):
            lease.require_held()
            renewal_times |= {record.renewed for record in read_leases(root).values()}
            if len(renewal_times) > 3:
                break
            time.sleep(0.005)
    assert len(renewal_times) > 3
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "_writers").mkdir()
    (tmp_path / "_writers/claim-x-0.json").write_text('{"format_version": 2}')
    with pytest.raises(RecmillError, match="format version 2.*Upgrade"), hold_writer_lease(root, "fg"):
        pass
