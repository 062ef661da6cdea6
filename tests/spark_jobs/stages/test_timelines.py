"""Stored timelines give each row its own past. The oracle scans all events for each row."""

from datetime import date

import numpy as np
import pyarrow as pa
import pytest

from features.operators.point_in_time.timeline import TimelineFeature
from features.store.verdicts import VerdictLog
from tests.support.project import DAY1_START, hash_key, nth_day
from trainer.config.segments import Segment
from trainer.data.stored_rows import StoredRows

DAY, DAY_COUNT, LENGTH = 86_400, 7, 5
TIMELINE_OPTIONS = {
    "daily": {},
    "fresh": {"refresh": "event", "where": "click = 1"},
    "tied": {"refresh": "event", "ties": "source_order"},
}
ID_FEATURES = {name: {"type": "id", "zch": {"size": 4096}} for name in ("user", "item")}


def stored_histories(project, days):
    """Returns {(timeline name, item key): keys of the items in that row's history}. Each row has a different item."""
    manifests = project.store.manifests()
    segments = [Segment(date.fromisoformat(day)) for day in days]
    items_seen = {}
    for batch in StoredRows(project.store, manifests, project.load().data, "click").batches(
        segments, ["item__key"], {}, 64
    ):
        for name, spans in batch.packed.timelines.items():
            items = spans.log.events.bags[f"{name}_item"].ids
            for item, start, stop in zip(batch.extras["item__key"].to_pylist(), spans.starts, spans.stops, strict=True):
                items_seen[name, item] = items[start:stop].tolist()
    return items_seen


def known_from(event):
    """An event that came late counts from the start of its folder's day."""
    return max(event["ts"], DAY1_START + event["day"] * DAY)


def expected_histories(rows, days, without=()):
    items_seen = {}
    for row in (row for row in rows if nth_day(row["day"]) in days):
        start = DAY1_START + row["day"] * DAY
        user_events = [
            event for event in rows if event["user"] == row["user"] is not None and event["day"] not in without
        ]
        user_events = sorted(user_events, key=known_from) if row["ts"] >= start - 2 * DAY else []
        limit = min(row["ts"], start + DAY)
        seen = {
            "daily": [event for event in user_events if known_from(event) < min(row["ts"], start)],
            "fresh": [event for event in user_events if known_from(event) < limit and event["clicked"]],
            "tied": [
                event
                for event in user_events
                if (known_from(event), event["item"]) < (limit, row["item"] * (row["ts"] < start + DAY))
            ],
        }
        items_seen |= {
            (name, hash_key(row["item"])): [hash_key(event["item"]) for event in seen[name][-LENGTH:]]
            for name in TIMELINE_OPTIONS
        }
    return items_seen


@pytest.mark.slow
def test_rows_see_just_their_past_whichever_days_are_read_together(project, monkeypatch):
    monkeypatch.setattr(TimelineFeature, "days_between_snapshots", 3)
    rng = np.random.default_rng(0)
    rows = []
    for day in range(DAY_COUNT):
        # Ties, stragglers, one that is too late, and rows from the next day.
        times = (
            DAY1_START
            + day * DAY
            + np.append(rng.integers(8, size=40) * 10_000, [-7, -DAY - 9, -3 * DAY, DAY + 11 + day])
        )
        day_rows = [
            {
                "day": day,
                "ts": int(time),
                "user": [None, 1, 1, 2, 3][rng.integers(5)],
                "item": len(rows) + n,
                "clicked": int(rng.integers(2)),
            }
            for n, time in enumerate(times)
        ]
        project.write_events(
            nth_day(day), **{name: [row[name] for row in day_rows] for name in ("ts", "user", "item", "clicked")}
        )
        rows += day_rows
    timelines = {
        name: {"type": "timeline", "input": "item", "by": "user", "length": LENGTH, "parts": 2} | options
        for name, options in TIMELINE_OPTIONS.items()
    }
    project.configure(source={"path": "events/{dt}", "time": "ts"}, features=ID_FEATURES | timelines)
    project.fg(end=nth_day(4))
    project.fg()
    days = list(map(nth_day, range(DAY_COUNT)))
    assert [len(project.manifest(day).past["tied_item"].chain) for day in days] == [1, 2, 3, 1, 2, 3, 1]
    for chosen_days in (days, days[2:5], days[::5], *([day] for day in days)):
        assert stored_histories(project, chosen_days) == expected_histories(rows, chosen_days)

    fingerprints = [project.manifest(day).content_fingerprint for day in days]
    VerdictLog(project.store, "test").add(project.manifest(days[4]), "person", "excluded")
    project.fg()
    assert [
        project.manifest(day).content_fingerprint == fingerprint
        for day, fingerprint in zip(days, fingerprints, strict=True)
    ] == [True] * 5 + [False] * 2
    project.gc("retention.days=2")
    assert stored_histories(project, days[5:]) == expected_histories(rows, days[5:], without=[4])


@pytest.mark.slow
def test_a_day_without_samples_has_events_until_it_is_set_aside(project):
    for day in range(3):
        project.write_events(nth_day(day), ts=[DAY1_START + day * DAY], user=[1], item=[day])
    features = ID_FEATURES | {"seen": {"type": "timeline", "input": "item", "by": "user"}}
    features["even"] = {"type": "expr", "expr": "item % 2 = 0", "stub_type": True}
    project.configure(source={"path": "events/{dt}", "time": "ts", "samples": "even"}, features=features).fg()
    assert project.stored_columns()["item__key"] == [hash_key(0), hash_key(2)]
    assert stored_histories(project, [nth_day(2)]) == {("seen", hash_key(2)): [hash_key(0), hash_key(1)]}
    VerdictLog(project.store, "test").add(project.manifest(nth_day(1)), "person", "excluded")
    project.fg()
    assert stored_histories(project, [nth_day(2)]) == {("seen", hash_key(2)): [hash_key(0)]}


@pytest.mark.slow
def test_storage_grows_with_the_events_and_a_history_of_4096_trains_and_serves(project):
    from tests.support.models import registered_model

    sizes = {}
    rng = np.random.default_rng(0)
    for day, count in enumerate((4200, 6, 6)):
        project.write_events(
            nth_day(day),
            ts=DAY1_START + day * DAY + np.arange(count),
            user=[1] * count,
            item=rng.integers(3000, size=count),
        )
    seen = {"type": "timeline", "input": "item", "by": "user", "refresh": "event"}
    project.configure(
        source={"path": "events/{dt}", "time": "ts"}, features=ID_FEATURES | {"seen": seen}, model={"type": "dlrm_hstu"}
    )
    for length in (8, 4096):
        project.fg(f"features.seen.length={length}", rebuild=True)
        project.gc(f"features.seen.length={length}")
        sizes[length] = sum(path.stat().st_size for path in (project.folder / "store").rglob("*.parquet"))
    assert sizes[4096] == sizes[8] < 100 * 4212

    result = project.train("features.seen.length=4096", start=nth_day(1))
    model = registered_model(project, result, "test")
    row = {
        "user": 1,
        "item": 1,
        "seen_time": list(range(DAY1_START, DAY1_START + 4200)),
        "seen_item": list(range(4200)),
    }
    spans = model.featurize(pa.Table.from_pylist([row])).timelines["seen"]
    assert (spans.stops - spans.starts).tolist() == [4096]
    assert result["trained_rows"] == 6 and 0 < model.predict([row])["score"][0].as_py() < 1
