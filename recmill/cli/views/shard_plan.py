"""Prints the result of `recmill shard-plan`."""

from collections.abc import Mapping
from typing import Any

from features.runtime.console import PlainConsole
from features.runtime.sizes import size_text
from recmill.text_tables import text_table
from trainer.shard_planning.bucket_plan import exact_shares


def show_plan(plan: Mapping[str, Any]) -> None:
    """Prints a column for each device, with its memory and its share of each table."""
    console = PlainConsole()
    device_budgets = plan["memory"]
    devices = range(len(device_budgets))
    rows = [["memory", *map(size_text, device_budgets)]]
    if "tables" in plan:
        console.print(f"{plan['model'] or 'The model of the pipeline file'}, as {plan['precision']}:")
        for name, table in plan["tables"].items():
            unit = "buckets" if table["zch"] else "rows"
            rows.append([f"{name} ({unit})", *(f"{count:,}" if count else "-" for count in table[unit])])
        dense = plan["dense"]
        usage = zip(plan["bytes"], device_budgets, strict=True)
        rows += [
            ["dense part", *(size_text(dense["bytes"]) if device == dense["device"] else "-" for device in devices)],
            ["all", *map(size_text, plan["bytes"])],
            ["of its memory", *(f"{used / memory:.1%}" if memory else "-" for used, memory in usage)],
        ]
    else:
        rows.append(
            ["exact share", *(f"{float(share):,.2f}" for share in exact_shares(sum(plan["buckets"]), device_budgets))]
        )
        rows.append(["buckets", *(f"{count:,}" for count in plan["buckets"])])
    console.print(text_table(["", *(f">device {device}" for device in devices)], rows))
