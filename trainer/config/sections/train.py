"""The `train:` and `metrics:` sections."""

import re
from typing import Literal, Self

from pydantic import ByteSize, Field, field_validator, model_validator

from features.runtime.sections import Names, PathOrUri, Section
from trainer.config.sections.optimizers import DenseOptimizer, Schedule, SparseOptimizer
from trainer.config.sections.tasks import MetricName
from trainer.metrics.names import higher_is_better

Sharding = Literal["auto", "table_wise", "row_wise", "column_wise", "replicated"]


class SplitSpec(Section):
    """`train.split`: holds out rows at random, or each key's last event, in place of the newest days."""

    type: Literal["random", "last_event"]
    test: float = Field(0.1, gt=0, lt=1)
    validation: float = Field(0, ge=0, le=1)
    """A share of the rows. For `last_event` it is true or false: whether to take the event before the last."""
    seed: int = Field(0, ge=0, lt=2**63)
    by: str | None = None

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.type == "random" and (self.by or self.test + self.validation >= 1):
            raise ValueError("a random split takes no `by`, and its test and validation shares must add up to under 1.")
        if self.type == "last_event" and (not self.by or "test" in self.model_fields_set or self.validation % 1):
            raise ValueError("a last_event split needs `by`, takes no `test`, and its validation is true or false.")
        return self


class VectorFile(Section):
    """A file of ids and their vectors, which a table starts from."""

    path: PathOrUri
    id: str = "id"
    vector: str = "vector"


class TableSpec(Section):
    """An entry of `train.tables`: where one table is kept, whether it learns, and what it starts from."""

    sharding: Sharding | None = None
    kernel: Literal["fused", "uvm_cached"] = "fused"
    cache_share: float = Field(0.2, gt=0, le=1)
    frozen: bool = False
    load: VectorFile | None = None

    @field_validator("load", mode="before")
    @classmethod
    def _accept_bare_path(cls, value: object) -> object:
        return {"path": value} if isinstance(value, str) else value


class CheckpointSpec(Section):
    """`train.checkpoint`: how often a job saves, and which checkpoints are kept."""

    every_steps: int | None = Field(None, gt=0)
    every_minutes: float | None = Field(10, gt=0)
    keep_last: int | None = Field(None, gt=0)
    keep_best: int = Field(0, ge=0)


class MlperfSpec(Section):
    """`train.mlperf`: the log's folder and header, the target AUC, and the share of the data between evaluations."""

    log: PathOrUri = Field("mlperf", validate_default=True)
    org: str = Field("unnamed", min_length=1)
    platform: str = Field("unnamed", min_length=1)
    target: float = Field(0.75, gt=0, le=1)
    eval_every: float = Field(0.001, gt=0, le=1)


class HybridSpec(Section):
    """`train.hybrid`: keeps the tables on parameter servers, whose rows may be `staleness` steps old."""

    servers: int = Field(1, gt=0)
    staleness: int = Field(8, gt=0)
    wire: Literal["fp32", "fp16"] = "fp32"
    memory: ByteSize | list[ByteSize] | None = None
    cpus: int = Field(1, gt=0)

    @model_validator(mode="after")
    def _check_memory(self) -> Self:
        if isinstance(self.memory, list) and len(self.memory) != self.servers:
            raise ValueError(f"memory has {len(self.memory)} sizes, and servers is {self.servers}. Give one for each.")
        if not all(self.memories or [1]):
            raise ValueError("every server needs some memory.")
        return self

    @property
    def memories(self) -> list[int] | None:
        """Each server's memory in bytes, if it is given."""
        if self.memory is None:
            return None
        return list(self.memory) if isinstance(self.memory, list) else [self.memory] * self.servers


class ReadersSpec(Section):
    """`train.readers`: the bounds on the number of Ray actors that read batches."""

    least: int = Field(1, gt=0)
    most: int = Field(4, gt=0)

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.least > self.most:
            raise ValueError(f"least is {self.least}, which is over most, {self.most}.")
        return self


class RaySpec(Section):
    """`train.ray`: the Ray cluster to train on, and how often a lost process is replaced."""

    address: str | None = Field(None, min_length=1)
    restarts: int = Field(3, ge=0)
    cpus: int | None = Field(None, gt=0)
    wait_minutes: float = Field(10, gt=0)


class TrainSpec(Section):
    """The `train:` section."""

    holdout: str = "1d"
    split: SplitSpec | None = None
    score_days: bool = True
    monitor: MetricName = "auc"
    patience: int | None = Field(None, gt=0)

    batch_size: int = Field(256, gt=0)
    batch_cost: int | None = Field(None, gt=0)
    seed: int = Field(0, ge=0, lt=2**63)
    epochs: int = Field(1, gt=0)
    shuffle: bool | None = None
    shuffle_days: int | None = Field(None, gt=0)
    sample_weight: str | None = None
    negative_rate: float = Field(1, gt=0, le=1)

    embedding_l2: float | None = Field(None, ge=0)
    """The L2 penalty on an embedding, for each event. If unset, a ranker uses `default_l2`."""
    sparse_optimizer: SparseOptimizer = SparseOptimizer()
    dense_optimizer: DenseOptimizer = DenseOptimizer()
    schedule: Schedule = Schedule()
    clip_norm: float | None = Field(None, gt=0)
    accumulate: int = Field(1, gt=0)
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    table_precision: Literal["fp32", "fp16"] = "fp32"

    device: Literal["auto", "cpu", "cuda"] = "auto"
    sharding: Sharding = "auto"
    tables: dict[str, TableSpec] = Field({})
    memory: ByteSize | None = None
    pipelined: bool | None = None
    table_files: PathOrUri | None = None
    hybrid: HybridSpec | None = None
    readers: ReadersSpec | None = None
    ray: RaySpec | None = None
    checkpoint: CheckpointSpec = CheckpointSpec()
    mlperf: MlperfSpec | None = None

    @field_validator("holdout")
    @classmethod
    def _check_holdout_unit(cls, holdout: str) -> str:
        if not re.fullmatch(r"\d{1,5}[dh]|\d\d?(\.\d+)?%", holdout):
            raise ValueError(f'expected days (7d), hours (2h) or a share of the rows (20%), not "{holdout}".')
        return holdout

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.split and "holdout" in self.model_fields_set:
            raise ValueError("give either holdout or split, not both.")
        if self.patience and not (self.split and self.split.validation):
            raise ValueError("patience needs rows to judge by: give a split with a validation part.")
        if self.mlperf and (self.split or self.epochs > 1 or self.negative_rate < 1 or not self.holdout.endswith("d")):
            raise ValueError("mlperf learns every row once, and holds out days: no split, epochs or negative_rate.")
        if self.shuffle_days and self.shuffle is False:
            raise ValueError("shuffle_days has no effect with `shuffle: false`.")
        if self.table_files and "://" in self.table_files:
            raise ValueError("table_files must be a folder on each machine's own disk, not a URI.")
        has_table_placement = any(table.sharding or table.kernel != "fused" for table in self.tables.values())
        if self.has_external_tables and (self.sharding != "auto" or has_table_placement):
            raise ValueError("with hybrid or table_files, tables are cut by buckets. Leave out sharding and kernel.")
        if self.hybrid and self.pipelined is not None:
            raise ValueError("with hybrid, staleness tells how far to look ahead. Leave out pipelined.")
        return self

    @property
    def has_external_tables(self) -> bool:
        """Whether the tables are on parameter servers or in files, and not sharded by torchrec."""
        return bool(self.hybrid or self.table_files)

    @property
    def ray_spec(self) -> RaySpec:
        """`ray`, or its defaults."""
        return self.ray or RaySpec()

    @property
    def on_ray(self) -> bool:
        """Whether the job needs a Ray cluster."""
        return bool(self.hybrid or self.readers or self.ray)

    @property
    def shuffled(self) -> bool:
        """`shuffle`, which is on by default with several epochs, `shuffle_days` or a split."""
        return bool(self.epochs > 1 or self.shuffle_days or self.split) if self.shuffle is None else self.shuffle

    def batches_ahead(self, device: str) -> int:
        """Returns how many batches may be sent to the tables beyond the one that is being trained on."""
        if self.hybrid:
            return self.hybrid.staleness - 1
        return int(device == "cuda" if self.pipelined is None else self.pipelined)

    def table(self, name: str) -> TableSpec:
        """Returns a table's settings, or the defaults."""
        return self.tables.get(name) or TableSpec()

    def has_no_rate(self, step: int) -> bool:
        """Whether the schedule has brought the sparse or the dense learning rate to 0 at this step."""
        schedules = (optimizer.schedule or self.schedule for optimizer in (self.sparse_optimizer, self.dense_optimizer))
        return any(schedule.at(max(0, step)) == 0 for schedule in schedules)

    def merit(self, metrics: dict[str, float]) -> float | None:
        """Returns the monitored metric, signed so that more is better, or None if it is missing."""
        value = metrics.get(self.monitor)
        return value if value is None or higher_is_better(self.monitor) else -value


class MetricsSpec(Section):
    """The `metrics:` section: the id that GAUC groups by, the number that xAUC ranks by, and the slices."""

    group_by: str | None = None
    target: str | None = None
    slices: Names = Field([])
