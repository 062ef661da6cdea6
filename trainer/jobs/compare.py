"""`recmill compare`: evaluates two models on the rows that neither has trained on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from typing import Any

from features.columns.days import Days, describe_days
from features.runtime.console import say
from features.runtime.errors import RecmillError
from features.store.manifest import Manifest
from features.store.store import Store
from features.store.verdicts import VerdictLog
from trainer.config.pipeline import Pipeline
from trainer.config.segments import Segment, unseen_segments, without_trained_rows
from trainer.config.tasks import Task
from trainer.data.holdout import days_with_rows
from trainer.evaluation.base import ComparisonRequest, EvalData, EvalModel
from trainer.evaluation.evaluate import evaluator_for
from trainer.export.source import missing_for_scoring
from trainer.serving.scorer import Scorer


def compare(
    pipeline: Pipeline, models: Mapping[str, Scorer], days: Days, slices: Sequence[str], group: str | None
) -> dict[str, Any]:
    """Returns the command's JSON. `models` has A and then B, under the names that messages call them by."""
    store = Store(pipeline.data.store)
    manifests = store.manifests()
    segments = _unseen_by_both(pipeline, store, manifests, models, days)
    first, second = (EvalModel.from_scorer(scorer) for scorer in models.values())
    evaluator = evaluator_for(first)
    if evaluator.purpose != evaluator_for(second).purpose:
        raise RecmillError("One of these models retrieves and the other ranks, so they have no metric in common.")
    task_pairs = [(a, b) for a in first.tasks for b in second.tasks if _predict_the_same(a, b)]
    if not task_pairs:
        first_targets, second_targets = (
            " and ".join(task.description for task in model.tasks) for model in (first, second)
        )
        raise RecmillError(f"They predict different things: {first_targets}; and {second_targets}.")

    say(f"Scoring both on {describe_days([segment.day for segment in segments])}.")
    comparison = ComparisonRequest(first, second, task_pairs, slices, group)
    result = evaluator.compare(comparison, EvalData(pipeline, manifests, segments))
    if not result["metrics"]:
        raise RecmillError("None of the rows that are new to both has a label to judge by. Build more days.")
    return {"days": [str(segment.day) for segment in segments]} | result


def _predict_the_same(first: Task, second: Task) -> bool:
    return first.description == second.description and (first.waits or []) == (second.waits or [])


def _unseen_by_both(
    pipeline: Pipeline, store: Store, manifests: Mapping[date, Manifest], models: Mapping[str, Scorer], days: Days
) -> list[Segment]:
    broken, excluded = VerdictLog.for_pipeline(store, pipeline.data).bad_days(manifests)
    bad_days = {*broken, *excluded}
    trained_by_first, trained_by_second = (scorer.record.trained for scorer in models.values())
    # Days from before a model began would have their future in its ids' vectors.
    usable_days = [
        day
        for day in days_with_rows(manifests, days)
        if day in days and day not in bad_days and day >= min(trained_by_second, default=day)
    ]
    segments = without_trained_rows(unseen_segments(usable_days, trained_by_first), trained_by_second)
    if not segments:
        ends = " and ".join(f"{name} to {max(scorer.record.trained)}" for name, scorer in models.items())
        raise RecmillError(f"No rows of {days or 'the store'} are new to both: it has trained {ends}. Build more days.")
    for name, scorer in models.items():
        if missing := missing_for_scoring(scorer.record, segments, manifests):
            raise RecmillError(
                f"{store.root} was not built with the {', '.join(missing)} of {name}, so it cannot score it."
            )
    return [replace(segment, without=tuple(sorted(bad_days))) for segment in segments]
