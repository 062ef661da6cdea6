"""Converts how a TorchEasyRec feature encodes its values: ZCH, hashing, vocabulary or buckets; normalizer; default."""

import os
import re
from pathlib import Path

import numpy as np

from features.runtime.errors import excerpt
from recmill.drafting.tzrec.feature_configs.formulas import as_sql
from recmill.drafting.tzrec.message import Message, Unsupported
from recmill.drafting.tzrec.pipeline_text import Spec

RESERVED_ROWS = 2
"""Rows 0 and 1 of a vocabulary are for the default and for unknown words."""
_NORMALIZER_KEYS = {"default": "floor", "standard_deviation": "std"}
_FILTER_ARGUMENT = r"\(x(?:,(?:\w+=)?(\d*\.?\d+(?:e-?\d+)?))?\)"
_ADMISSION_FILTERS = {
    f"dynamic_threshold_filter{_FILTER_ARGUMENT}": ("min_mean_multiple", 10),
    f"average_threshold_filter{_FILTER_ARGUMENT}": ("min_mean_multiple", 1),
    f"probabilistic_threshold_filter{_FILTER_ARGUMENT}": ("admit_probability", 0.01),
}


def id_encoding(feature: Message) -> Spec:
    """Returns the pipeline keys that map the feature's values to table rows, or {} if it gives plain numbers.

    If the block has several encodings, this takes the one that TorchEasyRec would use.
    """
    if feature.has("zch"):
        return {"zch": _zch(feature.child("zch"))}
    if feature.has("dynamicemb"):
        return {"zch": _dynamic_embedding(feature.child("dynamicemb"))}
    for option in ("hash_bucket_size", "num_buckets"):
        if feature.has(option):
            return {option: feature.integer(option)}
    if feature.has("vocab_list", "vocab_dict", "vocab_file"):
        return _vocabulary(feature)
    boundaries = feature.numbers("boundaries")
    if (rising := sorted(set(boundaries))) != boundaries:
        feature.add_note("Boundaries must rise, so they are sorted and repeats are removed.", "boundaries")
    if any(abs(boundary) < 1e38 and float(np.float32(boundary)) < boundary for boundary in rising):
        feature.add_note(
            "These are doubles, so a float32 value on a boundary can fall in the bucket below.", "boundaries"
        )
    return {"boundaries": rising} if rising else {}


def _zch(zch: Message) -> Spec:
    spec: Spec = {"size": zch.integer("zch_size")}
    if policy := zch.one_of(("lru", "lfu", "distance_lfu")):
        # The exponent does not change the order in which LRU evicts.
        exponent = policy.number("decay_exponent", 1)
        spec |= {"evict": policy.name} | ({"half_life": None} if policy.name == "lfu" else {})
        if policy.name == "distance_lfu" and exponent != 1:
            spec |= {"decay_exponent": exponent}
    zch.mark_read("eviction_interval")
    zch.add_note("Ids are admitted and evicted once a day, not every few steps, and fill at most 80% of the rows.")
    return spec | (_admission(zch) if zch.has("threshold_filtering_func") else {})


def _admission(zch: Message) -> Spec:
    """Converts `threshold_filtering_func`, a Python lambda. Its usual forms are matched as text; it is never run."""
    name = "threshold_filtering_func"
    function = re.fullmatch(r"\s*lambda\s+(\w+)\s*:(.*)", zch.text(name), re.DOTALL)
    body = re.sub(r"\s", "", re.sub(rf"\b{function[1]}\b", "x", function[2])) if function else ""
    if match := re.fullmatch(r"\(x>(=?)(\d+),[\d.]+\)", body):
        zch.add_note("As min_count, it counts an id's events over any number of days, not over one interval.", name)
        is_inclusive = bool(match[1])
        threshold = int(match[2])
        return {"min_count": max(1, threshold if is_inclusive else threshold + 1)}
    for pattern, (option, default) in _ADMISSION_FILTERS.items():
        if match := re.fullmatch(pattern, body):
            return {option: float(match[1] or default)}
    zch.add_note("This function is not one that recmill has an option for, so every id is admitted.", name)
    return {}


def _dynamic_embedding(table: Message) -> Spec:
    spec: Spec = {"size": table.integer("max_capacity")}
    if table.text("score_strategy", "STEP") == "LFU":
        spec |= {"evict": "lfu", "half_life": None}
    if table.has("frequency_admission_strategy"):
        spec["min_count"] = max(1, table.child("frequency_admission_strategy").integer("threshold"))
    table.add_note(
        "It becomes a ZCH table of max_capacity rows, which fills to 80% and evicts daily, by LFU or else LRU."
    )
    return spec


def _vocabulary(feature: Message) -> Spec:
    sets_unknown_row = feature.has("default_bucketize_value")
    if sets_unknown_row:
        reason = "Unknown words get row 1, which no word shares, and the words' rows start at 2."
        feature.add_note(reason, "default_bucketize_value")
    if words := feature.texts("vocab_list"):
        if len(set(words)) < len(words):
            feature.add_note("A word that is listed twice gets one row.", "vocab_list")
        return {"vocab_list": list(dict.fromkeys(words))}
    row_by_word = {entry.text("key"): entry.integer("value") for entry in feature.children("vocab_dict")}
    if not row_by_word:
        path = vocab_file_path(feature)
        try:
            lines = [line.split() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
        except UnicodeError:
            raise Unsupported(f"{excerpt(path)} is not UTF-8 text.") from None
        if not lines or not all(len(line) == 2 and line[1].isdecimal() for line in lines):
            return {"vocab_file": str(path)}
        row_by_word = {word: int(row) for word, row in lines}
    shift = max(0, RESERVED_ROWS - min(row_by_word.values()))
    if shift and not sets_unknown_row:
        feature.add_note(f"Rows 0 and 1 are for the default and unknown words, so the words move up by {shift}.")
    return {"vocab_dict": {word: row + shift for word, row in row_by_word.items()}}


def vocab_file_path(feature: Message) -> Path:
    """Finds the feature's `vocab_file`: in the working folder, or beside the configuration as in an export."""
    relative_path = Path(feature.text("asset_dir", ""), feature.text("vocab_file"))
    for path in (relative_path, Path(feature.file).parent / relative_path):
        if os.path.isfile(path):
            return path.absolute()
    raise Unsupported(f"{excerpt(relative_path)} is neither in the working folder nor beside the configuration.")


def normalizer(feature: Message) -> Spec:
    """The `normalizer` key, from a text such as "method=zscore,mean=0,standard_deviation=1"."""
    if not (text := feature.text("normalizer", "")):
        return {}
    # A formula has commas and equals signs of its own.
    if match := re.fullmatch(r"\s*method\s*=\s*expression\s*,\s*expr\s*=(.*)", text, re.DOTALL):
        return {"normalizer": {"method": "expression", "expr": as_sql(match[1], {"x": "x"})}}
    try:
        pairs = {key.strip(): value.strip() for key, value in (part.split("=") for part in text.split(","))}
        method = pairs.pop("method")
        return {
            "normalizer": {"method": method}
            | {_NORMALIZER_KEYS.get(key, key): float(value) for key, value in pairs.items()}
        }
    except (KeyError, ValueError):
        example = "method=zscore,mean=0,standard_deviation=1"
        raise feature.error(f'expected the form "{example}", not {excerpt(text)}.', "normalizer") from None


def default_numbers(feature: Message, name: str, text: str, separator: str) -> float | list[float]:
    """Parses the `text` of the default field `name` as one number, or as a vector."""
    try:
        numbers = [float(part) for part in text.split(separator)]
    except ValueError:
        raise feature.error(f"expected a number, not {excerpt(text)}.", name) from None
    return numbers if len(numbers) > 1 else numbers[0]
