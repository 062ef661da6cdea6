"""A meaning is the plain values of a pipeline file that decide what is stored. These functions compare them."""

from collections.abc import Collection, Mapping
from datetime import date
from typing import Any


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """The keys of the pipeline file at which two meanings differ."""
    return [
        f"{section}.{key}"
        for section in new
        for key in dict.fromkeys([*new[section], *old[section]])
        if old[section].get(key) != new[section].get(key)
    ]


def without_zch_settings(meaning: Mapping[str, Any]) -> dict[str, Any]:
    return {**meaning, "features": {name: own | {"zch": "zch" in own} for name, own in meaning["features"].items()}}


def as_a_model_sees(meaning: Mapping[str, Any], features: Collection[str], labels: Collection[str]) -> dict[str, Any]:
    """The part of a meaning that a model depends on. ZCH settings are not in it: keys are the same under any map."""
    return {
        "labels": {label: meaning["labels"].get(label) for label in labels},
        "features": {name: own for name, own in without_zch_settings(meaning)["features"].items() if name in features},
    }


def as_of(meaning: Mapping[str, Any], day: date) -> dict[str, Any]:
    """Without the features and joins whose `since` is after a day, and without such features' fits."""

    def begun(definition: Mapping[str, Any]) -> bool:
        return bool(definition.get("since", "") <= day.isoformat())

    result = {**meaning, "features": {name: own for name, own in meaning["features"].items() if begun(own)}}
    if "fit" in meaning:
        result["fit"] = {name: digest for name, digest in meaning["fit"].items() if name in result["features"]}
    if "source" in meaning:
        result["source"] = meaning["source"] | {"joins": list(filter(begun, meaning["source"]["joins"]))}
    return result
