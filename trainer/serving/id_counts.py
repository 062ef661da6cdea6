"""Counts the scored ids that the model does not know. A sudden rise in their share means that ids are misspelt."""

from collections import Counter

from features.config.feature_set import FeatureSet
from trainer.batch.feature_batch import FeatureBatch


class UnknownIdCounter:
    """For each ZCH feature, how many ids have been looked up (`total`), and how many had no row (`unknown`)."""

    def __init__(self, features: FeatureSet) -> None:
        self._layouts = {name: feature.zch.layout for name, feature in features.stored.items() if feature.zch}
        self.total = Counter(dict.fromkeys(self._layouts, 0))
        self.unknown = self.total.copy()

    def add(self, batch: FeatureBatch) -> None:
        """Counts the ids of the ZCH features that the batch has."""
        for name, layout in self._layouts.items():
            if name in batch.bags:
                self.total[name] += len(batch.bags[name].ids)
                self.unknown[name] += layout.count_unknown(batch.bags[name].ids)

    def unknown_shares(self) -> dict[str, float]:
        """The share of unknown ids, from 0 to 1, for each feature that has had any ids."""
        return {name: self.unknown[name] / count for name, count in self.total.items() if count}
