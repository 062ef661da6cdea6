"""Each stage of recmill beside the usual way of doing it, on simulated rows. docs/performance.md has the method.

python -m benchmarks.speed [STAGE …] [--device cuda]
"""

import argparse
import json
import os
import platform
import sys
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.speed.race import Figures, race
from benchmarks.speed.simulated import Simulated
from benchmarks.speed.stages import OURS, Heat, Stages

STAGES = ("features", "backfill", "reading", "dlrm", "zch", "deepfm", "startup")
MOST_GROWTH = 1.25
"""Of memory, from the small size to the large, that still counts as flat."""
console = Console(markup=False, highlight=False, width=110)


def report(heat: Heat, found: dict[str, Figures], before: Figures | None) -> dict[str, Any]:
    """`before` has recmill's figures from the smaller size."""
    if len({own["rows"] for own in found.values() if "rows" in own}) > 1:
        raise RuntimeError(f"The contenders did not read the same number of rows: {found}")
    table = Table("", "seconds", "range", "peak GB", "AUC", box=box.SIMPLE_HEAD, show_edge=False)
    for name, own in found.items():
        spread, auc = f"{own['fastest']:.2f} to {own['slowest']:.2f}", f"{own['auc']:.4f}" if "auc" in own else ""
        table.add_row(name, f"{own['seconds']:.2f}", spread, f"{own['memory'] / 1e9:.2f}", auc)
    console.print(table)
    aims = [(aim.what, aim.value(found), aim.bound, aim.at_least) for aim in heat.aims]
    if before:
        aims.append(("memory against the smaller size", found[OURS]["memory"] / before["memory"], MOST_GROWTH, False))
    for what, value, bound, at_least in aims:
        verdict = "reached" if (value >= bound if at_least else value <= bound) else "MISSED"
        console.print(f" {what}: {value:.3g} (at {'least' if at_least else 'most'} {bound:g}: {verdict})")
    return {"title": heat.title, "rows": heat.rows, "figures": found, "aims": {what: value for what, value, *_ in aims}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"By default all: {', '.join(STAGES)}.")
    parser.add_argument("--rows", type=int, nargs=2, default=[10**6, 10**7], metavar=("SMALL", "LARGE"))
    parser.add_argument("--rounds", type=int, nargs=2, default=[3, 1], metavar=("SMALL", "LARGE"))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="Where models train.")
    parser.add_argument("--work", type=Path, default=Path("build/bench"), help="Keeps the data, and results.jsonl.")
    options = parser.parse_args()
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"there is no stage {min(unknown)}. They are: {', '.join(STAGES)}.")
    if not 1000 <= options.rows[0] < options.rows[1] or min(options.rounds) < 1:
        parser.error("--rows takes a size of 1000 or more and a larger one, and --rounds 1 or more of each.")
    if options.device == "cuda":
        import torch

        if not torch.cuda.is_available():
            parser.error("--device cuda, but torch finds no GPU.")
    (work := options.work.absolute()).mkdir(parents=True, exist_ok=True)
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", PYTHONWARNINGS="ignore")
    console.print(
        f"{os.cpu_count()} cores ({platform.machine()}), training on {options.device}. The rows are simulated."
    )

    stages, smaller = (
        Stages(Simulated(work), options.rows[0], options.rows[1], options.device),
        dict[str, Figures | None](),
    )
    for heat in (heat for name in options.stages or STAGES for heat in getattr(stages, name)()):
        console.print(f"\n{heat.title}" + f", {heat.rows:,} rows" * bool(heat.rows), style="bold")
        found = race(heat.contenders, max(heat.rounds or 0, options.rounds[heat.rows == stages.large]), work)
        with open(work / "results.jsonl", "a") as results:
            print(json.dumps(report(heat, found, smaller.get(heat.title)) | {"device": options.device}), file=results)
        smaller[heat.title] = found.get(OURS)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
