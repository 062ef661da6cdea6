"""The data-quality gate: whether a day looks like those before it. It reads manifests, and no rows."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import date, timedelta
from math import sqrt
from statistics import median

from pydantic import Field

from features.config.feature_set import FeatureSet
from features.quality.day_statistics import feature_statistics, table_statistics
from features.runtime.console import plural
from features.runtime.sections import Section
from features.store.manifest import Manifest
from features.store.verdicts import VerdictLog

BASELINE_DAYS = 7
SIGMAS = 4
"""A count must also be this far from what was expected, so that small days do not fail by chance."""
ALIKE = 0.2
"""Rows within this share of the same weekday's, or of an accepted day before, are no fault."""
CHURN_LEEWAY = 3
"""The ids of a ZCH feature are meant to come and go, so it may drift this many times as far."""
Faults = Iterator[tuple[str, str]]
"""The key of each rule that is broken, and how."""


class FeatureLimits(Section):
    max_null_rate: float | None = Field(None, ge=0, le=1)
    max_null_rise: float | None = Field(0.2, ge=0, le=1)
    max_unknown_share: float | None = Field(None, ge=0, le=1)
    max_unknown_rise: float | None = Field(0.3, ge=0, le=1)
    max_drift: float | None = Field(1, ge=0)


class QualitySpec(FeatureLimits):
    min_rows: int = Field(1, ge=0)
    min_row_ratio: float | None = Field(0.6, ge=0, le=1)
    max_row_ratio: float | None = Field(3, ge=1)
    max_label_ratio: float | None = Field(2, ge=1)
    features: dict[str, FeatureLimits] = Field({})

    def limit(self, feature: str, key: str) -> float | None:
        own = self.features.get(feature)
        return getattr(own if own and key in own.model_fields_set else self, key)

    def for_history(self, rows: int) -> "QualitySpec":
        """For a day of so many rows that nobody was there to watch: only gross faults count, and stated limits.

        A log's past has launches and holidays, and its last day is often cut short. One user can make a small day.
        """
        limits = dict.fromkeys(["min_row_ratio", "max_row_ratio", "max_unknown_rise", "max_drift"], None) | {
            "max_null_rise": 0.5 if rows >= 100 else None,
            "max_label_ratio": 10 if rows >= 1000 else None,
        }
        return self.model_copy(update={key: limits[key] for key in limits.keys() - self.model_fields_set})


def check_historical_days(
    days: Sequence[date],
    manifests: Mapping[date, Manifest],
    rules: QualitySpec,
    features: FeatureSet,
    verdicts: VerdictLog,
) -> None:
    """By the looser limits of `for_history`, so it keeps only the verdicts that a day is broken."""
    bad, accepted = _judged(manifests, verdicts)
    for day in days:
        limits = rules.for_history(_rows(manifests[day]))
        if faults := find_faults(day, manifests, limits, features, bad, accepted):
            verdicts.judge(manifests[day], "quality", faults)
            bad[day] = faults


def check_day_quality(
    day: date, manifests: Mapping[date, Manifest], rules: QualitySpec, features: FeatureSet, verdicts: VerdictLog
) -> list[str]:
    """Gives the day's faults, and keeps the verdict."""
    faults = find_faults(day, manifests, rules, features, *_judged(manifests, verdicts))
    verdicts.judge(manifests[day], "quality", faults)
    return faults


def _judged(manifests: Mapping[date, Manifest], verdicts: VerdictLog) -> tuple[dict[date, list[str]], list[date]]:
    """The bad days with their reasons, and the days on which a person has decided."""
    held, skipped = verdicts.bad_days(manifests)
    accepted = [each for each in verdicts.given.keys() & manifests.keys() if "person" in verdicts.of(manifests[each])]
    return {day: verdict.reasons for day, verdict in (held | skipped).items()}, accepted


def find_faults(
    day: date,
    manifests: Mapping[date, Manifest],
    rules: QualitySpec,
    features: FeatureSet,
    bad: Mapping[date, Sequence[str]],
    accepted: Collection[date],
) -> list[str]:
    """`bad` days, each with its reasons, are left out of the week before."""
    manifest, before = manifests[day], [m for d, m in manifests.items() if d < day and _rows(m)]
    week = [each for each in before if each.day not in bad][-BASELINE_DAYS:]
    weekday = [each for each in week if each.day == day - timedelta(BASELINE_DAYS)]
    precedents = [*weekday, *(each for each in week[-1:] if each.day in accepted)]
    weekdays = [
        m
        for m in before
        if m.day not in bad and (day - m.day).days in (BASELINE_DAYS, 2 * BASELINE_DAYS, 3 * BASELINE_DAYS)
    ]
    faults = dict(_row_faults(_rows(manifest), week, weekdays, precedents, rules))
    if _rows(manifest):
        # Any day that is like it clears it: that lets a weekend pass, and a slow change. The very day before may be bad
        # for another reason, and the last sound one far back by now.
        def against(others: Sequence[Manifest]) -> dict[str, str]:
            of_labels = _label_faults(manifest, others, rules.max_label_ratio)
            return dict([*of_labels, *_feature_faults(manifest, others, rules, features)])

        usual = against(week)
        *others, yesterday = map(against, (week[-1:], weekday or week, before[-1:])) if usual else [usual]
        its_faults = " ".join(bad.get(before[-1].day, ())) if before else ""
        for key, fault in usual.items():
            if all(key in own for own in others) and (key in yesterday or f"(quality.{key})" in its_faults):
                faults[key] = fault
    return [f"{fault} (quality.{key})" for key, fault in faults.items()]


def _rows(manifest: Manifest) -> int:
    return manifest.expired_rows or manifest.rows


def _row_faults(
    rows: int,
    week: Sequence[Manifest],
    weekdays: Sequence[Manifest],
    precedents: Sequence[Manifest],
    rules: QualitySpec,
) -> Faults:
    if rows < rules.min_rows:
        yield "min_rows", f"it has {plural(rows, 'row')}"
    if not week or any(abs(rows - _rows(each)) <= ALIKE * _rows(each) for each in precedents):
        return
    usual = median([median(map(_rows, week)), *map(_rows, (week[-1], *weekdays[-1:]))])
    if len(weekdays) > 1:  # a weekday that is always busy
        usual = max(usual, min(map(_rows, weekdays)))
    if abs(rows - usual) > SIGMAS * sqrt(usual):
        fault = f"it has {plural(rows, 'row')}, {rows / usual:.0%} of the usual {usual:,.0f}"
        if rows < (rules.min_row_ratio or 0) * usual:
            yield "min_row_ratio", fault
        if rules.max_row_ratio and rows > rules.max_row_ratio * usual:
            yield "max_row_ratio", fault


def _label_faults(manifest: Manifest, before: Sequence[Manifest], most: float | None) -> Faults:
    labels = {
        name: own for name, own in manifest.columns.items() if own.encoding == "label" and name not in manifest.outcomes
    }
    for name, own in manifest.outcomes.items() if most else ():  # their labels are not known yet
        earlier = [(m.outcomes[name].count, _rows(m)) for m in before if name in m.outcomes]
        if (expected := sum(n for n, _ in earlier) / max(1, sum(n for _, n in earlier)) * _rows(manifest)) > 0:
            few, many = sorted((count := own.count, expected))
            if many > (most or 0) * few and many - few > SIGMAS * sqrt(2 * many):
                yield f"max_label_ratio of {name}", f"{count:,} of {name} have arrived, where {expected:,.0f} is usual"
    for name, column in labels.items() if most else ():
        alike = [
            m.columns[name] for m in before if name in m.columns and f"labels.{name}" not in m.changes(manifest.spec)
        ]
        values, rows = sum(each.values for each in alike), sum(each.values + each.missing for each in alike)
        own_rows, total = column.values + column.missing, sum(each.sum or 0 for each in alike)
        for what, (part, whole), (usual_part, usual_whole) in (
            (f"the mean of {name}", (column.sum or 0, column.values), (total, values)),
            (f"the share of rows that have a label {name}", (column.values, own_rows), (values, rows)),
        ):
            if whole and usual_whole:
                mean, usual = part / whole, usual_part / usual_whole
                by_chance = SIGMAS * sqrt(max(mean, usual, 0) * (1 / whole + 1 / usual_whole))
                low, high = sorted((mean, usual))
                if low >= 0 and high > (most or 0) * low and high - low > by_chance:
                    yield f"max_label_ratio of {name}", f"{what} is {mean:.3g}, and usually {usual:.3g}"


def _feature_faults(manifest: Manifest, before: Sequence[Manifest], rules: QualitySpec, features: FeatureSet) -> Faults:
    def beyond(name: str, key: str, figure: float | None, slack: float = 0) -> bool:
        return figure is not None and (most := rules.limit(name, key)) is not None and figure > max(most, slack)

    by_chance = SIGMAS / 2 / sqrt(_rows(manifest))
    for name, own in feature_statistics(manifest, before).items():
        nulls, usual = own["null_rate"], own["null_rate_before"]
        is_label = name in manifest.spec["labels"]
        # A conversion is null on most rows by design, so the limit for all features is not a label's.
        if beyond(name, "max_null_rate", nulls) and (not is_label or name in rules.features):
            yield f"max_null_rate of {name}", f"{name} is null in {nulls:.0%} of the rows"
        if not is_label and (
            name not in features.features or (_moves_with_time(features, name) and name not in rules.features)
        ):
            continue
        if None not in (nulls, usual) and beyond(name, "max_null_rise", nulls - usual, by_chance):
            yield f"max_null_rise of {name}", f"{name} is null in {nulls:.0%} of the rows, and usually in {usual:.0%}"
        if is_label:
            continue
        leeway = CHURN_LEEWAY if features.features[name].zch and name not in rules.features else 1
        if beyond(name, "max_drift", own["drift"] and own["drift"] / leeway):
            yield f"max_drift of {name}", f"{name} has drifted by {own['drift']:.2f}"
    earlier = [table_statistics(each) for each in before]
    for table, own in table_statistics(manifest).items():
        share, shares = own["unknown_share"], [e[table]["unknown_share"] or 0 for e in earlier if table in e]
        if beyond(table, "max_unknown_share", share):
            yield f"max_unknown_share of {table}", f"{share:.0%} of the ids of {table} have no row"
        if share and shares and beyond(table, "max_unknown_rise", share - median(shares), by_chance):
            fault = f"{share:.0%} of the ids of {table} have no row, and usually {median(shares):.0%}"
            yield f"max_unknown_rise of {table}", fault


def _moves_with_time(features: FeatureSet, name: str) -> bool:
    """A weekday is new each day, and a count grows."""
    return any(
        each in features.point_in_time or features.features[each].type == "calendar"
        for each in features.with_dependencies([name])
    )
