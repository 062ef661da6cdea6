"""Prints the result of `recmill status`."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

from rich.table import Table

from features.quality.gate import is_compared
from features.runtime.console import PlainConsole, plural
from recmill.text_tables import text_table
from trainer.config.pipeline import Pipeline

RECENT_DAYS = 14
LARGE_DRIFT_PSI = 0.25


def show_status(status: Mapping[str, Any], pipeline: Pipeline, every_day: bool) -> None:
    """Prints the status. Unless `every_day` is set, consecutive older days in the same state share a line."""
    console = PlainConsole()
    built_days = [day for day in status["days"] if day["rows"] is not None and day["state"] != "expired"]
    rows = plural(sum(day["rows"] for day in built_days), "row")
    scope = " among these" if every_day else ""
    console.print(f"{status['store']} has {plural(len(built_days), 'day')} with {rows}{scope}.")
    if status["days"]:
        console.print(_days_table(status["days"], every_day))
    if status["tables"]:
        console.print(_zch_table(status["tables"], status["day"]))
    if status["features"]:
        console.print(_features_table(status["features"], status["day"]))
        if ignored := _large_drifts_that_the_gate_ignores(status["features"], pipeline):
            console.print(
                f"The quality gate ignores the drift of {', '.join(ignored)}: calendar and point-in-time features "
                "change over time by design."
            )
    for name, checkpoint in status["checkpoints"].items():
        console.print(f"{name} is trained up to {checkpoint['trained_to']}, in checkpoint {checkpoint['number']}.")
    if status["version"]:
        champion = f"version {status['champion']} is the champion" if status["champion"] else "there is no champion"
        console.print(f"The newest version of {pipeline.data.name} is {status['version']}, and {champion}.")
    if writer := status["writer"]:
        state = "is writing now" if writer["alive"] else "has died; the next fg or gc cleans up"
        console.print(f"recmill {writer['command']} (process {writer['pid']} on {writer['host']}) {state}.")


def _days_table(days: list[dict[str, Any]], every_day: bool) -> Table:
    older_days = [] if every_day else days[:-RECENT_DAYS]
    groups = [list(group) for _, group in groupby(older_days, key=lambda day: (day["state"], day["reason"]))]
    groups += [[day] for day in days[len(older_days) :]]
    rows = []
    for group in groups:
        first = group[0]
        last = group[-1]
        totals = ["" if first[key] is None else f"{sum(day[key] for day in group):,}" for key in ("rows", "rejects")]
        span = first["day"] if first is last else f"{first['day']}..{last['day']}"
        rows.append([span, *totals, f"{first['state']}: {first['reason']}" if first["reason"] else first["state"]])
    return text_table(["day", ">rows", ">rejects", "state"], rows)


def _zch_table(tables: Mapping[str, Any], day: str) -> Table:
    rows = []
    for name, table in tables.items():
        size, admitted, evicted = (f"{table[key]:,}" for key in ("size", "admitted", "evicted"))
        rows.append([name, size, _percent(table["occupancy"]), admitted, evicted, _percent(table["unknown_share"])])
    return text_table([f"table on {day}", ">size", ">occupied", ">admitted", ">evicted", ">unknown"], rows)


def _features_table(features: Mapping[str, Any], day: str) -> Table:
    rows = []
    for name, feature in features.items():
        psi = feature["drift"]
        drift = ["", ""] if psi is None else [f"{psi:.2f}", "large" if psi >= LARGE_DRIFT_PSI else ""]
        rows.append([name, _percent(feature["null_rate"]), _percent(feature["null_rate_before"]), *drift])
    return text_table([f"feature on {day}", ">null", ">week before", ">drift (PSI)", ""], rows)


def _large_drifts_that_the_gate_ignores(features: Mapping[str, Any], pipeline: Pipeline) -> list[str]:
    return [
        name
        for name, feature in features.items()
        if (feature["drift"] or 0) >= LARGE_DRIFT_PSI
        and name in pipeline.data.features
        and not is_compared(name, pipeline.quality, pipeline.data)
    ]


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"
