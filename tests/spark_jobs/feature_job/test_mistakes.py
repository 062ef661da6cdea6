"""Each mistake gives a short message that names its cause, and leaves the store as it was."""

import json

import pytest

from features.runtime.errors import RecmillError
from features.store.store import Store
from spark_jobs.feature_job import inputs
from tests.support.project import DAY1, DAY2, DAY3, Project

HEADER = "ts,user,item,price,clicked\n"
GOOD_LINE = f"{DAY1},a,1,2.5,1\n"


def write_shop(project):
    project.write("log.csv", HEADER + GOOD_LINE)
    project.write("items.csv", "item,brand\n1,x\n")
    features = {name: {"type": "id", "zch": {"size": 8}} for name in ("user", "brand")} | {"price": {"type": "raw"}}
    source = {"path": "log.csv", "time": "ts", "joins": [{"path": "items.csv", "key": "item"}]}
    return project.configure(source=source, features=features)


@pytest.fixture(scope="module")
def built_day(tmp_path_factory):
    """A project with one day built. Tests share it, so each begins by writing its input files again."""
    project = write_shop(Project(tmp_path_factory.mktemp("built")))
    project.fg()
    return project


def assert_refused(project, message, *overrides, **options):
    before = project.store_snapshot()
    with pytest.raises(RecmillError, match=message) as caught:
        project.fg(*overrides, **options)
    assert len(str(caught.value)) < 500
    assert project.store_snapshot() == before


@pytest.mark.parametrize("rebuild", [False, True])
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("source.path=logs.csv", 'source.path: .*logs.csv does not exist. Did you mean "log.csv"'),
        ("source.joins.0.path=gone.dat", "source.joins.0.path: .*gone.dat does not exist"),
        ("features.price.input=prize", 'no column "prize", which features.price needs. Did you mean "price"'),
        ("features.brand.input=brnad", 'no column "brnad".*Did you mean "brand"'),
        ("labels.click=cliked = 1", 'no column "cliked", which labels.click needs. Did you mean "clicked"'),
        ("source.time=tss", 'no column "tss", which source.time needs'),
        ("source.joins.0.key=itme", 'items.csv: there is no column "itme".*Did you mean "item"'),
    ],
)
def test_a_missing_file_or_column_is_named(built_day, override, message, rebuild):
    assert_refused(write_shop(built_day), message, override, rebuild=rebuild)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("labels.click=nosuch(price)", "labels.click: .*nosuch"),
        ("source.where=sum(price) > 1", r"source.where: .*sum\(price\)"),
        ("labels.click=1 / (clicked - 1)", "a label failed on the data: Division by zero"),
        ("source.where=price > 100", "source.where dropped all 1"),
        ("source={table: absent, time: ts}", "source: Spark cannot read it: .*absent"),
    ],
)
def test_a_mistake_that_only_spark_finds_is_reported_plainly(built_day, override, message):
    assert_refused(write_shop(built_day), message, override, rebuild=True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{DAY2},b,1,cheap,1", r'log.csv, column price: 1 of 1 values are not numbers \(first: "cheap", line 3\)'),
        (f"{DAY2},b,1,inf,1", "column price: .* are infinite"),
        (f"{DAY2},b,1,1,", rf"label click: 1 of 1 rows give null.*line 3.*{DAY2}"),
        (f"{DAY2},b,1,1,maybe", 'column clicked: .*"maybe", line 3'),
        (f"{DAY2},b,1,1,9007199254740993", "too large to be exact"),
        ("03/04/2025,b,1,1,1", "column ts: .*line 3.*time_format"),
        (",b,1,1,1", "column ts: 1 of 1 rows have no time.*line 3"),
    ],
)
def test_a_bad_row_is_reported_with_its_line(built_day, line, message):
    write_shop(built_day).write("log.csv", HEADER + GOOD_LINE + line)
    assert_refused(built_day, message)


def test_a_day_with_no_rows_is_refused(built_day, project):
    assert_refused(write_shop(built_day), f"No rows for {DAY3}: the source has {DAY1} to {DAY1}", day=DAY3)
    project.write_events(DAY1, user=[1])
    project.write_events(DAY3, user=[1])
    assert_refused(project, f"No rows for {DAY2}", day=DAY2)
    assert_refused(project, f"No files for {DAY2}", start=DAY1, end=DAY3)
    project.write(f"events/{DAY2}/log.csv", "user,clicked\n")
    assert_refused(project, f"No rows for {DAY2}", day=DAY2)
    assert not (project.folder / "store").exists()


def test_a_join_that_would_double_rows_or_is_ambiguous_is_refused(built_day):
    write_shop(built_day).write("items.csv", "item,brand\n1,x\n2,y\n1,z\n")
    assert_refused(built_day, 'the key "1" is on 2 rows', day=DAY1)
    built_day.write("items.csv", "item,brand,price\n1,x,3\n")
    assert_refused(built_day, '"price" is in both .*prefix', day=DAY1)


def test_a_failure_just_before_the_commit_leaves_nothing_behind(built_day, monkeypatch):
    def fail_to_commit(*_):
        raise RecmillError("disk full")

    monkeypatch.setattr(Store, "commit", fail_to_commit)
    write_shop(built_day).write("log.csv", HEADER + GOOD_LINE + f"{DAY2},b,1,1,1")
    assert_refused(built_day, "disk full", rebuild=True)


def test_a_file_that_changes_during_the_job_stops_it(built_day, monkeypatch):
    def change_file_and_select(*arguments, select=inputs.select_rows):
        built_day.write("log.csv", HEADER + GOOD_LINE * 2)
        return select(*arguments)

    monkeypatch.setattr(inputs, "select_rows", change_file_and_select)
    assert_refused(write_shop(built_day), "log.csv changed while it was being read", rebuild=True)


def test_manifests_are_never_replaced_and_a_newer_format_is_refused(project):
    project.write_events(DAY1, user=[1])
    project.fg()
    with pytest.raises(RecmillError, match="Another job committed"):
        project.store.commit(project.manifest(DAY1))
    (path,) = project.folder.glob("store/features/*/_manifest*")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    assert_refused(project, "format version 99.*Upgrade recmill")
    path.write_text("{")
    assert_refused(project, "_manifest-000001.json is damaged")
