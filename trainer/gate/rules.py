"""The gate's decisions, as pure functions of figures."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import date
from math import sqrt
from typing import Any

from trainer.gate_settings import PromoteSpec, Rule
from trainer.train_settings import HIGHER_IS_BETTER

SIGMAS = 3


@dataclass(frozen=True)
class DayScore:
    auc: float | None
    positives: int
    negatives: int

    @property
    def error(self) -> float:
        """The standard error of the AUC, if the scores told nothing."""
        return sqrt((self.positives + self.negatives + 1) / (12 * self.positives * self.negatives))


@dataclass(frozen=True)
class Figures:
    """Of one model on the gate's rows."""

    metrics: Mapping[str, float]
    rows: int
    slices: Mapping[str, Mapping[str, Mapping[str, Any]]] = field(default_factory=dict)
    days: Mapping[date, DayScore] = field(default_factory=dict)
    positives: int = 0

    @property
    def overall(self) -> DayScore:
        return DayScore(self.metrics.get("auc"), self.positives, self.rows - self.positives)


def near_chance(rules: PromoteSpec, usual: float | None, *scores: DayScore) -> bool:
    """Whether no model does better than chance could. The line is at most halfway to the champion's `usual` AUC."""
    aucs = [score.auc for score in scores if score.auc is not None]
    if rules.chance_margin is None or not aucs:
        return False
    margin = max(rules.chance_margin, SIGMAS * scores[0].error)
    return max(aucs) < 0.5 + (rules.chance_margin if usual is None else min(margin, (usual - 0.5) / 2))


def why_broken(
    rules: PromoteSpec, usual: float | None, champion: DayScore, *others: DayScore, who: str = "the champion"
) -> str | None:
    """A day counts as broken only if it has rows enough to tell, as that holds training."""
    if usual is None or champion.auc is None or not near_chance(rules, usual, champion, *others):
        return None
    if usual - champion.auc <= SIGMAS * champion.error:
        return None
    return (
        f"{who} has an AUC of {champion.auc:.3f} on it, and {usual:.3f} elsewhere, so its labels or features are wrong"
    )


def objections(
    rules: PromoteSpec, challenger: Figures, champion: Figures | None, usual: float | None = None
) -> list[str]:
    """None if the challenger is to be promoted."""
    if challenger.rows < rules.min_rows:
        return [f"it has {challenger.rows:,} rows to be judged on, under promote.min_rows ({rules.min_rows:,})"]
    if not challenger.rows:
        return []
    if (auc := challenger.metrics.get("auc")) is None:
        return ["the holdout rows that no model has trained on do not include both labels"]
    if champion and near_chance(rules, usual, champion.overall, challenger.overall):
        theirs = champion.metrics["auc"]
        return [f"even the champion is near chance on these rows (AUC {theirs:.4f}), so the data may be broken"]
    found = []
    if auc < rules.min_auc:
        found.append(f"AUC {auc:.4f} is under promote.min_auc ({rules.min_auc})")
    if (
        rules.calibration
        and not rules.calibration[0] <= (ratio := challenger.metrics["calibration"]) <= rules.calibration[1]
    ):
        found.append(f"calibration {ratio:.3f} is outside promote.calibration {list(rules.calibration)}")
    if champion:
        if (theirs := champion.metrics["auc"]) - auc > rules.max_auc_drop:
            found.append(
                f"AUC {auc:.4f} against the champion's {theirs:.4f} breaks promote.max_auc_drop ({rules.max_auc_drop})"
            )
        for number, rule in enumerate(rules.rules):
            found += [f"{fault} (promote.rules.{number})" for fault in _faults(rule, challenger, champion)]
    return found


def _faults(rule: Rule, challenger: Figures, champion: Figures) -> Iterator[str]:
    cases: dict[str, tuple[Mapping[str, Any], Mapping[str, Any]]] = {"": (challenger.metrics, champion.metrics)}
    if rule.slice:
        ours, theirs = challenger.slices[rule.slice], champion.slices[rule.slice]
        values = (
            [rule.value] if rule.value is not None else [v for v, own in ours.items() if own["rows"] >= rule.min_rows]
        )
        cases = {f" where {rule.slice} is {value}": (ours.get(value, {}), theirs.get(value, {})) for value in values}
    for where, (new, old) in cases.items():
        if rule.metric not in new or rule.metric not in old:
            if not rule.slice or rule.value is not None:
                yield f"these rows give no {rule.metric}{where}"
            continue
        gain = (new[rule.metric] - old[rule.metric]) * (1 if rule.metric in HIGHER_IS_BETTER else -1)
        if gain < rule.least_gain:
            limit = f"loses over {rule.max_loss}" if rule.min_gain is None else f"gains under {rule.min_gain}"
            both = f"{new[rule.metric]:.4f} against the champion's {old[rule.metric]:.4f}"
            yield f"{rule.metric}{where} is {both}, which {limit}"
