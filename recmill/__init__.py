"""recmill: from raw event logs to a registered recommendation model, from one pipeline file.

The names in `__all__` are the whole Python interface. The packages `features`, `spark_jobs` and `trainer` are internal.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from recmill import environment

if TYPE_CHECKING:
    from datetime import date
    from os import PathLike

    import pyarrow as pa

    from features.runtime.errors import RecmillError
    from trainer.jobs.user_loop import Batches

__all__ = ["Model", "RecmillError", "load_model", "read", "transform"]


class Model(Protocol):
    """An exported model, as `load_model` returns it. Rows are raw events: a list of dicts, or a data frame."""

    def predict(self, rows: Any) -> "pa.Table":
        """Returns a table with each raw row's `score`, and a `score_<task>` for each task if there are several."""
        ...

    def recommend(self, rows: Any, k: int = 10, **options: Any) -> "pa.Table":
        """Returns a table with each user's `items` and their `scores`, best first. It needs a retrieval model.

        The options are `exclude` (item ids for each row), `keep_seen`, `ranker` (a model) and `candidates`.
        """
        ...


def transform(features: dict[str, dict[str, Any]], table: Any) -> "pa.Table":
    """Computes stateless features, written as in a pipeline file, without Spark.

    The columns are those of a partition, except that a ZCH feature has only `<name>__key`: there is no ZCH map.
    """
    environment.require_unshadowed("features")
    from features.config.feature_set import FeatureSet
    from features.config.id_columns import find_id_columns, require_usable_ids
    from features.engine.feature_engine import FeatureEngine
    from features.io.reader import pick_columns
    from features.io.user_tables import as_table

    feature_set = FeatureSet.parse({"features": features})
    rows = pick_columns(as_table(table), feature_set.inputs())
    require_usable_ids(rows, find_id_columns(feature_set))
    return FeatureEngine(feature_set, rows).stored()


def load_model(
    uri: str,
    tracking_uri: str | None = None,
    *,
    memory: Sequence[float | str] | None = None,
    devices: Sequence[str] | None = None,
) -> Model:
    """Opens a model by its MLflow URI, such as `models:/shop@champion`, or from a folder. Needs no Spark or Java.

    With `memory` (GiB for each device, or sizes such as "512MiB") or `devices`, its tables are sharded.
    """
    environment.require_scoring(sharded=bool(memory or devices))
    from trainer.sharded_serving.devices import ShardDevices
    from trainer.tracking.loading import load_scorer

    return load_scorer(str(uri), tracking_uri, ShardDevices.parse(memory, devices))


def read(
    pipeline: "str | PathLike[str]",
    start: "str | date | None" = None,
    end: "str | date | None" = None,
    *,
    features: Sequence[str] | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    position: int = 0,
    overrides: Sequence[str] = (),
    **settings: Any,
) -> "Batches":
    """An iterator of torchrec batches over all rows of the days from `start` to `end`, for a training loop of your own.

    `settings` are those of `train:` that concern reading, such as `batch_size` (over all ranks) and `shuffle`.
    """
    environment.require_training()
    from features.columns.days import Days
    from recmill.api.commands import load_pipeline
    from trainer.jobs.user_loop import Batches, UserLoopReader

    days = Days.parse(None, *(str(day) if day else None for day in (start, end)))
    return Batches(
        UserLoopReader(load_pipeline(Path(pipeline), overrides), days, features, rank, world_size, position, settings)
    )


def __getattr__(name: str) -> Any:
    """Imports RecmillError on first use, so that `import recmill` loads nothing else."""
    if name == "RecmillError":
        environment.require_unshadowed("features")
        from features.runtime.errors import RecmillError

        return RecmillError
    raise AttributeError(f"module 'recmill' has no attribute {name!r}")
