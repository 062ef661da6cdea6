"""`recmill shard-plan`: works a plan out, and draws it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from features.runtime.console import PlainConsole
from features.runtime.sizes import size_text
from recmill import environment
from recmill.status_view import plain_table
from trainer.shard_planning.bucket_plan import TableBuckets, exact_shares, proportional_plan

if TYPE_CHECKING:
    from trainer.config.pipeline import Pipeline


def plan_of_buckets(buckets: int, memories: list[int]) -> dict[str, Any]:
    return {"buckets": proportional_plan([TableBuckets(buckets, 1)], memories)[0], "memory": memories}


def plan_of_model(pipeline: Pipeline | None, model: str | None, memories: list[int]) -> dict[str, Any]:
    """Of `model`, or else the champion, the newest version or, before there is one, the pipeline file."""
    environment.require_scoring()
    from trainer.models.building import build_model
    from trainer.serving.stored.row_format import RowFormat
    from trainer.serving.weights.dense import build_dense_module, weight_bytes
    from trainer.sharded_serving.placement import place_model
    from trainer.tracking.registry import Registry, open_export

    if pipeline and not model and (version := (registry := Registry(pipeline)).champion() or registry.newest()):
        model = f"models:/{registry.name}/{version.number}"
    if model:
        export = open_export(model, pipeline.tracking_uri if pipeline else None)
        features, module, precision = export.features, build_dense_module(export), export.record.precision
    else:
        assert pipeline
        features, precision = pipeline.data, pipeline.export.precision
        module = build_model(pipeline.model, pipeline.possible_tasks, features, pipeline.path)
    if pipeline and "precision" in pipeline.export.model_fields_set and pipeline.export.precision != precision:
        model, precision = f"{model}, if exported again", pipeline.export.precision
    placement = place_model(features, RowFormat(precision, module.table_dim), weight_bytes(module), memories)
    return placement.summary() | {"model": model, "precision": precision}


def show_plan(plan: Mapping[str, Any]) -> None:
    console, memories = PlainConsole(), plan["memory"]
    headings = ["", *(f">device {number}" for number in range(len(memories)))]
    lines = [["memory", *map(size_text, memories)]]
    if "tables" in plan:
        console.print(f"{plan['model'] or 'The model of the pipeline file'}, as {plan['precision']}:")
        for name, table in plan["tables"].items():
            unit = "buckets" if table["zch"] else "rows"
            lines.append([f"{name} ({unit})", *(f"{count:,}" if count else "-" for count in table[unit])])
        dense, used = plan["dense"], list(zip(plan["bytes"], memories, strict=True))
        lines += [
            ["dense part", *(size_text(dense["bytes"]) if n == dense["device"] else "-" for n in range(len(memories)))],
            ["all", *map(size_text, plan["bytes"])],
            ["of its memory", *(f"{size / memory:.1%}" if memory else "-" for size, memory in used)],
        ]
    else:
        lines.append(
            ["exact share", *(f"{float(share):,.2f}" for share in exact_shares(sum(plan["buckets"]), memories))]
        )
        lines.append(["buckets", *(f"{count:,}" for count in plan["buckets"])])
    console.print(plain_table(headings, lines))
