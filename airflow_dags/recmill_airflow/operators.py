"""Tasks that launch recmill's commands."""

import json
import os
import subprocess
import tempfile
from collections.abc import Sequence
from datetime import date, timedelta
from typing import Any

from airflow.providers.apache.spark.operators.spark_submit import SparkSubmitOperator
from airflow.sdk import BaseHook, BaseOperator, BaseSensorOperator, PokeReturnValue
from airflow.sdk.exceptions import (
    AirflowException,
    AirflowFailException,
    AirflowNotFoundException,
    AirflowSkipException,
)

from recmill_airflow.days import day_of_run
from recmill_airflow.settings import Settings

FOUND_WANTING = 3
"""The exit code of a day that is not ready, or is broken."""
EARLIER_DAYS = 60


def day_of(dag_run: Any, zone: str) -> str:
    return str(day_of_run((dag_run.conf or {}).get("day"), dag_run.logical_date, dag_run.run_after, zone))


def search_path(settings: Settings) -> str:
    return os.pathsep.join(filter(None, [str(settings.folder_of_commands or ""), os.environ.get("PATH")]))


class _Launching:
    log: Any
    settings: Settings
    _process: subprocess.Popen[str] | None = None

    def launch(self, command: Sequence[str]) -> tuple[int, dict[str, Any]]:
        """Its messages go to the task's log as they come. Raises with the last of them unless it gives a result."""
        said: list[str] = []
        self.log.info("Running %s", " ".join(command))
        environment = os.environ | {"PATH": search_path(self.settings), "COLUMNS": "160"}
        with tempfile.TemporaryFile("w+") as output:
            try:
                self._process = subprocess.Popen(
                    [*command, "--json"],
                    stdout=output,
                    stderr=subprocess.PIPE,
                    text=True,
                    errors="replace",
                    env=environment,
                )
            except FileNotFoundError:
                raise AirflowFailException(f"There is no {command[0]} on this worker. Set airflow.bin.") from None
            for line in self._process.stderr or ():
                said = [*said[-4:], line.strip()]
                self.log.info("%s", line.rstrip())
            if (code := self._process.wait()) not in (0, FOUND_WANTING):
                raise AirflowException(f"It exited with {code}: {' '.join(said)}")
            output.seek(0)
            return code, json.loads(output.read().strip().rpartition("\n")[2])

    def on_kill(self) -> None:
        """On SIGTERM, training saves a checkpoint for the next try."""
        if self._process:
            self._process.terminate()


class RecmillOperator(_Launching, BaseOperator):
    """Its XCom is the command's JSON."""

    template_fields = ("command",)

    def __init__(self, *, settings: Settings, command: Sequence[str], **others: Any) -> None:
        super().__init__(**others)
        self.settings, self.command = settings, list(command)

    def execute(self, context: Any) -> dict[str, Any]:
        code, result = self.launch(self.command)
        if code:  # the same day would fail again, so there is no retry
            faults = (f"{day}: {'; '.join(own['faults'])}" for day, own in result["days"].items())
            raise AirflowFailException(f"The quality gate found it broken. {' '.join(faults)}")
        return result


class DataSensor(_Launching, BaseSensorOperator):
    """Waits for the day's raw data, and for the runs of earlier days, which a backfill starts side by side."""

    def __init__(self, *, settings: Settings, **others: Any) -> None:
        wait = settings.wait
        super().__init__(
            mode="reschedule", poke_interval=60 * wait.poll_minutes, timeout=3600 * wait.timeout_hours, **others
        )
        self.settings = settings

    def poke(self, context: Any) -> PokeReturnValue:
        settings, run = self.settings, context["dag_run"]
        day, wait = day_of(run, settings.timezone), settings.wait
        earlier = [settings.midnight(date.fromisoformat(day) - timedelta(n + 1)) for n in range(EARLIER_DAYS)]
        others = [each for each in earlier if each != run.logical_date]
        if count := context["ti"].get_dr_count(self.dag_id, logical_dates=others, states=["running"]):
            self.log.info("%s waits for %d runs of earlier days.", day, count)
            return PokeReturnValue(False)
        options = [
            "--date",
            day,
            "--settle",
            str(wait.settle_minutes),
            *(["--marker", wait.marker] if wait.marker else []),
        ]
        _, found = self.launch(["recmill", "ready", str(settings.path), *options])
        if found["state"] == "gap":
            raise AirflowSkipException(f"{day} is in source.gaps.")
        return PokeReturnValue(found["state"] == "ready", found)


class SparkJob(SparkSubmitOperator):
    def __init__(self, *, settings: Settings, script: str, arguments: Sequence[str], **others: Any) -> None:
        spark = settings.spark
        scripts = spark.scripts or "{{ ti.xcom_pull('wait_for_data')['scripts'] }}"
        given: dict[str, Any] = {
            "application": f"{scripts}/{script}",
            "application_args": ["--config", spark.pipeline or str(settings.path), *arguments],
            "conn_id": spark.conn_id,
            "conf": {key: json.dumps(own) if isinstance(own, bool) else str(own) for key, own in spark.conf.items()},
            "name": f"recmill-{settings.name}",
        }
        super().__init__(**given | spark.options | others)
        self.settings = settings

    def execute(self, context: Any) -> None:
        try:
            BaseHook.get_connection(self.settings.spark.conn_id)
        except AirflowNotFoundException:  # Airflow would go on, with YARN as the master
            raise AirflowFailException(f"Airflow has no connection {self.settings.spark.conn_id}. Add it.") from None
        before = os.environ["PATH"]
        os.environ["PATH"] = search_path(self.settings)  # Airflow takes spark-submit from nowhere else
        try:
            super().execute(context)
        finally:
            os.environ["PATH"] = before
