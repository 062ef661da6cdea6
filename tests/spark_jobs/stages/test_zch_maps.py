"""ZCH maps as the job builds them, against a plain dict."""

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
from tests.features.zch.dict_table import ADMISSIONS, EVICTIONS, DictTable
from tests.support.project import DAY1, DAY1_START, DAY2, DAY3, Project, hash_key, nth_day
from tests.support.zch_oracle import assert_torchrec_agrees

DAY_COUNT = 17
TWO_PARTS = {"size": 2**21 + 2**16, "buckets": 33}
POLICIES = {
    f"t{n}": {"size": 36, "buckets": 3} | eviction | ADMISSIONS[(n + n // len(EVICTIONS)) % len(ADMISSIONS)]
    for n, eviction in enumerate(EVICTIONS * 2)
}


def write_churning_log(project):
    """Each day brings new users and loses old ones. Returns each day's users and their times."""
    rng = np.random.default_rng(0)
    days = []
    for day in range(DAY_COUNT):
        days.append((rng.zipf(1.3, 90) % 70 + 6 * day, DAY1_START + day * 86_400 + rng.integers(4, size=90)))
        for part in range(3):
            users, times = (column[part::3] for column in days[-1])
            project.write(f"events/{nth_day(day)}/{part}.parquet", {"user": users, "ts": times, "clicked": users % 2})
    features = {name: {"type": "id", "input": "user", "zch": spec} for name, spec in POLICIES.items()}
    project.configure(source={"path": "events/{dt}", "time": "ts"}, features=features)
    return days


@pytest.fixture(scope="module")
def built_in_one_job(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("maps"))
    days = write_churning_log(project)
    project.fg()
    return project, days


def map_fingerprints(project):
    return [
        {name: record.fingerprint for name, record in manifest.maps.items()}
        for manifest in project.store.manifests().values()
    ]


@pytest.mark.parametrize("table", POLICIES)
def test_every_days_rows_follow_a_plain_dict(built_in_one_job, table):
    project, days = built_in_one_job
    oracle = DictTable(ZchSpec(**POLICIES[table]))
    row_by_key = {}
    for day, (users, times) in enumerate(days):
        events = list(zip(map(hash_key, users), (times * 10**6).tolist(), strict=True))
        evicted = oracle.advance(day_to_number(date.fromisoformat(nth_day(day))), events)
        previous_row_by_key = row_by_key
        row_by_key = {
            key: row for row, key in enumerate(project.zch_row_keys(nth_day(day), table).tolist()) if key >= 0
        }
        assert row_by_key.keys() == oracle.owners.keys()
        assert all(row_by_key[key] == row for key, row in previous_row_by_key.items() if key not in evicted)
        stored = project.stored_columns(nth_day(day))
        record = project.manifest(nth_day(day)).maps[table]
        assert stored[table] == [row_by_key.get(key, key % 3 * 12 + 11) for key in stored[f"{table}__key"]]
        assert (record.occupied, record.admitted, record.evicted) == (
            len(row_by_key),
            len(row_by_key.keys() - previous_row_by_key),
            len(evicted),
        )


@pytest.mark.slow
def test_a_range_equals_day_by_day_at_another_parallelism(built_in_one_job, project, monkeypatch):
    write_churning_log(project)
    monkeypatch.setattr(tasks, "BYTES_PER_TASK", 1000)  # a task for each file
    monkeypatch.setattr("spark_jobs.stages.zch_maps.ROWS_PER_PART", 80)  # and five for the maps
    project.fg(end=DAY1)
    project.fg(end=DAY2)
    project.fg(end=nth_day(12))
    monkeypatch.undo()
    project.fg("job.chunk_days=1")
    one_job_project, _ = built_in_one_job
    assert map_fingerprints(project) == map_fingerprints(one_job_project)
    assert project.stored_columns() == one_job_project.stored_columns()


def test_features_that_share_a_table_share_its_map_and_its_counts(project):
    features = {"item": {"type": "id", "zch": {"size": 16, "min_count": 2}}}
    project.configure(features=features | {"other": {"type": "id", "embedding_name": "item"}})
    project.write_events(DAY1, item=["a", "b"], other=["c", "a"])
    project.fg()
    row = project.zch_row_keys(DAY1, "item").tolist().index(hash_key("a"))
    assert (project.stored_columns()["item"], project.stored_columns()["other"]) == ([row, 15], [15, row])
    assert list(project.manifest(DAY1).maps) == ["item"]


@pytest.mark.slow
def test_a_table_grows_from_the_next_day_and_keeps_its_ids_and_counts(project, capsys):
    project.configure(features={"user": {"type": "id", "zch": {"size": 64, "buckets": 2, "min_count": 2}}})
    project.write_events(DAY1, user=[*range(30), *range(30), 100])
    project.fg()
    first = project.manifest(DAY1)
    project.configure(features={"user": {"type": "id", "zch": TWO_PARTS | {"min_count": 2}}})
    assert project.fg()["days"] == []
    assert "the zch settings of user have changed" in capsys.readouterr().err
    project.write_events(DAY2, user=[100, 101, 5])
    project.write_events(DAY3, user=[101])
    project.fg()
    assert project.manifest(DAY1) == first
    row_keys = project.zch_row_keys(DAY3, "user")
    record = project.manifest(DAY2).maps["user"]
    assert set(row_keys[row_keys >= 0]) == set(map(hash_key, [*range(30), 100, 101]))
    assert (len(record.layout.parts), record.admitted, record.evicted) == (2, 1, 0)
    assert_torchrec_agrees(project, "user")

    project.write_events(nth_day(3), user=[5])
    project.fg("features.user.zch={size: 5}")
    assert project.manifest(nth_day(3)).maps["user"].evicted == 32 - 4
    assert {hash_key(5), hash_key(100), hash_key(101)} < set(project.zch_row_keys(nth_day(3), "user"))


def test_the_mean_count_is_the_whole_tables(project):
    project.configure(features={"user": {"type": "id", "zch": TWO_PARTS | {"min_mean_multiple": 1}}})
    users = np.arange(200).repeat(1 + np.arange(200) % 4)
    project.write_events(DAY1, user=[*users, *[1000] * 40])  # 540 events of 201 ids
    project.fg()
    row_keys = project.zch_row_keys(DAY1, "user")
    assert set(row_keys[row_keys >= 0]) == {
        hash_key(user) for user in [*range(200), 1000] if user % 4 > 1 or user == 1000
    }


def test_a_days_changes_that_lack_a_row_stop_the_job_before_it_commits(project, monkeypatch):
    def build_maps(*arguments, real_build_maps=build_pass.build_maps):
        maps = real_build_maps(*arguments)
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


def test_an_id_keeps_its_row_as_its_type_changes(project):
    project.configure(features={"user": {"type": "id", "zch": {"size": 4091, "buckets": 2, "min_count": 2}}})
    project.write_events(DAY1, user=pa.array([1, 1, 2, None], pa.int32()))
    project.write_events(DAY2, user=[3, 3, 1, 2])
    project.write_events(DAY3, user=["1", "2", "3", "4"])
    project.fg()
    first, second, third = (project.stored_columns(day)["user"] for day in (DAY1, DAY2, DAY3))
    unknown = {user: (hash_key(user) % 2 + 1) * 2046 - 1 for user in (2, 4)}
    assert first == [first[0], first[0], unknown[2], None]
    assert third == [first[0], second[3], second[0], unknown[4]]
    assert project.zch_row_keys(DAY3, "user")[third[:3]].tolist() == [hash_key(1), hash_key(2), hash_key(3)]


def test_a_table_of_several_parts_is_carried_through_days_without_its_ids(project):
    project.configure(features={"user": {"type": "id", "zch": {"size": 2**21 + 2**16, "buckets": 33}}})
    project.write_events(DAY1, user=list(range(300)))
    project.fg()
    project.write_events(DAY2, user=pa.array([None, None], pa.int64()))
    project.fg()
    assert len(project.manifest(DAY2).maps["user"].layout.parts) == 2
    assert project.zch_row_keys(DAY2, "user")[project.stored_columns(DAY1)["user"]].tolist() == list(
        map(hash_key, range(300))
    )
