"""Prints the results of `recmill eval` and `recmill compare`."""

from collections.abc import Mapping
from typing import Any

from features.runtime.console import PlainConsole, plural
from recmill.text_tables import text_table
from trainer.metrics.names import higher_is_better

BINARY_SLICE_METRICS = ("auc", "logloss", "ne", "calibration")
REGRESSION_SLICE_METRICS = ("mse", "mae")


def show_metrics(result: Mapping[str, Any]) -> None:
    """Prints a table of all metrics, and then a table for each feature that they are sliced by."""
    console = PlainConsole()
    rows = [[name, f"{value:.4f}"] for name, value in result["metrics"].items()]
    console.print(text_table([plural(result["eval_rows"], "row"), ">"], rows))
    names = BINARY_SLICE_METRICS if "logloss" in result["metrics"] else REGRESSION_SLICE_METRICS
    for feature, slices in result["slices"].items():
        rows = [
            [value, f"{metrics['rows']:,}", *(f"{metrics[name]:.4f}" if name in metrics else "" for name in names)]
            for value, metrics in slices.items()
        ]
        console.print(text_table([feature, ">rows", *(f">{name}" for name in names)], rows))


def show_comparison(result: Mapping[str, Any]) -> None:
    """Prints every metric of the two models, and then the first metric for each slice."""
    console = PlainConsole()
    console.print(f"A is {result['a']}, and B is {result['b']}.")
    headings = [">A", ">B", ">B - A", ">95% interval", "better"]
    rows = [[metric, *_comparison_cells(metric, values)] for metric, values in result["metrics"].items()]
    console.print(text_table([plural(result["rows"], result["unit"]), *headings], rows))
    main_metric = next(iter(result["metrics"]))
    for feature, slices in result["slices"].items():
        rows = [
            [value, f"{figures['rows']:,}", *_comparison_cells(main_metric, figures["metrics"].get(main_metric))]
            for value, figures in slices.items()
        ]
        console.print(f"{main_metric} by {feature}:")
        console.print(text_table(["", ">rows", *headings], rows))


def _comparison_cells(metric: str, values: Mapping[str, Any] | None) -> list[str]:
    if not values:
        return [""] * 5
    cells = [f"{values['a']:.4f}", f"{values['b']:.4f}", f"{values['difference']:+.4f}"]
    if values["low"] is None:
        return [*cells, "", ""]
    better_model = ""
    if not values["low"] <= 0 <= values["high"]:
        better_model = "B" if (values["difference"] > 0) == higher_is_better(metric) else "A"
    return [*cells, f"{values['low']:+.4f} to {values['high']:+.4f}", better_model]
