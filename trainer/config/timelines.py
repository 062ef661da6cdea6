"""Works out which timelines a model reads, and checks that the pipeline file gives it suitable ones."""

from features.config.feature_set import FeatureSet
from features.runtime.errors import RecmillError
from trainer.config.sections.model import ModelSpec
from trainer.families.registry import TIMELINE_TYPES


def timelines_read(model: ModelSpec | None, features: FeatureSet) -> list[str]:
    """Returns the names of the timelines that a model reads: all, or with towers those among the user's features."""
    if not (model and model.family.reads_timelines):
        return []
    if model.family.has_towers:
        return [name for name in features.timelines if name in model.groups.get("user", ())]
    return list(features.timelines)


def check_timelines(model: ModelSpec, features: FeatureSet, file: str) -> None:
    """Raises if the model lacks a timeline that it needs, or is given one where it cannot read it."""
    family = model.family
    grouped = [(group, name) for group, names in model.groups.items() for name in names if name in features.timelines]
    if not family.reads_timelines:
        if grouped:
            raise RecmillError(
                f"{file}: {grouped[0][1]} is a timeline, which only {', '.join(TIMELINE_TYPES)} read. "
                f"Give {model.name} a history."
            )
        return
    used_timelines = timelines_read(model, features)
    if not used_timelines or (family.has_towers and len(used_timelines) > 1):
        requirement = (
            "exactly one timeline in retrieval.features" if family.has_towers else "a timeline among the features"
        )
        raise RecmillError(
            f"{file}: {model.type} needs {requirement}, such as `seen: {{type: timeline, input: item, by: user}}`."
        )
    for group, name in grouped:
        if not (family.has_towers and group == "user"):
            raise RecmillError(
                f"{file}: model.groups.{group}: {name} is a timeline, which cannot be in this group. Remove it."
            )
    for name in used_timelines:
        if not any(features.features[field].table_rows for field in features.timelines[name].fields):
            raise RecmillError(f"{file}: features.{name}: one of a timeline's inputs must be a feature that gives ids.")
