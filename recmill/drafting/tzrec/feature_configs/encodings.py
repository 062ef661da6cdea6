"""A feature's way to ids, its normalizer and its default."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from features.runtime.errors import excerpt
from recmill.drafting.tzrec.feature_configs.formulas import as_sql
from recmill.drafting.tzrec.message import Message, NotCarried

Spec = dict[str, Any]
KEPT_ROWS = 2
"""Rows 0 and 1 of a vocabulary are for the default and for unknown words."""
_CONSTANTS = {"default": "floor", "standard_deviation": "std"}
_ARGUMENT = r"\(x(?:,(?:\w+=)?(\d*\.?\d+(?:e-?\d+)?))?\)"
_FILTERS = {
    f"dynamic_threshold_filter{_ARGUMENT}": ("min_mean_multiple", 10),
    f"average_threshold_filter{_ARGUMENT}": ("min_mean_multiple", 1),
    f"probabilistic_threshold_filter{_ARGUMENT}": ("admit_probability", 0.01),
}


def way_to_ids(feature: Message) -> Spec:
    """Empty for a feature that gives plain numbers. Of several ways, the first here is the one that they use."""
    if feature.has("zch"):
        return {"zch": _zch(feature.child("zch"))}
    if feature.has("dynamicemb"):
        return {"zch": _dynamic(feature.child("dynamicemb"))}
    for option in ("hash_bucket_size", "num_buckets"):
        if feature.has(option):
            return {option: feature.count(option)}
    if feature.has("vocab_list", "vocab_dict", "vocab_file"):
        return _vocabulary(feature)
    given = feature.numbers("boundaries")
    if (rising := sorted(set(given))) != given:
        feature.note("Boundaries must rise, so they are sorted and repeats are removed.", "boundaries")
    if any(abs(each) < 1e38 and float(np.float32(each)) < each for each in rising):
        feature.note("These are doubles, so a float32 value on a boundary can fall in the bucket below.", "boundaries")
    return {"boundaries": rising} if rising else {}


def _zch(zch: Message) -> Spec:
    spec: Spec = {"size": zch.count("zch_size")}
    if policy := zch.one_of(("lru", "lfu", "distance_lfu")):
        # The exponent does not change the order in which LRU evicts.
        exponent = policy.number("decay_exponent", 1)
        spec |= {"evict": policy.name} | ({"half_life": None} if policy.name == "lfu" else {})
        spec |= {"decay_exponent": exponent} if policy.name == "distance_lfu" and exponent != 1 else {}
    zch.settle("eviction_interval")
    zch.note("Ids are admitted and evicted once a day, not every few steps, and fill at most 80% of the rows.")
    return spec | (_admission(zch) if zch.has("threshold_filtering_func") else {})


def _admission(zch: Message) -> Spec:
    """The function is Python, so its usual forms are recognised, and it is never run."""
    name = "threshold_filtering_func"
    function = re.fullmatch(r"\s*lambda\s+(\w+)\s*:(.*)", zch.text(name), re.DOTALL)
    body = re.sub(r"\s", "", re.sub(rf"\b{function[1]}\b", "x", function[2])) if function else ""
    if match := re.fullmatch(r"\(x>(=?)(\d+),[\d.]+\)", body):
        zch.note("As min_count, it counts an id's events over any number of days, not over one interval.", name)
        return {"min_count": max(1, int(match[2]) + (not match[1]))}
    for pattern, (option, default) in _FILTERS.items():
        if match := re.fullmatch(pattern, body):
            return {option: float(match[1] or default)}
    zch.note("This function is not one that recmill has an option for, so every id is admitted.", name)
    return {}


def _dynamic(table: Message) -> Spec:
    spec: Spec = {"size": table.count("max_capacity")}
    if table.text("score_strategy", "STEP") == "LFU":
        spec |= {"evict": "lfu", "half_life": None}
    if table.has("frequency_admission_strategy"):
        spec["min_count"] = max(1, table.child("frequency_admission_strategy").count("threshold"))
    table.note("It becomes a ZCH table of max_capacity rows, which fills to 80% and evicts daily, by LFU or else LRU.")
    return spec


def _vocabulary(feature: Message) -> Spec:
    own_rows = feature.has("default_bucketize_value")
    if own_rows:
        reason = "Unknown words get row 1, which no word shares, and the words' rows start at 2."
        feature.note(reason, "default_bucketize_value")
    if words := feature.texts("vocab_list"):
        if len(set(words)) < len(words):
            feature.note("A word that is listed twice gets one row.", "vocab_list")
        return {"vocab_list": list(dict.fromkeys(words))}
    rows = {entry.text("key"): entry.count("value") for entry in feature.children("vocab_dict")}
    if not rows:
        path = asset(feature)
        try:
            lines = [line.split() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
        except UnicodeError:
            raise NotCarried(f"{excerpt(path)} is not UTF-8 text.") from None
        if not lines or not all(len(line) == 2 and line[1].isdecimal() for line in lines):
            return {"vocab_file": str(path)}
        rows = {word: int(row) for word, row in lines}
    shift = max(0, KEPT_ROWS - min(rows.values()))
    if shift and not own_rows:
        feature.note(f"Rows 0 and 1 are for the default and unknown words, so the words move up by {shift}.")
    return {"vocab_dict": {word: row + shift for word, row in rows.items()}}


def asset(feature: Message) -> Path:
    """TorchEasyRec looks in the working folder, but an export keeps these files beside its configuration."""
    given = Path(feature.text("asset_dir", ""), feature.text("vocab_file"))
    for path in (given, Path(feature.file).parent / given):
        if os.path.isfile(path):
            return path.absolute()
    raise NotCarried(f"{excerpt(given)} is neither in the working folder nor beside the configuration.")


def normalizer(feature: Message) -> Spec:
    if not (text := feature.text("normalizer", "")):
        return {}
    # A formula has commas and equals signs of its own.
    if match := re.fullmatch(r"\s*method\s*=\s*expression\s*,\s*expr\s*=(.*)", text, re.DOTALL):
        return {"normalizer": {"method": "expression", "expr": as_sql(match[1], {"x": "x"})}}
    try:
        pairs = {key.strip(): value.strip() for key, value in (part.split("=") for part in text.split(","))}
        method = pairs.pop("method")
        return {"normalizer": {"method": method} | {_CONSTANTS.get(k, k): float(v) for k, v in pairs.items()}}
    except (KeyError, ValueError):
        example = "method=zscore,mean=0,standard_deviation=1"
        raise feature.error(f'expected the form "{example}", not {excerpt(text)}.', "normalizer") from None


def default_numbers(feature: Message, name: str, text: str, separator: str) -> float | list[float]:
    try:
        numbers = [float(part) for part in text.split(separator)]
    except ValueError:
        raise feature.error(f"expected a number, not {excerpt(text)}.", name) from None
    return numbers if numbers[1:] else numbers[0]
