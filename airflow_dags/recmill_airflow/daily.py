"""One pipeline's daily DAG: wait for data, build features, check them, train, promote, refresh, score, clean up."""

import logging
import pkgutil
from datetime import date, timedelta
from functools import partial
from typing import Any

import pendulum
from airflow.sdk import DAG, Asset, BaseOperator, CronDataIntervalTimetable, Param, task
from airflow.sdk.exceptions import AirflowSkipException

from recmill_airflow.operators import DataSensor, RecmillOperator, SparkJob, day_of
from recmill_airflow.settings import Settings

log = logging.getLogger("airflow.task")


def daily_dag(settings: Settings) -> DAG:
    """The DAG of one pipeline file.

    No task depends on its earlier runs: recmill itself stops training before a bad day until that day is settled.
    """
    name = settings.name
    path = str(settings.path)
    day_template = f"{{{{ recmill_day(dag_run, '{settings.timezone}') }}}}"
    partitions_asset, champion_asset = (
        Asset(f"{name} {kind}", f"recmill://{name}/{kind}") for kind in ("partitions", "champion")
    )

    def midnight(of_day: date) -> pendulum.DateTime:
        return pendulum.datetime(of_day.year, of_day.month, of_day.day, tz=settings.timezone)

    with DAG(
        f"recmill_{name}",
        description=f"Features, training and promotion for {name}",
        doc_md=f"From `{path}`. A run is for the day that its logical date begins, or the one that it is given.",
        # A run for a day starts when that day ends. With another hour here, a backfill would skip its last day.
        schedule=CronDataIntervalTimetable("0 0 * * *", settings.timezone),
        start_date=midnight(settings.start or date(1970, 1, 1)),
        end_date=midnight(settings.end) if settings.end else None,
        catchup=bool(settings.start),
        max_active_runs=1,
        params={"day": Param(None, type=["null", "string"], format="date", description="By default, yesterday.")},
        user_defined_macros={"recmill_day": day_of},
        default_args={
            "retries": settings.retries,
            "retry_delay": timedelta(minutes=settings.retry_minutes),
            "max_active_tis_per_dag": 1,
            "on_failure_callback": partial(_on_failure, settings),
        },
        tags=["recmill"],
        auto_register=False,  # or Airflow would list one that failed halfway
    ) as dag:

        def command_task(task_id: str, *arguments: str, **operator_options: Any) -> RecmillOperator:
            return RecmillOperator(
                settings=settings,
                command=["recmill", arguments[0], path, *arguments[1:]],
                task_id=task_id,
                **operator_options,
            )

        @task(outlets=[champion_asset])
        def announce(verdict: dict[str, Any], outlet_events: Any = None) -> None:
            """Publishes the asset, if there is a new champion."""
            if not verdict["promoted"]:
                raise AirflowSkipException(f"There is no new champion: {verdict['reason']}.")
            outlet_events[champion_asset].extra = {"version": verdict["version"], "auc": verdict["auc"]}

        @task
        def alert(verdict: dict[str, Any]) -> str:
            """Runs only if a version was refused, or training is held."""
            if not verdict["alert"]:
                raise AirflowSkipException("There is nothing to tell.")
            _send_alert(settings, verdict["alert"])
            return str(verdict["alert"])

        @task
        def has_champion(verdict: dict[str, Any]) -> None:
            if not verdict["champion"]:
                raise AirflowSkipException("There is no champion yet.")

        def publish_day(context: Any, result: Any) -> None:
            context["outlet_events"][partitions_asset].extra = {"day": day_of(context["dag_run"], settings.timezone)}

        wait = DataSensor(settings=settings, task_id="wait_for_data", max_active_tis_per_dag=None)
        features = SparkJob(
            settings=settings, script="fg.py", arguments=["--date", day_template, "--mend"], task_id="features"
        )
        quality = command_task(
            "quality", "quality", "--date", day_template, outlets=[partitions_asset], post_execute=publish_day
        )
        promote = command_task("promote", "promote", "--scheduled")
        refresh = command_task("refresh", "refresh", "--scheduled")
        wait >> features >> quality >> _training_task(settings, day_template) >> promote
        announce(promote.output)
        alert(promote.output)
        last_task: BaseOperator = has_champion(promote.output) >> refresh
        if settings.score:
            last_task = last_task >> SparkJob(
                settings=settings, script="score.py", arguments=["--date", day_template, "--keep"], task_id="score"
            )
        [promote, last_task] >> command_task("clean_up", "gc", trigger_rule="none_failed_min_one_success")
    return dag


def _training_task(settings: Settings, day: str) -> BaseOperator:
    train = settings.train
    arguments = ["train", train.pipeline or str(settings.path), "--end", day, "--scheduled", *train.arguments]
    placement: dict[str, Any] = {"task_id": "train"} | train.model_dump(include={"queue", "pool"}, exclude_none=True)
    if train.pod is None:
        return RecmillOperator(settings=settings, command=[*(train.command or ["recmill"]), *arguments], **placement)
    from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator

    pod_defaults = {"name": f"recmill-{settings.name}", "cmds": train.command or ["recmill"], "arguments": arguments}
    return KubernetesPodOperator(**pod_defaults | train.pod | placement)


def _send_alert(settings: Settings, message: str) -> None:
    """Logs the message and passes it to `airflow.alert`. A failure to send it is logged, and fails no task."""
    log.warning(message)
    try:
        if settings.alert:
            pkgutil.resolve_name(settings.alert)(message)
    except Exception:
        log.exception("airflow.alert (%s) failed.", settings.alert)


def _on_failure(settings: Settings, context: Any) -> None:
    day = day_of(context["dag_run"], settings.timezone)
    _send_alert(settings, f"{context['ti'].task_id} of {settings.name} failed for {day}: {context.get('exception')}")
