"""The MLflow run of one training job."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import date
from importlib.metadata import version as installed
from pathlib import Path
from typing import Any

import mlflow
from mlflow import MlflowClient
from mlflow.data.dataset_source_registry import get_dataset_source_from_json
from mlflow.data.meta_dataset import MetaDataset
from mlflow.entities import Metric

from features.console import warn
from features.errors import Stopped
from features.settings import fingerprint
from features.store import Store
from features.store.manifest import Manifest
from trainer.segments import Segment
from trainer.settings import Pipeline
from trainer.tracking.registry import Registry, Version, connected


@contextmanager
def tracked_run(registry: Registry) -> Iterator["Run"]:
    """A run in the pipeline's experiment, which ends as failed if the block raises."""
    with connected(registry.uri) as client:
        if experiment := client.get_experiment_by_name(registry.name):
            experiment_id = experiment.experiment_id
            if registry.chosen_artifacts and experiment.artifact_location != registry.artifacts:
                warn(f"tracking.artifacts is not used: the experiment {registry.name} keeps the place it began with.")
        else:
            kind = {"mlflow.experimentKind": "custom_model_development"}  # so that it opens on its runs, not on traces
            experiment_id = client.create_experiment(registry.name, registry.artifacts, kind)
        active, status = mlflow.start_run(experiment_id=experiment_id, nested=mlflow.active_run() is not None), "FAILED"
        try:
            yield Run(client, active.info.run_id, registry.name)
            status = "FINISHED"
        except (Stopped, KeyboardInterrupt):
            status = "KILLED"
            raise
        finally:
            mlflow.end_run(status)


def end_run(registry: Registry, run_id: str, status: str, cause: str) -> None:
    """Any rank may call this, for a run whose own process cannot. It never hides the error that it is called about."""
    with suppress(Exception):
        if registry.database and not registry.database.exists():  # it is on another machine
            return
        client = MlflowClient(registry.uri)
        run = client.get_run(run_id)
        if run.info.status == "RUNNING":
            client.set_terminated(run_id, status)
        if (run.info.status == "RUNNING" or status == "FAILED") and "recmill.error" not in run.data.tags:
            client.set_tag(run_id, "recmill.error", cause[:4000])


class Run:
    def __init__(self, client: MlflowClient, run_id: str, name: str) -> None:
        self.client, self.id, self.name = client, run_id, name

    def describe(
        self, pipeline: Pipeline, options: dict[str, Any], device: str, ranks: int, continues: str | None
    ) -> None:
        meaning = pipeline.data.meaning()
        settings = {
            "model": {"type": pipeline.model.type, "label": pipeline.label} | options,
            "train": pipeline.train.model_dump(mode="json", exclude={"tables": {"__all__": {"load"}}})
            | {"device": device, "ranks": ranks, "shuffle": pipeline.train.shuffled},
            "export": pipeline.export.model_dump(),
        }
        brief = {
            "labels": meaning["labels"],
            "features": {name: str(spec)[:500] for name, spec in meaning["features"].items()},
        }
        mlflow.log_params(dict(_flatten(settings | brief)))
        mlflow.set_tags({"recmill.version": installed("recmill"), "recmill.continues": continues or "nothing"})
        # Not the file itself: paths and options may hold passwords, and --set may have changed it.
        mlflow.log_dict({"name": self.name} | meaning | settings, "pipeline.yaml")

    def describe_export(self, pipeline: Pipeline, checkpoint: str, trained_in: str | None) -> None:
        mlflow.log_params(dict(_flatten({"export": pipeline.export.model_dump()})))
        tags = {
            "recmill.version": installed("recmill"),
            "recmill.exports": checkpoint,
            "recmill.trained_in": trained_in,
        }
        mlflow.set_tags(tags | {"mlflow.runName": f"export of checkpoint {int(checkpoint.partition('-')[0])}"})

    def lineage(self, store: Store, manifests: Mapping[date, Manifest], **uses: Sequence[Segment]) -> None:
        """The exact partitions of each use. MLflow's own digest samples rows, so it is given ours."""
        partitions = {
            use: [
                asdict(segment)
                | manifests[segment.day].model_dump(
                    mode="json", include={"day", "number", "rows", "content_fingerprint"}
                )
                for segment in segments
            ]
            for use, segments in uses.items()
        }
        folder = store.root / "features"
        origin = json.dumps({"uri": str(folder) if folder.scheme else folder.path})
        source = get_dataset_source_from_json(origin, "s3" if folder.scheme.startswith("s3") else "local")
        for use, entries in partitions.items():
            if entries:
                name = f"{self.name} {entries[0]['day']}..{entries[-1]['day']}"
                digest = fingerprint([entry | {"number": None} for entry in entries])
                mlflow.log_input(MetaDataset(source, name, digest), context=use)
        mlflow.log_dict(partitions, "partitions.json")

    def metrics(self, values: Mapping[str, float], step: int) -> None:
        self.log([(name, value, step) for name, value in values.items()])

    def file(self, path: Path) -> None:
        mlflow.log_artifact(str(path))

    def documents(self, contents: Mapping[str, Any]) -> None:
        for name, content in contents.items():
            mlflow.log_text(json.dumps(content, indent=1), f"{name}.json")

    def register(self, model_id: str, **tags: str) -> Version:
        """Makes a logged model the next version."""
        if not self.client.search_registered_models(f"name = '{self.name}'"):
            self.client.create_registered_model(self.name)
        source = f"models:/{model_id}"
        return Version.of(self.client.create_model_version(self.name, source, self.id, tags, model_id=model_id))

    def log(self, values: list[tuple[str, float, int]]) -> None:
        now = int(time.time() * 1000)
        self.client.log_batch(self.id, [Metric(name, value, now, step) for name, value, step in values])


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield from _flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else [(prefix + key, value)]
