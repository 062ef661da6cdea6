"""The objective of tree models: that of two-tower models, with the items assigned to the tree anew each epoch."""

import torch

from features.runtime.console import warn
from trainer.config.segments import TrainingPhase
from trainer.data.dataset import StoreDataset
from trainer.models.retrieval.item_tree import assign_balanced_leaves
from trainer.models.retrieval.tdm import TDM
from trainer.objectives.retrieval.two_tower import TwoTowerObjective

CROWDED_LEAF_ITEMS = 256
"""A tree counts as too shallow if its leaves have more items than this on average."""


class TreeObjective(TwoTowerObjective):
    """The tree clusters the items' current vectors, which before training depend on the items' features alone."""

    model: TDM

    def begin_epoch(self, dataset: StoreDataset, phase: TrainingPhase) -> None:
        super().begin_epoch(dataset, phase)
        keys = torch.from_numpy(self.items.catalogue.keys)
        resumes_with_same_items = phase.position and torch.equal(self.model.tree.keys.cpu(), keys)
        if not resumes_with_same_items:
            self._build_tree(keys)

    def _build_tree(self, keys: torch.Tensor) -> None:
        tree = self.model.tree
        if len(keys) > CROWDED_LEAF_ITEMS * 2**tree.depth and not len(tree.keys):
            items_per_leaf = len(keys) >> tree.depth
            warn(f"each leaf of the tree has {items_per_leaf:,} items, so a search is slow. Raise model.depth.")
        inputs = self.towers.read_side("item", self.items.catalogue.stored, self.tables.scoring_maps(), len(keys))
        with self.tables.backend.open_shards():  # a table in files has zeros for the rows that were never touched
            for name, bags in inputs.bags.items():
                self.tables.of_feature(name).touch(bags.ids)
        self.model.eval()
        vectors = self.tower_vectors("item", inputs).cpu()
        self.model.train()
        tree.rebuild(keys, vectors, self.ranks.run_on_rank0(lambda: assign_balanced_leaves(vectors, tree.depth)))
