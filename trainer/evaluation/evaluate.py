"""`evaluate`: the metrics of any model on stored rows."""

import pkgutil

from trainer.evaluation.base import EvalData, EvalModel, Evaluator, MetricRequest
from trainer.evaluation.result import EvalResult


def evaluate(model: EvalModel, data: EvalData, metrics: MetricRequest | None) -> EvalResult:
    """Scores the rows, and returns the model's metrics on them.

        data = EvalData(pipeline, manifests, [Segment(day)])
        evaluate(EvalModel.from_scorer(scorer), data, MetricRequest()).metrics["auc"]

    With `metrics` None, it runs the model on the same batches and returns an empty result. In training, every rank but
    rank 0 calls it that way, since each rank holds a part of the tables.
    """
    return evaluator_for(model).evaluate(model, data, metrics)


def evaluator_for(model: EvalModel) -> Evaluator:
    """Returns the evaluator of the model's family."""
    return pkgutil.resolve_name(model.spec.family.evaluator)()
