"""A day's figures from its manifest: the health of its ZCH tables, and its features beside those of other days."""

from collections.abc import Iterable
from typing import Any

from features.quality import histograms
from features.store.manifest import Manifest


def table_statistics(manifest: Manifest) -> dict[str, dict[str, Any]]:
    tables, definitions = {}, manifest.spec["features"]
    for table, record in manifest.maps.items():
        own = [
            column
            for name, column in manifest.columns.items()
            if column.encoding == "zch_row" and definitions[name].get("embedding_name", name) == table
        ]
        values = sum(column.values for column in own)
        tables[table] = {
            "size": record.layout.rows,
            "occupied": record.occupied,
            "occupancy": record.occupied / record.layout.rows,
            "admitted": record.admitted,
            "evicted": record.evicted,
            "unknown_share": sum(column.unknown or 0 for column in own) / values if values else None,
        }
    return tables


def feature_statistics(manifest: Manifest, others: Iterable[Manifest]) -> dict[str, dict[str, Any]]:
    """Labels too. One of the `others` counts only if it has the same definition."""
    report, changes = {}, [(each, set(each.changes(manifest.spec))) for each in others]
    for name, column in manifest.columns.items():
        if column.encoding not in ("zch_row", "index", "dense", "label") or name in manifest.outcomes:
            continue
        source = f"{name}__key" if column.encoding == "zch_row" else name
        alike = [
            each
            for each, changed in changes
            if source in each.columns
            and not {f"features.{name}", f"labels.{name}"} & changed
            and each.fit_fingerprints.get(name) == manifest.fit_fingerprints.get(name)
        ]
        now, before = (
            histograms.merge_histograms(each.columns[source].histogram or {} for each in own)
            for own in ([manifest], alike)
        )
        report[name] = {
            "null_rate": _null_rate(name, [manifest]),
            "null_rate_before": _null_rate(name, alike),
            "drift": histograms.stability_index(now, before, ordered=column.encoding in ("dense", "label")),
        }
    return report


def _null_rate(name: str, manifests: list[Manifest]) -> float | None:
    """A feature's nulls are counted before its default hides them. A label has no default."""
    counts = [
        (each.columns[name].missing if is_label else each.nulls[name], each.expired_rows or each.rows)
        for each in manifests
        if (is_label := name in each.spec["labels"] and name in each.columns) or name in each.nulls
    ]
    return sum(nulls for nulls, _ in counts) / rows if (rows := sum(rows for _, rows in counts)) else None
