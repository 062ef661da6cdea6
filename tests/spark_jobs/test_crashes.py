"""A job that replaces one day and adds another is stopped. What was committed reads, and a rerun makes it right."""

import itertools
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from features.runtime.errors import RecmillError
from features.store.chains import ChainFiles
from features.store.maintenance.writer_lease import hold_writer_lease
from features.store.zch_maps import MapFiles
from tests.support.faults import killed_job
from tests.support.faults.faulty_disk import set_faults, triggered_faults
from tests.support.project import DAY1, DAY2, DAY3, MIDNIGHT, Project, nth_day
from tests.support.spark import spark_submit, standalone_cluster

FEATURES = {
    "user": {"type": "id", "zch": {"size": 40, "buckets": 2, "min_count": 2}},
    "brand": {"type": "id", "vocab": {"size": 4}},
    "price": {"type": "raw"},
    "visits": {"type": "count", "by": "user", "parts": 2},
}


def write_day(project, day, seed):
    rng = np.random.default_rng(seed)
    lines = [f"{MIDNIGHT + day * 86_400 + n},{rng.integers(60)},{n % 5},{n or 'bad'},{n % 2}\n" for n in range(200)]
    project.write(f"events/{nth_day(day)}/log.csv", "ts,user,item,price,clicked\n" + "".join(lines))
    project.write(
        f"items/{nth_day(day - 1)}.csv", "item,brand\n" + "".join(f"{n},b{(n + day) % 3}\n" for n in range(5))
    )


def committed(project):
    """Everything that the manifests name, read in full."""
    store, found = project.store, {}
    for day, manifest in store.manifests().items():
        groups = [(file, group) for file in manifest.files for group in range(len(file.row_groups))]
        past = ChainFiles(store.root / "past/visits")
        found[str(day)] = [
            [store.read_row_group(day, *each, list(manifest.columns)).to_pydict() for each in groups],
            project.owners(str(day), "user").tolist(),
            [link.to_pydict() for part in (0, 1) for link in past.chain(manifest.past["visits"].chain, part)],
            store.side_table(manifest.sides[0]).rows.to_pydict(),
            store.fit(manifest.fit).values,
            [len((store.rejects(day) / name).read()) > 0 for name in manifest.reject_files],
        ]
    return found


def outcome(project):
    """With what a plain reader sees, and how many files each folder has."""
    files = (path.relative_to(project.folder) for path in (project.folder / "store").rglob("*") if path.is_file())
    return committed(project), project.rows(), Counter(re.sub("[0-9a-f]{12}.*", "", str(path.parent)) for path in files)


class Scene:
    def __init__(self, folders):
        self.folders, self.project = folders, Project(folders.mktemp("before"))
        source = {"path": "events/{dt}", "time": "ts", "max_rejects": 0.1}
        self.project.configure(
            source=source | {"joins": [{"path": "items/{dt}.csv", "key": "item"}]}, features=FEATURES
        )
        write_day(self.project, 0, 0), write_day(self.project, 1, 1)
        self.project.fg()
        write_day(self.project, 1, 2), write_day(self.project, 2, 3)
        self.before, clean = committed(self.project), self.copy()
        assert clean.fg(start=DAY2)["days"] == [DAY2, DAY3]
        self.clean = outcome(clean)

    def copy(self, original=None):
        folder = self.folders.mktemp("copy")
        shutil.copytree((original or self.project).folder, folder, dirs_exist_ok=True)
        return Project(folder).configure(**self.project.sections)

    def recovers(self, project):
        """Gives how many of the two days had been committed."""
        found, after = committed(project), self.clean[0]
        stages = [self.before, self.before | {DAY2: after[DAY2]}, after]
        assert found in stages
        assert project.fg(start=DAY2)["days"] == [DAY2, DAY3][stages.index(found) :]
        assert outcome(project) == self.clean
        return stages.index(found)


@pytest.fixture(scope="module")
def scene(spark, tmp_path_factory):
    return Scene(tmp_path_factory)


def start(project, **environment):
    command = [sys.executable, "-m", "tests.support.faults.killed_job", "fg", project.path, "--start", DAY2]
    options = {"cwd": Path(__file__).parents[2], "stderr": subprocess.DEVNULL, "start_new_session": True}
    return subprocess.Popen(command, env=os.environ | environment, **options)


@pytest.mark.slow
def test_the_store_as_it_is_before_each_step_of_the_commit(scene, monkeypatch):
    project, moments = scene.copy(), []
    with monkeypatch.context() as patch:
        killed_job.watch_commit(patch.setattr, lambda _: moments.append(scene.copy(project)))
        project.fg(start=DAY2)
    stages = list(map(scene.recovers, moments))
    assert stages == sorted(stages)
    assert set(stages) == {0, 1, 2}


@pytest.mark.slow
@pytest.mark.lengthy
def test_the_driver_is_killed_at_each_step_of_the_commit(scene):
    stages = []
    for step in itertools.count():
        if (code := start(project := scene.copy(), DIE_AT_STEP=str(step)).wait(600)) != -signal.SIGKILL:
            break
        stages.append(scene.recovers(project))
    assert (code, outcome(project)) == (0, scene.clean)
    assert len(stages) >= 10
    assert set(stages) == {0, 1, 2}


@pytest.mark.slow
def test_the_driver_is_killed_at_random_moments(scene):
    def at_work(project):
        job = start(project)
        while job.poll() is None and not any(project.folder.glob("store/sides/*-2025-03-02-*/*")):
            time.sleep(0.01)
        return job

    job, began = at_work(scene.copy()), time.monotonic()
    assert job.wait(600) == 0
    rng, length, killed = random.Random(0), time.monotonic() - began, 0
    for turn in range(6):
        job = at_work(project := scene.copy())
        time.sleep((turn + rng.random()) / 6 * length)
        if job.poll() is None:
            (os.killpg if turn % 2 else os.kill)(job.pid, signal.SIGKILL)  # with its JVM, or leaving that running
        killed += job.wait(600) == -signal.SIGKILL
        scene.recovers(project)
    assert killed >= 3


@pytest.mark.slow
def test_killed_executors_and_speculative_tasks_change_nothing(scene, tmp_path):
    project = scene.copy()
    faults = {"kill_executor": "/zch/user/", "kill_worker": "/past/visits/", "kill_writer": "/features/.*part-"}
    set_faults(project.folder, **faults, stall="/features/.*part-")
    settings = {"": "true", ".quantile": 0.5, ".multiplier": 2, ".efficiency.enabled": "false"}
    options = [f"--conf=spark.speculation{name}={value}" for name, value in settings.items()]
    arguments = ["--config", project.path, "--start", DAY2, "--set", f"store=faulty://{project.folder}/store", "--json"]
    with standalone_cluster(tmp_path) as master:
        done = spark_submit(project.folder, master, *options, killed_job.__file__, *arguments)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["days"] == [DAY2, DAY3]
    assert triggered_faults(project.folder) == sorted([*faults, "stall"])
    assert outcome(project) == scene.clean


@pytest.mark.parametrize("place", ["claim", r"\.arrow", "/zch/", "/features/.*part-", f"{DAY3}/.*_manifest"])
def test_a_full_disk(scene, place):
    project = scene.copy()
    set_faults(project.folder, full=place)
    with pytest.raises((RecmillError, OSError), match="No space left on device") as caught:
        project.fg(f"store=faulty://{project.folder}/store", start=DAY2)
    assert len(str(caught.value)) < 300
    assert scene.recovers(project) == ("manifest" in place)


def test_a_job_is_refused_while_another_writes(scene):
    project = scene.copy()
    with hold_writer_lease(project.store.root, "fg"):
        for command in (project.fg, project.gc):
            with pytest.raises(RecmillError, match="recmill fg is writing to"):
                command()
        assert project.fg(start=DAY1, dry_run=True)["days"] == [DAY2, DAY3]
        assert project.status()["writer"]["alive"]
    assert scene.recovers(project) == 0


def test_a_task_that_outlives_its_stage_leaves_no_file(scene, monkeypatch):
    from spark_jobs.stages.map_lookup import ShuffledLookup
    from spark_jobs.stages.partition_writer import PartitionWriter, group_into_files

    def write_all(writer, spark, pieces, real=PartitionWriter.write_all):
        written, before = real(writer, spark, pieces), project.snapshot()
        owners = MapFiles(writer.store.root, "user").owners
        with pytest.raises(FileNotFoundError, match="writing-"):
            writer._write(0, group_into_files(pieces)[0], lambda _, record: owners(record), ShuffledLookup([]))
        assert project.snapshot() == before
        return written

    project = scene.copy()
    monkeypatch.setattr(PartitionWriter, "write_all", write_all)
    assert scene.recovers(project) == 0
