"""Works out which features and columns of a pipeline can hold traces of the ids that are to be forgotten."""

from collections.abc import Sequence
from dataclasses import dataclass

from features.config.pipeline import DataPipeline
from features.operators.point_in_time.history import HistoryFeature
from features.runtime.errors import RecmillError, did_you_mean
from features.store.manifest import Manifest


@dataclass(frozen=True)
class IdUsage:
    """How a pipeline uses the ids of one raw column."""

    pipeline: DataPipeline
    column: str

    @classmethod
    def from_feature(cls, pipeline: DataPipeline, name: str, manifests: Sequence[Manifest]) -> "IdUsage":
        """Returns the usage of the input column of feature `name`. Raises if its ids cannot be forgotten."""
        if name not in pipeline.features:
            raise RecmillError(
                f'--feature: there is no feature "{name}". {did_you_mean(name, pipeline.features, "features")}'
            )
        feature = pipeline.features[name]
        usage = cls(pipeline, feature.input[0] if feature.input else "")
        records = (manifest.columns.get(feature.column(name)) for manifest in manifests)
        stored_as_list = any(record and record.type.startswith("list") for record in records)
        if name not in usage.identifying_features or stored_as_list:
            raise RecmillError(
                f"--feature: {name} must be one id a row, straight from a column, and with a ZCH table. Only then do "
                "the stored rows tell whose they are."
            )
        if pipeline.catalogue and pipeline.features[pipeline.catalogue.item].input == feature.input:
            raise RecmillError(f"--feature: {name} is the catalogue's item, and the index cannot forget items.")
        return usage

    @property
    def identifying_features(self) -> list[str]:
        """The stored ZCH features whose key is the hash of the id itself, and so identifies the id's stored rows."""
        return [
            name
            for name, feature in self.pipeline.stored.items()
            if feature.zch and self._is_plain_id(name) and not self.pipeline.dependencies(name)
        ]

    @property
    def combo_features(self) -> list[str]:
        """The combos whose keys are made of the id and of other values, and so belong to that id alone."""
        return [
            name
            for name, feature in self.pipeline.stored.items()
            if feature.zch and feature.type == "combo" and self._reads_id(name, feature.inputs)
        ]

    @property
    def id_valued_features(self) -> list[str]:
        """The features that have these ids as values: the column's ZCH features, and histories of the column."""
        return [name for name in self.pipeline.features if self._has_ids_as_values(name)]

    @property
    def shared_row_features(self) -> list[str]:
        """The other features that read the id. Many ids may share their table rows or words, so those must stay."""
        pipeline = self.pipeline
        cleaned = {*self.identifying_features, *self.combo_features, *pipeline.point_in_time}
        return [
            name
            for name, feature in pipeline.stored.items()
            if name not in cleaned and feature.table_rows and self.column in pipeline.scoring_inputs(names=[name])
        ]

    @property
    def other_columns(self) -> list[str]:
        """The other raw columns that hold the same ids, judging by their features sharing a table with this one's."""
        pipeline = self.pipeline
        tables = set(map(pipeline.table_of, self.identifying_features))
        columns = {
            feature.input[0]
            for name, feature in pipeline.features.items()
            if feature.type == "id" and pipeline.table_of(name) in tables
        }
        return sorted(columns - {self.column})

    def point_in_time_features(self, composite_key: bool) -> list[str]:
        """Returns the point-in-time features keyed by the id alone, or with `composite_key` by it and other columns."""
        return [
            name
            for name, feature in self.pipeline.point_in_time.items()
            if (len(feature.by) != 1) == composite_key and self._reads_id(name, feature.by)
        ]

    def _is_plain_id(self, name: str) -> bool:
        """Whether the feature gives the column's id unchanged."""
        feature = self.pipeline.features[name]
        one_id = feature.type == "id" and not (feature.separator or feature.is_sequence or feature.is_weighted)
        keeps_identity = bool(feature.zch or not feature.table_rows)
        return one_id and keeps_identity and self._reads_id(name, feature.inputs)

    def _reads_id(self, name: str, inputs: list[str]) -> bool:
        """Whether one of these inputs of the feature is the column, or a feature that gives its id unchanged."""
        input_features = {reference: self.pipeline.resolve(name, reference) for reference in inputs}
        return any(
            self._is_plain_id(input_feature) if input_feature else reference == self.column
            for reference, input_feature in input_features.items()
        )

    def _has_ids_as_values(self, name: str) -> bool:
        feature = self.pipeline.features[name]
        if isinstance(feature, HistoryFeature) and feature.input and feature.discrete:
            input_feature = self.pipeline.resolve_input(name)
            return self._is_plain_id(input_feature) if input_feature else feature.input == [self.column]
        return feature.type == "id" and bool(feature.zch) and self._reads_id(name, feature.inputs)
