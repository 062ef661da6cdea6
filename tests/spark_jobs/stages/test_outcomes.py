"""Outcomes from other tables, against loops over every pair of events."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from features.columns.days import Days
from features.engine.attribution import OUTCOME_RECORD, TOUCH_RECORD, attribute_outcomes
from features.engine.outcome_reader import OutcomeReader
from features.io.file_listing import list_files
from features.io.splits import FileSplit
from features.runtime.errors import RecmillError
from recmill.api import commands
from spark_jobs.feature_job import request_runner
from tests.support.project import DAY1_START, Project, hash_key, nth_day

DAY, HOUR, DAY_COUNT = 86_400, 3600, 4
OUTCOMES = {
    "buy": {"path": "orders/{dt}.parquet", "time": "paid", "key": {"user": "buyer", "item": "item"}, "window": "30h"}
    | {"unique": "order", "where": "state != 'void'", "parts": 2},
    "spend": {"path": "tips.parquet", "time": "at", "arrived": "logged", "key": "user", "window": "2h", "grace": "1h"}
    | {"touch": "first", "value": "amount", "parts": 1},
}
FEATURES = {
    "user": {"type": "id", "zch": {"size": 32}},
    "item": {"type": "id", "zch": {"size": 32}},
    "orders": {"type": "count", "of": "buy", "by": "user", "refresh": "event", "parts": 1},
    "bought": {
        "type": "history",
        "of": "buy",
        "input": "item",
        "by": "user",
        "where": "total > 2",
        "length": 2,
        "parts": 1,
    },
    "sells": {"type": "rate", "input": "buy", "by": "item", "parts": 1},
}


def simulate_logs():
    """Returns views, orders and tips. Some events arrive late, in a later day's folder.

    An event has its time `ts`, its arrival time `came`, the number of its folder's `day`, and a serial number `n`.
    """
    rng = np.random.default_rng(0)

    def events(count, max_delay):
        times = DAY1_START + rng.choice(DAY_COUNT * DAY, count, replace=False)
        arrival_times = times + rng.integers(max_delay, size=count) * (rng.random(count) < 0.3)
        return [
            {"ts": int(time), "came": int(arrival), "day": int(arrival - DAY1_START) // DAY, "n": n}
            | {"user": int(rng.integers(12)) if n % 40 else None, "item": int(rng.integers(8))}
            for n, (time, arrival) in enumerate(zip(times, arrival_times, strict=True))
            if arrival < DAY1_START + DAY_COUNT * DAY
        ]

    orders = [order | {"state": "void" if order["n"] % 9 == 0 else "paid"} for order in events(260, 2 * DAY)]
    return events(500, HOUR), orders, events(150, 5 * HOUR)


VIEWS, ORDERS, TIPS = simulate_logs()
PAID = [order for order in ORDERS if order["state"] == "paid"]
REDELIVERED = [order | {"day": order["day"] + order["n"] % 2} for order in PAID[::5] if order["day"] < DAY_COUNT - 1]
REDELIVERED += [order | {"day": order["day"] + 1} for order in REDELIVERED if order["day"] == 1]


def write_logs(project, orders=ORDERS):
    for day in range(DAY_COUNT):
        project.write_events(
            nth_day(day),
            **{name: [event[name] for event in VIEWS if event["day"] == day] for name in ("ts", "user", "item")},
        )
        rows = [
            {
                "paid": event["ts"],
                "buyer": event["user"],
                "item": str(event["item"]),
                "order": event["n"],
                "state": event["state"],
                "total": event["n"] % 7,
            }
            for event in (*orders, *REDELIVERED)
            if event["day"] == day
        ]
        project.write(f"orders/{nth_day(day)}.parquet", pa.Table.from_pylist(rows))
    tips = [
        {"at": event["ts"], "logged": event["came"], "user": event["user"], "amount": 1 + event["n"] % 3}
        for event in TIPS
    ]
    project.write("tips.parquet", pa.Table.from_pylist(tips))
    source = {"path": "events/{dt}", "time": "ts"}
    return project.configure(source=source, outcomes=OUTCOMES, features=FEATURES, model={"type": "mmoe"})


def expected_labels(outcomes, key_columns, window, delay, pick_touch, value_of, newest_day):
    """Returns {view time: label} from the logs up to `newest_day`. A label whose window is still open is None.

    `pick_touch` chooses among the times of the views that could get an outcome. Without `value_of`, labels are 0 or 1.
    """
    closing_days = {view["ts"]: max(view["day"], (view["ts"] + delay - DAY1_START) // DAY) for view in VIEWS}
    labels = {
        view["ts"]: 0 if closing_days[view["ts"]] <= newest_day else None for view in VIEWS if view["day"] <= newest_day
    }
    for outcome in outcomes:
        touches = [
            view["ts"]
            for view in VIEWS
            if all(view[name] == outcome[name] is not None for name in key_columns)
            and 0 <= outcome["ts"] - view["ts"] <= window
            and view["day"] <= outcome["day"]
        ]
        if not touches:
            continue
        chosen = pick_touch(touches)
        if labels.get(chosen) is not None and outcome["day"] <= closing_days[chosen]:
            labels[chosen] = labels[chosen] + value_of(outcome) if value_of else 1
    return labels


def assert_labels_match_oracle(project, newest_day, orders=PAID):
    rows = project.stored_columns()
    assert len(rows["__row_id"]) == len(set(rows["__row_id"])) == sum(event["day"] <= newest_day for event in VIEWS)
    for name, oracle in {
        "buy": expected_labels(orders, ("user", "item"), 30 * HOUR, 30 * HOUR, max, None, newest_day),
        "spend": expected_labels(
            TIPS, ("user",), 2 * HOUR, 3 * HOUR, min, lambda event: 1 + event["n"] % 3, newest_day
        ),
    }.items():
        folder = project.folder / "store/labels" / name
        stored = pq.read_table(folder).to_pydict() if any(folder.rglob("*.parquet")) else {"__row_id": [], name: []}
        labels = dict(zip(stored["__row_id"], stored[name], strict=True))
        assert len(stored[name]) == len(labels)
        assert {
            int(time.timestamp()): labels.get(row) for time, row in zip(rows["__time"], rows["__row_id"], strict=True)
        } == oracle
        assert newest_day < 2 or {None, 0, 1} <= set(oracle.values())


@pytest.fixture(scope="module")
def built_in_one_job(tmp_path_factory):
    project = write_logs(Project(tmp_path_factory.mktemp("outcomes")))
    project.fg_result = project.fg()
    return project


def test_labels_are_the_oracles_and_redelivered_orders_are_counted(built_in_one_job):
    assert_labels_match_oracle(built_in_one_job, DAY_COUNT - 1)
    assert built_in_one_job.fg_result["duplicates"] == len(REDELIVERED) > 20
    assert (
        built_in_one_job.status()["days"][-1]["open"]["buy"] == built_in_one_job.manifest(nth_day(DAY_COUNT - 1)).rows
    )


def test_point_in_time_features_see_an_outcome_from_when_it_arrived(built_in_one_job):
    rows = built_in_one_job.stored_columns()
    orders = [event | {"known": max(event["ts"], DAY1_START + event["day"] * DAY)} for event in PAID]
    assert sum(event["known"] > event["ts"] for event in orders) > 20
    for number, time in enumerate(int(stamp.timestamp()) for stamp in rows["__time"]):
        view = next(event for event in VIEWS if event["ts"] == time)
        arrived_orders = [event for event in orders if event["known"] < time and event["day"] <= view["day"]]
        user_orders = sorted(
            (event for event in arrived_orders if event["user"] == view["user"] is not None),
            key=lambda event: event["known"],
        )
        assert rows["orders"][number] == len(user_orders)
        large_orders = [event for event in user_orders if event["day"] < view["day"] and event["n"] % 7 > 2]
        if len({event["known"] for event in large_orders[-3:]}) == len(
            large_orders[-3:]
        ):  # those that came together have no order
            assert rows["bought__key"][number] == [hash_key(event["item"]) for event in large_orders[-2:]]
        view_count = sum(
            event["item"] == view["item"] and event["day"] < view["day"] and event["ts"] < time for event in VIEWS
        )
        sale_count = sum(event["item"] == view["item"] and event["day"] < view["day"] for event in arrived_orders)
        assert rows["sells"][number] == pytest.approx(sale_count / view_count if view_count else 0)


@pytest.mark.slow
def test_day_by_day_equals_the_range_and_rewrites_no_features_even_if_a_job_dies(
    built_in_one_job, project, monkeypatch
):
    write_logs(project)
    files = {}
    for day in range(DAY_COUNT):
        if day == 2:
            with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
                patch.setattr(request_runner, "fill_labels", lambda *_: 1 / 0)
                project.fg(day=nth_day(day))
            with pytest.raises(RecmillError, match="have not been filled in. Run recmill fg"):
                project.train("train.holdout=0d")
        assert (nth_day(0) in project.fg(day=nth_day(day))["labelled"]) == (day < 3)
        assert_labels_match_oracle(project, day)
        current_files = {path: path.read_bytes() for path in project.folder.glob("store/features/*/*.parquet")}
        assert files.items() < current_files.items()
        files = current_files
    assert project.stored_columns() == built_in_one_job.stored_columns()
    assert (
        project.fg()["labelled"] == [] and project.gc()["files"] and not project.gc("retention.days=1")["expired_days"]
    )
    assert_labels_match_oracle(project, DAY_COUNT - 1)


@pytest.mark.slow
def test_orders_that_are_mended_later_reach_the_labels_of_earlier_days(built_in_one_job, tmp_path):
    project = built_in_one_job.copy_to(tmp_path)
    fewer_orders = [order for order in ORDERS if order["day"] < DAY_COUNT - 1 or order["n"] % 2]
    write_logs(project, fewer_orders)
    assert nth_day(1) in project.fg(day=nth_day(DAY_COUNT - 1))["labelled"]
    assert_labels_match_oracle(project, DAY_COUNT - 1, [order for order in fewer_orders if order["state"] == "paid"])


@pytest.mark.slow
def test_a_table_without_folders_must_reach_the_day_and_late_additions_are_found(built_in_one_job, tmp_path, capsys):
    project = built_in_one_job.copy_to(tmp_path)
    tips = pq.read_table(tmp_path / "tips.parquet")
    project.write("tips.parquet", tips.filter(tips["logged"].to_numpy() < DAY1_START + (DAY_COUNT - 1) * DAY))
    with pytest.raises(
        RecmillError, match=f"{nth_day(DAY_COUNT - 1)} is not ready: outcomes.spend ends on {nth_day(DAY_COUNT - 2)}"
    ):
        project.fg(day=nth_day(DAY_COUNT - 1))
    project.write("tips.parquet", pa.concat_tables([tips, tips.filter(tips["logged"].to_numpy() < DAY1_START + DAY)]))
    project.fg(day=nth_day(DAY_COUNT - 1))
    assert f"{nth_day(0)} has gained rows or outcomes" in capsys.readouterr().err
    before = project.manifest(nth_day(0))
    os.utime(tmp_path / "tips.parquet", (1, 1))  # so that the last day is built again
    assert nth_day(0) in commands.fg(project.load(), Days.parse(nth_day(DAY_COUNT - 1)), mend=True)["days"]
    assert project.manifest(nth_day(0)).outcomes["spend"].count == 2 * before.outcomes["spend"].count
    assert project.manifest(nth_day(0)).content_fingerprint != before.content_fingerprint  # so a model learns it again


def test_a_sample_of_users_has_only_their_outcomes(tmp_path):
    data = write_logs(Project(tmp_path)).load("source.sample={by: user, share: 0.5}").data
    files = list_files(data.outcomes["buy"].path, "")
    reader = OutcomeReader.open(data, "buy", ["sells"], files, {})
    users = {key for file in files for rows in reader.read(FileSplit.whole(file)) for key in rows["key0"].to_pylist()}
    assert users == {hash_key(user) for user in range(12) if hash_key(user) < 2**62} != set()


def test_a_day_whose_orders_have_not_come_is_not_built(project):
    write_logs(project).folder.joinpath(f"orders/{nth_day(1)}.parquet").unlink()
    with pytest.raises(RecmillError, match=f"outcomes.buy has no files for {nth_day(1)}"):
        project.fg()
    assert not project.store.manifests()


@pytest.mark.parametrize(
    ("override", "problem"),
    [
        ("source.time=null", "outcomes need source.time"),
        ("labels.buy=clicked", "is also in labels"),
        ("labels.big=spend > 5", "cannot read the outcome spend"),
        ("outcomes.buy.window=0d", "window must be over 0"),
        ("outcomes.buy.touch=middle", "outcomes.buy.touch"),
        ("features.orders.of=buys", 'Did you mean "buy"'),
        ("features.sells.where=item > 2", "arrives later, so this would leak it"),
        ("features.seen={type: history, input: item, by: user, where: buy = 1}", "with `of: buy`"),
        ("train.sample_weight=spend", "cannot be an outcome"),
    ],
)
def test_what_would_leak_or_cannot_work_is_refused(tmp_path, override, problem):
    with pytest.raises(RecmillError, match=problem):
        write_logs(Project(tmp_path)).load(override)


# Each event is (key, time, day).
EVENTS = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 12), st.integers(0, 2)), max_size=14)


@given(EVENTS, EVENTS, st.integers(1, 5), st.booleans())
def test_attribution_with_ties_and_at_the_windows_edges(touches, outcomes, window, first_touch):
    matched_touches, matched_outcomes = attribute_outcomes(
        np.array([(*event, n, n) for n, event in enumerate(touches)], TOUCH_RECORD),
        np.array([(*event, n) for n, event in enumerate(outcomes)], OUTCOME_RECORD),
        window,
        first_touch,
    )
    expected_touches = {}
    for number, (key, time, day) in enumerate(outcomes):
        candidates = [
            (touch_time, touch_day, n)
            for n, (touch_key, touch_time, touch_day) in enumerate(touches)
            if touch_key == key and 0 <= time - touch_time <= window and touch_day <= day
        ]
        if candidates:
            expected_touches[number] = (min if first_touch else max)(candidates)[2]
    assert (
        dict(zip(matched_outcomes["value"].tolist(), matched_touches["place"].tolist(), strict=True))
        == expected_touches
    )
