"""The MLflow run of one job. What is logged to it goes through an outbox, so an absent server stops nothing."""

import getpass
import json
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import date
from pathlib import Path
from typing import Any

import yaml
from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from features.io.locations import Location
from features.runtime.console import warn
from features.runtime.errors import JobStopped
from features.runtime.redaction import redact
from features.runtime.sections import fingerprint
from trainer.tracking.description import flatten_params
from trainer.tracking.liveness import DIED, ERROR, HEARTBEAT_SECONDS, end_dead_runs, liveness_tags
from trainer.tracking.outbox import Outbox, is_absence
from trainer.tracking.registry import Registry, Version, connected

Point = tuple[str, float, int]
"""A metric's name, value and step."""


@contextmanager
def tracked_run(registry: Registry, title: str, earlier: str | None = None, resume: bool = False) -> Iterator["Run"]:
    """It ends as failed if the block raises. To `resume` is to go on with the `earlier` run, if that never finished."""
    with connected(registry.uri) as client:
        run, status = Run(client, registry, title, earlier, resume), "FAILED"
        threading.Thread(target=run.keep_alive, name="heartbeat", daemon=True).start()
        try:
            yield run
            status = "FINISHED"
        except (JobStopped, KeyboardInterrupt):
            status = "KILLED"
            raise
        finally:
            run.ended.set()
            if status == "FINISHED" or not run.outbox.away:
                run.outbox.post(lambda: client.set_terminated(run.id, status))
                with suppress(Exception):  # the job's own outcome matters more
                    run.outbox.drain()


def end_run(registry: Registry, run_id: str | None, status: str, cause: str) -> None:
    """Any rank may call this, for a run whose own process cannot. It never hides the error that it is called about."""
    with suppress(Exception):
        if not run_id or (registry.database and not registry.database.exists()):  # it is on another machine
            return
        client = MlflowClient(registry.uri)
        run = client.get_run(run_id)
        if run.info.status == "RUNNING":
            client.set_terminated(run_id, status)
        if (run.info.status == "RUNNING" or status == "FAILED") and ERROR not in run.data.tags:
            client.set_tag(run_id, ERROR, redact(cause)[:4000])


class Run:
    def __init__(self, client: MlflowClient, registry: Registry, title: str, earlier: str | None, resume: bool) -> None:
        self.client, self.registry, self.name, self.outbox = client, registry, registry.name, Outbox()
        self.id, self.experiment_id, self.resumed = earlier if resume else None, "", False
        self.unsent: list[list[Point]] = []
        self.training_days: list[date] = []
        """Those of the whole run, with any from before it was resumed. Known once the outbox has been drained."""
        self.ended = threading.Event()
        self._params: dict[str, str] = {}
        try:
            self._open(title, earlier, resume)
        except MlflowException as error:
            if not (registry.uri.startswith("http") and is_absence(error)):
                raise
            self.outbox.note_absence()
            self.outbox.post(lambda: self._open(title, earlier, resume))

    def _open(self, title: str, earlier: str | None, resume: bool) -> None:
        client, registry, found = self.client, self.registry, None
        if experiment := client.get_experiment_by_name(self.name):
            self.experiment_id = experiment.experiment_id
            end_dead_runs(client, self.name)
            if registry.chosen_artifacts and experiment.artifact_location != registry.artifacts:
                warn(f"tracking.artifacts is not used: the experiment {self.name} keeps the place it began with.")
        else:
            kind = {"mlflow.experimentKind": "custom_model_development"}  # so that it opens on its runs, not on traces
            self.experiment_id = client.create_experiment(self.name, registry.artifacts, kind)
        if earlier and resume:
            found = next(iter(client.search_runs([self.experiment_id], f"attributes.run_id = '{earlier}'")), None)
        if found and found.info.status != "FINISHED":
            self._show_life(found.info.run_id)
            client.update_run(found.info.run_id, "RUNNING")
            if ERROR in found.data.tags:
                client.delete_tag(found.info.run_id, ERROR)
            client.set_tag(found.info.run_id, "recmill.resumed", int(found.data.tags.get("recmill.resumed", 0)) + 1)
            self.id, self._params, self.resumed = earlier, found.data.params, True
        else:
            end_run(registry, earlier, "KILLED", DIED)
            tags = {"mlflow.user": _user()} | liveness_tags()
            self.id = client.create_run(self.experiment_id, tags=tags, run_name=title).info.run_id

    def keep_alive(self) -> None:
        """Renews the run's heartbeat until it has ended."""
        while not self.ended.wait(HEARTBEAT_SECONDS):
            self.outbox.post(self._beat)

    def _beat(self) -> None:
        if self.ended.is_set():
            return
        self._show_life(str(self.id))
        if self.client.get_run(self.id).data.tags.get(ERROR) == DIED:  # it was only out of touch
            self.client.update_run(self.id, "RUNNING")
            self.client.delete_tag(self.id, ERROR)

    def _show_life(self, run_id: str) -> None:
        self.client.log_batch(run_id, tags=[RunTag(key, value) for key, value in liveness_tags().items()])

    def describe(self, params: Mapping[str, Any], tags: Mapping[str, Any]) -> None:
        """MLflow lets no parameter change, so a resumed run has those that did in a tag."""

        def send() -> None:
            given = {key: value[:500] for key, value in flatten_params(params)}
            changed = {key: value for key, value in given.items() if self._params.get(key, value) != value}
            own = {**tags, **({"recmill.changed_on_resuming": json.dumps(changed)[:4000]} if changed else {})}
            new = [Param(key, value) for key, value in given.items() if key not in self._params]
            run_tags = [RunTag(key, redact(str(value))) for key, value in own.items()]
            self.client.log_batch(self.id, params=new, tags=run_tags)

        self.outbox.post(send)

    def lineage(self, folder: Location, **uses: list[dict[str, Any]]) -> None:
        """The exact partitions of each use. MLflow's own digest samples rows, so it is given ours."""
        kind, source = (
            "s3" if folder.scheme.startswith("s3") else "local",
            str(folder) if folder.scheme else folder.path,
        )

        def send() -> None:
            before = {}
            if self.resumed:
                with suppress(OSError, MlflowException):
                    before = self.registry.document(str(self.id), "partitions.json")
            first = min((entry["day"] for entry in uses["training"]), default="9")
            whole = uses | {"training": [e for e in before.get("training", []) if e["day"] < first] + uses["training"]}
            self.training_days = [date.fromisoformat(str(entry["day"])) for entry in whole["training"]]
            for use, entries in ((use, entries) for use, entries in whole.items() if entries):
                digest = fingerprint([entry | {"number": None} for entry in entries])
                name = f"{self.name} {entries[0]['day']}..{entries[-1]['day']}"
                dataset = Dataset(name, digest, kind, json.dumps({"uri": source}))
                self.client.log_inputs(self.id, [DatasetInput(dataset, [InputTag("mlflow.data.context", use)])])
            self.client.log_text(self.id, json.dumps(whole, indent=1, default=str), "partitions.json")

        self.outbox.post(send)

    def metrics(self, values: Mapping[str, float], step: int) -> None:
        self.log([(name, value, step) for name, value in values.items()])

    def log(self, points: Sequence[Point]) -> None:
        now, own = int(time.time() * 1000), list(points)

        def send() -> None:
            self.client.log_batch(self.id, [Metric(name, value, now, step) for name, value, step in own])
            self.unsent.remove(own)

        if own:
            self.unsent.append(own)
            self.outbox.post(send)

    def file(self, path: Path, folder: str | None = None) -> None:
        """The file must be there until the outbox has been drained."""
        self.outbox.post(lambda: self.client.log_artifact(self.id, str(path), folder))

    def document(self, name: str, content: Any) -> None:
        plain = json.loads(json.dumps(content, default=str))
        text = (
            yaml.safe_dump(plain, sort_keys=False, allow_unicode=True)
            if name.endswith(".yaml")
            else json.dumps(plain, indent=1)
        )
        self.outbox.post(lambda: self.client.log_text(self.id, text, name))

    def history(self, name: str) -> list[tuple[int, float]]:
        """A metric's last value at each step, a resumed run's earlier ones too."""
        self.outbox.drain()
        found = sorted(self.client.get_metric_history(self.id, name), key=lambda each: each.timestamp)
        return sorted({each.step: each.value for each in found}.items())

    def register(self, model_id: str, **tags: str) -> Version:
        """Makes a logged model the next version, once, though MLflow's client repeats a call whose answer is lost."""
        if not self.client.search_registered_models(f"name = '{self.name}'"):
            try:
                self.client.create_registered_model(self.name)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
        self.client.create_model_version(self.name, f"models:/{model_id}", self.id, tags, model_id=model_id)
        *twins, first = (each for each in self.registry.versions(tags) if each.run_id == self.id)
        for twin in twins:
            self.client.delete_model_version(self.name, str(twin.number))
        return first


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "unknown"
