"""What makes a job refuse to start."""

import pytest

from features.columns.days import Days
from features.runtime.errors import RecmillError
from recmill.api import commands
from tests.spark_jobs.daily_logs import write_days
from tests.support.project import DAY1, DAY2, DAY3, DAY4


def test_a_missing_folder_is_an_error_until_it_is_declared_a_gap(project):
    write_days(project, [0, 3])
    for days in ({}, {"start": DAY1}, {"end": DAY4}, {"start": DAY2, "end": DAY4}):
        with pytest.raises(RecmillError, match=f"No files for {DAY2}, {DAY3}: .*source.gaps"):
            project.fg(**days)
    project.fg(day=DAY1)
    with pytest.raises(RecmillError, match=f"No files for {DAY3}: "):
        project.fg(f"source.gaps=[{DAY2}]")
    project.write(f"events/{DAY2}/part.parquet", "a declared gap is not read, whatever it holds")
    gaps = f"source.gaps={DAY2}..{DAY3}"
    assert (project.fg(gaps, day=DAY3)["days"], project.fg(gaps)["days"]) == ([], [DAY4])
    assert [day["state"] for day in project.status(gaps)["days"]] == ["ready", "gap", "gap", "ready"]
    assert [day["state"] for day in project.status()["days"]] == ["ready", "not built", "missing", "ready"]


def test_a_pipeline_with_another_source_is_kept_out_of_the_store(make_three_day_project):
    project = make_three_day_project()
    before = project.store_snapshot()
    other = project.folder / "other.yaml"
    project.write(f"more/{DAY4}/part.csv", f"ts,user,clicked\n{DAY4},q,1\n")
    other.write_text(project.path.read_text().replace("events/", "more/"))
    for pipeline in (commands.load_pipeline(other), commands.load_pipeline(other, ["name=other"])):
        for rebuild in (False, True):
            with pytest.raises(RecmillError, match=r"days of the pipeline test \(pipeline.yaml\).*store of its own"):
                commands.fg(pipeline, Days(), rebuild)
        with pytest.raises(RecmillError, match="reads another source"):
            commands.train(pipeline, Days())
    assert project.store_snapshot() == before

    assert project.fg("name=same_source")["days"] == []
    (project.folder / "events").rename(project.folder / "moved")
    assert project.fg("source.path=moved/{dt}")["days"] == []


def test_without_a_builder_in_the_manifests_the_owner_is_inferred_from_models_and_files(make_three_day_project):
    project = make_three_day_project()
    for day, manifest in project.store.manifests().items():
        released = manifest.model_dump_json(exclude={"job": {"builder"}})
        project.write(f"store/features/dt={day}/{manifest.file_name}", released)
    project.write("store/checkpoints/test/_pinned/none", "")
    project.write(f"more/{DAY4}/part.csv", f"ts,user,clicked\n{DAY4},q,1\n")
    with pytest.raises(RecmillError, match="days of the pipeline test, which reads another source"):
        project.fg("name=other", "source.path=more/{dt}")
    assert project.fg("name=same_source")["days"] == []
