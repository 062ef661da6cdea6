"""How often the quality gate objects to real days, and how often it catches one that has lost half its rows.

python benchmarks/quality_gate.py PIPELINE ...      # each has had recmill fg
"""

import sys
from datetime import date
from pathlib import Path

from features.quality.gate import find_faults
from features.store.store import Store
from recmill.api import commands


def main() -> None:
    print("| Data | Days found broken | Halved days that are caught |\n|---|---|---|")
    for pipeline in map(commands.load, map(Path, sys.argv[1:])):
        manifests, accepted, caught = Store(pipeline.data.store).manifests(), list[date](), 0
        for day, manifest in manifests.items():
            halved = manifests | {day: manifest.model_copy(update={"rows": manifest.rows // 2})}
            real, faults = (
                find_faults(day, own, pipeline.quality, pipeline.data, {}, accepted) for own in (manifests, halved)
            )
            caught += any("row_ratio" in fault for fault in faults)
            accepted += [day] * bool(real)
        print(f"| {pipeline.data.name} | {len(accepted)} of {len(manifests)} | {caught} of {len(manifests) - 1} |")


if __name__ == "__main__":
    main()
