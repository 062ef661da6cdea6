"""The training loop for a retrieval model: each pass has a catalogue, and scoring is against all of it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from features.runtime.console import warn
from trainer.config.segments import Segment, TrainingPhase
from trainer.evaluation.scoring import ScoreFile
from trainer.loop.trainer import Trainer
from trainer.models.retrieval.item_tree import assign_balanced_leaves
from trainer.models.retrieval.tdm import TDM
from trainer.retrieval.catalogue import Catalogue
from trainer.retrieval.evaluation import RetrievalEvaluator, Subject
from trainer.retrieval.hard_negatives import HardTable
from trainer.retrieval.learner import Pass, RetrievalLearner
from trainer.retrieval.negatives import Sampler

CROWDED_LEAF = 256


class RetrievalTraining(Trainer):
    learner: RetrievalLearner

    @cached_property
    def judge(self) -> RetrievalEvaluator:
        return RetrievalEvaluator(self.course.pipeline, self.rows)

    @cached_property
    def hard(self) -> HardTable | None:
        spec, by = self.judge.spec.negatives.hard, self.judge.spec.hard_by
        return HardTable(spec, by, self.course.pipeline.data) if spec and by else None

    def score(self, segments: Sequence[Segment], file: ScoreFile | None = None) -> dict[str, Any]:
        learner = self.learner
        maps = learner.scoring_maps()
        learner.model.eval()
        found = self.judge.score(Subject(learner.towers, maps, learner.vectors), segments, file, self.ranks.first)
        learner.model.train()
        return found

    def _epoch(self, stretch: TrainingPhase) -> None:
        learner, judge, moment = self.learner, self.judge, self.judge.catalogues.for_training(stretch.segments)
        catalogue = judge.catalogues.of(moment, learner.features, learner.towers.names["item"])
        items = learner.towers.read_side("item", catalogue.stored, learner.owners, len(catalogue))
        choices = judge.choices.counts(stretch.segments, catalogue)
        hard = self.hard.among(catalogue) if self.hard else None
        sampler = Sampler(judge.spec.negatives, catalogue.events, choices, hard)
        learner.current = Pass(catalogue, items, sampler, self.hard)
        if isinstance(model := learner.model, TDM):
            keys = torch.from_numpy(catalogue.keys)
            if not (stretch.position and torch.equal(model.tree.keys.cpu(), keys)):
                self._plant(model, keys, catalogue)
        super()._epoch(stretch)

    def _plant(self, model: TDM, keys: torch.Tensor, catalogue: Catalogue) -> None:
        """From what the model makes of the items so far. At first that is their features alone."""
        learner, depth = self.learner, model.tree.depth
        if len(keys) > CROWDED_LEAF * 2**depth and not len(model.tree.keys):
            warn(f"each leaf of the tree has {len(keys) >> depth:,} items, so a search is slow. Raise model.depth.")
        maps = learner.scoring_maps()
        items = learner.towers.read_side("item", catalogue.stored, maps, len(keys))
        with learner.sharded.opened():  # in files they would all be zeros so far
            for name, own in items.bags.items():
                learner.tables[learner.features.table_of(name)].touch(own.ids)
        vectors = learner.vectors("item", items).cpu()
        model.tree.plant(keys, vectors, self.ranks.decide(lambda: assign_balanced_leaves(vectors, depth)))
