"""`recmill gc` removes only what nothing needs, and `recmill status` describes the store as it is."""

import json
import os
import shutil
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from features.runtime.errors import RecmillError
from features.store.maintenance import orphan_files
from tests.support.commands import recmill_command
from tests.support.project import MIDNIGHT, Project, nth_day
from tests.support.zch_oracle import assert_torchrec_agrees

DAYS = 20
FEATURES = {
    "user": {"type": "id", "zch": {"size": 100, "min_count": 2}},
    "price": {"type": "raw"},
    "size": {"type": "raw"},
    "shop": {"type": "id", "hash_bucket_size": 64, "default": "none"},
    "visits": {"type": "count", "by": "user"},
}


def write_day(project, day):
    """On the last day prices double, half of them go missing, and one shop takes over."""
    rng, last = np.random.default_rng(day), day == DAYS - 1
    project.day(
        nth_day(day),
        ts=np.full(400, MIDNIGHT + day * 86_400),
        user=rng.integers(150, size=400) + 20 * day,
        price=pa.array(rng.lognormal(0, 0.5, 400) * (1 + last), mask=np.arange(400) < (200 if last else 40)),
        size=["?", *map(str, rng.normal(size=399))],
        shop=pa.array(rng.integers(2 if last else 20, size=400), mask=np.arange(400) % 4 == 3),
    )


@pytest.fixture(scope="module")
def built(spark, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("built"))
    for day in range(DAYS):
        write_day(project, day)
    project.configure(source={"path": "events/{dt}", "time": "ts", "max_rejects": 0.01}, features=FEATURES).fg()
    return project


@pytest.fixture
def shop(built, tmp_path):
    return built.copy_to(tmp_path)


def size_of(project):
    return sum(path.stat().st_size for path in (project.folder / "store").rglob("*.parquet"))


def test_retention_keeps_what_later_days_need(built, shop):
    shop.configure(retention={"days": 4, "map_days": 2})
    before, size = shop.snapshot(), size_of(shop)
    planned = shop.gc(dry_run=True)
    assert shop.snapshot() == before
    assert shop.gc() == planned
    assert planned["expired_days"] == [nth_day(day) for day in range(16)]
    assert planned["expired_maps"] == [nth_day(day) for day in range(17)]
    assert planned["bytes"] > size - size_of(shop) > 0
    assert shop.gc()["files"] == 0
    assert set(shop.rows()["dt"]) == {nth_day(day) for day in range(16, DAYS)}
    for folder in ("zch/user", "past/visits"):  # day 14 has the snapshot that the later ones build on
        assert {path.name[:10] for path in (shop.folder / "store" / folder).iterdir()} == set(
            map(nth_day, range(14, DAYS))
        )
    assert shop.fg()["days"] == shop.fg(day=nth_day(3))["days"] == []

    assert shop.fg(start=nth_day(18), rebuild=True)["stale"] == []
    assert shop.rows(nth_day(19)) == built.rows(nth_day(19))
    shop.fg(day=nth_day(16), rebuild=True)
    assert shop.rows(nth_day(16))["visits"] == built.rows(nth_day(16))["visits"]
    with pytest.raises(
        RecmillError, match=f"visits needs the events before {nth_day(9)}.*--start {nth_day(0)} --rebuild"
    ):
        shop.fg(day=nth_day(9), rebuild=True)


def test_gc_removes_leftovers_and_nothing_of_the_users(built, shop):
    shop.fg(start=nth_day(18), rebuild=True)
    strays = [
        f"features/dt={nth_day(3)}/part-00000-0123456789ab0-abcdef.parquet",
        f"features/dt={nth_day(3)}/_draft-01234567-_manifest-000002.json",
        f"zch/user/{nth_day(3)}-0123456789ab0-00000.parquet",
        "sides/0-all-0123456789ab0/part-00000-00000.parquet",
        "fitted/000009-0123456789ab0.json",
        "_staging/0123456789ab/x.arrow",
    ]
    users = ["notes.txt", "zch/user/README", f"features/dt={nth_day(3)}/_SUCCESS", "checkpoints/test/_mine.json"]
    for name in strays + users:
        shop.write(f"store/{name}", "x")
    replaced = 2 * (1 + 1 + 4)  # for each day a manifest, a map and four parts of state
    assert shop.gc()["files"] == len(strays) + replaced
    assert [name for name in strays + users if (shop.folder / "store" / name).exists()] == users
    assert shop.rows() == built.rows()
    assert (shop.owners(nth_day(19), "user") == built.owners(nth_day(19), "user")).all()


def test_gc_removes_a_scoring_jobs_files_once_they_have_lain_for_a_day(shop):
    names = ["_staging-0123456789ab", "_staging-ba9876543210", "_staging-mine"]
    for name, hours in zip(names, (25, 23, 25), strict=True):
        os.utime(shop.write(f"store/scores/{name}/x.parquet", "x"), (time.time() - 3600 * hours,) * 2)
    assert shop.gc(dry_run=True)["files"] == shop.gc()["files"] == 1
    assert sorted(own.name for own in (shop.folder / "store/scores").iterdir()) == names[1:]


def test_after_an_interrupted_gc_the_next_job_removes_the_expired_rows(shop, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(orphan_files, "remove_files", lambda *_: 1 / 0)
        shop.gc("retention.days=1")
    assert shop.status()["writer"] | {"host": ""} == {"command": "gc", "host": "", "pid": os.getpid(), "alive": False}
    shop.fg()
    assert set(shop.rows()["dt"]) == {nth_day(19)}


def test_status_agrees_with_the_partitions(built):
    status, rows, owners = (
        built.status(),
        built.rows(nth_day(19)),
        [set(built.owners(nth_day(d), "user")) for d in (18, 19)],
    )
    assert [(day["day"], day["rows"], day["rejects"], day["state"]) for day in status["days"]] == [
        (nth_day(day), 399, 1, "ready") for day in range(DAYS)
    ]
    assert status["tables"] == {
        "user": {
            "size": 100,
            "occupied": 80,
            "occupancy": 0.8,
            "admitted": len(owners[1] - owners[0]),
            "evicted": len(owners[0] - owners[1]),
            "unknown_share": rows["user"].count(99) / 399,
        }
    }
    features = status["features"]
    assert (features["price"]["null_rate"], features["price"]["null_rate_before"]) == (199 / 399, 39 / 399)
    assert (features["shop"]["null_rate"], features["size"]["null_rate"]) == (100 / 399, 0)
    assert min(features["price"]["drift"], features["shop"]["drift"]) > 1
    assert max(features["size"]["drift"], features["click"]["drift"]) < 0.05
    assert built.status(day=nth_day(18))["features"]["price"]["drift"] < 0.05
    assert built.status(end=nth_day(0))["features"]["price"]["drift"] is None


def test_status_and_gc_print_their_results(shop, tmp_path_factory):
    write_day(shop, 17), write_day(shop, 21)
    assert json.loads(recmill_command("gc", shop.path, "--set", "retention.days=18", "--json").stdout)["files"] == 6
    shown = " ".join(recmill_command("status", shop.path, env=os.environ | {"COLUMNS": "100"}).stdout.split())
    for expected in (
        f"has 18 days with 7,182 rows. day rows rejects state {'─' * 3}",
        f"{nth_day(0)}..{nth_day(1)} 798 2 expired {nth_day(2)}..{nth_day(7)} 2,394 6 ready",
        f"{nth_day(17)} 399 1 changed: its files have changed",
        f"{nth_day(20)} missing {nth_day(21)} not built",
        "user 100 80.0%",
        "price 49.9% 9.8%",
    ):
        assert expected in shown
    empty = Project(tmp_path_factory.mktemp("empty"))
    assert "has 0 days" in recmill_command("status", empty.path).stdout


def test_a_map_in_a_newer_format_is_refused(shop):
    path = max((shop.folder / "store/zch/user").iterdir())
    pq.write_table(pq.read_table(path).replace_schema_metadata({"recmill.format_version": "2"}), path)
    with pytest.raises(RecmillError, match="has format version 2.*Upgrade recmill"):
        shop.owners(nth_day(19), "user")


def test_a_backfill_from_before_the_oldest_map_leaves_the_newest_map_as_it_was(built, shop):
    shop.gc("retention.map_days=2")
    shop.fg("job.chunk_days=3", start=nth_day(15), rebuild=True)
    for day, mapped in ((15, 17), (16, 17), (17, 17), (19, 19)):
        assert (
            shop.manifest(nth_day(day)).maps["user"].fingerprint
            == built.manifest(nth_day(mapped)).maps["user"].fingerprint
        )
    assert min(assert_torchrec_agrees(shop, "user", since=nth_day(15))) > 0


def test_gc_keeps_what_mends_stale_days_and_a_bare_rebuild_leaves_expired_ones(shop):
    shop.configure(retention={"days": 2}).day(
        nth_day(15), ts=[MIDNIGHT + 15 * 86_400], user=[1], price=[1], size=[1], shop=[1]
    )
    shop.fg(day=nth_day(15))
    assert shop.gc()["expired_days"][-1] == nth_day(15)
    assert shop.fg(start=nth_day(0))["stale"] == []
    shop.gc()
    shutil.rmtree(shop.folder / "events" / nth_day(0))
    assert shop.fg(rebuild=True)["days"] == [nth_day(18), nth_day(19)]
