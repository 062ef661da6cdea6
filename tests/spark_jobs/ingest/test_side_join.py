"""Joins with side tables and their daily snapshots."""

import pytest

from features.runtime.errors import RecmillError
from tests.support.project import DAY1, DAY2, nth_day


def test_a_join_may_use_two_columns_or_the_column_of_another_join(project):
    project.write_events(DAY1, item=[1, 1, 2, None], shop=["x", "y", "x", "x"], size=[0, 0, 0, 0])
    project.write("offers.parquet", {"id": ["1", "1", None, None], "shop": list("xyxx"), "maker": [7.0, 8, 9, 9]})
    project.write("makers.json", '{"maker": 7, "size": 3, "lands": ["de", "fr"]}\n{"maker": 8, "size": 10.5}\n')
    joins = [
        {"path": "offers.parquet", "key": {"item": "id", "shop": "shop"}},
        {"path": "makers.json", "key": "maker", "prefix": "m_"},
    ]
    features = {"m_size": {"type": "raw", "default": -1}, "m_lands": {"type": "id", "vocab_list": ["de", "fr"]}}
    project.configure(
        source={"path": "events/{dt}", "joins": joins}, features=features, labels={"big": "coalesce(m_size > 9, false)"}
    )
    project.fg()
    rows = project.stored_columns()
    assert (rows["m_size"], rows["m_lands"], rows["big"]) == ([3, 10.5, -1, -1], [[2, 3], [], [], []], [0, 1, 0, 0])


@pytest.mark.slow
def test_each_day_joins_the_snapshot_from_before_it_began(project):
    for day in (0, 1, 2, 3):
        project.write_events(nth_day(day), item=[1, 2])
    for day, content in {0: "1,10\n", 2: "1,30\n2,5\n", 3: "1,40\n1,40\n"}.items():
        project.write(f"items/{nth_day(day)}.csv", f"item,price\n{content}")
    source = {"path": "events/{dt}", "joins": [{"path": "items/{dt}.csv", "key": "item"}]}
    project.configure(source=source, features={"price": {"type": "raw"}})
    with pytest.raises(RecmillError, match=f"no snapshot from before {DAY1}"):
        project.fg()
    project.fg(start=DAY2)
    assert project.stored_columns()["price"] == [10, 0, 10, 0, 30, 5]
    assert project.store.side_table(project.manifest(nth_day(3)).sides[0]).rows["price"].to_pylist() == ["30", "5"]
    project.write_events(nth_day(4), item=[1])
    with pytest.raises(RecmillError, match=f'"1" is on 2 rows of .*{nth_day(3)}.csv'):
        project.fg(start=DAY2)


def test_json_objects_are_maps_and_a_decimal_mark_can_be_stated(project):
    project.write(f"events/{DAY1}/log.csv", "user;price;clicked\n1;1,234;1\n2;1.234;0\n")
    project.write("users.json", '{"user": 1, "m": {"1": 0.5, "x": 2}}\n{"user": 2, "m": {"x": 3}}')
    features = {"price": {"type": "raw"}, "weight": {"type": "lookup", "input": ["m", "user"], "default": -1}}
    source = {"path": "events/{dt}", "decimal": ",", "joins": [{"path": "users.json", "key": "user"}]}
    project.configure(source=source, features=features, labels={"dear": "price > 2"}).fg()
    assert [project.stored_columns()[name] for name in ("price", "weight", "dear")] == [
        pytest.approx([1.234, 1234]),
        [0.5, -1],
        [0, 1],
    ]
