"""Judges a retrieval model on stored rows, against the whole catalogue."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from features.columns.arrays import fast_isin
from features.columns.ragged import Ragged, as_array
from features.runtime.errors import RecmillError
from features.store.manifest import ROW_ID, Manifest
from features.store.store import Store
from features.store.verdicts import VerdictLog
from features.zch.counts import find_in_sorted
from trainer.batch.columns import KeyMaps
from trainer.batch.feature_batch import FeatureBatch
from trainer.batch.packed_batch import PackedBatch
from trainer.config.pipeline import Pipeline
from trainer.config.segments import Segment
from trainer.data.rows import StoredRows
from trainer.evaluation.scoring import ScoreFile
from trainer.metrics.ranked import RankedMetrics
from trainer.models.retrieval.tdm import TDM
from trainer.retrieval.catalogue import Catalogue, Catalogues
from trainer.retrieval.choices import Choices, Queries, earlier
from trainer.serving.retrieval.search import BeamSearch, TopKSearcher
from trainer.serving.retrieval.towers import TowerInputs, TowerName
from trainer.serving.scorer import Scorer

POPULAR_DAYS = 7


@dataclass(frozen=True)
class Subject:
    """A model that is being trained, or an exported one."""

    towers: TowerInputs
    maps: KeyMaps
    vectors: Callable[[TowerName, FeatureBatch], Tensor]

    @classmethod
    def of(cls, scorer: Scorer) -> "Subject":
        towers = TowerInputs.of_export(scorer.module, scorer.export)
        return cls(towers, scorer.maps, partial(towers.exported_vectors, scorer.run_forward))

    def items(self, catalogue: Catalogue) -> tuple[Tensor, np.ndarray | None]:
        """Their vectors, and their leaves if the model has a tree."""
        vectors = self.vectors("item", self.towers.read_side("item", catalogue.stored, self.maps, len(catalogue)))
        if not isinstance(model := self.towers.model, TDM):
            return vectors, None
        return vectors, model.tree.leaves_of(torch.from_numpy(catalogue.keys), vectors.cpu()).numpy()


class RetrievalEvaluator:
    """`rows` gives the model's positives."""

    def __init__(self, pipeline: Pipeline, rows: StoredRows) -> None:
        assert pipeline.retrieval and pipeline.data.catalogue
        self.spec, self.rows, data = pipeline.retrieval, rows, pipeline.data
        aside = VerdictLog.for_pipeline(rows.store, data).bad_days(rows.manifests)[1]
        self.catalogues = Catalogues(data, rows.store, rows.manifests, aside)
        user = self.spec.user and f"{self.spec.user}__key"
        self.choices = Choices(rows, user, f"{pipeline.data.catalogue.item}__key")

    def score(
        self,
        subject: Subject,
        segments: Sequence[Segment],
        file: ScoreFile | None = None,
        searches: bool = True,
        each: dict[int, np.ndarray] | None = None,
        recalls: list[tuple[float, float]] | None = None,
    ) -> dict[str, Any]:
        """Unless it `searches`, it only computes vectors, as the ranks after the first do.

        `each` is given every query's metrics, by the id of its row. `recalls` is given every query's recall at the
        first k, beside that of the better list of popular items.
        """
        spec, queries = self.spec, self.choices.queries(segments, self.spec.max_queries)
        if not queries.choices:
            return {"metrics": {}, "slices": {}, "eval_rows": 0}
        towers, model, catalogues = subject.towers, subject.towers.model, self.catalogues
        catalogue = catalogues.of(catalogues.for_judging(segments), towers.features, towers.names["item"])
        items, leaves = subject.items(catalogue)
        beam = (
            BeamSearch(model, items, leaves, model.config.beam)
            if isinstance(model, TDM) and leaves is not None
            else None
        )
        searcher, ids = TopKSearcher(model, items, beam), as_array(catalogue.raw.column(0))

        known = earlier(segments, catalogues.window(segments[0].day - timedelta(1))) if searches else []
        seen = self.choices.seen(known if spec.exclude_seen else [], catalogue, queries.users).of_users(queries.users)
        rankings = self._popular_rankings(segments, catalogue) if searches else []
        ours, k = RankedMetrics(spec.k, len(catalogue)), max(spec.k)
        baselines = [RankedMetrics(spec.k, len(catalogue)) for _ in rankings]
        for numbers, examples in self._examples(queries, segments, subject):
            users = subject.vectors("user", examples)
            if not searches:
                continue
            answers = [places for places, _ in searcher.top_k(users, k, [seen[number] for number in numbers])]
            for number, answer in zip(numbers, answers, strict=True):
                wanted = catalogue.places(queries.items[number])
                wanted = wanted[~fast_isin(wanted, seen[number])]
                if (own := ours.add(answer, wanted)) is not None and each is not None:
                    each[int(queries.rows[number])] = own
                for ranking, baseline in zip(rankings, baselines, strict=True):
                    popular = ranking[: k + len(seen[number])]
                    baseline.add(popular[~fast_isin(popular, seen[number])][:k], wanted)
            if file:
                lists = Ragged(ids.take(np.concatenate(answers)), np.array(list(map(len, answers))), True)
                file.add(pa.table({ROW_ID: queries.rows[numbers], "items": lists.to_arrow()}))
        metrics, results = ours.result(), [baseline.result() for baseline in baselines]
        compared = [name for name in metrics if name.startswith(("recall", "ndcg"))]
        metrics |= {f"popular_{name}": max(result[name] for result in results) for name in compared}
        if recalls is not None:
            recalls += zip(ours.recalls, max((baseline.recalls for baseline in baselines), key=sum), strict=True)
        return {"metrics": metrics, "slices": {}, "eval_rows": queries.choices}

    def _popular_rankings(self, segments: Sequence[Segment], catalogue: Catalogue) -> list[np.ndarray]:
        """The catalogue's places, the most chosen first: in the last week, and ever. No held-out row counts."""
        first = segments[0]
        stored = self.catalogues.window(first.day - timedelta(1), (first.day - min(self.rows.manifests)).days + 1)
        history = earlier(segments, [day for day in stored if self.choices.can_read(day)])
        week_start = (segments[-1] if first.split else first).day - timedelta(POPULAR_DAYS)
        recent = [segment for segment in history if segment.day >= week_start]
        return [np.argsort(-self.choices.counts(rows, catalogue), kind="stable") for rows in (recent, history)]

    def _examples(
        self, queries: Queries, segments: Sequence[Segment], subject: Subject
    ) -> Iterator[tuple[np.ndarray, FeatureBatch]]:
        """Some queries' numbers, and their users."""
        size, numbers, held = subject.towers.layout.scoring_batch_size, list[np.ndarray](), list[PackedBatch]()
        for batch in self.rows.batches(segments, [ROW_ID], subject.maps, size):
            own, packed = find_in_sorted(np.array(batch.others[ROW_ID]), queries.rows), batch.packed
            users = subject.towers.side_of("user", packed.unpack()).take(np.flatnonzero(own >= 0))
            numbers.append(own[own >= 0])
            held.append(PackedBatch.pack(users, packed.weights is not None, packed.steps is not None))
            if sum(map(len, numbers)) >= size // 2:
                yield np.concatenate(numbers), PackedBatch.concat(held).unpack()
                numbers, held = [], []
        if sum(map(len, numbers)):
            yield np.concatenate(numbers), PackedBatch.concat(held).unpack()


def score_export(
    pipeline: Pipeline,
    scorer: Scorer,
    store: Store,
    manifests: Mapping[date, Manifest],
    segments: Sequence[Segment],
    each: dict[int, np.ndarray] | None = None,
    recalls: list[tuple[float, float]] | None = None,
) -> dict[str, Any]:
    """By the pipeline's settings and on the store's catalogue, so that any two versions meet on equal terms."""
    if not pipeline.retrieval:
        raise RecmillError(f"That model retrieves, and {pipeline.path.name}'s does not. Use the file that trained it.")
    positives = StoredRows(store, manifests, scorer.features, scorer.record.label, positives=True)
    return RetrievalEvaluator(pipeline, positives).score(Subject.of(scorer), segments, each=each, recalls=recalls)
