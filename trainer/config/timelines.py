"""Which timelines a model reads, and what cannot go with them."""

from features.config.feature_set import FeatureSet
from features.runtime.errors import RecmillError
from trainer.config.sections.model import ModelSpec
from trainer.models import TIMELINE_TYPES


def timelines_read(model: ModelSpec | None, features: FeatureSet) -> list[str]:
    """A ranker reads all, and a next-item model the one among the user's features."""
    if not (model and model.type in TIMELINE_TYPES):
        return []
    return [name for name in features.timelines if not model.retrieves or name in model.groups.get("user", ())]


def check_timelines(model: ModelSpec, features: FeatureSet, file: str) -> None:
    named = {name for group in model.groups.values() for name in group} & features.timelines.keys()
    read = timelines_read(model, features)
    if model.type not in TIMELINE_TYPES:
        for name in named:
            raise RecmillError(
                f"{file}: {name} is a timeline, which only {', '.join(TIMELINE_TYPES)} read. "
                f"Give {model.name} a history."
            )
        return
    if not read or (model.retrieves and len(read) > 1):
        where = "exactly one timeline in retrieval.features" if model.retrieves else "a timeline among the features"
        raise RecmillError(
            f"{file}: {model.type} needs {where}, such as `seen: {{type: timeline, input: item, by: user}}`."
        )
    for group, names in model.groups.items():
        for name in (name for name in names if name in named and (group, model.retrieves) != ("user", True)):
            raise RecmillError(f"{file}: model.groups.{group}: {name} is a timeline, which has no place there.")
    for name in read:
        if not any(features.features[field].table_rows for field in features.timelines[name].fields):
            raise RecmillError(f"{file}: features.{name}: one of a timeline's inputs must be a feature that gives ids.")
