"""Point-in-time features, against a loop over every pair of events."""

import numpy as np
import pyarrow as pa
import pytest

from tests.support.project import DAY1, DAY1_START, DAY2, DAY3, Project, hash_key, nth_day

DAY, DAY_COUNT = 86_400, 18
PER_EVENT, TIES_IN_SOURCE_ORDER = {"refresh": "event"}, {"ties": "source_order"}
POINT_IN_TIME = {
    "seen": {"type": "history", "input": "item", "length": 3},
    "seen_now": {"type": "history", "input": "item", "length": 4, "where": "click = 1"} | PER_EVENT,
    "seen_tied": {"type": "history", "input": "item", "length": 2} | PER_EVENT | TIES_IN_SOURCE_ORDER,
    "paid": {"type": "history", "input": "price", "length": 3},
    "ever": {"type": "count"},
    "lately": {"type": "count", "window": "3d"} | TIES_IN_SOURCE_ORDER,
    "last_hours": {"type": "count", "window": "30h", "where": "price > 4"},
    "spent": {"type": "sum", "input": "price", "window": "2d"} | PER_EVENT,
    "keen": {"type": "rate", "input": "click", "default": -1} | PER_EVENT | TIES_IN_SOURCE_ORDER,
    "pair_rate": {"type": "rate", "input": "price", "by": ["user", "item"], "window": "9d", "smoothing": 2, "prior": 5},
}
FEATURES = {"item": {"type": "id", "zch": {"size": 32}}, "price": {"type": "raw", "default": -1}}
FEATURES |= {name: {"by": "user", "parts": 2} | spec for name, spec in POINT_IN_TIME.items()}


def random_events(seed):
    """Tied times, rows out of order, stragglers from the days on both sides, and missing values."""
    rng = np.random.default_rng(seed)
    return [
        {
            "day": day,
            "ts": DAY1_START + day * DAY + int(rng.integers(-3, 8)) * 4 * 3600,
            "user": None if rng.random() < 0.1 else int(rng.integers(4)),
            "item": None if rng.random() < 0.1 else int(rng.integers(6)),
            "price": None if rng.random() < 0.1 else float(rng.integers(10)),
            "clicked": int(rng.integers(2)),
        }
        for day in range(DAY_COUNT)
        for _ in range(rng.integers(3, 14) * (day != 5))
    ]


def write_project(folder, rows):
    project = Project(folder)
    table = pa.Table.from_pylist(rows)
    for day in {row["day"] for row in rows}:
        project.write(f"events/{nth_day(day)}/part.parquet", table.filter(np.array(table["day"]) == day))
    return project.configure(source={"path": "events/{dt}", "time": "ts", "gaps": nth_day(5)}, features=FEATURES)


def in_source_order(project):
    stored = pa.table(project.stored_columns()).sort_by([("dt", "ascending"), ("__row_id", "ascending")])
    return stored.to_pydict()


def brute_force(rows, row_index, spec):
    """The value of the feature `spec` for `rows[row_index]`, from a scan of every event."""
    row = rows[row_index]
    is_daily = spec.get("refresh") != "event"
    by = spec["by"] if isinstance(spec["by"], list) else [spec["by"]]
    window = int(spec["window"][:-1]) * {"d": DAY, "h": 3600}[spec["window"][-1]] if "window" in spec else 10**9
    filters = {
        None: lambda event: True,
        "click = 1": lambda event: event["clicked"],
        "price > 4": lambda event: (event["price"] or 0) > 4,
    }
    visible = [
        event
        for n, event in enumerate(rows)
        if all(row[column] is not None and event[column] == row[column] for column in by)
        and event["day"] <= row["day"] - is_daily
        and (event["ts"] < row["ts"] or (event["ts"] == row["ts"] and "ties" in spec and n < row_index))
        and event["ts"] >= (DAY1_START + row["day"] * DAY if is_daily else row["ts"]) - window
        and filters[spec.get("where")](event)
    ]
    column = {"click": "clicked"}.get(spec.get("input"), spec.get("input", "ts"))
    values = [event[column] for event in sorted(visible, key=lambda event: event["ts"])]
    if spec["type"] == "history":
        encode = (
            (lambda value: None if value is None else hash_key(value))
            if column == "item"
            else (lambda value: -1 if value is None else value)
        )
        return list(map(encode, values[-spec["length"] :]))
    values, smoothing = [value for value in values if value is not None], spec.get("smoothing", 0)
    if spec["type"] != "rate":
        return len(values) if spec["type"] == "count" else sum(values)
    if any(row[column] is None for column in by) or not len(values) + smoothing:
        return spec.get("default", 0)
    return pytest.approx((sum(values) + smoothing * spec.get("prior", 0)) / (len(values) + smoothing))


@pytest.fixture(scope="module", params=[0, pytest.param(1, marks=pytest.mark.slow)])
def built_in_one_job(request, tmp_path_factory):
    rows = random_events(request.param)
    project = write_project(tmp_path_factory.mktemp("ranged"), rows)
    project.fg()
    return rows, project


@pytest.mark.parametrize("name", POINT_IN_TIME)
def test_values_equal_a_brute_force_oracle(built_in_one_job, name):
    rows, project = built_in_one_job
    stored = in_source_order(project)
    assert stored.get(f"{name}__key", stored[name]) == [brute_force(rows, n, FEATURES[name]) for n in range(len(rows))]


@pytest.mark.slow
def test_day_by_day_equals_the_range_and_reads_no_old_file(built_in_one_job, tmp_path):
    rows, project = built_in_one_job
    daily = write_project(tmp_path, rows)
    for last in (0, 1, 13, 14, 15, DAY_COUNT):  # the state of day 15 is a snapshot
        daily.fg(end=nth_day(last))
        for folder in (tmp_path / "events").iterdir():
            if folder.name <= nth_day(last):
                (folder / "part.parquet").unlink(missing_ok=True)
    assert len(daily.manifest(nth_day(15)).past["seen"].chain) == 1
    assert daily.stored_columns() == project.stored_columns()


@pytest.mark.slow
def test_changing_later_events_changes_no_earlier_row(built_in_one_job, tmp_path):
    rows, project = built_in_one_job
    moment = DAY1_START + 9 * DAY + 8 * 3600
    rng = np.random.default_rng(0)
    changed = [
        row | {"price": 1e30, "clicked": 1 - row["clicked"], "user": int(rng.integers(4)), "item": 5}
        if row["ts"] >= moment
        else row
        for row in rows
    ]
    other = write_project(tmp_path, changed)
    other.fg()
    before = in_source_order(project)
    after = in_source_order(other)
    earlier_indices = [n for n, row in enumerate(rows) if row["ts"] < moment]
    for column in (f"{name}__key" if f"{name}__key" in before else name for name in POINT_IN_TIME):
        assert before[column] != after[column]
        assert [before[column][n] for n in earlier_indices] == [after[column][n] for n in earlier_indices]


@pytest.mark.slow
def test_a_history_shares_its_inputs_table_and_adds_nothing_to_its_counts(project, capsys):
    history = {"type": "history", "input": ["item", "tags"], "by": "user"} | PER_EVENT
    tags = {"type": "id", "separator": "|", "vocab_list": ["x", "y"]}
    features = {"item": {"type": "id", "zch": {"size": 8, "min_count": 2}}, "tags": tags, "seen": history}
    project.configure(source={"path": "events/{dt}", "time": "ts"}, features=features)
    project.write_events(
        DAY1, user=[1] * 4, item=["once", "a", "a", None], tags=["x|y", "", "y", "x"], ts=DAY1_START + np.arange(4)
    )
    project.write_events(DAY3, user=[1, 1], item=["a", "a"], tags=["", ""], ts=[DAY1_START - 9, DAY1_START + 2 * DAY])
    project.fg(f"source.gaps={DAY2}")
    first = project.stored_columns(DAY1)
    row_of_a = project.stored_columns(DAY1)["item"][1]
    assert (first["seen_item"][3], first["seen_tags"][3]) == ([7, row_of_a, row_of_a], [[2, 3], [], [3]])
    assert project.stored_columns(DAY3)["seen_item"] == [[], [row_of_a, 7, row_of_a, row_of_a, None]]
    assert "1 row had a time over 2 days before" in capsys.readouterr().err
    project.write_events(DAY2, user=[1], item=["b"], tags=[""], ts=[DAY1_START + DAY])
    project.fg(day=DAY2)
    assert f"features of {DAY3} are stale" in capsys.readouterr().err


def test_the_fields_of_a_history_stay_aligned_when_its_filter_names_one(project):
    project.write_events(DAY1, user=[1] * 4, item=[1, 2, 3, 4], price=[5, 500, 50, 1])
    seen = (
        {"type": "history", "input": ["item", "band"], "by": "user", "where": "band >= 2"}
        | PER_EVENT
        | TIES_IN_SOURCE_ORDER
    )
    band = {"type": "raw", "input": "price", "boundaries": [10, 100]}
    project.configure(features={"item": {"type": "id", "num_buckets": 5}, "band": band, "seen": seen}).fg()
    assert (project.stored_columns()["seen_item"][3], project.stored_columns()["seen_band"][3]) == ([2], [2])
