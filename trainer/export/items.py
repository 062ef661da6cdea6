"""A retrieval model's items and index. They are made with the export's own tables, so they fit its user tower."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import safetensors.numpy

from features.runtime.console import warn
from features.runtime.errors import RecmillError
from trainer.batch.timelines.stored_logs import StoredEventLogs
from trainer.config.segments import Segment
from trainer.data.rows import StoredRows
from trainer.export.origin import ExportSource
from trainer.export.state import parquet_bytes
from trainer.retrieval.catalogue import Moment
from trainer.retrieval.evaluation import RetrievalEvaluator, Subject
from trainer.serving.recommender import Recommender
from trainer.serving.retrieval.search import TopKSearcher
from trainer.serving.scorer import Scorer
from trainer.serving.stored.export import Export
from trainer.serving.stored.items import INDEX_FILE, ITEM_VECTORS_FILE, ITEMS_FILE, SEEN_ITEMS_FILE

QUERIES, POOR_RECALL = 500, 0.9


def item_files(export: Export, origin: ExportSource) -> Iterator[tuple[str, bytes]]:
    day, subject = origin.newest.day, Subject.of(Scorer(export))
    judge = RetrievalEvaluator(
        origin.pipeline, StoredRows(origin.store, origin.manifests, export.features, export.record.label, True)
    )
    # With all of the catalogue's features, as a ranker may need the columns of those that no tower reads.
    names = judge.catalogues.spec.names(export.features)
    catalogue = judge.catalogues.of(Moment(day, day, day), export.features, names)
    found, leaves = subject.items(catalogue)
    vectors = np.ascontiguousarray(found.numpy())
    if not (finite := np.isfinite(vectors).all(1)).all():
        raise RecmillError(f"Item {catalogue.raw[0][finite.argmin()]} has no vector: its numbers are too large.")
    yield ITEMS_FILE, parquet_bytes(catalogue.raw)
    yield (
        ITEM_VECTORS_FILE,
        safetensors.numpy.save({"vectors": vectors} | ({} if leaves is None else {"leaves": leaves})),
    )
    if leaves is None:
        from trainer.serving.retrieval.faiss_index import build_faiss_index  # rankers need no FAISS

        yield INDEX_FILE, build_faiss_index(vectors, judge.spec.index)
    if judge.spec.exclude_seen:
        seen = judge.choices.seen(list(map(Segment, judge.catalogues.window(day))), catalogue)
        yield SEEN_ITEMS_FILE, safetensors.numpy.save(vars(seen))


def index_figures(export: Export, rows: pa.Table, logs: StoredEventLogs) -> dict[str, float]:
    """For the users of some stored rows, how much of what exact search finds the stored index finds too."""
    model, rows = Recommender(export), rows.take(np.unique(np.linspace(0, len(rows) - 1, QUERIES).astype(int)))
    users, k = model.user_vectors(logs.feature_columns(rows), len(rows)), export.tasks.main.k or 1
    ours, exact = (
        each.top_k(users, k, [np.zeros(0, np.int64)] * len(rows))
        for each in (model.searcher, TopKSearcher(model.towers.model, model.searcher.items))
    )
    # By score, as any of several items that tie will do.
    recall = float(np.mean([(found >= best[-1]).mean() for (_, found), (_, best) in zip(ours, exact, strict=True)]))
    fix = (
        "Raise model.beam."
        if export.model.type == "tdm"
        else "Raise retrieval.index's effort or probes, or make it flat."
    )
    problem = f"the index finds {recall:.1%} of the best {k} items"
    if (least := model.retrieval.index.min_recall) is not None and recall < least:
        raise RecmillError(f"The export was not kept: {problem}, under retrieval.index.min_recall ({least}). {fix}")
    if least is None and recall < POOR_RECALL:
        warn(f"{problem}. {fix}")
    return {"items": len(model.items), "index_recall": recall}
