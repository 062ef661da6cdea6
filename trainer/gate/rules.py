"""The gate's decisions, as pure functions of figures."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import date
from math import sqrt
from typing import Any

from trainer.gate_settings import PromoteSpec, Rule
from trainer.task_settings import higher_is_better, is_at_k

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
    leads: Mapping[str, tuple[str, float | None]] = field(default_factory=dict)
    """For each task, the main one first, the metric that it is judged by, and that metric's value."""

    @property
    def lead(self) -> str:
        return next((metric for metric, _ in self.leads.values()), "auc")

    @property
    def overall(self) -> DayScore:
        days = self.days.values()
        return DayScore(self.metrics.get("auc"), sum(d.positives for d in days), sum(d.negatives for d in days))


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


def changed_score(challenger: Mapping[str, str], champion: Mapping[str, str]) -> str | None:
    """Each has what its scores predict. Clients read the champion's, so none may go, or come to mean another thing."""
    for name, subject in champion.items():
        if name not in challenger:
            return f"it lacks the champion's {name}"
        if challenger[name] != subject:
            return f"its {name} is of {challenger[name]}, and the champion's of {subject}, so they cannot be compared"
    return None


def objections(
    rules: PromoteSpec, challenger: Figures, champion: Figures | None, usual: float | None = None
) -> list[str]:
    """None if the challenger is to be promoted."""
    if challenger.rows < rules.min_rows:
        return [f"it has {challenger.rows:,} rows to be judged on, under promote.min_rows ({rules.min_rows:,})"]
    if not challenger.rows:
        return []
    if (lead := challenger.lead) not in challenger.metrics:
        problem = "do not include both labels" if lead == "auc" else "have no labels"
        return [f"the holdout rows that no model has trained on {problem}"]
    if champion and near_chance(rules, usual, champion.overall, challenger.overall):
        theirs = champion.metrics["auc"]
        return [f"even the champion is near chance on these rows (AUC {theirs:.4f}), so the data may be broken"]
    found = list(_out_of_bounds(rules, challenger.metrics)) if lead == "auc" else []
    if is_at_k(lead) and challenger.metrics[lead] <= rules.min_recall:
        found.append(f"{lead} {challenger.metrics[lead]:.4f} is not over promote.min_recall ({rules.min_recall})")
    if champion:
        found += _setback(rules, "", lead, challenger.metrics[lead], champion.metrics[lead])
        ruled = {rule.metric for rule in rules.rules if not rule.slice}
        for task, (metric, ours) in list(challenger.leads.items())[1:]:
            alike, before = champion.leads.get(task, ("", None))
            if alike == metric and ours is not None and before is not None and f"{metric}/{task}" not in ruled:
                found += _setback(rules, f" of {task}", metric, ours, before)
        for number, rule in enumerate(rules.rules):
            found += [f"{fault} (promote.rules.{number})" for fault in _faults(rule, challenger, champion)]
    return found


def _out_of_bounds(rules: PromoteSpec, metrics: Mapping[str, float]) -> Iterator[str]:
    if metrics["auc"] < rules.min_auc:
        yield f"AUC {metrics['auc']:.4f} is under promote.min_auc ({rules.min_auc})"
    if rules.calibration and not rules.calibration[0] <= (ratio := metrics["calibration"]) <= rules.calibration[1]:
        yield f"calibration {ratio:.3f} is outside promote.calibration {list(rules.calibration)}"


def _setback(rules: PromoteSpec, whose: str, metric: str, ours: float, theirs: float) -> Iterator[str]:
    both = f"{spelt(metric)}{whose} {ours:.4f} against the champion's {theirs:.4f}"
    if metric == "auc" and theirs - ours > rules.max_auc_drop:
        yield f"{both} breaks promote.max_auc_drop ({rules.max_auc_drop})"
    if is_at_k(metric) and ours < theirs * (1 - rules.max_recall_drop):
        yield f"{both} breaks promote.max_recall_drop ({rules.max_recall_drop})"
    if not higher_is_better(metric) and ours > theirs * (1 + rules.max_loss_rise):
        yield f"{both} breaks promote.max_loss_rise ({rules.max_loss_rise})"


def spelt(metric: str) -> str:
    return "AUC" if metric == "auc" else metric


def _faults(rule: Rule, challenger: Figures, champion: Figures) -> Iterator[str]:
    if (task := rule.metric.partition("/")[2]) and task not in champion.leads:
        return  # the task is new, so there is nothing to hold it against
    of_champion = rule.metric if len(champion.leads) > 1 else rule.metric.partition("/")[0]
    cases: dict[str, tuple[Mapping[str, Any], Mapping[str, Any]]] = {"": (challenger.metrics, champion.metrics)}
    if rule.slice:
        ours, theirs = challenger.slices[rule.slice], champion.slices[rule.slice]
        values = (
            [rule.value] if rule.value is not None else [v for v, own in ours.items() if own["rows"] >= rule.min_rows]
        )
        cases = {f" where {rule.slice} is {value}": (ours.get(value, {}), theirs.get(value, {})) for value in values}
    for where, (new, old) in cases.items():
        if rule.metric not in new or of_champion not in old:
            if not rule.slice or rule.value is not None:
                yield f"these rows give no {rule.metric}{where}"
            continue
        gain = (new[rule.metric] - old[of_champion]) * (1 if higher_is_better(rule.metric) else -1)
        if gain < rule.least_gain:
            limit = f"loses over {rule.max_loss}" if rule.min_gain is None else f"gains under {rule.min_gain}"
            both = f"{new[rule.metric]:.4f} against the champion's {old[of_champion]:.4f}"
            yield f"{rule.metric}{where} is {both}, which {limit}"
