"""What a run says of its job before any training: settings, code and partitions, as plain values."""

import hashlib
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from datetime import date
from functools import cache
from importlib.metadata import version as installed
from pathlib import Path
from typing import Any

import features
import trainer
from features.runtime.redaction import redact, redact_settings
from features.store.manifest import Manifest
from trainer.config.pipeline import Pipeline
from trainer.config.segments import Segment
from trainer.embeddings.planning import TablePlan

PLACES: dict[str, Any] = {"tables": {"__all__": {"load"}}, "mlperf": {"log"}, "ray": {"address"}}


def run_settings(pipeline: Pipeline, options: Mapping[str, Any], device: str, ranks: int) -> dict[str, Any]:
    settings = {
        "model": {"type": pipeline.model.type, "label": pipeline.tasks.main.label}
        | pipeline.model.definition("code")
        | dict(options),
        "train": pipeline.train.model_dump(mode="json", exclude=PLACES)
        | {"table_files": bool(pipeline.train.table_files)}
        | {"device": device, "ranks": ranks, "shuffle": pipeline.train.shuffled},
        "export": pipeline.export.model_dump(),
    } | ({"retrieval": pipeline.retrieval.model_dump(exclude_none=True)} if pipeline.retrieval else {})
    return dict(redact_settings(settings))


def flatten_params(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten_params(value, f"{prefix}{key}.")
        else:
            yield prefix + key, redact(str(value))


def code_tags(pipeline: Pipeline) -> dict[str, str]:
    """recmill's own code, and the commit of the repository that the pipeline file is in."""
    tags = {
        "recmill.version": installed("recmill"),
        "recmill.code": _source_digest(),
        "mlflow.source.name": pipeline.path.name,
    }

    def git(*arguments: str) -> str:
        command = ["git", "-C", str(pipeline.path.parent), *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.strip()

    with suppress(OSError, subprocess.SubprocessError):
        tags["mlflow.source.git.commit"] = git("rev-parse", "HEAD")
        tags["recmill.uncommitted"] = str(bool(git("status", "--porcelain", "--", pipeline.path.name))).lower()
    return tags


@cache
def _source_digest() -> str:
    files = sorted(file for package in (features, trainer) for file in Path(package.__path__[0]).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def describe_partitions(manifests: Mapping[date, Manifest], segments: Sequence[Segment]) -> list[dict[str, Any]]:
    wanted = {"day", "number", "rows", "content_fingerprint"}
    return [asdict(each) | manifests[each.day].model_dump(mode="json", include=wanted) for each in segments]


def describe_sharding(plan: TablePlan) -> dict[str, Any]:
    return {
        name: {
            "sharding": own.sharding,
            "cached": own.cached,
            "bytes": own.bytes,
            "blocks": [{"rank": rank} | asdict(block) for rank, block in own.blocks],
        }
        for name, own in plan.tables.items()
    }
