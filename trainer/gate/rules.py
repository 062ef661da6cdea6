"""The gate's decisions, as pure functions of figures."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import date
from math import sqrt
from typing import Any

from trainer.config.sections.promote import PromoteSpec, Rule
from trainer.config.sections.tasks import higher_is_better, is_at_k
from trainer.gate.baseline import ConstantBaseline, PopularityBaseline

SIGMAS = 3
LEAST_LOG_LIKELIHOOD_RATIO = SIGMAS**2 / 2
RARE_ROWS = 30
"""A task after the first is not judged if it has fewer rows outside its most common label."""
MOST_LOSS_RATIO = 1.25
"""How many times a constant's loss a task after the first may have."""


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
    constants: Mapping[str, ConstantBaseline] = field(default_factory=dict)
    """By task. Only a challenger that ranks has these, and only one that retrieves has `popularity`."""
    popularity: PopularityBaseline | None = None

    @property
    def main_constant(self) -> ConstantBaseline | None:
        return self.constants.get(next(iter(self.leads), ""))

    @property
    def judged_rows(self) -> int:
        """Those that have a label for the main task."""
        return self.main_constant.rows if self.main_constant else self.rows

    def is_rare(self, task: str) -> bool:
        return task in self.constants and self.constants[task].minority_rows < RARE_ROWS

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
    if (rows := challenger.judged_rows) < rules.min_rows:
        return [f"it has {rows:,} rows to be judged on, under promote.min_rows ({rules.min_rows:,})"]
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
    if rules.requires_skill:
        found += _baseline_faults(rules, challenger)
    if champion:
        found += _setback(rules, "", lead, challenger.metrics[lead], champion.metrics[lead])
        ruled = {rule.metric for rule in rules.rules if not rule.slice}
        for task, (metric, ours) in list(challenger.leads.items())[1:]:
            if challenger.is_rare(task):
                continue
            alike, before = champion.leads.get(task, ("", None))
            if alike == metric and ours is not None and before is not None and f"{metric}/{task}" not in ruled:
                found += _setback(rules, f" of {task}", metric, ours, before)
        for number, rule in enumerate(rules.rules):
            found += [f"{fault} (promote.rules.{number})" for fault in _faults(rule, challenger, champion)]
    return found


def _baseline_faults(rules: PromoteSpec, challenger: Figures) -> Iterator[str]:
    """The main task must clearly beat its baseline. The others may be weak or rare, and must only not be far worse."""
    lead, popularity, main = challenger.lead, challenger.popularity, challenger.main_constant
    value = challenger.metrics[lead]
    if popularity and popularity.z_score <= SIGMAS:
        yield (
            f"it does not clearly beat recommending the most popular items: {lead} is {value:.4f} against their "
            f"{popularity.recall:.4f}, on {popularity.queries:,} queries"
        )
    if main and lead == "auc":
        least = 0.5 + max(rules.chance_margin or 0, SIGMAS * challenger.overall.error)
        if value < least:
            yield (
                f"it does not clearly beat chance: its AUC is {value:.4f}, and {main.rows:,} rows with "
                f"{challenger.overall.positives:,} positives call for {least:.4f}"
            )
        elif not main.loss < main.constant_loss:
            yield f"it does not beat a constant score: {_against_constant(main)}"
    elif main and not main.log_likelihood_ratio > LEAST_LOG_LIKELIHOOD_RATIO:
        yield f"it does not clearly beat a constant score: {_against_constant(main)}"
    for task, constant in challenger.constants.items():
        far_worse = constant.loss > MOST_LOSS_RATIO * constant.constant_loss > 0
        beyond_chance = constant.log_likelihood_ratio < -LEAST_LOG_LIKELIHOOD_RATIO
        if constant is not main and far_worse and beyond_chance and not challenger.is_rare(task):
            yield f"its task {task} is far worse than a constant score: {_against_constant(constant)}"


def weak_tasks(challenger: Figures) -> list[str]:
    """What to tell of the tasks after the first whose scores are no better than a constant, but were let through."""
    return [
        f"task {task} does not beat a constant score: {_against_constant(constant)}"
        for task, constant in challenger.constants.items()
        if constant is not challenger.main_constant and constant.loss >= constant.constant_loss > 0
    ]


def _against_constant(found: ConstantBaseline) -> str:
    losses = f"{found.loss:.4f} against the constant's {found.constant_loss:.4f}"
    return f"{found.loss_name} is {losses}, on {found.rows:,} rows"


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
