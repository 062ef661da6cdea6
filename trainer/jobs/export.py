"""Exports a checkpoint, checks the export, and only then makes it a model."""

from typing import Any

from features.io.locations import Location
from features.runtime.console import plural, say
from features.store.suppression import last_finished_request
from trainer.config.pipeline import Pipeline
from trainer.export.check import ExportCheck, check_export
from trainer.export.source import ExportSource
from trainer.export.writing import write_export
from trainer.serving.stored.export import Export, ExportFiles
from trainer.tracking.description import code_tags
from trainer.tracking.logged_model import pending_model, saved_model
from trainer.tracking.registry import FORGOTTEN, Registry, Version
from trainer.tracking.run import TrackedRun, tracked_run


def export_tags(pipeline: Pipeline) -> dict[str, str]:
    return {"precision": pipeline.export.precision, "dense": pipeline.export.dense}


def register(run: TrackedRun, origin: ExportSource, forgotten: int, **tags: str) -> tuple[Version, ExportCheck]:
    """Streams the export to the run's artifact store, and makes it the next version."""
    with pending_model(run.client, run.experiment_id, str(run.id)) as model:
        export, checked = _checked(model.files, origin)
        run.log_metrics({f"export_{name}": value for name, value in checked.metrics.items()}, origin.checkpoint.steps)
        run.outbox.drain()
        model.complete(export)
    tags |= {FORGOTTEN: str(forgotten)} if forgotten else {}
    version = run.register(model.id, checkpoint=origin.checkpoint.folder, **export_tags(origin.pipeline), **tags)
    say(f"Registered {run.name} version {version.number}.")
    return version, checked


def export_checkpoint(pipeline: Pipeline, origin: ExportSource, output: str | None) -> dict[str, Any]:
    """`recmill export`: as a new version, or else to a folder."""
    forgotten = last_finished_request(origin.store.root)
    result = {"checkpoint": origin.checkpoint.number} | export_tags(pipeline)
    say(f"Exporting checkpoint {origin.checkpoint.number} as {pipeline.export.precision}.")
    if output:
        with saved_model(folder := Location.of(output)) as model:
            export, checked = _checked(model.files, origin)
            model.complete(export)
        say(f"Wrote the model to {folder}.")
        return result | {"export": checked.metrics, "output": str(folder), "version": None, "run_id": None}
    with tracked_run(Registry(pipeline), f"export of checkpoint {origin.checkpoint.number}") as run:
        tags = code_tags(pipeline) | {
            "recmill.exports": origin.checkpoint.folder,
            "recmill.trained_in": origin.checkpoint.run_id,
        }
        run.log_params_and_tags({"export": pipeline.export.model_dump()}, tags)
        run.outbox.drain()
        version, checked = register(run, origin, forgotten)
    return result | {"export": checked.metrics, "output": None, "version": version.number, "run_id": version.run_id}


def _checked(files: ExportFiles, origin: ExportSource) -> tuple[Export, ExportCheck]:
    settings = origin.pipeline.export
    if settings.dense == "aot":
        say("Compiling the dense part, which takes a minute or two.")
    export = write_export(files, origin, settings)
    figures = (checked := check_export(export, origin, settings)).metrics
    changes = f"scores move by up to {figures['max_score_change']:.2g}"
    changes += f", and the AUC by {figures['auc_change']:+.4f}" if "auc_change" in figures else ""
    outcome = (
        "it gives the checkpoint's scores" if settings.precision == "fp32" else f"as {settings.precision}, {changes}"
    )
    say(f"Checked the export on {plural(int(figures['rows']), 'row')}: {outcome}.")
    if "items" in figures:
        found = f"{figures['index_recall']:.1%} of the best {export.tasks.main.k}"
        say(f"Indexed {plural(int(figures['items']), 'item')}. A search finds {found} that scoring them all does.")
    return export, checked
