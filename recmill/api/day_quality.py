"""`recmill quality` and `recmill accept`: whether a built day is sound enough to train on."""

from collections.abc import Collection
from datetime import date
from typing import Any

from features.columns.days import Days, describe_days
from features.config.pipeline import DataPipeline
from features.quality.gate import check_day_quality, check_historical_days
from features.runtime.console import say
from features.runtime.errors import RecmillError
from features.store.store import Store
from features.store.verdicts import VerdictLog, describe_remedies
from trainer.checkpoint.records import CheckpointRecords
from trainer.config.pipeline import Pipeline


def check_quality(pipeline: Pipeline, days: Days) -> dict[str, Any]:
    """Checks the given days, or else the newest, and stores each verdict. Training stops before a broken day."""
    data = pipeline.data
    store = Store(pipeline.data.store)
    manifests = store.manifests()
    verdicts = VerdictLog.for_pipeline(store, data)
    built_days = _built_days(manifests, days, data)
    results = {}
    for day in built_days if days else built_days[-1:]:
        faults = check_day_quality(day, manifests, pipeline.quality, data, verdicts)
        if users_verdict := verdicts.current(manifests[day]).get("person"):
            state: str = users_verdict.finding
        elif day in data.source.gaps:
            state = "gap"
        else:
            state = "broken" if faults else "passed"
        results[str(day)] = {"state": state, "faults": faults}
        lines = [f"{day}: {state}.", *(f"  {fault}" for fault in faults)]
        if state == "broken":
            lines.append(f"Training stops before it. {describe_remedies(day)}")
            if day == max(manifests) and manifests[day].rows and _may_be_cut_by_time_zone(data, faults):
                lines.append(
                    f"Days begin at midnight in {data.source.timezone}. If your files end at midnight in another "
                    "zone, their last hours have made this short day: set source.timezone to that zone."
                )
        say("\n".join(lines))
    return {"passed": all(result["state"] != "broken" for result in results.values()), "days": results}


def check_new_days(pipeline: Pipeline, built: list[str]) -> None:
    """Checks the newly `built` days that the model has not trained on. Without a checkpoint, it checks the last."""
    data = pipeline.data
    store = Store(pipeline.data.store)
    days = list(map(date.fromisoformat, built))
    if checkpoint := CheckpointRecords.of(store, data.name).newest():
        if days := [day for day in days if day > checkpoint.map_day]:
            result = check_quality(pipeline, Days(days[0], days[-1]))
            if not result["passed"]:
                say("The run goes on with the earlier days. A version is not promoted if its holdout has a broken day.")
    elif days:  # training checks the earlier ones
        check_historical_days(
            days[-1:], store.manifests(), pipeline.quality, data, VerdictLog.for_pipeline(store, data)
        )


def accept(data: DataPipeline, days: Days) -> dict[str, Any]:
    """Stores the user's verdict that the days may be trained on, which overrules every gate."""
    if not (days.start and days.end):
        raise RecmillError("Name the days to accept, with --date or with --start and --end.")
    store = Store(data.store)
    manifests = store.manifests()
    verdicts = VerdictLog(store, data.name, (), data.built_by)
    accepted_days = _built_days(manifests, days, data)
    for day in accepted_days:
        verdicts.add(manifests[day], "person", "accepted")
    say(f"Accepted {describe_days(accepted_days)}: these rows will be trained on, whatever the gates find.")
    if any(state.withdrawn for day in accepted_days for state in manifests[day].past.values()):
        say("The next recmill fg gives their events back to the point-in-time features.")
    return {"days": list(map(str, accepted_days))}


def _may_be_cut_by_time_zone(data: DataPipeline, faults: list[str]) -> bool:
    """Whether the day has too few rows, in a source whose rows get their day from their time."""
    has_few_rows = any(fault.endswith("(quality.min_row_ratio)") for fault in faults)
    return has_few_rows and bool(data.source.time) and not data.source.by_folder


def _built_days(manifests: Collection[date], days: Days, data: DataPipeline) -> list[date]:
    built_days = [day for day in manifests if day in days]
    if not built_days and not (days.start == days.end and days.end in data.source.gaps):
        raise RecmillError(f"The store has nothing for {days}. Build it with recmill fg.")
    return built_days
