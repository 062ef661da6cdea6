"""`features_from:` makes a pipeline train on the days that another pipeline, called its upstream, builds."""

from collections.abc import Collection
from pathlib import Path

from features.config.feature_set import FeatureSet
from features.config.pipeline_file import DATA_SECTIONS, PipelineFile
from features.runtime.errors import RecmillError, did_you_mean

ALLOWED_DATA_SECTIONS = ("name", "features", "retention")


def read_upstream_file(file: PipelineFile) -> PipelineFile:
    """Reads the file that `features_from` names."""
    if misplaced := [key for key in file.sections(DATA_SECTIONS) if key not in ALLOWED_DATA_SECTIONS]:
        raise RecmillError(
            f"{file.path.name}: with features_from, `{misplaced[0]}` comes from the other pipeline. Remove it."
        )
    target = file.content["features_from"]
    where = f"{file.path.name}: features_from"
    path = file.path.parent / Path(str(target)).expanduser()
    if not isinstance(target, str) or "://" in target or path.is_dir():
        raise RecmillError(f"{where}: name the pipeline file that builds the store, such as production.yaml.")
    upstream = PipelineFile.read(path)
    if "features_from" in upstream.content:
        raise RecmillError(
            f"{where}: {target} uses features_from too. "
            f"Name the file that builds the store: {upstream.content['features_from']}."
        )
    return upstream


def check_downstream_file(file: PipelineFile, upstream_name: str) -> None:
    """Checks the data sections that a file with `features_from` may have."""
    if file.content.get("name") in (None, upstream_name):
        raise RecmillError(
            f"{file.path.name}: set a `name` that differs from {upstream_name}, for its checkpoints and its model."
        )
    retention = file.content.get("retention")
    if isinstance(retention, dict) and retention.keys() & {"days", "map_days"}:
        raise RecmillError(
            f"{file.path.name}: retention: set days and map_days in {upstream_name}, which builds the days."
        )
    features = file.content.get("features")
    if features is not None and not (isinstance(features, list) and features):
        raise RecmillError(
            f"{file.path.name}: with features_from, `features` is a list of names, such as [user, item]."
        )


def selected_features(
    file: PipelineFile, upstream: FeatureSet, upstream_name: str, declared_names: Collection[str]
) -> set[str]:
    """Returns the upstream features that the file lists. `declared_names` are the upstream's `features:` keys."""
    selected = set()
    for name in map(str, file.content["features"]):
        if name in upstream.stored:
            selected.add(name)
        elif name in declared_names and name not in upstream.features:
            # A timeline, or a history of several inputs, stands for the features that it expands to.
            expanded = upstream.features.keys() - declared_names
            selected.update(feature for feature in expanded if feature.startswith(f"{name}_"))
        else:
            candidates = [*declared_names, *upstream.stored]
            hint = (
                "It has stub_type: true, so it is not stored."
                if name in upstream.features
                else did_you_mean(name, candidates, "features")
            )
            raise RecmillError(f'{file.path.name}: features: {upstream_name} stores no "{name}". {hint}')
    return selected


def required_features(upstream: FeatureSet, names: set[str]) -> set[str]:
    """Returns these features, plus the features that they read and the owners of their tables, recursively."""
    while True:
        required = upstream.with_dependencies(names) | set(map(upstream.table_owner, names))
        if required == names:
            return required
        names = required
