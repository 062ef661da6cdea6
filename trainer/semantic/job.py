"""`recmill semantic-ids`: fits codebooks once, and from then on codes only the items that are new."""

from dataclasses import replace
from typing import Any

import pyarrow as pa

from features.columns.ragged import as_array
from features.io.locations import Location
from features.runtime.console import plural, say, warn
from features.runtime.errors import RecmillError
from features.store.maintenance.writer_lease import hold_writer_lease
from trainer.config.pipeline import Pipeline
from trainer.config.sections.semantic_ids import SemanticIdsSpec, VectorsFile
from trainer.semantic import drift
from trainer.semantic.assigned import Assigned
from trainer.semantic.fitting import LEVELS, fit_quantizer
from trainer.semantic.inputs import Items, read_items
from trainer.semantic.output import TableRecord, joining_lines, require_free_name, table_at, write_table
from trainer.semantic.report import report_of
from trainer.semantic.stored import SemanticFit, SemanticFitRecord, fit_file, newest_fit_number


def code_items(
    pipeline: Pipeline,
    output: str | None = None,
    vectors: str | None = None,
    model: str | None = None,
    refit: bool = False,
) -> dict[str, Any]:
    """The fit is saved before the table, which a rerun can always write again from it."""
    spec, home = pipeline.semantic_ids, pipeline.path.absolute().parent
    file = _vectors_file(spec, vectors, model)
    target = Location.of(output or spec.output or home / "semantic_ids.parquet")
    inputs = [each.path for each in (file, spec.vae.pairs, pipeline.data.source) if each]
    folder = Location.of(pipeline.data.store) / "semantic_ids" / spec.column

    with hold_writer_lease(folder, "semantic-ids") as claim:
        table, number = table_at(target, inputs), newest_fit_number(folder)
        stored = SemanticFit.read(fit_file(folder, number)) if number and not refit else None
        if table and not refit:
            _require_ours(table, stored, target, folder)
        if stored:
            drift.require_same_settings(stored, spec)
        items = read_items(file) if file else _model_items(pipeline, model)
        items.check(spec.normalize)
        if stored:
            drift.require_same_dim(stored, items)
        before = stored or _new_fit(items, spec, number + 1, table)
        coded = before.assigned.quantizer.code(items.vectors)
        agreement = drift.require_same_space(stored, items, coded, spec.min_agreement) if stored else None
        fit = replace(before, assigned=before.assigned.extended(items, coded, spec.collisions == "reassign"))

        claim.confirm()
        if new := len(fit.assigned.ids) - len(before.assigned.ids):
            fit.write(folder)
        if table != TableRecord.of(fit):  # an untouched file need not be copied into the store again
            write_table(fit, spec, target)

    report = report_of(fit.assigned, coded.errors)
    say(f"{target} has codes for {plural(report['items'], 'item')} ({new:,} new).")
    if (number and refit) or (table and table.fit != fit.record.id):
        warn(
            "The codes are those of a new fit. Days and models that have the earlier ones as features do not match "
            "them: run `recmill run --rebuild --restart` before any other `fg`, `run` or `refresh`."
        )
    if spec.collisions == "reassign" and report["with_ordinal"]:
        warn(
            f"No last code was free for {plural(report['with_ordinal'], 'item')}, whose ids end in an ordinal. "
            "Larger semantic_ids.codebooks would make room."
        )
    return report | {
        "new": new,
        "absent": report["items"] - len(items.ids),
        "fitted": stored is None,
        "agreement": agreement,
        "vectors": items.origin,
        "fit": str(fit_file(folder, fit.record.number)),
        "output": str(target),
        "join": joining_lines(fit, spec.column, target, str(home), pipeline.data.column_users()),
    }


def _vectors_file(spec: SemanticIdsSpec, vectors: str | None, model: str | None) -> VectorsFile | None:
    if vectors and model:
        raise RecmillError("Give either --vectors or --model.")
    if vectors:
        return spec.vectors.model_copy(update={"path": vectors}) if spec.vectors else VectorsFile(path=vectors)
    return None if model else spec.vectors


def _model_items(pipeline: Pipeline, model: str | None) -> Items:
    from trainer.serving.stored.items import item_vectors
    from trainer.tracking.registry import Registry, open_export

    registry = Registry(pipeline)
    try:
        model = model or registry.alias_uri()
        column, ids, vectors = item_vectors(open_export(model, registry.uri))
    except RecmillError as error:
        raise RecmillError(f"{error} For vectors of your own, give --vectors FILE.") from None
    return Items(column, as_array(ids).cast(pa.string()), vectors, model)


def _require_ours(table: TableRecord, stored: SemanticFit | None, target: Location, folder: Location) -> None:
    """Otherwise replacing the table would change codes that are in use."""
    current = stored and table.fit == stored.record.id and table.items <= len(stored.assigned.ids)
    if not (current or (stored and table.fit == stored.record.replaces)):
        raise RecmillError(
            f"{target} has codes that the newest fit in {folder} did not give. Restore that folder, name "
            f"another --output, or {drift.REFIT}."
        )


def _new_fit(items: Items, spec: SemanticIdsSpec, number: int, table: TableRecord | None) -> SemanticFit:
    require_free_name(items.column, spec.column, len(spec.codebooks or range(LEVELS)))
    quantizer = fit_quantizer(items, spec)
    record = SemanticFitRecord(
        number=number,
        replaces=table.fit if table else None,
        settings=spec.meaning(),
        normalize=spec.normalize,
        normalize_residuals=spec.normalize_residuals,
        id_column=items.column,
        origin=items.origin,
    )
    return SemanticFit(record, Assigned.empty(quantizer))
