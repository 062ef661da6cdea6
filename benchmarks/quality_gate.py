"""Measures how often the quality gate objects to real days, and how often it catches one that has lost half its rows.

python benchmarks/quality_gate.py PIPELINE ...      # each has had recmill fg
"""

import sys
from datetime import date
from pathlib import Path

from features.quality.gate import find_faults
from features.store.store import Store
from recmill.api import commands


def main() -> None:
    """Prints a row for each pipeline. A real day that the gate objects to counts as accepted from then on."""
    print("| Data | Days found broken | Halved days that are caught |\n|---|---|---|")
    for file in sys.argv[1:]:
        pipeline = commands.load_pipeline(Path(file))
        manifests = Store(pipeline.data.store).manifests()
        broken_days: list[date] = []
        caught = 0
        for day, manifest in manifests.items():
            halved = manifests | {day: manifest.model_copy(update={"rows": manifest.rows // 2})}
            halved_faults = find_faults(day, halved, pipeline.quality, pipeline.data, bad={}, accepted=broken_days)
            if any("row_ratio" in fault for fault in halved_faults):
                caught += 1
            if find_faults(day, manifests, pipeline.quality, pipeline.data, bad={}, accepted=broken_days):
                broken_days.append(day)
        print(f"| {pipeline.data.name} | {len(broken_days)} of {len(manifests)} | {caught} of {len(manifests) - 1} |")


if __name__ == "__main__":
    main()
