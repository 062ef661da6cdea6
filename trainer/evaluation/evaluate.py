"""`evaluate`: the metrics of any model on stored rows."""

import pkgutil
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from trainer.distributed.ranks import Ranks
from trainer.evaluation.base import EvalData, EvalModel, Evaluator, MetricRequest, ScoreFile
from trainer.evaluation.result import EvalResult

SCORE_ROWS_PER_MESSAGE = 2**16


def evaluate(model: EvalModel, data: EvalData, metrics: MetricRequest) -> EvalResult:
    """Scores the rows, and returns the model's metrics on them.

        data = EvalData(pipeline, manifests, [Segment(day)])
        evaluate(EvalModel.from_scorer(scorer), data, MetricRequest()).metrics["auc"]

    In training every rank calls this. Each measures its share of the rows, and all get the same merged result.
    """
    with _rank_score_file(metrics.score_file, model.ranks) as score_file:
        return evaluator_for(model).evaluate(model, data, replace(metrics, score_file=score_file))


def evaluator_for(model: EvalModel) -> Evaluator:
    """Returns the evaluator of the model's family."""
    return pkgutil.resolve_name(model.spec.family.evaluator)()


@contextmanager
def _rank_score_file(score_file: ScoreFile | None, ranks: Ranks) -> Iterator[ScoreFile | None]:
    """Yields the file for this rank's scores. Then the other ranks' rows are added to rank 0's, piece by piece."""
    if not score_file:
        yield None
    elif ranks.is_rank0:
        yield score_file
        for source in range(1, ranks.count):
            while (rows := ranks.receive(source)) is not None:
                score_file.add(rows)
    else:
        with tempfile.TemporaryDirectory(prefix="recmill-scores-") as folder:
            path = Path(folder, "scores.parquet")
            with closing(ScoreFile(path)) as local_file:
                yield local_file
            if path.exists():
                for batch in pq.ParquetFile(path).iter_batches(SCORE_ROWS_PER_MESSAGE):
                    ranks.send(pa.Table.from_batches([batch]), 0)
            ranks.send(None, 0)
