"""`features_from:`: a pipeline that trains on the days that another builds."""

from pathlib import Path
from typing import TYPE_CHECKING

from features.config.pipeline_file import DATA_SECTIONS, PipelineFile
from features.runtime.errors import RecmillError, did_you_mean

if TYPE_CHECKING:
    from features.config.pipeline import DataPipeline

OWN_SECTIONS = ("name", "features", "retention")


def lender_of(file: PipelineFile) -> PipelineFile:
    given, where = file.content["features_from"], f"{file.path.name}: features_from"
    for key in (key for key in file.sections(DATA_SECTIONS) if key not in OWN_SECTIONS):
        raise RecmillError(f"{file.path.name}: with features_from, `{key}` is that pipeline's. Leave it out.")
    if not isinstance(given, str) or "://" in given or (path := file.path.parent / Path(given).expanduser()).is_dir():
        raise RecmillError(f"{where}: name the pipeline file that builds the store, such as production.yaml.")
    if "features_from" in (lender := PipelineFile.read(path)).content:
        raise RecmillError(f"{where}: {given} builds no features either. Name {lender.content['features_from']}.")
    return lender


def borrowed(file: PipelineFile, lender: "DataPipeline", listed: set[str]) -> dict[str, object]:
    """What differs from the lender's. `listed` has its features as its file names them."""
    name, wanted, kept = file.content.get("name"), file.content.get("features"), file.content.get("retention") or {}
    if name in (None, lender.name):
        raise RecmillError(f"{file.path.name}: it needs a `name` of its own, for its checkpoints and its model.")
    if isinstance(kept, dict) and kept.keys() & {"days", "map_days"}:
        raise RecmillError(f"{file.path.name}: retention: how long days are kept is for {lender.name} to say.")
    changes: dict[str, object] = {"name": name, "retention": kept, "lender": lender.name}
    if wanted is None:
        return changes
    if not (isinstance(wanted, list) and wanted):
        raise RecmillError(
            f"{file.path.name}: with features_from, `features` is a list of names, such as [user, item]."
        )

    chosen = set[str]()
    for own in map(str, wanted):
        # A timeline, or a history of several inputs, stands for the features that it makes.
        made = [each for each in lender.features.keys() - listed if own in listed and each.startswith(f"{own}_")]
        if not (found := [own] if own in lender.stored else made if own not in lender.features else []):
            why = (
                "It is a stub." if own in lender.features else did_you_mean(own, [*listed, *lender.stored], "features")
            )
            raise RecmillError(f'{file.path.name}: features: {lender.name} stores no "{own}". {why}')
        chosen.update(found)
    needed = chosen | {*filter(None, [lender.source.samples])}
    while (more := lender.upstream(needed) | set(map(lender.owner, needed))) != needed:
        needed = more
    if (items := lender.catalogue) and items.item in chosen:
        changes["catalogue"] = items.model_copy(update={"features": [own for own in items.features if own in chosen]})
    else:
        changes["catalogue"] = None
    features = {own: feature for own, feature in lender.features.items() if own in needed}
    return changes | {"features": features, "unused": sorted((needed - chosen) & lender.stored.keys())}
