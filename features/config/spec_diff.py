"""Compares data specs. A data spec is the JSON of those settings that decide a day's stored values.

Each manifest has one. It maps a section (`source`, `labels`, `features`, and for a model `fit`) to that section's keys.
"""

import codecs
import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import date
from typing import Any

OUTCOME_PREFIX = "outcome "
"""Among the labels' expressions, an outcome is this prefix followed by its settings as JSON."""


def without_format_hints(spec: Any) -> Any:
    """Returns a data spec, or a part of one, without `encoding` and `time_format: s`.

    A file that needs one of these settings is refused until it is given. So any day that was built without it did not
    need it, and adding it must not force a rebuild.
    """
    if isinstance(spec, str) and spec.startswith(f"{OUTCOME_PREFIX}{{"):
        outcome = json.loads(spec.removeprefix(OUTCOME_PREFIX))
        return OUTCOME_PREFIX + json.dumps(without_format_hints(outcome), sort_keys=True)
    if isinstance(spec, list):
        return list(map(without_format_hints, spec))
    if not isinstance(spec, Mapping):
        return spec
    return {
        key: value if key == "options" else without_format_hints(value)  # a python feature's options are the user's
        for key, value in spec.items()
        if not _is_hint(key, value)
    }


def _is_hint(key: str, value: Any) -> bool:
    if key == "encoding" and isinstance(value, str):  # a label may have that name too
        with suppress(LookupError, ValueError):
            return bool(codecs.lookup(value))
    return (key, value) == ("time_format", "s")


def differing_keys(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Returns the keys of the pipeline file, such as `features.price`, at which two data specs differ."""
    if old == new:
        return []
    old, new = without_format_hints(old), without_format_hints(new)
    return [
        f"{section}.{key}"
        for section in new
        for key in dict.fromkeys([*new[section], *old[section]])
        if old[section].get(key) != new[section].get(key)
    ]


def without_zch_settings(spec: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a data spec in which each feature says only whether it has `zch`. Stored keys do not depend on more."""
    features = {name: options | {"zch": "zch" in options} for name, options in spec["features"].items()}
    return {**spec, "features": features}


def model_input_spec(spec: Mapping[str, Any], features: Collection[str], labels: Collection[str]) -> dict[str, Any]:
    """Returns the part of a data spec that a model of these features and labels depends on."""
    return {
        "labels": {label: spec["labels"].get(label) for label in labels},
        "features": {
            name: options for name, options in without_zch_settings(spec)["features"].items() if name in features
        },
    }


def spec_on_day(spec: Mapping[str, Any], day: date) -> dict[str, Any]:
    """Returns a data spec without the features and joins whose `since` is after the day, and without their fits."""

    def has_begun(options: Mapping[str, Any]) -> bool:
        return bool(options.get("since", "") <= day.isoformat())

    result = {**spec, "features": {name: options for name, options in spec["features"].items() if has_begun(options)}}
    if "fit" in spec:
        result["fit"] = {name: digest for name, digest in spec["fit"].items() if name in result["features"]}
    if "source" in spec:
        result["source"] = spec["source"] | {"joins": list(filter(has_begun, spec["source"]["joins"]))}
    return result
