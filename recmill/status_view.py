"""Draws the result of `recmill status` for people."""

from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

from rich import box
from rich.table import Table

from features.runtime.console import PlainConsole, plural

RECENT_DAYS = 14
LARGE_DRIFT = 0.25


def show_status(status: Mapping[str, Any], name: str, every_day: bool) -> None:
    """Unless `every_day`, older days of one state share a line."""
    console, days = PlainConsole(), status["days"]
    built = [day for day in days if day["rows"] is not None and day["state"] != "expired"]
    rows = plural(sum(day["rows"] for day in built), "row")
    console.print(f"{status['store']} has {plural(len(built), 'day')} with {rows}{' among these' * every_day}.")
    if days:
        older = [] if every_day else days[:-RECENT_DAYS]
        runs = [list(run) for _, run in groupby(older, key=lambda day: (day["state"], day["reason"]))]
        runs += [[day] for day in days[len(older) :]]
        console.print(plain_table(["day", ">rows", ">rejects", "state"], map(_day_line, runs)))
    if tables := status["tables"]:
        lines = (
            [
                table,
                f"{own['size']:,}",
                _share(own["occupancy"]),
                f"{own['admitted']:,}",
                f"{own['evicted']:,}",
                _share(own["unknown_share"]),
            ]
            for table, own in tables.items()
        )
        console.print(
            plain_table([f"table on {status['day']}", ">size", ">occupied", ">admitted", ">evicted", ">unknown"], lines)
        )
    if features := status["features"]:
        lines = (
            [feature, _share(own["null_rate"]), _share(own["null_rate_before"]), *_drift(own["drift"])]
            for feature, own in features.items()
        )
        console.print(plain_table([f"feature on {status['day']}", ">null", ">week before", ">drift (PSI)", ""], lines))
    for model, own in status["checkpoints"].items():
        console.print(f"{model} is trained up to {own['trained_to']}, in checkpoint {own['number']}.")
    if status["version"]:
        champion = f"version {status['champion']} is the champion" if status["champion"] else "there is no champion"
        console.print(f"The newest version of {name} is {status['version']}, and {champion}.")
    if writer := status["writer"]:
        what = "is writing now" if writer["alive"] else "has died; the next fg or gc cleans up"
        console.print(f"recmill {writer['command']} (process {writer['pid']} on {writer['host']}) {what}.")


def plain_table(headers: list[str], lines: Iterable[list[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for header in headers:
        table.add_column(header.lstrip(">"), justify="right" if header.startswith(">") else "left", overflow="fold")
    for line in lines:
        table.add_row(*line)
    return table


def _day_line(run: list[dict[str, Any]]) -> list[str]:
    first = run[0]
    figures = ["" if first[key] is None else f"{sum(day[key] for day in run):,}" for key in ("rows", "rejects")]
    span = first["day"] if len(run) == 1 else f"{first['day']}..{run[-1]['day']}"
    return [span, *figures, ": ".join(filter(None, (first["state"], first["reason"])))]


def _share(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def _drift(index: float | None) -> list[str]:
    return ["", ""] if index is None else [f"{index:.2f}", "large" * (index >= LARGE_DRIFT)]
