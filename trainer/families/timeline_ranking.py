"""The family of rankers that also read the events of every timeline among the features."""

from trainer.families.family import TIMELINE_LIMITS, ModelFamily

TIMELINE_RANKING = ModelFamily(
    models={"dlrm_hstu": "trainer.models.sequential.dlrm_hstu.DLRMHSTU"},
    unsupported_settings=TIMELINE_LIMITS,
    supports_mlperf=True,
    stream_obstacle=", as it does not keep timelines",
    event_slots=16,  # a batch has far more events than rows
    dataset="trainer.data.dataset.StoreDataset",
    objective="trainer.objectives.ranking.timeline.TimelineRankingObjective",
    evaluator="trainer.evaluation.ranking.RankingEvaluator",
    exporter="trainer.export.exporter.Exporter",
    scorer="trainer.serving.scorer.Scorer",
)
