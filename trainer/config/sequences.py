"""Which sequence features a model reads step by step, together with which others, and against which query."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from features.config.feature_set import FeatureSet
from features.operators.point_in_time.history import HistoryFeature
from features.runtime.errors import RecmillError, did_you_mean
from trainer.config.sections.model import Encoder, ModelSpec
from trainer.config.timelines import timelines_read

Features = TypeVar("Features", bound=FeatureSet)


@dataclass(frozen=True)
class Sequence:
    features: list[str]
    """Their steps lie side by side."""
    query: list[str]
    encoder: Encoder


def members(names: Iterable[str], model: ModelSpec, features: FeatureSet) -> list[str]:
    """A name may also stand for a sequence's features. One that the model lacks so far, for its `since`, is passed."""
    found = []
    for name in names:
        own = model.sequences.get(name)
        found += [each for listed in (own and own.features) or [name] for each in _named(listed, features)]
    return list(dict.fromkeys(found))


def _named(name: str, features: FeatureSet) -> list[str]:
    """A feature, or those of a history of several inputs, of a timeline, or of a sequence's `group`."""
    if name in features.stored:
        return [name]
    if name in features.timelines:
        return features.timelines[name].features
    return [
        each
        for each, own in features.stored.items()
        if (own.sequence and own.sequence.group == name)
        or (isinstance(own, HistoryFeature) and each == f"{name}_{own.input[0].rpartition(':')[2]}")
    ]


def sequences_of(model: ModelSpec, features: FeatureSet) -> list[Sequence]:
    """Those that `model.sequences` names, and then with a default encoder all the others."""
    found = []
    for name, own in model.sequences.items():
        if listed := members([name], model, features):
            query = _query(listed, features) if own.query is None else members(own.query, model, features)
            found.append(Sequence(listed, query, own))
    aligned: dict[Hashable, list[str]] = {}
    for name, feature in features.stored.items():
        if feature.is_sequence and not any(name in each.features for each in found):
            aligned.setdefault(_alignment(name, features), []).append(name)
    encoder = model.default_encoder
    return found + [Sequence(names, _query(names, features), encoder) for names in aligned.values() if encoder]


def _alignment(name: str, features: FeatureSet) -> Hashable:
    """The same for features whose steps are the same events."""
    own = features.features[name]
    if isinstance(own, HistoryFeature):
        return *own.by, own.where, own.length, own.refresh, own.ties, own.since
    return (own.sequence and own.sequence.group) or (name,), own.step_count


def _query(names: list[str], features: FeatureSet) -> list[str]:
    """The candidate's ids from the sequence's own tables, or failing those all of the row's ids."""
    plain = [name for name, own in features.stored.items() if own.table_rows and not own.is_sequence]
    alike = [
        [other for other in plain if features.table_of(other) == features.table_of(name)]
        for name in names
        if features.features[name].table_rows
    ]
    sources = {features.resolve_input(name) for name in names if name in features.point_in_time}
    return list(dict.fromkeys(min(own, key=lambda each: each not in sources) for own in alike if own)) or plain


def with_steps(features: Features, model: ModelSpec | None) -> Features:
    """Marks the features that the model reads step by step, and leaves out the timelines that it does not read."""
    read, timelines = timelines_read(model, features), features.timelines
    features = features.without([each for name, own in timelines.items() if name not in read for each in own.features])
    stepped = {name for own in (sequences_of(model, features) if model else ()) for name in own.features}
    # A next-item model's batch has about a row for each event, and a ranker's far more events than rows.
    lanes = {
        each: {"lanes": 1 if model and model.retrieves else 16} for name in read for each in timelines[name].features
    }
    stepped |= lanes.keys()
    if stepped == {name for name, own in features.features.items() if own.stepped}:
        return features
    marked = {
        name: own.model_copy(update={"stepped": name in stepped} | lanes.get(name, {}))
        for name, own in features.features.items()
    }
    return features.with_fields(features=marked)


def check_names(model: ModelSpec, features: FeatureSet, file: str) -> None:
    """Against all of a pipeline's features."""

    def resolved(names: Iterable[str], key: str) -> list[str]:
        for name in names:
            if name in features.timelines and not key.startswith("groups"):
                raise RecmillError(f"{file}: model.{key}: {name} is a timeline. Only a history can be used here.")
            if not members([name], model, features):
                why = "It is a stub." if name in features.features else did_you_mean(name, features.stored, "features")
                raise RecmillError(f'{file}: model.{key}: no feature "{name}". {why}')
        return members(names, model, features)

    def refuse(names: Iterable[str], key: str, problem: str) -> None:
        for name in names:
            raise RecmillError(f"{file}: model.{key}: {name} {problem}.")

    stored = features.stored
    for name, sequence in model.sequences.items():
        listed = resolved(sequence.features or [name], key := f"sequences.{name}")
        refuse((each for each in listed if not stored[each].is_sequence), key, "is no history, and has no `sequence`")
        length = stored[listed[0]].step_count
        refuse(
            (each for each in listed if stored[each].step_count != length), key, f"differs in length from {listed[0]}"
        )
        query = resolved(sequence.query or (), key := f"{key}.query")
        refuse((each for each in query if stored[each].is_sequence), key, "is a sequence")
    for own in sequences_of(model, features):
        if sum(own.encoder.windows) > (length := stored[own.features[0]].step_count):
            raise RecmillError(f"{file}: model: the windows have more steps than the {length} of {own.features[0]}.")
    for name, group in model.groups.items():
        resolved(group, f"groups.{name}")
    taken: list[str] = []
    for number, embedding in enumerate(model.number_embeddings):
        listed = resolved(embedding.features or (), key := f"number_embeddings.{number}")
        refuse((each for each in listed if not stored[each].width), key, "gives ids, which have a table already")
        refuse((each for each in listed if each in taken), key, "is named twice")
        taken += listed
