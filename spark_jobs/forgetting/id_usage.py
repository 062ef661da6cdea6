"""Where in a pipeline an id's traces can be."""

from dataclasses import dataclass

from features.config.pipeline import DataPipeline
from features.operators.point_in_time.history import HistoryFeature
from features.runtime.errors import RecmillError, did_you_mean
from features.store.manifest import Manifest


@dataclass(frozen=True)
class IdUsage:
    pipeline: DataPipeline
    column: str

    @classmethod
    def of(cls, pipeline: DataPipeline, name: str, manifests: list[Manifest]) -> "IdUsage":
        if name not in pipeline.features:
            raise RecmillError(
                f'--feature: there is no feature "{name}". {did_you_mean(name, pipeline.features, "features")}'
            )
        feature = pipeline.features[name]
        reach = cls(pipeline, feature.input[0] if feature.input else "")
        listed = any(own.type.startswith("list") for m in manifests if (own := m.columns.get(feature.column(name))))
        if name not in reach.finders or listed:
            raise RecmillError(
                f"--feature: {name} must be one id a row, straight from a column, and with a ZCH table. Only then do "
                "the stored rows tell whose they are."
            )
        if pipeline.catalogue and pipeline.features[pipeline.catalogue.item].input == feature.input:
            raise RecmillError(f"--feature: {name} is the catalogue's item, and the index cannot forget items.")
        return reach

    def _is_the_id(self, name: str) -> bool:
        own = self.pipeline.features[name]
        plain = own.type == "id" and not (own.separator or own.is_sequence or own.is_weighted)
        return plain and bool(own.zch or not own.table_rows) and self._has_the_id(name, own.inputs)

    def _has_the_id(self, name: str, references: list[str]) -> bool:
        feeders = ((each, self.pipeline.feeder(name, each)) for each in references)
        return any(self._is_the_id(feeder) if feeder else each == self.column for each, feeder in feeders)

    @property
    def finders(self) -> list[str]:
        """The stored features whose key is the id's."""
        return [
            n
            for n, own in self.pipeline.stored.items()
            if own.zch and self._is_the_id(n) and not self.pipeline.feeders(n)
        ]

    @property
    def combos(self) -> list[str]:
        """Those whose keys are made of the id and of others, and so belong to it alone."""
        stored = self.pipeline.stored.items()
        return [n for n, own in stored if own.zch and own.type == "combo" and self._has_the_id(n, own.inputs)]

    @property
    def holders(self) -> list[str]:
        """Those whose values are such ids: the finders, other features of the column, and histories of it."""
        pipeline, found = self.pipeline, []
        for name, own in pipeline.features.items():
            if isinstance(own, HistoryFeature) and own.input and own.discrete:
                feeder = pipeline.input_feeder(name)
                found += [name] * (self._is_the_id(feeder) if feeder else own.input == [self.column])
            elif own.type == "id" and own.zch and self._has_the_id(name, own.inputs):
                found.append(name)
        return found

    @property
    def elsewhere(self) -> list[str]:
        """The other columns that have such ids, as they share a table."""
        pipeline, tables = self.pipeline, set(map(self.pipeline.table_of, self.finders))
        sharers = (
            own for name, own in pipeline.features.items() if own.type == "id" and pipeline.table_of(name) in tables
        )
        return sorted({own.input[0] for own in sharers} - {self.column})

    def keyed(self, alone: bool) -> list[str]:
        """The point-in-time features that are `by` the id alone, or by it and more."""
        past = self.pipeline.past.items()
        return [name for name, own in past if (len(own.by) == 1) == alone and self._has_the_id(name, own.by)]

    @property
    def shared(self) -> list[str]:
        """The other features that read it, whose rows or words many ids have in common."""
        own, pipeline = {*self.finders, *self.combos, *self.pipeline.past}, self.pipeline
        return [
            n
            for n, f in pipeline.stored.items()
            if n not in own and f.table_rows and self.column in pipeline.scoring_inputs(names=[n])
        ]
