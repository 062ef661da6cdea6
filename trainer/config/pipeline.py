"""The trainer's sections of the pipeline file. Checking them does not load torch."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from features.config.feature_set import FeatureSet
from features.config.pipeline import MULTI_TASK_TYPES, DataPipeline
from features.config.pipeline_file import MODEL_SECTIONS, PipelineFile
from features.config.spec_diff import model_input_spec
from features.quality.gate import QualitySpec
from features.runtime.errors import RecmillError, did_you_mean
from features.runtime.sections import PathOrUri, Section
from features.tracking.uri import resolve_tracking_uri
from trainer.config.sections.model import ModelSpec
from trainer.config.sections.promote import PromoteSpec
from trainer.config.sections.retrieval import RetrievalSpec
from trainer.config.sections.semantic_ids import SemanticIdsSpec
from trainer.config.sections.serving import ExportSpec, ServeSpec
from trainer.config.sections.stream import StreamSpec
from trainer.config.sections.tasks import AT_K, PAIRED, Loss
from trainer.config.sections.train import MetricsSpec, TrainSpec
from trainer.config.segments import Split
from trainer.config.sequences import check_names, members, with_steps
from trainer.config.stored_columns import stored_column
from trainer.config.task_selection import check_metric, tasks_of
from trainer.config.tasks import Tasks
from trainer.config.timelines import check_timelines
from trainer.config.towers import with_towers
from trainer.models import NEXT_ITEM_TYPES, TIMELINE_TYPES

RETRIEVAL_DEFAULTS = {"batch_size": 512, "embedding_l2": 0.01}
NEXT_ITEM_DEFAULTS, NEXT_ITEM_NEGATIVES = {"batch_size": 128, "embedding_l2": 0}, {"in_batch": False, "uniform": 256}
Own = TypeVar("Own", bound=Section)


def _defaulting(section: Own, usual: dict[str, Any]) -> Own:
    given = {key for key in section.model_fields_set if getattr(section, key) is not None}
    return section.model_copy(update={key: value for key, value in usual.items() if key not in given})


class TrackingSpec(Section):
    uri: str | None = None
    artifacts: PathOrUri | None = None
    report: bool = True


class _ModelSections(Section):
    model: ModelSpec
    retrieval: RetrievalSpec | None = None
    train: TrainSpec = TrainSpec()
    metrics: MetricsSpec = MetricsSpec()
    export: ExportSpec = ExportSpec()
    serve: ServeSpec = ServeSpec()
    tracking: TrackingSpec = TrackingSpec()
    promote: PromoteSpec = PromoteSpec()
    quality: QualitySpec = QualitySpec()
    semantic_ids: SemanticIdsSpec = SemanticIdsSpec()
    stream: StreamSpec | None = None


@dataclass(frozen=True)
class MetricColumns:
    """The `metrics:` section, as stored columns."""

    group: str | None = None
    target: str | None = None
    slices: dict[str, dict[str, str]] = field(default_factory=dict)
    """Each with the words that its rows stand for, if it has a vocabulary."""


@dataclass(frozen=True)
class Pipeline:
    """A whole pipeline file."""

    path: Path
    data: DataPipeline
    model: ModelSpec
    retrieval: RetrievalSpec | None
    """None unless the model retrieves."""
    train: TrainSpec
    metrics: MetricsSpec
    export: ExportSpec
    serve: ServeSpec
    tracking: TrackingSpec
    promote: PromoteSpec
    quality: QualitySpec
    semantic_ids: SemanticIdsSpec
    stream: StreamSpec | None
    content: dict[str, Any]
    """As the file has it, after any --set."""

    @classmethod
    def of(cls, file: PipelineFile) -> "Pipeline":
        data = DataPipeline.from_file(file)
        sections = _ModelSections.parse(file.sections(MODEL_SECTIONS), file.path)
        check_names(sections.model, data, file.path.name)
        if sections.train.holdout.endswith("h") and not data.source.time:
            raise RecmillError(
                f"{file.path.name}: train.holdout in hours needs source.time. Use days, or a share (20%)."
            )
        for name in sections.quality.features.keys() - (known := {*data.stored, *data.tables, *data.labels}):
            raise RecmillError(
                f'{file.path.name}: quality.features: no feature "{name}". {did_you_mean(name, known, "names")}'
            )
        pipeline = cls(file.path, data, **dict(sections), content=file.content)._thinning()
        pipeline = pipeline._for_retrieval() if sections.model.retrieves else replace(pipeline, retrieval=None)
        pipeline._check_timelines()
        pipeline._check_outcomes()
        tables = with_steps(data, pipeline.model).tables
        for name in sections.train.tables.keys() - tables.keys():
            raise RecmillError(
                f'{file.path.name}: train.tables: no table "{name}". {did_you_mean(name, tables, "tables")}'
            )
        _ = pipeline.metric_columns, pipeline.weight_column, pipeline.split, pipeline.gate_columns(data)
        return pipeline._with_metrics_checked()

    def _thinning(self) -> "Pipeline":
        if not (sample := self.data.source.sample) or sample.negatives == 1:
            return self
        if "negative_rate" not in self.train.model_fields_set:
            if self.train.mlperf:
                raise RecmillError(f"{self.path.name}: mlperf learns every row. Leave out source.sample.negatives.")
            return replace(self, train=self.train.model_copy(update={"negative_rate": sample.negatives}))
        if not self.data.built_by:
            raise RecmillError(f"{self.path.name}: give source.sample.negatives or train.negative_rate, not both.")
        return self

    def _check_outcomes(self) -> None:
        file, late = self.path.name, self.data.outcomes
        if self.train.sample_weight in late:
            raise RecmillError(
                f"{file}: train.sample_weight: an outcome comes too late. Give it to a task of model.tasks."
            )
        if self._has_chosen and self.possible_tasks.dues and (self.retrieval or self.model.type in TIMELINE_TYPES):
            raise RecmillError(f"{file}: {self.model.type} cannot learn an outcome. Give it a label of the events.")

    def _for_retrieval(self) -> "Pipeline":
        file, train = self.path.name, self.train
        model = with_towers(self.model, self.data, self.retrieval, file)
        foreign = {
            "train.accumulate": train.accumulate > 1,
            "train.negative_rate": train.negative_rate < 1,
            "metrics.slices": self.metrics.slices,
            "the slice of a rule in promote.rules": any(rule.slice for rule in self.promote.rules),
        }
        for key in (key for key, given in foreign.items() if given):
            raise RecmillError(f"{file}: {key} does not apply to {model.type}, which retrieves.")
        past = (
            self.data.with_dependencies(members(model.groups["item"], model, self.data))
            & self.data.point_in_time.keys()
        )
        if past and (train.shuffled or train.epochs > 1 or train.split):
            raise RecmillError(
                f"{file}: the item's feature {min(past)} changes from day to day, so the model must learn a day at a "
                "time. Leave out train.shuffle, train.epochs and train.split, or that feature."
            )
        assert self.retrieval
        next_item, retrieval = model.type in NEXT_ITEM_TYPES, self.retrieval
        negatives = _defaulting(retrieval.negatives, NEXT_ITEM_NEGATIVES if next_item else {})
        if not (negatives.in_batch or negatives.uniform or negatives.popular):
            raise RecmillError(f"{file}: retrieval.negatives: there are none. Give uniform, popular or in_batch ones.")
        train = _defaulting(train, NEXT_ITEM_DEFAULTS if next_item else RETRIEVAL_DEFAULTS)
        return replace(self, model=model, train=train, retrieval=retrieval.model_copy(update={"negatives": negatives}))

    def _check_timelines(self) -> None:
        check_timelines(self.model, self.data, self.path.name)
        if self.train.mlperf and (self.model.type, self.possible_tasks.main.loss.kind) != ("dlrm_hstu", "binary"):
            raise RecmillError(f"{self.path.name}: train.mlperf is for dlrm_hstu, with a first task that is binary.")
        foreign = {
            "train.batch_cost": self.train.batch_cost,
            "train.shuffle_days": self.retrieval and self.train.shuffle_days,
            "export.dense": self.export.dense != "module",
            "retrieval.negatives.hard": self.retrieval and self.retrieval.negatives.hard,
        }
        for key in (key for key, given in foreign.items() if given and self.model.type in TIMELINE_TYPES):
            raise RecmillError(f"{self.path.name}: {key} does not apply to {self.model.type}, which reads a timeline.")

    def _with_metrics_checked(self) -> "Pipeline":
        tasks, train = self.possible_tasks, self.train
        if "monitor" not in train.model_fields_set:
            train = train.model_copy(update={"monitor": tasks.main.lead})
        ruled = {f"promote.rules.{number}": rule.metric for number, rule in enumerate(self.promote.rules)}
        for key, metric in {"train.monitor": train.monitor, **ruled}.items():
            if not self.retrieval:
                check_metric(metric, tasks, self.metrics, f"{self.path.name}: {key}")
            elif metric not in (known := [f"{name}_at_{k}" for k in self.retrieval.k for name in AT_K]):
                raise RecmillError(f"{self.path.name}: {key}: with this retrieval.k, choose from {', '.join(known)}.")
        if train.negative_rate < 1 and tasks.main.loss.kind != "binary":
            raise RecmillError(f"{self.path.name}: train.negative_rate needs a first task that is binary.")
        return replace(self, train=train)

    @property
    def metric_columns(self) -> MetricColumns:
        return self.metric_columns_for(self.data)

    def gate_columns(self, fitted: FeatureSet) -> MetricColumns:
        """Just what the rules of `promote:` need."""
        rules = self.promote.rules
        found = self.metric_columns_for(fitted, {rule.slice: "promote.rules" for rule in rules if rule.slice})
        paired = any(rule.metric.partition("/")[0] in PAIRED for rule in rules)
        return found if paired else MetricColumns(slices=found.slices)

    def metric_columns_for(self, fitted: FeatureSet, slices: dict[str, str] | None = None) -> MetricColumns:
        """`slices` has each with the key that names it, in place of those of `metrics:`."""
        data, wanted = self.data, self.metrics
        slices = dict.fromkeys(wanted.slices, "metrics.slices") if slices is None else slices

        def words(name: str) -> dict[str, str]:
            vocabulary = fitted.features[name].vocabulary if name in fitted.features else {}
            return {"1": "(unknown)"} | {str(row): word for word, row in vocabulary.items()} if vocabulary else {}

        return MetricColumns(
            wanted.group_by and stored_column(data, wanted.group_by, "metrics.group_by", "id"),
            wanted.target and stored_column(data, wanted.target, "metrics.target", "number"),
            {stored_column(data, name, key, "slice"): words(name) for name, key in slices.items()},
        )

    @property
    def weight_column(self) -> str | None:
        name = self.train.sample_weight
        return name and stored_column(self.data, name, "train.sample_weight", "number")

    @property
    def split(self) -> Split | None:
        if (spec := self.train.split) is None:
            return None
        if spec.by:
            return Split(0, spec.validation, by=stored_column(self.data, spec.by, "train.split.by", "id"))
        return Split(spec.test, spec.validation, spec.seed)

    @cached_property
    def tasks(self) -> Tasks:
        """Raises for a model of one task that has several labels to choose from. Its features can be built anyway."""
        if not self._has_chosen:
            several = " To learn several, list them in model.tasks." * (not self.retrieval)
            raise RecmillError(f"{self.path.name}: set model.label to one of {', '.join(self.data.labels)}.{several}")
        return self.possible_tasks

    @cached_property
    def possible_tasks(self) -> Tasks:
        others = [name for name in self.data.labels if name not in (self.train.sample_weight, self.metrics.target)]
        tasks = tasks_of(self.model, self.data, others or list(self.data.labels), self.metrics.group_by, self.path.name)
        if not self.retrieval:
            return tasks
        return Tasks([each.model_copy(update={"k": self.retrieval.k[0], "loss": Loss(type="l2")}) for each in tasks])

    @property
    def _has_chosen(self) -> bool:
        return len(self.possible_tasks) == 1 or bool(self.model.tasks) or self.model.type in MULTI_TASK_TYPES

    @property
    def model_labels(self) -> list[str]:
        return [name for name in self.tasks.columns if name in self.data.labels]

    @property
    def model_inputs(self) -> dict[str, Any]:
        """The definitions of the model's features and labels."""
        return self.inputs_of(self.data, self.model_labels)

    @staticmethod
    def inputs_of(data: DataPipeline, labels: list[str]) -> dict[str, Any]:
        return model_input_spec(data.data_spec(), data.features, [*labels, *data.labels_read()])

    @property
    def tracking_uri(self) -> str:
        return resolve_tracking_uri(self.path, self.tracking.uri)
