"""Tells a run whose process is gone from one that is still at work. SIGKILL gives a job no time to end its run."""

import os
import time
from collections.abc import Iterator

from mlflow import MlflowClient
from mlflow.entities import Run

from features.store.maintenance.orphan_files import ABANDONED_AFTER_SECONDS
from features.store.maintenance.writer_lease import is_running, machine_id

PROCESS, HEARTBEAT, ERROR = "recmill.process", "recmill.heartbeat", "recmill.error"
HEARTBEAT_SECONDS, LEASE_SECONDS = 60, 900
DIED = "Its process ended without a word, as under SIGKILL or for want of memory."


def liveness_tags() -> dict[str, str]:
    """Of a run that this process is at work on now."""
    return {PROCESS: f"{machine_id()}/{os.getpid()}", HEARTBEAT: str(int(time.time()))}


def end_dead_runs(client: MlflowClient, name: str | None = None) -> None:
    """Marks them KILLED, in the experiment of that name or else in all. Runs of other tools are left alone."""
    experiments = [client.get_experiment_by_name(name)] if name else client.search_experiments()
    for run in list(_running(client, [each.experiment_id for each in experiments if each])):
        last_seen = _last_sign_of_life(client, run)
        # The status is read anew, as the run may have finished since the search.
        if last_seen and _is_dead(run, last_seen) and client.get_run(run.info.run_id).info.status == "RUNNING":
            client.set_tag(run.info.run_id, ERROR, DIED)
            client.set_terminated(run.info.run_id, "KILLED", int(last_seen * 1000))


def has_ended(client: MlflowClient, run: Run) -> bool:
    """Whether no job is at work on it, though it may not be marked so yet."""
    if run.info.status != "RUNNING":
        return True
    return bool((last_seen := _last_sign_of_life(client, run)) and _is_dead(run, last_seen))


def _running(client: MlflowClient, experiment_ids: list[str]) -> Iterator[Run]:
    token = None
    while experiment_ids:
        page = client.search_runs(experiment_ids, "attributes.status = 'RUNNING'", page_token=token)
        yield from page
        if not (token := page.token):
            return


def _last_sign_of_life(client: MlflowClient, run: Run) -> float | None:
    """In seconds since 1970, or None if the run is not recmill's."""
    if HEARTBEAT in run.data.tags:
        return max(float(run.data.tags[HEARTBEAT]), float(run.info.start_time) / 1000)
    if "recmill.version" not in run.data.tags:
        return None
    # It is from before runs had a heartbeat. Training logs the first of these as it goes, and a stream the second.
    points = [point for name in ("train_loss", "lag") for point in client.get_metric_history(run.info.run_id, name)]
    return float(max([run.info.start_time, *(point.timestamp for point in points)])) / 1000


def _is_dead(run: Run, last_seen: float) -> bool:
    machine, _, pid = run.data.tags.get(PROCESS, "").partition("/")
    if machine == machine_id() and not is_running(int(pid)):
        return True
    return time.time() > last_seen + (LEASE_SECONDS if machine else ABANDONED_AFTER_SECONDS)
