"""Works out which features each tower of a retrieval model reads, and checks that the two are kept apart."""

from collections.abc import Iterable, Sequence

from features.columns.side_table import SideTableSchema, required_input_columns
from features.config.feature_set import FeatureSet
from features.config.pipeline import DataPipeline
from features.runtime.errors import RecmillError, did_you_mean
from trainer.config.sections.model import ModelSpec
from trainer.config.sections.retrieval import RetrievalSpec
from trainer.config.sections.tasks import Loss
from trainer.config.sequences import members, sequences_of

TOWERS = ("user", "item")


def with_towers(model: ModelSpec, data: DataPipeline, spec: RetrievalSpec | None, file: str) -> ModelSpec:
    """With its groups `user` and `item` filled in."""
    if not (data.catalogue and spec):
        raise RecmillError(
            f"{file}: {model.type} retrieves, so it needs to know the two sides. Add such lines as:\n"
            "  catalogue: {item: item, features: [category]}\n  retrieval: {user: user, features: [age]}"
        )
    for key in (key for key in ("tasks", "loss") if getattr(model, key) not in ({}, Loss())):
        raise RecmillError(f"{file}: model.{key} does not apply to {model.type}, which learns from one label's ones.")
    for key, name in {"user": spec.user, "negatives.hard.by": spec.hard_by}.items():
        own = data.stored.get(name or "")
        if name and not (own and own.type == "id" and own.zch and not (own.is_sequence or own.separator or own.since)):
            hint = (
                "It must be one id a row, with `zch` and no `since`."
                if own
                else did_you_mean(name, data.stored, "features")
            )
            raise RecmillError(f'{file}: retrieval.{key}: "{name}" will not do. {hint}')
    for name in (name for name in spec.features if not members([name], model, data)):
        raise RecmillError(
            f'{file}: retrieval.features: no feature "{name}". {did_you_mean(name, data.stored, "features")}'
        )

    groups = {"user": [*filter(None, [spec.user]), *spec.features], "item": data.catalogue.names(data)}
    for name in (name for name in members(model.groups.get("item", ()), model, data) if name not in groups["item"]):
        raise RecmillError(f"{file}: model.groups.item: {name} is not in catalogue.features.")
    model = model.model_copy(update={"groups": groups | model.groups})
    user, item = (members(model.groups[tower], model, data) for tower in TOWERS)
    require_apart(data, [*user, *groups["user"][:1]], groups["item"], [], f"{file}: ")
    for sequence in sequences_of(model, data):
        read = {*sequence.features, *(sequence.query if sequence.encoder.queried else ())}
        if any(read & {*own} and not read <= {*own} for own in (user, item) if {*sequence.features} & {*own}):
            raise RecmillError(
                f"{file}: model: the encoder of {sequence.features[0]} also reads {', '.join(sorted(read)[:5])}, "
                "and not all of those are of its tower. Give it one without a query, or a `query` of its own side."
            )
    return model


def require_apart(
    features: FeatureSet, user: Iterable[str], item: Sequence[str], sides: Sequence[SideTableSchema], where: str = ""
) -> None:
    """A user's feature that reads the item would tell the model the answer, which no request can do."""
    of_items = required_input_columns(features.scoring_inputs(names=item), sides)
    for name in (name for name in user if name in features.features):
        if shared := [c for c in required_input_columns(features.scoring_inputs(names=[name]), sides) if c in of_items]:
            raise RecmillError(
                f"{where}The user's feature {name} and the item's features both depend on column {shared[0]}. A "
                "tower sees one side alone: keep a feature to retrieval.features or catalogue.features, or to neither "
                "if it mixes them."
            )
