"""The same events give the same values from Kafka as from Spark."""

import shutil
from datetime import date

import numpy as np
import pyarrow as pa
import pytest

from features.engine.key_counts import count_keys
from features.store.zch_maps import MapFiles
from features.zch.counts import aggregate_counts
from features.zch.policy import ZchSpec
from features.zch.update import MapState
from recmill.api import commands
from tests.support.project import DAY2, DAY3, DAY4, MIDNIGHT, Project
from tests.support.simulated.market import STATELESS, random_rows, write_feature_files
from tests.support.streams import StreamProject
from trainer.data.read_plan import concatenate
from trainer.stream.featurizing import point_in_time
from trainer.stream.training.admission import ZchAdmission
from trainer.stream.training.model import StreamedModel

LIVE = {"refresh": "event"}
FEATURES = STATELESS | {
    "word": {"type": "id", "vocab": {"size": 3}, "default": "oat"},
    "scaled": {"type": "raw", "input": "price", "normalizer": "zscore"},
    "shelf": {"type": "id", "hash_bucket_size": 300},
    "floor": {"type": "id", "zch": {"size": 8}},
    "seen": {"type": "history", "input": "item", "by": "user", "length": 5},
    "just_seen": {"type": "history", "input": "item", "by": "user", "length": 4, "where": "click = 1"} | LIVE,
    "eager": {"type": "rate", "input": "click", "by": "user", "window": "2d", "normalizer": "zscore"},
    "lately": {"type": "count", "by": "shelf", "window": "3h"} | LIVE,
    "evening": {"type": "sum", "input": "price", "by": "item", "window": "6h"},
    "views": {"type": "count", "by": ["item", "word"], "boundaries": [1, 3]},
    "spent": {"type": "sum", "input": "price", "by": "user"} | LIVE,
    "pace": {"type": "expr", "expr": "lately / (1 + price)"},
    "shown": {"type": "expr", "expr": "coalesce(other, 1) > 0", "stub_type": True},
}
ROWS = list({row["ts"]: row for row in random_rows(1, 1600, 4)}.values())


@pytest.fixture(scope="module")
def varied(spark, built, tmp_path_factory):
    """Every type of feature, a snapshot of a side table that changes, and a join that only `where` needs."""
    project = Project(tmp_path_factory.mktemp("varied"))
    shutil.copy(built.folder / "mlflow.db", project.folder)
    write_feature_files(project)
    project.write("log.parquet", pa.Table.from_pylist(ROWS))
    for day, shelves in (("2025-02-28", 3), (DAY3, 4)):
        project.write(f"items/{day}.csv", "item,shelf\n" + "".join(f"{n},s{n % shelves}\n" for n in range(17)))
    project.write("shelves.parquet", {"shelf": ["s0", "s1", "s2"], "floor": [1, 2, None], "open": [1, 1, 0]})
    joins = [{"path": "items/{dt}.csv", "key": "item"}, {"path": "shelves.parquet", "key": "shelf"}]
    source = {"path": "log.parquet", "time": "ts", "joins": joins, "null_values": ["fig"], "samples": "shown"}
    source |= {"where": "coalesce(open, 1) = 1 or price > 5", "timezone": "Asia/Kolkata"}
    labels = {"click": "clicked = 1 and coalesce(price, 0) < 9"}
    project.configure(source=source, labels=labels, features=FEATURES, train={"batch_size": 32}).fg()
    project.train("train.holdout=5h", end=DAY2)
    commands.promote(project.load(), force=True)
    return project


def as_arrow(rows):
    table, sink = pa.Table.from_pylist(rows, pa.Table.from_pylist(ROWS).schema), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("form", ["json", "arrow"])
def test_features_and_labels_are_sparks_also_across_a_restart(varied, broker, tmp_path, monkeypatch, form):
    project, learnt = StreamProject.of(varied, tmp_path, broker), []

    def learn(model, rows, *others, real=StreamedModel.learn):
        learnt.append(rows)
        return real(model, rows, *others)

    monkeypatch.setattr(StreamedModel, "learn", learn)
    monkeypatch.setattr(point_in_time, "FOLD_EVENTS", 60)
    monkeypatch.setattr("trainer.stream.loop.CHUNK_ROWS", 96)
    before, results = project.snapshot(), []
    for rows in (ROWS[:1100], ROWS[1100:]):
        if form == "json":
            project.send(rows)
        else:
            broker.send((0, as_arrow(rows[first : first + 7])) for first in range(0, len(rows), 7))
        results.append(project.stream(f"stream.format={form}"))
    assert project.snapshot() == before
    assert [(own["rejected"], own["late"]) for own in results] == [(0, 0)] * 2 and results[0]["passed_over"] > 500

    ours, theirs = concatenate(learnt).to_pydict(), project.rows()
    times = [int(each.timestamp() * 1e6) for each in theirs["__time"]]
    holdout = (MIDNIGHT + 2 * 86_400 - 19_800 - 5 * 3600) * 10**6
    unlearnt = [row for row in np.argsort(times) if times[row] >= holdout]
    assert ours["__time"] == [times[row] for row in unlearnt] and len(unlearnt) > 600
    columns = [name for name in ours if not name.startswith("__")]
    assert {name.partition("__")[0] for name in columns} == {"click", *FEATURES} - {"band", "shown"}
    for name in columns:
        assert ours[name] == [theirs[name][row] for row in unlearnt], name


def test_a_huge_number_is_rejected_before_later_events_can_see_it(varied, broker, tmp_path):
    project, rows = StreamProject.of(varied, tmp_path, broker), [row | {"user": 1} for row in ROWS[-60:]]
    project.send([rows[0] | {"price": 1e25, "item": 0}, *rows[1:]], partitions=1)
    assert project.stream()["rejected"] == 1 and "too large" in project.rejects()[0]["reason"]


def test_a_day_in_one_chunk_gives_sparks_map(live):
    data = live.load().data
    rows = pa.table(live.rows(DAY4))
    for name, spec in data.zch_tables().items():
        files, before = MapFiles(live.store.root, name), live.manifest(DAY3).maps[name]
        admission = ZchAdmission.of_model(spec, "UTC", live.owners(DAY3, name), 0, files, before)
        admission.advance(count_keys(data, name, rows, date.fromisoformat(DAY4)), date.fromisoformat(DAY4))
        np.testing.assert_array_equal(admission.ledger.row_keys, live.owners(DAY4, name))
    assert live.manifest(DAY4).maps["user"].evicted


@pytest.mark.parametrize("rule", [{"min_count": 3}, {"admit_probability": 0.2}])
def test_a_day_in_parts_admits_the_ids_that_it_does_whole(rule):
    spec, day, keys = ZchSpec(size=4096, **rule), date(2025, 3, 1), np.random.default_rng(0).integers(500, size=1200)

    def admitted(parts):
        own = ZchAdmission(
            spec, "UTC", MapState.empty(spec.layout, range(1)), None, aggregate_counts(keys[:0], keys[:0], keys[:0])
        )
        for part in np.array_split(keys, parts):
            own.advance(aggregate_counts(part, np.ones_like(part), np.full_like(part, MIDNIGHT * 10**6)), day)
            own = ZchAdmission.of_saved(spec, "UTC", own.saved())
        return set(own.ledger.owners.tolist())

    assert admitted(12) == admitted(1) and 100 < len(admitted(1)) < 400


def test_an_id_of_the_day_is_not_evicted_for_a_later_one():
    spec, day, nothing = ZchSpec(size=11), date(2025, 3, 1), np.zeros(0, np.int64)
    own = ZchAdmission(
        spec, "UTC", MapState.empty(spec.layout, range(1)), None, aggregate_counts(nothing, nothing, nothing)
    )
    for keys, on in ((np.arange(8), 0), (np.arange(10, 13), 0)):
        own.advance(aggregate_counts(keys, np.ones_like(keys), np.full_like(keys, (MIDNIGHT + on) * 10**6)), day)
    assert set(own.ledger.row_keys.tolist()) == {-2, -1, *range(8)}
    own.advance(
        aggregate_counts(np.array([20]), np.array([1]), np.array([(MIDNIGHT + 86_400) * 10**6])), date(2025, 3, 2)
    )
    assert 20 in own.ledger.row_keys
