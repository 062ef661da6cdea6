"""`recmill init`: drafts a commented pipeline file from a sample of a data file."""

import json
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from features.columns.column import Column
from features.columns.times import parse_event_times
from features.config.source import FileLayout, SourceSpec
from features.io.file_listing import list_files
from features.io.reader import FileReader, require_column
from features.io.splits import FileSplit, InputFile
from features.quality import leakage
from features.runtime.console import plural, say
from features.runtime.errors import RecmillError, excerpt
from features.sql.expression import quote_identifier
from recmill.drafting.column_profile import Profile
from recmill.drafting.day_range import days_of_folders, days_of_times

SAMPLE_ROWS = 100_000
_LABELS = ("label", "target", "^y$", "click", "rating", "like", "convert|conversion|purchase|buy|bought")
_OUTCOMES = "|".join([*_LABELS, "view|follow|comment|forward|share|hate|enter|cart"])
_TIMES_ALONE = r"(event_|created_)?(ts|time|timestamp|date|datetime|at)"
_TIMES = r"(^|_)(ts|time|timestamp|date|datetime|dt|day|at|when)(_|$)"
_DIGIT_TIMES = f"{_TIMES}|(^|_)hour(_|$)"


def draft_pipeline(
    data: str,
    output: Path,
    label_name: str | None,
    time_name: str | None,
    time_format: str | None = None,
    encoding: str = "utf-8",
) -> dict[str, Any]:
    if time_format and not time_name:
        raise RecmillError("--time-format needs --time, to name the column.")
    if output.exists():
        raise RecmillError(f"{output} exists already. Name another file with --output.")
    files = list_files(data, "FILE")
    stated = SourceSpec.parse({"path": data, "encoding": encoding, "time_format": time_format})
    with _settings_as_options():
        table, layout = _sample(files[-1], stated.encoding)
        profiles = {name: Profile.of(Column.of(table, name)) for name in table.column_names}
        time = _choose_time(table, profiles, time_name, time_format, dated=bool(files[-1].day))
    days = days_of_folders(files)
    if time and not days:
        days = days_of_times(files, layout, table.column_names, time.name, "UTC", time_format)
    label = _choose_label(profiles, label_name, time)
    expression, labels = _label_expression(label)

    path = data if "://" in data else os.path.relpath(data, output.parent)
    dated = bool(files[-1].day or time)
    lines = [
        f"# Drafted by `recmill init` from {plural(len(table), 'row')}. Read it through, above all the label and each",
        "# feature: one that is known only after the event would leak the label.",
        f"name: {_plain('model' if files[-1].day else _identifier(Path(path).name.partition('.')[0]))}",
        "",
        "source:",
        f"  path: {_plain(path)}",
    ]
    if stated.encoding != "utf-8":
        lines.append(f"  encoding: {stated.encoding}")
    if layout.columns:
        lines += [
            f"  delimiter: {json.dumps(layout.delimiter)}",
            f"  columns: [{', '.join(layout.columns)}]    # it has no header: give these names",
        ]
    lines += (
        [f"  time: {_plain(time.name)}", "  timezone: UTC"]
        if time
        else []
        if dated
        else ["  # No column looks like a time, so give the rows a day with --date."]
    )
    if time_format:
        lines.append(f"  time_format: {_plain(time_format)}")
    if required := [f"{quote_identifier(each.name)} is not null" for each in (label, time) if each and each.missing]:
        lines.append(f"  where: {_plain(' and '.join(required))}")
    label_key = _identifier(label.name) if label.is_binary else f"high_{_identifier(label.name)}"
    lines += [
        "",
        "labels:",
        f"  {label_key}: {_plain(expression)}    # true for {labels.mean():.0%} of rows",
        "",
        "features:",
    ]

    taken, chosen = {label_key, "dt"}, []
    for profile in (each for each in profiles.values() if each not in (label, time)):
        name = _identifier(profile.name)
        while name in taken:
            name += "_x"
        taken.add(name)
        spec, note, use = _feature(profile, labels, label.numbers.lengths > 0 if label.numbers else None)
        spec = spec if name == profile.name else f"{spec}, input: {_plain(profile.name)}"
        lines.append(f"  {'' if use else '# '}{_plain(name)}: {{{spec}}}    # {note}")
        chosen += [(name, spec)] * use
    if not any("zch" in spec or "quantiles" in spec for _, spec in chosen):
        # A model needs an embedding, and numbers in buckets give one.
        lines = [
            line.replace("normalizer: log1p", "quantiles: 16") if "value_dim" not in line else line for line in lines
        ]
    if not chosen:
        raise RecmillError(
            f"{files[-1].location} has no column that could be a feature, besides the label {label.name}."
        )
    if time and "hour" not in taken:
        lines.append("  # hour: {type: calendar, part: hour}")

    holdout = "1d" if len({file.day for file in files}) > 2 else "20%"
    lines += [
        "",
        "model: {type: deepfm, embedding_dim: 16}",
        "",
        "train:",
        f"  holdout: {holdout}    # the newest rows; or days (7d), or hours (2h)",
    ]
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text("\n".join(lines) + "\n", encoding="utf-8")
    command = f"recmill run {shlex.quote(str(output))}" + ("" if dated else " --date 2025-01-01")
    if days:
        say(str(days))
    say(f"Wrote {output}: label {expression}, {plural(len(chosen), 'feature')}. Read it through, and then:")
    say(f"  recmill check {shlex.quote(str(output))}\n  {command}")
    return {
        "pipeline": str(output),
        "label": label.name,
        "time": time and time.name,
        "days": days and days.as_json(),
        "features": [name for name, _ in chosen],
    }


@contextmanager
def _settings_as_options() -> Iterator[None]:
    """There is no pipeline file yet, in which to follow an error's advice."""
    try:
        yield
    except RecmillError as error:
        text = re.sub(r"`encoding: ([\w-]+)`", r"--encoding \1", str(error)).replace("`encoding`", "--encoding")
        raise RecmillError(text.replace("source.time_format", "--time-format")) from None


def _sample(file: InputFile, encoding: str) -> tuple[pa.Table, FileLayout]:
    reader = FileReader(file, FileLayout(encoding=encoding), ())
    if layout := reader.input_format.headerless_layout():
        reader = FileReader(file, layout, ())
    chunk = next(reader.read_raw(FileSplit.whole(file), None), None)
    if chunk is None or not len(chunk.table):
        raise RecmillError(f"{file.location} has no rows.")
    if len(set(chunk.table.column_names)) < chunk.table.num_columns:
        raise RecmillError(f"{file.location}: two columns have the same name. Rename one.")
    return chunk.table[:SAMPLE_ROWS], reader.layout


def _choose_time(
    table: pa.Table, profiles: dict[str, Profile], name: str | None, pattern: str | None, dated: bool
) -> Profile | None:
    """`dated` files have their day in their path, and so can do without a time."""
    if name:
        column = Column.of(table, require_column(name, list(profiles), "--time"))
        parse_event_times(column, "UTC", pattern)  # raises if they are not times
        profiles[column.name] = Profile.of(column, pattern)
        return profiles[column.name]
    found = [
        each for each in profiles.values() if each.times is not None and not (each.is_id and each.numbers is not None)
    ]
    unclear = [each for each in profiles.values() if each.digit_dates and re.search(_DIGIT_TIMES, each.words)]
    if unclear and not (found or dated):
        try:
            parse_event_times(Column.of(table, unclear[0].name), "UTC")
        except RecmillError as error:
            raise RecmillError(f"{error} Give it with --time {shlex.quote(unclear[0].name)}.") from None
    return max(found, key=lambda each: (bool(re.search(_TIMES, each.words)), each.distinct), default=None)


def _choose_label(profiles: dict[str, Profile], name: str | None, time: Profile | None) -> Profile:
    usable = [
        each
        for each in profiles.values()
        if each is not time and each.numbers and not each.numbers.listed and each.distinct > 1
    ]
    if name:
        profile = profiles[require_column(name, list(profiles), "--label")]
        if not any(profile is each for each in usable):
            raise RecmillError(f"--label {name}: a label needs at least two different numbers, or true and false.")
        return profile
    named = [each for word in _LABELS for each in usable if re.search(word, each.words) and not each.is_id]
    likely = [*(each for each in named if each.is_binary), *named, *(each for each in usable if each.is_binary)]
    likely += [each for each in usable if each.distinct <= 11 and not each.is_id]
    if not likely:
        raise RecmillError(f"No column looks like a label. Name one with --label: {', '.join(profiles)}.")
    return likely[0]


def _label_expression(label: Profile) -> tuple[str, np.ndarray]:
    """The expression, and its value on the rows that have one."""
    assert label.numbers
    numbers = label.numbers.values.to_numpy()
    if label.is_binary:
        return quote_identifier(label.name), numbers
    cuts = np.unique(numbers)[1:]
    cut = cuts[np.abs(np.searchsorted(np.sort(numbers), cuts) / len(numbers) - 0.5).argmin()]
    return f"{quote_identifier(label.name)} >= {cut:.15g}", (numbers >= cut).astype(float)


def _feature(profile: Profile, labels: np.ndarray, labelled: np.ndarray | None) -> tuple[str, str, bool]:
    """A definition, a remark, and whether to use it."""
    values, distinct = profile.values, profile.distinct
    if values is None:
        return "type: id", "left out, as some values are neither ids nor finite numbers", False
    note = f"{distinct:,} distinct" + (f", {profile.missing:.0%} missing" if profile.missing >= 0.005 else "")
    if profile.is_id:
        separator = f", separator: {json.dumps(profile.separator)}" if profile.separator else ""
        # Room for growth, as the sample is not all of the data.
        spec = f"type: id{separator}, zch: {{size: {max(64, 2 ** int(np.ceil(np.log2(4 * max(distinct, 1)))))}}}"
    else:
        widths = set(values.lengths.tolist()) - {0}
        if len(widths) > 1:
            return "type: combine, combiner: mean, normalizer: log1p", f"lists of numbers; {note}", True
        spec = "type: raw" + (f", value_dim: {max(widths)}" if widths - {1} else "") + ", normalizer: log1p"
    alone = leakage.single_feature_auc(values.to_arrow().filter(labelled), labels)
    reasons = {
        f"it holds numbers and {excerpt(profile.odd)}; if that means missing, add it to source.null_values": bool(
            profile.odd and not profile.named_as_id
        ),
        "it may be the time: if so, name it in source.time, with a source.time_format": profile.times is None
        and bool(re.fullmatch(_TIMES_ALONE, profile.words)),
        "it looks like a time in digits": profile.digit_dates and bool(re.search(_DIGIT_TIMES, profile.words)),
        "its name suggests another outcome of the event": profile.is_binary
        and bool(re.search(_OUTCOMES, profile.words)),
        "it has one value or none": distinct < 2,
        "nearly every row has its own value": profile.is_id
        and len(values) >= 50
        and distinct > 0.95 * len(values.values),
        "it looks like a time": profile.times is not None and not (profile.is_id and profile.numbers is not None),
        "it all but equals the label": bool(alone and alone >= leakage.SUSPICIOUS_AUC),
    }
    reason = next((text for text, holds in reasons.items() if holds), None)
    return spec, f"left out, as {reason}" if reason else note, reason is None


def _identifier(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name).strip("_").lower() or "data"


def _plain(text: str) -> str:
    """As a YAML value."""
    bare = re.fullmatch(r"[A-Za-z_][\w./-]*( >= [-\d.]+)?", text) and text.lower() not in ("true", "false", "null")
    return text if bare else json.dumps(text, ensure_ascii=False)
