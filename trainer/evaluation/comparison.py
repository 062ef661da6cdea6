"""`recmill compare`: two models on the rows that neither has trained on."""

from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

import numpy as np
import pyarrow as pa

from features.columns.arrays import split_by_group
from features.columns.column import Column
from features.columns.days import Days, describe_days
from features.columns.hashing import hash_ids
from features.runtime.console import say, warn
from features.runtime.errors import RecmillError
from features.store.manifest import ROW_ID, Manifest
from features.store.store import Store
from features.store.verdicts import VerdictLog
from trainer.config.pipeline import Pipeline
from trainer.config.segments import Segment, unseen_segments, without_trained_rows
from trainer.config.stored_columns import NO_GROUP, group_keys, stored_column
from trainer.config.tasks import Task
from trainer.data.holdout import filled_days
from trainer.data.plan import concatenate
from trainer.data.rows import StoredRows
from trainer.data.splits import draws
from trainer.export.source import missing_for_scoring
from trainer.metrics.paired import Measure, auc_measure, difference, mean_measure
from trainer.metrics.report import MISSING, MOST_SLICES
from trainer.retrieval.evaluation import score_export
from trainer.serving.scorer import Scorer

MOST_ROWS = 5_000_000
"""Of more, a sample of about so many is kept."""
Manifests = Mapping[date, Manifest]


def compare(
    pipeline: Pipeline, models: Mapping[str, Scorer], days: Days, slices: Sequence[str], group: str | None
) -> dict[str, Any]:
    """`models` has A and B, by the words for them. The rows are those of the pipeline's store."""
    store, (first, second) = Store(pipeline.data.store), models.values()
    segments = _unseen_by_both(pipeline, store, manifests := store.manifests(), models, days)
    if bool(first.record.retrieval) != bool(second.record.retrieval):
        raise RecmillError("One of these models retrieves and the other ranks, so they have no metric in common.")
    pairs = [(a, b) for a in first.tasks for b in second.tasks if _target(a) == _target(b)]
    if not pairs:
        subjects = (" and ".join(task.subject for task in own.tasks) for own in (first, second))
        raise RecmillError("They predict different things: {}; and {}.".format(*subjects))
    say(f"Scoring both on {describe_days([segment.day for segment in segments])}.")
    if first.record.retrieval:
        found = _retrievers(pipeline, store, manifests, segments, [first, second], slices)
    else:
        found = _rankers(pipeline, store, manifests, segments, [first, second], pairs, slices, group)
    if not found["metrics"]:
        raise RecmillError("None of the rows that are new to both has a label to judge by. Build more days.")
    return {"days": [str(segment.day) for segment in segments]} | found


def _target(task: Task) -> tuple[object, ...]:
    return task.subject, task.waits or None


def _unseen_by_both(
    pipeline: Pipeline, store: Store, manifests: Manifests, models: Mapping[str, Scorer], days: Days
) -> list[Segment]:
    bad = {day for own in VerdictLog.for_pipeline(store, pipeline.data).bad_days(manifests) for day in own}
    filled = [day for day in filled_days(manifests, days) if day in days and day not in bad]
    first, second = (own.record.trained for own in models.values())
    # Days from before a model began would have its future in their ids' vectors.
    segments = without_trained_rows(
        unseen_segments((day for day in filled if day >= min(second, default=day)), first), second
    )
    if not segments:
        ends = " and ".join(f"{name} to {max(own.record.trained)}" for name, own in models.items())
        raise RecmillError(f"No rows of {days or 'the store'} are new to both: it has trained {ends}. Build more days.")
    for name, own in models.items():
        if changes := missing_for_scoring(own.record, segments, manifests):
            raise RecmillError(
                f"{store.root} was not built with the {', '.join(changes)} of {name}, so it cannot score it."
            )
    return [Segment(own.day, own.start, own.stop, own.split, own.part, tuple(sorted(bad))) for own in segments]


def _rankers(
    pipeline: Pipeline,
    store: Store,
    manifests: Manifests,
    segments: list[Segment],
    models: list[Scorer],
    pairs: list[tuple[Task, Task]],
    slices: Sequence[str],
    group: str | None,
) -> dict[str, Any]:
    fitted = max((own.features for own in models), key=lambda own: len(own.features.keys() & set(slices)))
    wanted = pipeline.metric_columns_for(fitted, dict.fromkeys(slices, "--slice") or None)
    cluster = stored_column(pipeline.data, group, "--group", "id") if group else wanted.group
    # Of a task that only one of the models has to wait for others' outcomes, the marks of that one's serve.
    tasks = [max(pair, key=lambda task: task.due is not None) for pair in pairs]
    tasks = [own.model_copy(update={"waits": own.waits or []}) if any(t.due for t in tasks) else own for own in tasks]
    columns = list(
        dict.fromkeys([ROW_ID, *filter(None, [cluster]), *wanted.slices, *(c for own in tasks for c in own.columns)])
    )
    share = MOST_ROWS / max(1, StoredRows(store, manifests, fitted, "").span(segments, columns))
    (rows, ours), (_, theirs) = (_scored(own, store, manifests, segments, columns, share) for own in models)
    if not len(rows):
        return {"metrics": {}}
    clusters = hash_ids(rows[ROW_ID].combine_chunks().cast(pa.string()))
    if cluster:
        clusters = np.where((own := group_keys(rows, cluster)) == NO_GROUP, clusters, own)
    else:
        warn("the intervals take the rows as independent. If users have several, give --group or metrics.group_by.")

    labelled = [task.labels(rows) for task in tasks]

    def metrics_of(members: np.ndarray) -> dict[str, Any]:
        found = {}
        for task, labels, (a, b) in zip(tasks, labelled, pairs, strict=True):
            own = members[~np.isnan(labels[members])]
            first, second = (_measures(task, labels[own], logits[own]) for logits in (ours[a.name], theirs[b.name]))
            for name in first if len(own) else ():
                found[f"{name}/{a.name}" if len(pairs) > 1 else name] = difference(
                    first[name], second[name], clusters[own]
                )
        return {name: own for name, own in found.items() if own}

    every, by_slice = np.arange(len(rows)), dict[str, Any]()
    for name, words in wanted.slices.items():
        values = Column.of(rows, name).id().fill_null(MISSING).dictionary_encode()
        largest = sorted(split_by_group(every, values.indices.to_numpy()), key=lambda own: -len(own[1]))[:MOST_SLICES]
        named = {words.get(text := values.dictionary[code].as_py(), text): members for code, members in largest}
        by_slice[name] = {value: {"rows": len(own), "metrics": metrics_of(own)} for value, own in sorted(named.items())}
    return {"rows": len(rows), "unit": "row", "metrics": metrics_of(every), "slices": by_slice}


def _scored(
    model: Scorer, store: Store, manifests: Manifests, segments: list[Segment], columns: list[str], share: float
) -> tuple[pa.Table, dict[str, np.ndarray]]:
    """In an order that depends on the columns alone."""
    rows, tables, outputs = StoredRows(store, manifests, model.features, model.record.label), [], []
    for batch in rows.batches(segments, columns, model.maps, model.layout.scoring_batch_size):
        kept = draws(batch.others[ROW_ID].to_numpy(), 0, 2) < share
        tables.append(batch.others.select(columns).filter(kept))
        outputs.append(model.outputs(batch.packed.unpack())[kept])
    return (concatenate(tables), model.tasks.logits(np.concatenate(outputs))) if tables else (pa.table({}), {})


def _measures(task: Task, labels: np.ndarray, logits: np.ndarray) -> dict[str, Measure]:
    logits = logits.astype(np.float64)
    if task.loss.kind == "number":
        return {"mse": mean_measure(np.square(logits - labels))}
    if task.loss.kind == "classes":
        own = logits[np.arange(len(labels)), labels.astype(np.int64)]
        return {"logloss": mean_measure(np.logaddexp.reduce(logits, axis=1) - own)}
    losses = np.logaddexp(0, np.where(labels == 1, -logits, logits))
    return {"auc": auc_measure(labels, logits), "logloss": mean_measure(losses)}


def _retrievers(
    pipeline: Pipeline,
    store: Store,
    manifests: Manifests,
    segments: list[Segment],
    models: list[Scorer],
    slices: Sequence[str],
) -> dict[str, Any]:
    """Each user is one query."""
    if slices:
        raise RecmillError("--slice does not apply to models that retrieve.")
    each: list[dict[int, np.ndarray]] = [{}, {}]
    for model, own in zip(models, each, strict=True):
        score_export(pipeline, model, store, manifests, segments, own)
    if not (queries := sorted(each[0].keys() & each[1].keys())):
        return {"metrics": {}}
    first, second = (np.stack([own[query] for query in queries]) for own in each)
    clusters, k = hash_ids(pa.array(queries).cast(pa.string())), pipeline.tasks.main.k
    metrics = {
        f"{name}_at_{k}": difference(mean_measure(first[:, n]), mean_measure(second[:, n]), clusters)
        for name, n in (("recall", 0), ("ndcg", 2))
    }
    return {"rows": len(queries), "unit": "user", "metrics": metrics, "slices": {}}
