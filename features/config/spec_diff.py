"""A meaning is the plain values of a pipeline file that decide what is stored. These functions compare them."""

import codecs
import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import date
from typing import Any

OUTCOME_PREFIX = "outcome "
"""With its definition as JSON, stands for an outcome among the labels."""


def without_format_hints(definition: Any) -> Any:
    """A meaning, or a part of one, without `encoding` and `time_format: s`.

    A file that needs one of these is refused until it is stated, and days that were built without it stay valid.
    """
    if isinstance(definition, str) and definition.startswith(f"{OUTCOME_PREFIX}{{"):
        return OUTCOME_PREFIX + json.dumps(
            without_format_hints(json.loads(definition.removeprefix(OUTCOME_PREFIX))), sort_keys=True
        )
    if isinstance(definition, list):
        return list(map(without_format_hints, definition))
    if not isinstance(definition, Mapping):
        return definition
    kept = {key: value for key, value in definition.items() if not _is_hint(key, value)}
    # The `options` of a python feature are the user's own.
    return {key: value if key == "options" else without_format_hints(value) for key, value in kept.items()}


def _is_hint(key: str, value: Any) -> bool:
    if key == "encoding" and isinstance(value, str):  # a label may have that name too
        with suppress(LookupError, ValueError):
            return bool(codecs.lookup(value))
    return (key, value) == ("time_format", "s")


def differing_keys(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """The keys of the pipeline file at which two meanings differ."""
    if old == new:
        return []
    old, new = without_format_hints(old), without_format_hints(new)
    return [
        f"{section}.{key}"
        for section in new
        for key in dict.fromkeys([*new[section], *old[section]])
        if old[section].get(key) != new[section].get(key)
    ]


def without_zch_settings(meaning: Mapping[str, Any]) -> dict[str, Any]:
    return {**meaning, "features": {name: own | {"zch": "zch" in own} for name, own in meaning["features"].items()}}


def model_input_spec(meaning: Mapping[str, Any], features: Collection[str], labels: Collection[str]) -> dict[str, Any]:
    """The part of a meaning that a model depends on. ZCH settings are not in it: keys are the same under any map."""
    return {
        "labels": {label: meaning["labels"].get(label) for label in labels},
        "features": {name: own for name, own in without_zch_settings(meaning)["features"].items() if name in features},
    }


def spec_on_day(meaning: Mapping[str, Any], day: date) -> dict[str, Any]:
    """Without the features and joins whose `since` is after a day, and without such features' fits."""

    def begun(definition: Mapping[str, Any]) -> bool:
        return bool(definition.get("since", "") <= day.isoformat())

    result = {**meaning, "features": {name: own for name, own in meaning["features"].items() if begun(own)}}
    if "fit" in meaning:
        result["fit"] = {name: digest for name, digest in meaning["fit"].items() if name in result["features"]}
    if "source" in meaning:
        result["source"] = meaning["source"] | {"joins": list(filter(begun, meaning["source"]["joins"]))}
    return result
