"""What a training job tells MLflow: of itself at the start, and at the end its figures, its version and its report."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mlflow.exceptions import MlflowException

from features.columns.times import describe_days
from features.io.locations import Location
from features.quality.day_statistics import table_statistics
from features.runtime.console import plural, say, warn
from features.runtime.errors import RecmillError
from features.runtime.redaction import redact_settings
from features.runtime.sections import fingerprint
from features.store.store import Store
from trainer.checkpoint.records import Checkpoint, CheckpointRecords
from trainer.config.segments import Segment
from trainer.embeddings.planning import TablePlan
from trainer.export.job import export_tags, register
from trainer.export.origin import Origin
from trainer.loop.plan import TrainingPlan
from trainer.metrics.report import is_metric
from trainer.tracking import description
from trainer.tracking.outbox import is_absence
from trainer.tracking.registry import Registry, Version, plain
from trainer.tracking.run import Run, tracked_run

HEALTH_DAYS = 60


class Publisher:
    """The first rank's alone."""

    def __init__(self, course: TrainingPlan) -> None:
        self.course, self.pipeline, self.registry = course, course.pipeline, Registry(course.pipeline)
        self.store = Store(self.pipeline.data.store)
        self.records = CheckpointRecords.of(self.store, self.pipeline.data.name)
        self.training = [segment for stretch in course.stretches for segment in stretch.segments]
        self.tags = {
            "holdout": fingerprint(
                [(s, course.manifests[s.day].content_fingerprint, *filter(None, [s.split])) for s in course.holdout]
            ),
            "holdout_to": str(course.holdout[-1].day) if course.holdout else "",
        }

    def registered_already(self, scheduled: bool) -> dict[str, Any] | None:
        """The result of the job that did this one's work. A `scheduled` job's is done by one of a later day too."""
        if not (previous := self.course.previous) or self.course.stretches:
            return None

        def will_do(tags: Mapping[str, str]) -> bool:
            # A version of `recmill export` has no holdout's metrics. One without export tags had the defaults.
            alike = export_tags(self.pipeline).items() <= {"precision": "fp32", "dense": "module", **tags}.items()
            later = scheduled and tags.get("holdout_to", "") > self.tags["holdout_to"]
            return (
                alike
                and "holdout" in tags
                and (later or not self.course.holdout or tags["holdout"] == self.tags["holdout"])
            )

        versions = self.registry.versions({"checkpoint": previous.folder})
        if not (version := next((each for each in versions if will_do(each.tags)), None)):
            return None
        say(f"Nothing new to train on: version {version.number} is up to date. --restart trains anew.")
        logged = self.registry.metrics(version)
        scored = {
            "metrics": {name: own for name, own in logged.items() if is_metric(name)},
            "slices": self.registry.slices(version),
            "eval_rows": int(logged["eval_rows"]),
            "export": {name.removeprefix("export_"): own for name, own in logged.items() if name.startswith("export_")},
        }
        chances = {name.partition("/")[2]: own for name, own in logged.items() if name.startswith("selection/")}
        scored |= {"selection": dict(sorted(chances.items(), key=lambda item: -item[1]))} if chances else {}
        self.registry.finish(version)
        self.registry.end_dead_runs()
        return self.result(version, scored | {"trained_rows": 0, "days": []})

    def result(self, version: Version, scored: Mapping[str, Any]) -> dict[str, Any]:
        metrics, held = {"auc": None, "logloss": None} | scored["metrics"], list(map(str, self.course.held))
        return {**scored, "metrics": metrics, "run_id": version.run_id, "version": version.number, "held": held}

    @contextmanager
    def opened(self, settings: dict[str, Any], plan: TablePlan) -> Iterator[Run]:
        """A job that takes up an unfinished one's rows, or only its registration, goes on with its run."""
        course, previous, meaning = self.course, self.course.previous, redact_settings(self.pipeline.data.meaning())
        resumes = bool(previous and (previous.progress or not course.stretches))
        title = f"training to {self.training[-1].day}" if self.training else f"scoring {course.newest.day}"
        with tracked_run(self.registry, title, previous.run_id if previous else None, resumes) as run:
            self.run, self.sharding = run, description.sharding_of(plan)
            continues = previous.folder if previous else str(course.origin[0]) if course.origin else "nothing"
            brief = {"labels": meaning["labels"], "features": {k: str(own) for k, own in meaning["features"].items()}}
            run.describe(settings | brief, description.code_tags(self.pipeline) | {"recmill.continues": continues})
            run.document("pipeline.yaml", {"name": run.name} | meaning | settings)
            run.document("pipeline_file.yaml", redact_settings(self.pipeline.content))
            run.document("sharding.json", self.sharding)
            uses = {"training": self.training, "evaluation": course.holdout}
            run.lineage(
                self.store.root / "features",
                **{k: description.partitions_of(course.manifests, own) for k, own in uses.items()},
            )
            with suppress(FileNotFoundError):
                run.log([tuple(point) for point in json.loads(self._unsent().read())])
            try:
                yield run
            finally:
                self._keep_unsent()

    def _unsent(self) -> Location:
        return self.records.root / "_unsent.json"

    def _keep_unsent(self) -> None:
        """Curves that MLflow has not had wait beside the checkpoints for the next job."""
        with suppress(OSError):
            points = [point for batch in list(self.run.unsent) for point in batch] if self.run.outbox.away else []
            if points and self.records.numbers():
                self._unsent().write(json.dumps(points).encode())
            else:
                self._unsent().remove()

    def publish(
        self, record: Checkpoint, scored: dict[str, Any], speed: Mapping[str, float], scores: Path
    ) -> dict[str, Any]:
        course, run = self.course, self.run
        counts = {"trained_rows": self._rows_of_run(record, scored), "eval_rows": scored["eval_rows"]}
        chances = {f"selection/{name}": own for name, own in scored.get("selection", {}).items()}
        run.metrics({**scored["metrics"], **speed, **counts, **chances}, record.steps)
        for name in (name for name in ("slices", "days", "selection") if scored.get(name)):
            run.document(f"{name}.json", scored[name])
        if scored["eval_rows"]:
            run.file(scores)
        origin = Origin(self.pipeline, course.manifests, record, course.newest, course.holdout)
        try:
            run.outbox.drain()
            version, checked = register(run, origin, course.forgotten, **self.tags)
        except (MlflowException, OSError) as error:
            if not is_absence(error):
                raise
            run.outbox.away = self.registry.uri.startswith("http")
            raise RecmillError(
                f"Checkpoint {record.number} is saved, but MLflow could not register it: {plain(error)}\n"
                "Run the same command again once it is back. That trains nothing twice."
            ) from error
        scored = scored | {"export": checked.figures}
        if self.pipeline.tracking.report:
            try:
                self._report(version, record, scored, scores, checked.importance())
            except Exception as error:  # the version stands
                warn(f"the run has no report: {type(error).__name__}: {plain(error)}")
        return self.result(version, scored)

    def _rows_of_run(self, record: Checkpoint, scored: Mapping[str, Any]) -> int:
        """A command's result counts its own rows. A resumed run also counts those of the commands before."""
        return record.earlier_rows + record.job_rows if self.run.resumed else int(scored["trained_rows"])

    def _report(
        self, version: Version, record: Checkpoint, scored: dict[str, Any], scores: Path, importance: dict[str, float]
    ) -> None:
        from trainer.tracking.report import Findings, write_report  # matplotlib takes a while to load

        course, run = self.course, self.run
        days = [day for day, own in course.manifests.items() if day <= course.newest.day and own.maps][-HEALTH_DAYS:]
        found = Findings(
            title=f"{run.name}, version {version.number}",
            summary=self._summary(record, self._rows_of_run(record, scored), course.holdout),
            tasks=self.pipeline.tasks,
            scored=scored,
            scores=scores,
            losses=run.history("train_loss"),
            health={day: table_statistics(course.manifests[day]) for day in days},
            importance=importance,
            sharding=self.sharding,
        )
        run.document("importance.json", importance)
        with tempfile.TemporaryDirectory() as folder:
            for file in write_report(Path(folder), found):
                run.file(file, "plots" if file.suffix == ".png" else None)
            run.outbox.drain()
        run.describe({}, {"mlflow.note.content": f"{found.summary} See report.html under Artifacts."})

    def _summary(self, record: Checkpoint, rows: int, holdout: list[Segment]) -> str:
        days = describe_days(self.run.training_days)
        learnt = f"learnt {plural(rows, 'row')} of {days}" if rows and days else "learnt nothing new"
        held = f", and was scored on {describe_days([s.day for s in holdout])}" if holdout else ""
        where = f"It is checkpoint {record.number}, at step {record.steps:,}."
        return (
            f"This {self.pipeline.model.name} model of {', '.join(self.pipeline.tasks.outputs)} {learnt}{held}. {where}"
        )
