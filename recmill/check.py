"""`recmill check`: reports on each feature, from a sample of the data."""

import importlib.util
from contextlib import ExitStack
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from rich import box
from rich.table import Table

from features.columns.ragged import Ragged
from features.quality import leakage
from features.runtime.console import console, plural, say, warn
from recmill.sample import DataSample
from trainer.config.pipeline import Pipeline


def check_pipeline(pipeline: Pipeline, verbose: bool = False) -> dict[str, Any]:
    with ExitStack() as stack:
        sample = DataSample(pipeline, stack, verbose)
        features, others = sample.compute()
        days = sample.days()
    data, rows = pipeline.data, len(features)
    known = {name: own[name] for own in (features, others) for name in own.column_names}
    known |= dict.fromkeys(data.outcomes, pa.nulls(rows, pa.float64()))
    needed = pa.table({name: known[name] for name in pipeline.tasks.columns if name in known})
    counted_labels = {task.name: task.labels(needed) for task in pipeline.tasks}
    if importlib.util.find_spec("torch"):
        from trainer.models.building import build_model

        build_model(pipeline.model, pipeline.tasks, data, pipeline.path)

    report, warnings = {}, sample.warnings
    for name, feature in data.stored.items():
        cells = Ragged.leaves(features[feature.column(name)])
        distinct, powers = len(pc.unique(cells.values)), []
        for task in pipeline.tasks:
            inside = ~np.isnan(label := counted_labels[task.name])
            powers.append(
                alone := leakage.single_feature_auc(features[feature.column(name)].filter(inside), label[inside])
            )
            if alone and alone >= leakage.SUSPICIOUS_AUC:
                warnings.append(
                    f"{name} all but equals label {task.label} (AUC {alone:.3f} alone). Is it known when you score?"
                )
        report[name] = {"missing": float((cells.lengths == 0).mean()), "distinct": distinct, "auc": powers[0]}
        if distinct <= 1 and report[name]["missing"] in (0, 1) and name not in data.point_in_time:
            warnings.append(f"{name} has {'one value' if distinct else 'no value'} throughout the sample.")
        if feature.zch and distinct > feature.zch.capacity * feature.zch.layout.buckets:
            warnings.append(
                f"{name} has {distinct:,} ids in the sample alone, more than its table holds. Raise zch.size."
            )
    shares = []
    for task in pipeline.tasks:
        label = counted_labels[task.name][~np.isnan(counted_labels[task.name])]
        if task.waits:
            shares.append(f"{task.name} waits for its outcome")
            continue
        if not len(label):
            warnings.append(f"no row of the sample counts for {task.name}.")
            continue
        if task.k:
            shares.append(f"{(label > 0).mean():.1%} have {task.name}, and are learnt from")
            warnings += [f"no row of the sample has {task.label}."] * (not (label > 0).any())
            continue
        if label.min() == label.max():
            warnings.append(f"label {task.label} is {label[0]:g} throughout the sample.")
        among = f" of the {len(label):,} that count" * (len(label) < rows)
        binary = task.loss.kind == "binary"
        shares.append(
            f"{label.mean():.1%}{among} have {task.name}"
            if binary
            else f"the mean {task.name}{among} is {label.mean():.3g}"
        )

    table = Table("feature", "type", "missing", "distinct", "AUC alone", box=box.SIMPLE_HEAD, show_edge=False)
    for name, own in report.items():
        alone_text = f"{own['auc']:.3f}" if own["auc"] else ""
        table.add_row(name, data.stored[name].type, f"{own['missing']:.0%}", f"{own['distinct']:,}", alone_text)
    console.print(table)
    for text in warnings:
        warn(text)
    if days:
        say(str(days))
    say("; ".join([f"{pipeline.path.name} works on {plural(rows, 'row')} of {sample.origin}", *shares]) + ".")
    return {"rows": rows, "features": report, "warnings": warnings, "days": days and days.as_json()}
