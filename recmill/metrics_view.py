"""Draws the result of `recmill eval` for people."""

from collections.abc import Mapping
from typing import Any

from features.runtime.console import PlainConsole, plural
from recmill.status_view import plain_table

BY_SLICE = ("auc", "logloss", "ne", "calibration")
OF_NUMBERS = ("mse", "mae")


def show_metrics(result: Mapping[str, Any]) -> None:
    console = PlainConsole()
    lines = ([name, f"{value:.4f}"] for name, value in result["metrics"].items())
    console.print(plain_table([plural(result["eval_rows"], "row"), ">"], lines))
    shown = BY_SLICE if "logloss" in result["metrics"] else OF_NUMBERS
    for name, values in result["slices"].items():
        lines = (
            [value, f"{own['rows']:,}", *(f"{own[metric]:.4f}" if metric in own else "" for metric in shown)]
            for value, own in values.items()
        )
        console.print(plain_table([name, ">rows", *(f">{metric}" for metric in shown)], lines))
