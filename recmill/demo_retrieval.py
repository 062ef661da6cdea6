"""`recmill demo --recommend`: retrieves items for one of the shop's users, and has the shop's ranker order them."""

import shlex
from pathlib import Path
from typing import Any

import pyarrow.compute as pc
from pyarrow import csv
from rich.console import Console

import recmill
from features.columns.days import Days
from features.runtime.console import say
from recmill import commands
from recmill.examples import place_pipeline
from recmill.status_view import plain_table

SHOWN = 8


def show_recommendations(out: Console, folder: Path, events: Path, ranker: str, verbose: bool) -> dict[str, Any]:
    """For the user who is busiest in `events`. `ranker` is a model's URI."""
    say("Training a model that retrieves.")
    pipeline = commands.load(path := place_pipeline("shop_retrieval", folder))
    trained = commands.run(pipeline, Days(), verbose=verbose)
    model, ranking = (
        recmill.load_model(uri, pipeline.tracking_uri)
        for uri in (f"models:/{pipeline.data.name}/{trained['version']}", ranker)
    )
    row = {"user": pc.mode(csv.read_csv(events)["user"])[0]["mode"].as_py(), "device": "phone", "position": 1}
    count = pipeline.retrieval.candidates if pipeline.retrieval else SHOWN
    (retrieved,) = model.recommend([row], count).to_pylist()
    (ranked,) = model.recommend([row], SHOWN, ranker=ranking, candidates=count).to_pylist()

    category = {own["item"]: own["category"] for own in csv.read_csv(folder / "items.csv").to_pylist()}
    lines = (
        [
            str(place),
            first,
            category[first],
            then,
            category[then],
            str(retrieved["items"].index(then) + 1),
            f"{chance:.2f}",
        ]
        for place, (first, then, chance) in enumerate(zip(retrieved["items"], *ranked.values(), strict=False), 1)
    )
    out.print(
        f"\nFor user {row['user']}, {pipeline.model.type} retrieves {len(retrieved['items'])} of the "
        f"{trained['export']['items']:,.0f} items, and the ranker orders those.\n",
        style="bold",
    )
    out.print(
        plain_table([">", "retrieved", "category", "ranked", "category", ">retrieved at", ">chance of a click"], lines)
    )
    lead, metrics = pipeline.tasks.main.lead, trained["metrics"]
    ours, usual = metrics[lead], metrics[f"popular_{lead}"]
    out.print(f"\n{lead} on {events.stem}: {ours:.3f}. The week's most clicked items give {usual:.3f}.")
    (users := folder / "users.csv").write_text(f"{','.join(row)}\n{','.join(map(str, row.values()))}\n")
    file, source, target = (shlex.quote(str(each)) for each in (path, users, folder / "recommended.parquet"))
    step = f"recmill recommend {file} --input {source} --output {target}"
    return {"user": row["user"], "retrieved": retrieved["items"], "ranked": ranked["items"], "command": step}
