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
from recmill.api import commands
from recmill.examples.pipeline_files import copy_example_pipeline
from recmill.text_tables import text_table

ITEMS_SHOWN = 8


def show_recommendations(
    console: Console, folder: Path, events: Path, ranker_uri: str, verbose: bool
) -> dict[str, Any]:
    """Trains a retrieval model, and prints its items for the busiest user of `events`, before and after ranking."""
    say("Training a retrieval model.")
    path = copy_example_pipeline("shop_retrieval", folder)
    pipeline = commands.load_pipeline(path)
    trained = commands.run(pipeline, Days(), verbose=verbose)
    retriever = recmill.load_model(f"models:/{pipeline.data.name}/{trained['version']}", pipeline.tracking_uri)
    ranker = recmill.load_model(ranker_uri, pipeline.tracking_uri)
    request = {"user": pc.mode(csv.read_csv(events)["user"])[0]["mode"].as_py(), "device": "phone", "position": 1}
    candidates = pipeline.retrieval.candidates if pipeline.retrieval else ITEMS_SHOWN
    retrieved = retriever.recommend([request], candidates).to_pylist()[0]["items"]
    ranked = retriever.recommend([request], ITEMS_SHOWN, ranker=ranker, candidates=candidates).to_pylist()[0]

    category = {row["item"]: row["category"] for row in csv.read_csv(folder / "items.csv").to_pylist()}
    rows = []
    for place, (item, score) in enumerate(zip(ranked["items"], ranked["scores"], strict=True)):
        retrieved_cells = [str(place + 1), retrieved[place], category[retrieved[place]]]
        rows.append([*retrieved_cells, item, category[item], str(retrieved.index(item) + 1), f"{score:.2f}"])
    console.print(
        f"\nFor user {request['user']}, {pipeline.model.type} retrieves {len(retrieved)} of the "
        f"{trained['export']['items']:,.0f} items, and the ranking model re-ranks them.\n",
        style="bold",
    )
    headings = [">", "retrieved", "category", "ranked", "category", ">retrieved at", ">chance of a click"]
    console.print(text_table(headings, rows))
    metric = pipeline.tasks.main.main_metric
    value = trained["metrics"][metric]
    baseline = trained["metrics"][f"popular_{metric}"]
    console.print(f"\n{metric} on {events.stem}: {value:.3f}. The week's most clicked items give {baseline:.3f}.")

    users = folder / "users.csv"
    users.write_text(f"{','.join(request)}\n{','.join(map(str, request.values()))}\n")
    output = folder / "recommended.parquet"
    command = shlex.join(["recmill", "recommend", str(path), "--input", str(users), "--output", str(output)])
    return {"user": request["user"], "retrieved": retrieved, "ranked": ranked["items"], "command": command}
