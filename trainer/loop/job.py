"""The training job: continues from the last checkpoint, scores the holdout, exports and registers."""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from features.console import counted, say, warn
from features.errors import RecmillError
from features.meanings import as_of, differences
from features.settings import fingerprint
from features.store import Store
from features.store.manifest import Manifest
from features.store.staleness import stale_days
from features.times import Days, describe_days
from trainer.data.holdout import cut_finder, divide
from trainer.examples import binary_labels
from trainer.export import export
from trainer.loop.checkpoint import Checkpoints
from trainer.loop.checkpoint_records import Checkpoint
from trainer.loop.devices import choose_device, process_group
from trainer.loop.learner import Learner
from trainer.loop.passes import Passes, TrainingReport
from trainer.loop.stored_maps import StoredMaps
from trainer.metrics import ranking_metrics, with_scores
from trainer.models.base import RankingModel, build_model
from trainer.segments import Trained
from trainer.settings import Pipeline
from trainer.tracking.registry import Registry, Version
from trainer.tracking.run import Run, tracked_run


def new_model(pipeline: Pipeline) -> RankingModel:
    """The dense part with its first weights."""
    with torch.random.fork_rng([]):
        torch.manual_seed(pipeline.train.seed)
        return build_model(pipeline.model.type, pipeline.model.model_extra or {}, pipeline.data, pipeline.path)


def check_model(pipeline: Pipeline) -> None:
    """Raises what training would about the model's options, its label and the device."""
    new_model(pipeline), pipeline.label, choose_device(pipeline.train.device)


def train(pipeline: Pipeline, days: Days, restart: bool = False) -> dict[str, Any]:
    return _Job(pipeline, days, restart).run()


class _Job:
    """Everything that can be refused is refused on construction, before anything is written."""

    def __init__(self, pipeline: Pipeline, days: Days, restart: bool) -> None:
        check_model(pipeline)
        settings, source = pipeline.train, pipeline.data.source
        self.store, self.device = Store(pipeline.data.store), choose_device(settings.device)
        self.manifests = self.store.manifests()
        self.checkpoints = Checkpoints(self.store, pipeline.data.name)
        self.previous = None if restart else self.checkpoints.newest()
        self.trained = self.previous.trained if self.previous else {}
        if days.start == days.end and days.end in source.gaps:  # a daily schedule goes through a gap as through any day
            days = Days(None, days.end)
        self.division = divide(
            self.manifests, days, settings.holdout, source.timezone, self.trained, cut_finder(self.store)
        )
        self.days = sorted({segment.day for segment in (*self.division.train, *self.division.holdout)})
        self.newest = self.manifests[max([*self.days, *self.trained.keys() & self.manifests.keys()])]

        data = pipeline.data.on(self.newest.day).without(self._features_left_out(pipeline))
        _check_days(replace(pipeline, data=data), [self.manifests[day] for day in self.days], self.newest)
        if self.newest.fit:
            data = data.with_fitted(self.store.fit(self.newest.fit).values)
        self.pipeline = replace(pipeline, data=data)
        self.model = new_model(self.pipeline)
        self.definition = self.pipeline.model_inputs | {
            "model": {"type": pipeline.model.type} | self.model.config.definition(),
            "train": {
                "sparse_optimizer": settings.sparse_optimizer.type,
                "dense_optimizer": settings.dense_optimizer.type,
            },
        }
        if self.previous:
            self._check_continuity(self.previous)
        self._warn_of_days(days)

    def _features_left_out(self, pipeline: Pipeline) -> list[str]:
        """A feature with `since` is in a new model once there are rows to learn it from, and changes no older model."""
        if self.previous:
            known = self.previous.definition["features"]
            names = [name for name, feature in pipeline.data.features.items() if feature.since and name not in known]
        else:
            names = pipeline.data.absent_on(self.division.train[-1].day)
        if names:
            warn(
                f"this model is without {', '.join(names)}. Once the store has that for days before the holdout, "
                "--restart trains one with it."
            )
        return names

    def _warn_of_days(self, days: Days) -> None:
        if stale := [day for day in stale_days(self.manifests) if day in self.days]:
            warn(f"the point-in-time features of {describe_days(stale)} are stale. recmill fg tells how to mend them.")
        expired = [day for day, manifest in self.manifests.items() if manifest.expired_rows and day in days]
        if expired and not self.previous:
            warn(f"gc has removed the rows of {describe_days(expired)}, so the model begins after them.")

    def _check_continuity(self, previous: Checkpoint) -> None:
        changes = differences(previous.definition, self.definition)
        if not changes and previous.feature_order != list(self.pipeline.data.features):
            changes = ["the order of features"]
        if changes:
            raise RecmillError(
                f"The pipeline has changed since checkpoint {previous.number} was trained: {', '.join(changes)}.\n"
                "Add --restart to train a new model, or give the pipeline another name to keep both going."
            )
        first = min([*previous.trained, *(segment.day for segment in self.division.train)])
        if left_out := [day for day, manifest in self.manifests.items() if day < first and manifest.rows]:
            say(f"The model began after {describe_days(left_out)}. To learn from them too, give --start or --restart.")
        contents = {day: manifest.content_fingerprint for day, manifest in self.manifests.items()}
        if rebuilt := [day for day, done in self.trained.items() if contents.get(day, done.content) != done.content]:
            warn(
                f"the model learnt from other rows of {describe_days(rebuilt)} than the store now has. "
                "--restart learns anew."
            )

    def run(self) -> dict[str, Any]:
        registry = Registry(self.pipeline)
        if self.previous and not self.division.train:
            holdout = {"holdout": self._holdout_id()} if self.division.holdout else {}
            if version := registry.newest(checkpoint=self.previous.folder, **holdout):
                say(f"Nothing new to train on: version {version.number} is up to date. --restart trains anew.")
                return _result(version, registry.metrics(version), 0)

        with process_group(self.device), tracked_run(registry) as run:
            run.describe(
                self.pipeline,
                self.model.config.model_dump(),
                str(self.device),
                self.previous.folder if self.previous else None,
            )
            run.lineage(self.store, self.manifests, training=self.division.train, evaluation=self.division.holdout)
            passes = self._resume()
            record, report = self._train(passes)
            run.curve("train_loss", report.curve)
            metrics = self._evaluate(passes, run) | {"trained_rows": report.rows}
            run.metrics(metrics | _health(passes.learner, report), passes.learner.steps)
            also = ["tokenizers"] * any(feature.type == "tokenize" for feature in self.pipeline.data.features.values())
            with tempfile.TemporaryDirectory() as folder:
                export(Path(folder), self.pipeline, passes.learner, self.newest, record.trained, self.division.holdout)
                version = run.register(Path(folder), also, checkpoint=record.folder, holdout=self._holdout_id())
        say(f"Registered {self.pipeline.data.name} version {version.number}.")
        return _result(version, metrics, report.rows)

    def _resume(self) -> Passes:
        try:
            learner = Learner(self.pipeline, self.model, self.device)
        except (MemoryError, RuntimeError) as error:
            if not isinstance(error, MemoryError) and "allocate" not in str(error):
                raise
            rows, name = max((rows, name) for name, rows in self.pipeline.data.heights().items())
            raise RecmillError(
                f"The tables do not fit on {self.device}. The largest is that of {name}, with {rows:,} rows: "
                f"{rows * self.model.table_dim * 4 / 2**30:,.1f} GiB before the optimizer's state. Make it smaller."
            ) from None
        maps = StoredMaps(self.pipeline.data, self.store, self.manifests)
        if previous := self.previous:
            say(f"Continuing from checkpoint {previous.number}, which was trained up to {max(previous.trained)}.")
            day = max([previous.map_day, *(segment.day for segment in self.division.train[:1])])
            resized = {
                name: maps.of(day, name)
                for name, own in learner.maps.items()
                if own.layout != previous.maps[name].layout
            }
            if refitted := learner.refitted(previous):
                say(f"The refit changed what the rows of {', '.join(refitted)} mean, so they start afresh.")
            learner.load(previous, partial(self.checkpoints.tensors, previous), resized)
        return Passes(self.pipeline, self.store, self.manifests, maps, learner)

    def _train(self, passes: Passes) -> tuple[Checkpoint, TrainingReport]:
        segments, previous = self.division.train, self.previous
        if previous and not segments:
            if passes.learner.refitted(previous):
                raise RecmillError(
                    "The refit has reset tables, and there are no new rows to train them on. Add --restart."
                )
            return previous, TrainingReport()
        report = passes.train(segments, previous.map_day if previous else None)
        say(
            f"Trained on {counted(report.rows, 'row')} of {describe_days([s.day for s in segments])}, on {self.device}."
        )
        trained = self.trained | {s.day: Trained(self.manifests[s.day].content_fingerprint, s.stop) for s in segments}
        record = Checkpoint(
            definition=self.definition,
            feature_order=list(self.pipeline.data.features),
            fit_fingerprints=self.pipeline.data.fit_fingerprints(),
            steps=passes.learner.steps,
            trained=trained,
            maps=passes.learner.saved_maps(),
        )
        return self.checkpoints.save(record, passes.learner.state()), report

    def _evaluate(self, passes: Passes, run: Run) -> dict[str, float]:
        if not (holdout := self.division.holdout):
            return {"eval_rows": 0}
        scored = passes.score(holdout)
        logits = scored["__logit"].to_numpy()
        metrics = ranking_metrics(binary_labels(scored, self.pipeline.label), logits)
        kept = scored.drop_columns("__logit")
        run.table("holdout_scores", with_scores(kept, logits))
        figures = ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())
        say(f"Holdout of {counted(len(scored), 'row')} of {describe_days([s.day for s in holdout])}: {figures}.")
        if "auc" not in metrics:
            warn(f"the holdout has no AUC, as label {self.pipeline.label} does not take both 0 and 1 in it.")
        return metrics | {"eval_rows": len(scored)}

    def _holdout_id(self) -> str:
        return fingerprint([(s, self.manifests[s.day].content_fingerprint) for s in self.division.holdout])


def _check_days(pipeline: Pipeline, manifests: list[Manifest], newest: Manifest) -> None:
    """The days to be read must have been built from the definitions that the model will carry into scoring."""
    wanted = pipeline.model_inputs | {
        "source": pipeline.data.meaning()["source"],
    }
    wanted["fit"] = newest.inputs_like(wanted)["fit"]
    for manifest in (*manifests, newest):
        day, found = manifest.day, manifest.inputs_like(wanted) | {"source": manifest.spec["source"]}
        if changes := [key for key in differences(found, as_of(wanted, day)) if key != "source.keep"]:
            raise RecmillError(
                f"The pipeline has changed since {day} was built: {', '.join(changes)}.\n"
                "Run recmill fg with --rebuild, or give --start to leave older days out."
            )


def _health(learner: Learner, report: TrainingReport) -> dict[str, float]:
    speed = {"rows_per_second": report.rows / report.seconds} if report.rows else {}
    return speed | {f"zch_occupancy/{name}": float((own.owners >= 0).mean()) for name, own in learner.maps.items()}


def _result(version: Version, metrics: Mapping[str, float], trained_rows: int) -> dict[str, Any]:
    return {
        "metrics": {name: metrics.get(name) for name in ("auc", "logloss")},
        "trained_rows": trained_rows,
        "eval_rows": int(metrics["eval_rows"]),
        "run_id": version.run_id,
        "version": version.number,
    }
