"""How many of the ids that were scored the model knew. A sudden rise of unknown ones means that they are misspelt."""

from collections import Counter

from features.config.feature_set import FeatureSet
from trainer.batch.feature_batch import FeatureBatch


class IdCounts:
    """For each ZCH feature."""

    def __init__(self, features: FeatureSet) -> None:
        self._layouts = {name: feature.zch.layout for name, feature in features.stored.items() if feature.zch}
        self.all, self.unknown = (Counter(dict.fromkeys(self._layouts, 0)) for _ in range(2))

    def add(self, examples: FeatureBatch) -> None:
        for name, layout in self._layouts.items():
            if name in examples.bags:
                self.all[name] += len(ids := examples.bags[name].ids)
                self.unknown[name] += layout.count_unknown(ids)

    def shares(self) -> dict[str, float]:
        return {name: self.unknown[name] / count for name, count in self.all.items() if count}
