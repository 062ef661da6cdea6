"""`fg --dry-run`: what a job would build and why. It starts no Spark and writes nothing."""

from collections.abc import Mapping
from datetime import date
from itertools import groupby
from typing import Any

from features.columns.days import describe_days
from features.config.pipeline import DataPipeline
from features.runtime.console import say
from features.runtime.errors import RecmillError
from features.store.staleness import stale_days
from features.store.store import Store
from spark_jobs.feature_job.inputs import JobInputs
from spark_jobs.feature_job.planner import Planner
from spark_jobs.planning.build_plan import BuildPlan, expected_changes
from spark_jobs.planning.late_rows import FILES_CHANGED, RowCountChanges
from spark_jobs.planning.preconditions import require_unchanged
from spark_jobs.planning.request import BuildRequest, ManifestsByDay


def describe_plan(pipeline: DataPipeline, request: BuildRequest) -> dict[str, Any]:
    """Prints the plan, and returns what `fg --dry-run --json` prints."""
    planner = Planner(JobInputs(pipeline), request)
    manifests = Store(pipeline.store).manifests()
    planner.require_own_store(manifests)
    plan = planner.plan(manifests, RowCountChanges())
    refusal = None
    if not request.rebuild_mode:
        try:
            require_unchanged(pipeline, request.days, manifests)
        except RecmillError as error:
            plan = BuildPlan(changed_but_kept=plan.changed_but_kept)
            refusal = str(error)
    planner.check_columns(plan.passes)
    outdated = _days_left_outdated(pipeline, plan, manifests)
    searches_source = any(not pass_plan.file_days_known for pass_plan in plan.passes)

    _print_by_reason("Would build", plan.reasons)
    days_to_build = list(plan.reasons)
    if searches_source:
        say("Would read the source for new days and late rows, since only its rows can tell which it has.")
    if refusal:
        say(f"Would stop. {refusal}")
    elif not plan.passes:
        say("Would build nothing.")
    _print_by_reason("Would leave out of date", outdated)
    return {
        "days": list(map(str, days_to_build)),
        "reasons": {str(day): reason for day, reason in plan.reasons.items()},
        "outdated": {str(day): reason for day, reason in outdated.items()},
        "searches": searches_source,
        "refused": refusal is not None,
    }


def _days_left_outdated(pipeline: DataPipeline, plan: BuildPlan, manifests: ManifestsByDay) -> dict[date, str]:
    """Returns the stored days that would be out of date after the plan, each with the reason."""
    reasons = stale_days(manifests, expected_changes(pipeline, plan.reasons, manifests))
    reasons |= dict.fromkeys(plan.changed_but_kept, FILES_CHANGED)
    data_spec = pipeline.data_spec()
    for day, manifest in manifests.items():
        if manifest.expired_rows is None and (changes := manifest.changed_keys(data_spec)):
            reasons[day] = f"the pipeline has changed: {', '.join(changes)}"
    return {day: reasons[day] for day in sorted(reasons.keys() - plan.reasons.keys())}


def _print_by_reason(verb: str, reasons: Mapping[date, str]) -> None:
    for reason, days in groupby(reasons, key=lambda day: reasons[day]):
        say(f"{verb} {describe_days(list(days))}: {reason}.")
