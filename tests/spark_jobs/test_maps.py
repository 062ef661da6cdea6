"""ZCH maps as the job builds and uses them."""

from datetime import date

import numpy as np
import pyarrow as pa
import pytest

from features.columns.days import day_to_number
from features.runtime.errors import RecmillError
from features.store.zch_maps import MapFiles
from features.zch.policy import ZchSpec
from spark_jobs.feature_job import build_pass
from spark_jobs.runtime import tasks
from spark_jobs.stages import map_lookup, partition_writer
from tests.support.project import DAY1, DAY2, DAY3, MIDNIGHT, Project, hash_key, nth_day
from tests.support.zch_oracle import assert_torchrec_agrees
from tests.zch_model import ADMISSIONS, EVICTIONS, DictTable

DAYS = 17
TWO_PARTS = {"size": 2**21 + 2**16, "buckets": 33}
POLICIES = {
    f"t{n}": {"size": 36, "buckets": 3} | eviction | ADMISSIONS[(n + n // len(EVICTIONS)) % len(ADMISSIONS)]
    for n, eviction in enumerate(EVICTIONS * 2)
}


def churning(project):
    rng, days = np.random.default_rng(0), []
    for day in range(DAYS):
        days.append((rng.zipf(1.3, 90) % 70 + 6 * day, MIDNIGHT + day * 86_400 + rng.integers(4, size=90)))
        for part in range(3):
            users, times = (column[part::3] for column in days[-1])
            project.write(f"events/{nth_day(day)}/{part}.parquet", {"user": users, "ts": times, "clicked": users % 2})
    features = {name: {"type": "id", "input": "user", "zch": spec} for name, spec in POLICIES.items()}
    project.configure(source={"path": "events/{dt}", "time": "ts"}, features=features)
    return days


@pytest.fixture(scope="module")
def ranged(spark, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("ranged"))
    days = churning(project)
    project.fg()
    return project, days


def fingerprints(project):
    return [{name: own.fingerprint for name, own in each.maps.items()} for each in project.store.manifests().values()]


@pytest.mark.parametrize("table", POLICIES)
def test_every_days_rows_follow_a_plain_dict(ranged, table):
    (project, days), model, rows = ranged, DictTable(ZchSpec(**POLICIES[table])), {}
    for day, (users, times) in enumerate(days):
        events = list(zip(map(hash_key, users), (times * 10**6).tolist(), strict=True))
        evicted, before = model.advance(day_to_number(date.fromisoformat(nth_day(day))), events), rows
        rows = {own: row for row, own in enumerate(project.owners(nth_day(day), table).tolist()) if own >= 0}
        assert rows.keys() == model.owners.keys()
        assert all(rows[own] == row for own, row in before.items() if own not in evicted)
        stored, record = project.rows(nth_day(day)), project.manifest(nth_day(day)).maps[table]
        assert stored[table] == [rows.get(own, own % 3 * 12 + 11) for own in stored[f"{table}__key"]]
        assert (record.occupied, record.admitted, record.evicted) == (
            len(rows),
            len(rows.keys() - before),
            len(evicted),
        )


def test_a_range_equals_day_by_day_at_another_parallelism(ranged, project, monkeypatch):
    churning(project)
    monkeypatch.setattr(tasks, "BYTES_PER_TASK", 1000)  # a task for each file
    monkeypatch.setattr("spark_jobs.stages.zch_maps.ROWS_PER_PART", 80)  # and five for the maps
    project.fg(end=DAY1), project.fg(end=DAY2), project.fg(end=nth_day(12))
    monkeypatch.undo()
    project.fg("job.chunk_days=1")
    assert fingerprints(project) == fingerprints(ranged[0])
    assert project.rows() == ranged[0].rows()


def test_features_that_share_a_table_share_its_map_and_its_counts(project):
    features = {"item": {"type": "id", "zch": {"size": 16, "min_count": 2}}}
    project.configure(features=features | {"other": {"type": "id", "embedding_name": "item"}})
    project.day(DAY1, item=["a", "b"], other=["c", "a"])
    project.fg()
    own = project.owners(DAY1, "item").tolist().index(hash_key("a"))
    assert (project.rows()["item"], project.rows()["other"]) == ([own, 15], [15, own])
    assert list(project.manifest(DAY1).maps) == ["item"]


def test_a_table_grows_from_the_next_day_and_keeps_its_ids_and_counts(project, capsys):
    project.configure(features={"user": {"type": "id", "zch": {"size": 64, "buckets": 2, "min_count": 2}}})
    project.day(DAY1, user=[*range(30), *range(30), 100])
    project.fg()
    first = project.manifest(DAY1)
    project.configure(features={"user": {"type": "id", "zch": TWO_PARTS | {"min_count": 2}}})
    assert project.fg()["days"] == []
    assert "the zch settings of user have changed" in capsys.readouterr().err
    project.day(DAY2, user=[100, 101, 5])
    project.day(DAY3, user=[101])
    project.fg()
    assert project.manifest(DAY1) == first
    owners, record = project.owners(DAY3, "user"), project.manifest(DAY2).maps["user"]
    assert set(owners[owners >= 0]) == set(map(hash_key, [*range(30), 100, 101]))
    assert (len(record.layout.parts), record.admitted, record.evicted) == (2, 1, 0)
    assert_torchrec_agrees(project, "user")

    project.day(nth_day(3), user=[5])
    project.fg("features.user.zch={size: 5}")
    assert project.manifest(nth_day(3)).maps["user"].evicted == 32 - 4
    assert {hash_key(5), hash_key(100), hash_key(101)} < set(project.owners(nth_day(3), "user"))


def test_the_mean_count_is_the_whole_tables(project):
    project.configure(features={"user": {"type": "id", "zch": TWO_PARTS | {"min_mean_multiple": 1}}})
    users = np.arange(200).repeat(1 + np.arange(200) % 4)
    project.day(DAY1, user=[*users, *[1000] * 40])  # 540 events of 201 ids
    project.fg()
    owners = project.owners(DAY1, "user")
    assert set(owners[owners >= 0]) == {hash_key(user) for user in [*range(200), 1000] if user % 4 > 1 or user == 1000}


def skewed(project):
    """One user has half of the rows."""
    rng = np.random.default_rng(0)
    for day, part in np.ndindex(2, 3):
        users = np.where(rng.random(2000) < 0.5, 7, rng.integers(3000, size=2000))
        tags = pa.array([[str(tag) for tag in rng.integers(3000, size=user % 3)] for user in users])
        columns = {"user": pa.array(users, mask=users == 9), "friends": tags, "clicked": users % 2}
        project.write(f"events/{nth_day(day)}/{part}.parquet", columns)
    features = {"user": {"type": "id", "zch": TWO_PARTS | {"min_count": 2}}}
    features["friends"] = {"type": "id", "embedding_name": "user"}
    features["small"] = {"type": "id", "input": "user", "zch": {"size": 64}}
    return project.configure(features=features)


def test_a_map_too_large_for_an_executor_gives_the_same_rows_by_shuffle(project, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(partition_writer, "FILE_ROWS", 3000)
    asked, other = [], skewed(Project(tmp_path_factory.mktemp("other")))

    def spy(*arguments):
        asked.append(arguments[3])
        return map_lookup.look_up_by_shuffle(*arguments)

    monkeypatch.setattr(partition_writer, "look_up_by_shuffle", spy)
    skewed(project).fg(), other.fg("job.map_memory=1MB")
    assert asked == [["user"]]
    assert len(other.manifest(DAY2).files) == 2
    assert project.rows() == other.rows()
    assert other.manifest(DAY2).columns["user"].unknown > 0


def test_an_id_with_half_of_the_rows_sends_no_more_to_its_part_than_any_other(project, monkeypatch):
    from features.zch.counts import KEY_COUNT
    from spark_jobs.stages import zch_maps

    shuffled, shuffle = [], zch_maps.day_by_day

    def spy(contributions, *arguments):
        shuffled.extend(np.frombuffer(row.payload, KEY_COUNT) for row in contributions.where("unit < 2").collect())
        return shuffle(contributions, *arguments)

    monkeypatch.setattr(zch_maps, "day_by_day", spy)
    skewed(project).fg()
    records = np.concatenate(shuffled)
    own = records[records["key"] == hash_key(7)]
    assert len(own) == 6  # one for each input file
    assert own["count"].sum() > 5500


def test_the_workers_of_an_executor_map_one_copy_of_a_large_map(project, tmp_path, monkeypatch):
    skewed(project).fg()
    monkeypatch.setenv("SPARK_LOCAL_DIRS", str(tmp_path))
    for day in (DAY1, DAY2):
        record = project.manifest(day).maps["user"]
        first = map_lookup.load_map(MapFiles(project.store.root, "user"), record)
        second = map_lookup.load_map(MapFiles(project.store.root / "not read", "user"), record)
        assert [first.base.filename] == [second.base.filename] == list(tmp_path.glob("recmill-map-user/*.keys"))
        np.testing.assert_array_equal(second, project.owners(day, "user"))


def test_a_days_changes_that_lack_a_row_stop_the_job_before_it_commits(project, monkeypatch):
    def build_maps(*arguments, real=build_pass.build_maps):
        maps = real(*arguments)
        chain = maps[max(maps)]["user"].chain
        assert len(chain) == 5
        files = MapFiles(project.store.root, "user")
        link = files.read_link(chain[3], 0)  # one that no task begins at
        next(project.folder.glob(f"store/zch/user/{chain[3]}-*")).unlink()
        files.write_link(chain[3], 0, link[1:])
        return maps

    for day in range(5):
        users = np.arange(500) if not day else np.arange(3) + 1000 * day
        project.write(f"events/{nth_day(day)}/part.parquet", {"user": users, "clicked": users % 2})
    project.configure(source={"path": "events/{dt}"}, features={"user": {"type": "id", "zch": {"size": 2048}}})
    monkeypatch.setattr(build_pass, "build_maps", build_maps)
    with pytest.raises(RecmillError, match="is not the one committed"):
        project.fg()
    assert not project.store.manifests()
