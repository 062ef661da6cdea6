"""`recmill demo`: the whole path on a simulated shop, and a short account of it."""

import os
import shlex
import shutil
import sys
import time
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from rich import box
from rich.table import Table

from features.columns.days import Days
from features.quality.auc import auc
from features.runtime.console import PlainConsole, say
from features.runtime.errors import RecmillError
from features.store.manifest import Manifest
from features.store.store import Store
from recmill import commands, environment
from recmill.demo_retrieval import show_recommendations
from recmill.demo_stream import show_stream
from recmill.examples import place_pipeline
from recmill.examples.shop import simulate

NOTICE = "SIMULATED.txt"


def run_demo(
    folder: Path, verbose: bool = False, data_only: bool = False, recommend: bool = False, stream: bool = False
) -> dict[str, Any]:
    began = time.monotonic()
    if folder.exists() and any(folder.iterdir()) and not (folder / NOTICE).exists():
        raise RecmillError(f"{folder} holds files that are not the demo's. Name a new folder: recmill demo FOLDER")
    say(f"Simulating two weeks of a shop in {folder}.")
    environment.require_everything()
    if stream:
        environment.require_streaming()
    path = place_pipeline("shop", folder)
    (folder / NOTICE).write_text(
        "`recmill demo` simulated these logs. true_probability is each row's true chance of a click.\n"
    )
    last_day = simulate(folder)[-1]
    if data_only:
        return {"pipeline": str(path)}

    pipeline = commands.load(path)
    result = commands.run(pipeline, Days(), verbose=verbose)
    output = folder / "scores.parquet"
    commands.predict(pipeline, str(last_day), str(output), model := f"models:/{pipeline.data.name}/{result['version']}")
    scored = pq.read_table(output)
    clicked, chance = (scored[name].cast(pa.float64()).to_numpy() for name in ("clicked", "true_probability"))
    manifests = list(Store(pipeline.data.store).manifests().values())
    result |= {"rows": sum(m.rows for m in manifests), "best_auc": auc(clicked, chance), "pipeline": str(path)}

    out = PlainConsole(soft_wrap=True)
    out.print(f"\nA simulated shop: {result['rows']:,} impressions over {len(manifests)} days.\n", style="bold")
    out.print(_occupancy(manifests))
    reached = auc(clicked, scored["score"].to_numpy())
    out.print(
        f"\nAUC on {last_day.stem}: {reached:.3f}. "
        f"The true probabilities give {result['best_auc']:.3f}, the best possible.\n"
    )
    out.print(_predictions(scored))
    last_step = f"recmill demo {shlex.quote(str(folder))} --recommend    # retrieve items for a user, and rank them"
    if recommend:
        result["recommended"] = show_recommendations(out, folder, last_day, model, verbose)
        last_step = result["recommended"].pop("command")
    if stream:
        result["stream"] = show_stream(out, path, last_day)
    out.print(f"\nDone in {time.monotonic() - began:.0f} s. Next:", style="bold")
    for line in (*_next_steps(path, last_day, output), last_step):
        out.print(f"  {line}")
    return result


def _table(left: list[str], right: list[str]) -> Table:
    table = Table(*left, box=box.SIMPLE_HEAD, show_edge=False)
    for heading in right:
        table.add_column(heading, justify="right")
    return table


def _occupancy(manifests: list[Manifest]) -> Table:
    table = _table(["ZCH table"], ["rows", "occupied", "admitted", "evicted"])
    for name, newest in manifests[-1].maps.items():
        days = [manifest.maps[name] for manifest in manifests if name in manifest.maps]
        admitted, evicted = sum(day.admitted for day in days), sum(day.evicted for day in days)
        table.add_row(
            name,
            f"{newest.layout.rows:,}",
            f"{newest.occupied / newest.layout.rows:.0%}",
            f"{admitted:,}",
            f"{evicted:,}",
        )
    return table


def _predictions(scored: pa.Table) -> Table:
    table = _table(["user", "item", "device"], ["predicted", "true", "clicked"])
    for row in scored[:5].to_pylist():
        chances = (f"{float(row[name]):.2f}" for name in ("score", "true_probability"))
        table.add_row(row["user"], row["item"], row["device"], *chances, "yes" if row["clicked"] == "1" else "no")
    return table


def _next_steps(path: Path, events: Path, output: Path) -> list[str]:
    pipeline, rows, scores = (shlex.quote(str(file)) for file in (path, events, output))
    activate = Path(sys.prefix, "bin", "activate")
    inactive = activate.exists() and shutil.which("recmill") != str(activate.with_name("recmill"))
    return [
        *[f"source {shlex.quote(min(str(activate), os.path.relpath(activate), key=len))}"] * inactive,
        f"recmill ui {pipeline}    # runs and models in MLflow",
        f"recmill run {pipeline} --restart --set model.type=dlrm    # or edit that file",
        f"recmill predict {pipeline} --input {rows} --output {scores}",
    ]
