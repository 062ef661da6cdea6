"""A retrieval export's items and index. They are made with the export's own tables, so they fit its user tower."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import safetensors.numpy

from features.runtime.console import warn
from features.runtime.errors import RecmillError
from trainer.batch.timelines.stored_logs import StoredEventLogs
from trainer.config.pipeline import Pipeline
from trainer.config.segments import Segment
from trainer.data.rows import StoredRows
from trainer.export.source import ExportSource
from trainer.export.state_files import parquet_bytes
from trainer.retrieval.catalogue import Moment
from trainer.retrieval.evaluation import RetrievalEvaluator, Subject
from trainer.serving.recommender import Recommender
from trainer.serving.retrieval.search import TopKSearcher
from trainer.serving.scorer import Scorer
from trainer.serving.stored.export import Export, RetrievalRecord
from trainer.serving.stored.items import INDEX_FILE, ITEM_VECTORS_FILE, ITEMS_FILE, SEEN_ITEMS_FILE

RECALL_QUERIES = 500
"""How many users the index is checked on."""
POOR_RECALL = 0.9
"""Without `retrieval.index.min_recall`, an index that finds less than this share gets a warning."""


def retrieval_record(pipeline: Pipeline) -> RetrievalRecord | None:
    """Returns the part of an export's record that only a retrieval model has."""
    if not (retrieval := pipeline.retrieval):
        return None
    user = retrieval.user if retrieval.exclude_seen else None
    return RetrievalRecord(user=user, index=retrieval.index, decimal=pipeline.data.source.decimal)


def item_files(export: Export, source: ExportSource) -> Iterator[tuple[str, bytes]]:
    """Yields the name and content of each file: raw items, their vectors, the index, and what each user has seen."""
    day, subject = source.state_manifest.day, Subject.of(Scorer(export))
    rows = StoredRows(source.store, source.manifests, export.features, export.record.label, True)
    evaluator = RetrievalEvaluator(source.pipeline, rows)
    # With all of the catalogue's features, as a ranker may need the columns of those that no tower reads.
    names = evaluator.catalogues.spec.names(export.features)
    catalogue = evaluator.catalogues.of(Moment(day, day, day), export.features, names)
    item_vectors, leaves = subject.items(catalogue)
    vectors = np.ascontiguousarray(item_vectors.numpy())
    is_finite = np.isfinite(vectors).all(1)
    if not is_finite.all():
        raise RecmillError(f"Item {catalogue.raw[0][is_finite.argmin()]} has no vector: its numbers are too large.")
    yield ITEMS_FILE, parquet_bytes(catalogue.raw)
    if leaves is None:
        from trainer.serving.retrieval.faiss_index import build_faiss_index  # rankers need no FAISS

        yield ITEM_VECTORS_FILE, safetensors.numpy.save({"vectors": vectors})
        yield INDEX_FILE, build_faiss_index(vectors, evaluator.spec.index)
    else:  # a tree model searches its tree, and needs no index
        yield ITEM_VECTORS_FILE, safetensors.numpy.save({"vectors": vectors, "leaves": leaves})
    if evaluator.spec.exclude_seen:
        seen = evaluator.choices.seen(list(map(Segment, evaluator.catalogues.window(day))), catalogue)
        yield SEEN_ITEMS_FILE, safetensors.numpy.save(vars(seen))


def check_index(export: Export, rows: pa.Table, logs: StoredEventLogs) -> dict[str, float]:
    """Returns the item count, and the stored index's recall against exact search for the users of some stored rows.

    It raises if the recall is under `retrieval.index.min_recall`.
    """
    model, k = Recommender(export), export.tasks.main.k or 1
    rows = rows.take(np.unique(np.linspace(0, len(rows) - 1, RECALL_QUERIES).astype(int)))
    users = model.user_vectors(logs.feature_columns(rows), len(rows))
    nothing_excluded = [np.zeros(0, np.int64)] * len(rows)
    indexed = model.searcher.top_k(users, k, nothing_excluded)
    exact = TopKSearcher(model.towers.model, model.searcher.items).top_k(users, k, nothing_excluded)
    # By score, as any of several items that tie will do.
    recalls = [(scores >= best[-1]).mean() for (_, scores), (_, best) in zip(indexed, exact, strict=True)]
    recall, min_recall = float(np.mean(recalls)), model.retrieval.index.min_recall
    problem = f"the index finds {recall:.1%} of the best {k} items"
    fix = "Raise retrieval.index's effort or probes, or make it flat."
    if export.model.type == "tdm":
        fix = "Raise model.beam."
    if min_recall is not None and recall < min_recall:
        raise RecmillError(
            f"The export was not kept: {problem}, under retrieval.index.min_recall ({min_recall}). {fix}"
        )
    if min_recall is None and recall < POOR_RECALL:
        warn(f"{problem}. {fix}")
    return {"items": len(model.items), "index_recall": recall}
