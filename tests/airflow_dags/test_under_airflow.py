"""The real DAG, run by Airflow in an environment that has nothing of recmill's."""

import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import recmill
from tests.support.project import DAY1, DAY2, DAY3, DAY4, nth_day
from tests.support.simulated.shop import DAY_ROWS, half_the_rows, shuffled_labels, spoil, write_day, write_shop
from tests.support.spark import spark_environment
from trainer.tracking.registry import Registry

pytestmark = pytest.mark.airflow
ROOT = Path(__file__).parents[2]
AIRFLOW_BIN = ROOT / os.environ.get("AIRFLOW_VENV", ".venv-airflow") / "bin"
DAY5, DAY6 = nth_day(4), nth_day(5)
NOTIFIER = """
def tell(message):
    with open(__file__ + ".log", "a") as log:
        print(message, file=log)
"""


class Airflow:
    """An Airflow home under `folder` that makes DAGs of `pipelines`. Call it to run a command in its environment."""

    def __init__(self, folder, pipelines):
        self.home = folder / "airflow"
        (self.home / "plugins").mkdir(parents=True)
        (self.home / "plugins/notifier.py").write_text(NOTIFIER)
        self.environment = spark_environment() | {
            "PATH": f"{AIRFLOW_BIN}:/usr/bin:/bin",
            "AIRFLOW_HOME": str(self.home),
            "AIRFLOW__CORE__DAGS_FOLDER": str(ROOT / "airflow_dags"),
            "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
            "AIRFLOW_CONN_SPARK_DEFAULT": '{"conn_type": "spark", "host": "local[2]"}',
            "RECMILL_PIPELINES": str(pipelines),
            "PYTHONPATH": str(self.home / "plugins"),
        }

    def __call__(self, *command):
        return subprocess.run(command, cwd=self.home, env=self.environment, capture_output=True, text=True, timeout=900)

    def query(self, sql):
        with closing(sqlite3.connect(self.home / "airflow.db")) as database:
            return database.execute(sql).fetchall()

    def run(self, *arguments):
        """Runs the project's DAG once, and returns the state of each task."""
        process = self("airflow", "dags", "test", "recmill_test", *arguments)
        (self.home / "last.log").write_text(process.stdout + process.stderr)
        newest = "select run_id from dag_run order by id desc limit 1"
        return dict(self.query(f"select task_id, state from task_instance where run_id = ({newest})"))

    def alerts(self):
        """The messages that the DAG has sent to NOTIFIER so far."""
        log = self.home / "plugins/notifier.py.log"
        return log.read_text().splitlines() if log.exists() else []


def unsuccessful_tasks(states):
    return {task: state for task, state in states.items() if state != "success"}


def test_six_daily_runs_train_promote_and_hold_at_a_broken_day(tmp_path):
    project = write_shop(tmp_path / "shop")
    write_day(project, 4)
    write_day(project, 5)
    settings = {
        "bin": str(Path(sys.executable).parent),
        "retries": 0,
        "alert": "notifier:tell",
        "wait": {"settle_minutes": 0},
    }
    settings["spark"] = {"conf": {"spark.ui.enabled": False}}
    project.configure(airflow=settings)
    airflow = Airflow(tmp_path, project.path)
    registry = Registry(project.load())
    assert airflow("airflow", "db", "migrate").returncode == 0

    def champion_training_days():
        return sorted(map(str, recmill.load_model("models:/test@champion", registry.uri).record.trained))

    def versions_and_champion():
        return [version.number for version in registry.versions()], registry.aliases().get("champion")

    assert unsuccessful_tasks(airflow.run(DAY1)) == dict.fromkeys(
        ["announce", "alert", "has_champion", "refresh"], "skipped"
    )
    assert unsuccessful_tasks(airflow.run(DAY2)) == {"alert": "skipped"} and versions_and_champion() == ([1], 1)
    project.configure(airflow=settings | {"score": True})
    assert unsuccessful_tasks(airflow.run("--conf", json.dumps({"day": DAY3}))) == {"alert": "skipped"}
    assert {str(day): manifest.rows for day, manifest in project.store.manifests().items()} == dict.fromkeys(
        [DAY1, DAY2, DAY3], DAY_ROWS
    )
    assert (versions_and_champion(), champion_training_days(), airflow.alerts()) == (([2, 1], 2), [DAY1, DAY2], [])
    assert (
        json.loads((project.folder / f"store/scores/dt={DAY3}/_scores.json").read_text())["model"] == "models:/test/2"
    )
    events = airflow.query("select name, asset_event.extra from asset_event join asset on asset.id = asset_id")
    assert [json.loads(extra)["day"] for name, extra in events if name == "test partitions"] == [DAY1, DAY2, DAY3]
    assert [json.loads(extra)["version"] for name, extra in events if name == "test champion"] == [1, 2]

    before = project.store_snapshot(), sorted(project.folder.glob("mlartifacts/**/*"))
    assert unsuccessful_tasks(airflow.run(DAY3)) == {"announce": "skipped", "alert": "skipped"}
    assert (
        project.store_snapshot(),
        sorted(project.folder.glob("mlartifacts/**/*")),
    ) == before and versions_and_champion() == ([2, 1], 2)

    project.configure(airflow=settings)
    spoil(project, DAY4, shuffled_labels)
    spoil(project, DAY5, half_the_rows)
    assert unsuccessful_tasks(airflow.run(DAY4)) == {"announce": "skipped"} and versions_and_champion() == (
        [3, 2, 1],
        2,
    )
    assert "near chance" in airflow.alerts()[0]
    halved_day_states = unsuccessful_tasks(airflow.run(DAY5))
    assert (halved_day_states["quality"], halved_day_states["train"], "features" in halved_day_states) == (
        "failed",
        "upstream_failed",
        False,
    )
    assert "50% of the usual" in airflow.alerts()[1]
    assert unsuccessful_tasks(airflow.run(DAY6)) == {"announce": "skipped"} and versions_and_champion() == (
        [3, 2, 1],
        2,
    )
    assert f"{DAY4} was found broken" in airflow.alerts()[2]

    project.configure(source=project.sections["source"] | {"gaps": [DAY4, DAY5]})
    assert set(airflow.run(DAY5).values()) == {"skipped"}
    assert unsuccessful_tasks(airflow.run(DAY6)) == {"alert": "skipped"}
    assert (versions_and_champion(), champion_training_days()) == (([4, 3, 2, 1], 4), [DAY1, DAY2, DAY3])


def test_the_scheduler_needs_no_recmill_package_and_a_broken_pipeline_file_hides_no_other_dag(tmp_path):
    folder = tmp_path / "pipelines"
    folder.mkdir()
    pod = {"image": "recmill:cuda", "container_resources": {"limits": {"nvidia.com/gpu": 4}}}
    files = {
        "a.yaml": "name: 007\nairflow: {timezone: Asia/Shanghai, start: 2025-03-01}",
        "b.yaml": json.dumps({"name": "pod", "airflow": {"train": {"pod": pod, "arguments": "--nproc 4"}}}),
        "c.yaml": "name: far\nairflow: {train: {command: ssh gpu1 recmill, pipeline: /srv/p.yaml, queue: gpu}}",
        "d.yaml": "name: [",
        "e.yaml": "name: slip\nairflow: {retrys: 1}",
        "f.yaml": "name: far",
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    script = """
import importlib.util, json, pendulum
from airflow.dag_processing.dagbag import DagBag
from airflow.serialization.serialized_objects import DagSerialization
assert not any(map(importlib.util.find_spec, ["torch", "recmill", "features", "mlflow"]))
bag = DagBag()
train = {name: dag.get_task("train") for name, dag in bag.dags.items() if "broken" not in name}
pod = train["recmill_pod"]
stored = DagSerialization.from_dict(DagSerialization.to_dict(bag.dags["recmill_007"]))
first, last = (pendulum.datetime(2025, 3, day, tz="Asia/Shanghai") for day in (1, 3))
runs = stored.iter_dagrun_infos_between(first, last)
print(json.dumps({
    "errors": bag.import_errors,
    "broken": sorted(dag.description for name, dag in bag.dags.items() if "broken" in name),
    "pod": [type(pod).__name__, pod.image, *pod.cmds, *pod.arguments[-3:]],
    "far": [train["recmill_far"].queue, *train["recmill_far"].command[:5]],
    "waits": bag.dags["recmill_007"].get_task("wait_for_data").mode,
    "backfill": [str(run.logical_date.in_tz("Asia/Shanghai").date()) for run in runs],
}))
"""
    process = Airflow(tmp_path, f"{folder},{tmp_path / 'absent.yaml'}")("python", "-c", script)
    assert process.returncode == 0, process.stderr
    parsed = json.loads(process.stdout.splitlines()[-1])
    reasons = ["No such file", "not valid YAML", "airflow.retrys: Extra", "has the name far too"]
    for reason, description in zip(reasons, parsed.pop("broken"), strict=True):
        assert reason in description
    assert parsed == {
        "errors": {},
        "pod": ["KubernetesPodOperator", "recmill:cuda", "recmill", "--scheduled", "--nproc", "4"],
        "far": ["gpu", "ssh", "gpu1", "recmill", "train", "/srv/p.yaml"],
        "waits": "reschedule",
        "backfill": [DAY1, DAY2, DAY3],
    }
