"""Reads a user's table of hard negatives."""

import numpy as np

from features.columns.column import Column
from features.columns.hashing import hash_texts
from features.columns.ragged import to_mask
from features.config.pipeline import DataPipeline
from features.io.file_listing import list_files
from features.io.reader import FileReader
from features.io.splits import split_files
from features.runtime.console import warn
from features.runtime.errors import RecmillError
from trainer.config.sections.retrieval import HardNegatives
from trainer.retrieval.catalogue import Catalogue
from trainer.serving.stored.items import SeenItems

SETTING = "retrieval.negatives.hard"


class HardTable:
    """`by` is the feature that it is keyed by."""

    def __init__(self, spec: HardNegatives, by: str, data: DataPipeline) -> None:
        assert data.catalogue
        key, item = (data.features[name].input[0] for name in (by, data.catalogue.item))
        self.column, self.by, self.path = spec.column or ("negative" if key == item else item), key, spec.path
        wanted, parts = dict.fromkeys([key, self.column], SETTING), [np.zeros((2, 0), np.int64)]
        for file in list_files(spec.path, f"{SETTING}.path"):
            reader = FileReader(file, spec, wanted)
            for chunk in (chunk for split in split_files([file]) for chunk in reader.read(split, wanted)):
                with chunk.blame():
                    keys, items = (
                        Column.of(chunk.table, key).id(),
                        Column.of(chunk.table, self.column).ids(spec.separator),
                    )
                pairs = np.stack([hash_texts(keys)[items.parents], hash_texts(items.values)])
                parts.append(pairs[:, to_mask(keys.is_valid())[items.parents]])
        pairs = np.hstack(parts)
        self.keys, self.items = pairs[:, np.argsort(pairs[0], kind="stable")]
        if not len(self.keys):
            raise RecmillError(f"{SETTING}: no row of {spec.path} has both {key} and {self.column}.")
        self._warned = False

    def among(self, catalogue: Catalogue) -> SeenItems:
        known = (places := catalogue.places(self.items)) >= 0
        if not known.any():
            raise RecmillError(
                f"{SETTING}: none of the ids in column {self.column} of {self.path} is in the catalogue. If a cell "
                "holds several, give `separator`."
            )
        return SeenItems(self.keys[known], places[known])

    def warn_if_unused(self, keys: np.ndarray) -> None:
        """Given a batch's."""
        if not self._warned and not np.isin(keys, self.keys).any():
            warn(f"{SETTING}: {self.path} has no {self.by} of the first batch. Are its ids written as the events' are?")
        self._warned = True
