"""Reads the `features:` section: finds each feature's type, and fills in what it takes from another feature."""

from collections.abc import Callable
from typing import Any

from pydantic import ValidationInfo

from features.columns.values import DEFAULT_SEPARATOR
from features.operators.base import Feature
from features.operators.encoding import ID_OPTIONS, NUMBER_OPTIONS
from features.operators.point_in_time.timeline import KEYS, Timeline
from features.operators.registry import FEATURE_TYPES
from features.runtime.errors import did_you_mean

FEATURE_PREFIX = "feature:"
HISTORIES = ("history", "timeline")


def of_its_type(given: Any, info: ValidationInfo) -> Any:
    if isinstance(given, Feature):
        return given
    if not isinstance(given, dict) or "type" not in given:
        raise ValueError(f"a feature needs a type: one of {', '.join(FEATURE_TYPES)}.")
    kind = str(given["type"])
    if kind not in FEATURE_TYPES:
        raise ValueError(f'unknown type "{kind}". {did_you_mean(kind, FEATURE_TYPES, "types")}')
    return FEATURE_TYPES[kind].model_validate(given, context=info.context)


def parse_features(given: Any, check: Callable[[Any], dict[str, Feature]]) -> dict[str, Feature]:
    """`check` validates a mapping of features. A feature that follows another is checked after it."""
    if not isinstance(given, dict) or not given or not all(isinstance(spec, dict) for spec in given.values()):
        return check(given)
    specs = dict(pair for name, spec in given.items() for pair in _spelt_out(str(name), spec, given))
    parsed: dict[str, Feature] = {}

    def parse(name: str, waiting: tuple[str, ...]) -> Feature:
        if name in waiting:
            raise ValueError(f"{' and '.join(waiting)} each take their options from the other.")
        if name not in parsed:
            spec = specs[name]
            if (leader := _leader(name, specs)) is not None:
                spec = _inherited(leader, parse(leader, (*waiting, name)), spec) | spec
            parsed.update(check({name: spec}))
        return parsed[name]

    return {name: parse(name, ()) for name in specs}


def _spelt_out(name: str, spec: dict[str, Any], given: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """`input` defaults to the name. A history of several inputs is one history of each, all with the same events."""
    kind, inputs = FEATURE_TYPES.get(str(spec.get("type"))), spec.get("input")
    if spec.get("type") == "timeline" and "timeline" not in spec:
        return _timeline(name, spec, given)
    if spec.get("type") == "history" and isinstance(inputs, list) and len(inputs) > 1:
        fields = [(f"{name}_{str(field).removeprefix(FEATURE_PREFIX)}", spec | {"input": field}) for field in inputs]
        if taken := [field for field, _ in fields if field in given]:
            raise ValueError(f"{name} makes a feature {taken[0]}, and there is one already.")
        return fields
    return [(name, {"input": name} | spec if kind and kind.arity[0] else spec)]


def _timeline(name: str, spec: dict[str, Any], given: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    of_clock = {key: spec[key] for key in ("timezone", "time_format") if key in spec}
    for key in (key for key in spec if key not in KEYS and key not in of_clock):
        raise ValueError(f'{name}: a timeline takes no "{key}". {did_you_mean(str(key), KEYS, "keys")}')
    if not (inputs := spec.get("input")):
        raise ValueError(f"{name}: a timeline needs `input`, the features or labels that each event has.")
    common = {key: spec[key] for key in KEYS if key in spec and key != "input"} | {"timeline": name}
    found = [(Timeline(name, []).clock, common | of_clock)]
    for field in inputs if isinstance(inputs, list) else [inputs]:
        found.append((f"{name}_{str(field).removeprefix(FEATURE_PREFIX)}", common | {"input": field}))
    names = [own for own, _ in found]
    for taken in (own for own in names if own in given or names.count(own) > 1):
        raise ValueError(f"{name} makes a feature {taken}, and there is one already.")
    return found


def _leader(name: str, specs: dict[str, dict[str, Any]]) -> str | None:
    """The feature whose encoding this one takes, if it gives none: its table's owner, or a history's input."""
    spec = specs[name]
    if any(option in spec for option in (*ID_OPTIONS, *NUMBER_OPTIONS)):
        return None
    if table := spec.get("embedding_name"):
        sharing = [other for other, theirs in specs.items() if theirs.get("embedding_name") == table]
        leader = str(table) if str(table) in specs else sharing[0]
    elif spec.get("type") in HISTORIES and "input" in spec:
        leader = str(spec["input"][0] if isinstance(spec["input"], list) and spec["input"] else spec["input"])
        leader = leader.removeprefix(FEATURE_PREFIX)
    else:
        return None
    return leader if leader != name and leader in specs else None


def _inherited(name: str, leader: Feature, spec: dict[str, Any]) -> dict[str, Any]:
    options = leader.shared_options() | {"embedding_name": leader.embedding_name or name}
    if spec.get("type") not in HISTORIES:
        return {option: value for option, value in options.items() if option != "default"}
    options |= {"need_discrete": True} if leader.discrete and not leader.table_rows else {}
    several = leader.separator or (DEFAULT_SEPARATOR if leader.several and leader.discrete else None)
    return options | ({"separator": several} if several else {})
