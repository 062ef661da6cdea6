"""Airflow operators that run recmill's commands as subprocesses, and its Spark jobs through spark-submit."""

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

EXIT_NOT_PASSED = 3
"""The exit code of a day that is not ready, or is broken."""
EARLIER_DAYS = 60
"""How far back the sensor looks for runs that are still going."""


def day_of(dag_run: Any, zone: str) -> str:
    """The day that a DAG run is for, as YYYY-MM-DD."""
    return str(day_of_run((dag_run.conf or {}).get("day"), dag_run.logical_date, dag_run.run_after, zone))


def search_path(settings: Settings) -> str:
    """The PATH on which tasks look for `recmill` and `spark-submit`."""
    return os.pathsep.join(filter(None, [str(settings.folder_of_commands or ""), os.environ.get("PATH")]))


class _RunsCommands:
    """What the operator and the sensor share: running one command, and stopping it when the task is killed."""

    log: Any
    settings: Settings
    _process: subprocess.Popen[str] | None = None

    def launch(self, command: Sequence[str]) -> tuple[int, dict[str, Any]]:
        """Returns the command's exit code and JSON result. Its stderr goes to the task's log as it comes."""
        last_lines: list[str] = []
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
                last_lines = [*last_lines[-4:], line.strip()]
                self.log.info("%s", line.rstrip())
            if (exit_code := self._process.wait()) not in (0, EXIT_NOT_PASSED):
                raise AirflowException(f"It exited with {exit_code}: {' '.join(last_lines)}")
            output.seek(0)
            return exit_code, json.loads(output.read().strip().rpartition("\n")[2])

    def on_kill(self) -> None:
        """Sends the command SIGTERM, on which training saves a checkpoint for the next try."""
        if self._process:
            self._process.terminate()


class RecmillOperator(_RunsCommands, BaseOperator):
    """Runs one recmill command. Its XCom is the command's JSON."""

    template_fields = ("command",)

    def __init__(self, *, settings: Settings, command: Sequence[str], **operator_options: Any) -> None:
        super().__init__(**operator_options)
        self.settings = settings
        self.command = list(command)

    def execute(self, context: Any) -> dict[str, Any]:
        exit_code, result = self.launch(self.command)
        if exit_code:  # the same day would fail again, so there is no retry
            faults = (f"{day}: {'; '.join(verdict['faults'])}" for day, verdict in result["days"].items())
            raise AirflowFailException(f"The quality gate found it broken. {' '.join(faults)}")
        return result


class DataSensor(_RunsCommands, BaseSensorOperator):
    """Waits for the day's raw data, and for the runs of earlier days, which a backfill starts side by side."""

    def __init__(self, *, settings: Settings, **operator_options: Any) -> None:
        wait = settings.wait
        super().__init__(
            mode="reschedule",
            poke_interval=60 * wait.poll_minutes,
            timeout=3600 * wait.timeout_hours,
            **operator_options,
        )
        self.settings = settings

    def poke(self, context: Any) -> PokeReturnValue:
        settings = self.settings
        run = context["dag_run"]
        day = day_of(run, settings.timezone)
        wait = settings.wait
        earlier_midnights = [
            settings.midnight(date.fromisoformat(day) - timedelta(days_back + 1)) for days_back in range(EARLIER_DAYS)
        ]
        earlier_run_dates = [midnight for midnight in earlier_midnights if midnight != run.logical_date]
        if count := context["ti"].get_dr_count(self.dag_id, logical_dates=earlier_run_dates, states=["running"]):
            self.log.info("%s waits for %d runs of earlier days.", day, count)
            return PokeReturnValue(False)
        options = [
            "--date",
            day,
            "--settle",
            str(wait.settle_minutes),
            *(["--marker", wait.marker] if wait.marker else []),
        ]
        _, readiness = self.launch(["recmill", "ready", str(settings.path), *options])
        if readiness["state"] == "gap":
            raise AirflowSkipException(f"{day} is in source.gaps.")
        return PokeReturnValue(readiness["state"] == "ready", readiness)


class SparkJob(SparkSubmitOperator):
    """Submits `script` (fg.py or score.py) with the pipeline's `airflow.spark` settings."""

    def __init__(self, *, settings: Settings, script: str, arguments: Sequence[str], **operator_options: Any) -> None:
        spark = settings.spark
        scripts = spark.scripts or "{{ ti.xcom_pull('wait_for_data')['scripts'] }}"
        defaults: dict[str, Any] = {
            "application": f"{scripts}/{script}",
            "application_args": ["--config", spark.pipeline or str(settings.path), *arguments],
            "conn_id": spark.conn_id,
            "conf": {
                key: json.dumps(value) if isinstance(value, bool) else str(value) for key, value in spark.conf.items()
            },
            "name": f"recmill-{settings.name}",
        }
        super().__init__(**defaults | spark.options | operator_options)
        self.settings = settings

    def execute(self, context: Any) -> None:
        try:
            BaseHook.get_connection(self.settings.spark.conn_id)
        except AirflowNotFoundException:  # Airflow would go on, with YARN as the master
            raise AirflowFailException(f"Airflow has no connection {self.settings.spark.conn_id}. Add it.") from None
        original_path = os.environ["PATH"]
        os.environ["PATH"] = search_path(self.settings)  # Airflow takes spark-submit from nowhere else
        try:
            super().execute(context)
        finally:
            os.environ["PATH"] = original_path
