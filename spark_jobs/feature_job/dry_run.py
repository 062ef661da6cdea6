"""`fg --dry-run`: what a job would build and why. It starts no Spark and writes nothing."""

from collections.abc import Mapping
from datetime import date
from itertools import groupby
from typing import Any

from features.columns.days import describe_days
from features.runtime.console import say
from features.runtime.errors import RecmillError
from features.store.staleness import stale_days
from spark_jobs.feature_job.inputs import JobInputs
from spark_jobs.planning.build_plan import (
    FILES_CHANGED,
    BuildPlan,
    BuildRequest,
    RowCountChanges,
    StoredDays,
    foreseen,
    require_unchanged,
)


def describe_plan(inputs: JobInputs, request: BuildRequest, stored: StoredDays) -> dict[str, Any]:
    inputs.require_own_store(stored)
    pipeline, plan, refusal = inputs.pipeline, inputs.plan(request, stored, RowCountChanges()), None
    try:
        if not request.rebuild:
            require_unchanged(pipeline, request.days, stored)
    except RecmillError as error:
        plan, refusal = BuildPlan(changed=plan.changed), str(error)
    inputs.check(BuildRequest(request.days, "rebuild"), plan.passes, stored)

    meaning = pipeline.meaning()
    left = stale_days(stored, foreseen(pipeline, plan.reasons, stored)) | dict.fromkeys(plan.changed, FILES_CHANGED)
    for day, manifest in stored.items():
        if manifest.expired_rows is None and (changes := manifest.changes(meaning)):
            left[day] = f"the pipeline has changed: {', '.join(changes)}"
    left = {day: left[day] for day in sorted(left.keys() - plan.reasons.keys())}
    searches = any(not schedule.dated for schedule in plan.passes)

    _list("Would build", plan.reasons)
    if searches:
        say("Would read the source for new days and late rows, since only its rows can tell which it has.")
    if refusal:
        say(f"Would stop. {refusal}")
    elif not plan.passes:
        say("Would build nothing.")
    _list("Would leave out of date", left)
    return {
        "days": list(map(str, plan.reasons)),
        "reasons": {str(day): why for day, why in plan.reasons.items()},
        "outdated": {str(day): why for day, why in left.items()},
        "searches": searches,
        "refused": refusal is not None,
    }


def _list(verb: str, reasons: Mapping[date, str]) -> None:
    for why, days in groupby(reasons, key=reasons.__getitem__):
        say(f"{verb} {describe_days(list(days))}: {why}.")
