"""Contenders that are whole commands, each in a new process, as a user would run them."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.speed.columns import EMBEDDING_L2, MIN_COUNT, sections

RECMILL = str(Path(sys.executable).with_name("recmill"))
_LOGGED = (
    "import json, mlflow, sys; print(json.dumps(mlflow.MlflowClient(sys.argv[1]).get_run(sys.argv[2]).data.metrics))"
)


def _run(*command: object, packages: Path | None = None) -> dict[str, Any]:
    environment = os.environ | ({"PYTHONPATH": str(packages)} if packages else {})
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr[-3000:]}")
    return dict(json.loads(done.stdout.splitlines()[-1]))


def train(folder: Path, pipeline: Path, device: str) -> dict[str, float]:
    """The time is that of the loop, from the first read to the last step, as the run has logged it."""
    (store := folder / "store").mkdir()
    for name in ("features", "zch"):
        if (shared := pipeline.parent / "store" / name).exists():
            (store / name).symlink_to(shared)
    uri = f"sqlite:///{folder}/mlflow.db"
    settings = (f"store={store}", f"tracking.uri={uri}", f"train.device={device}", f"train.embedding_l2={EMBEDDING_L2}")
    options = [word for each in settings for word in ("--set", each)]
    result = _run(RECMILL, "train", pipeline, "--json", *options)
    speed = _run(sys.executable, "-c", _LOGGED, uri, result["run_id"])
    seconds = result["trained_rows"] / speed["rows_per_second"]
    return {"seconds": seconds, "auc": result["metrics"]["auc"], "waiting": speed["data_wait_share"]}


def whole_path(folder: Path, events: Path, device: str) -> dict[str, float]:
    """All of `recmill run`, which also scores the holdout, exports, checks, registers and promotes."""
    content = sections(events, Path("store"), {"min_count": MIN_COUNT}, "deepfm")
    content["train"] |= {"device": device, "embedding_l2": 0}  # the rivals have no such penalty
    (file := folder / "pipeline.yaml").write_text(json.dumps(content))
    return {"auc": _run(RECMILL, "run", file, "--json")["metrics"]["auc"]}


def rival(folder: Path, module: str, events: Path, device: str, packages: Path) -> dict[str, float]:
    return _run(sys.executable, "-m", f"{__package__}.{module}", events, folder, device, packages=packages)


def show_help(_: Path) -> None:
    subprocess.run([RECMILL, "--help"], capture_output=True, check=True)


def misspelt_key(folder: Path) -> None:
    (file := folder / "pipeline.yaml").write_text("name: bench\nsorce: {path: events}\n")
    said = subprocess.run([RECMILL, "run", file], capture_output=True, text=True).stderr
    if 'Did you mean "source"' not in said:
        raise RuntimeError(f"The slip was not named: {said}")
