"""What can be told of a retrieval job only from the store, and is refused before it begins."""

from collections.abc import Mapping, Sequence
from datetime import date

from features.runtime.console import say
from features.store.manifest import Manifest
from trainer.config.pipeline import Pipeline
from trainer.config.segments import TrainingPhase
from trainer.config.sequences import members
from trainer.config.towers import TOWERS, require_apart
from trainer.retrieval.catalogue import require_tally


def check_course(
    pipeline: Pipeline, manifests: Mapping[date, Manifest], stretches: Sequence[TrainingPhase], days: Sequence[date]
) -> None:
    data, model, filled = pipeline.data, pipeline.model, [manifests[day] for day in days if manifests[day].rows]
    assert data.catalogue and pipeline.retrieval
    user, item = (members(model.groups[tower], model, data) for tower in TOWERS)
    for manifest in filled:
        require_tally(manifest, data.catalogue, data)
    for manifest in filled[-1:]:
        require_apart(
            data, [*user, *filter(None, [pipeline.retrieval.user])], data.catalogue.names(data), manifest.sides
        )
    others = (pipeline.retrieval.user, pipeline.retrieval.hard_by, pipeline.train.sample_weight)
    used = data.with_dependencies([*user, *item, *(name for name in others if name and name in data.features)])
    if stretches and (idle := [name for name in data.stored if name not in used]):
        say(f"In neither tower: {', '.join(idle)}.")
