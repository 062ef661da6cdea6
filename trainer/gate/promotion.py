"""`recmill promote`: decides whether the newest version becomes the champion, and notes the days that are broken."""

from dataclasses import asdict, dataclass, field
from typing import Any

from features.columns.days import describe_days
from features.runtime.console import say, warn
from features.runtime.errors import RecmillError
from features.store.store import Store
from features.store.suppression import SuppressionList
from features.store.verdicts import VerdictLog, describe_hold
from trainer.config.pipeline import Pipeline
from trainer.config.segments import without_trained_rows
from trainer.evaluation.base import EvalData, EvalModel, MetricRequest
from trainer.evaluation.evaluate import evaluate
from trainer.evaluation.result import EvalResult
from trainer.export.source import missing_for_scoring
from trainer.forgetting.versions import is_clean
from trainer.gate.challenger_eval import usual_auc
from trainer.gate.champions import ROLLED_BACK, set_champion
from trainer.gate.rules import changed_score, objections, spelt, weak_tasks, why_broken
from trainer.gate.vetting import vet_in_hindsight
from trainer.retrieval.catalogue import CatalogueMismatch
from trainer.serving.scorer import Scorer
from trainer.tracking.registry import Registry, Version


@dataclass(frozen=True)
class Outcome:
    promoted: bool
    reason: str
    figures: list[EvalResult] = field(default_factory=list)
    """The challenger's, and the champion's if there is one."""

    def auc(self, number: int) -> float | None:
        return self.figures[number].metrics.get("auc") if number < len(self.figures) else None


def promote(pipeline: Pipeline, force: bool = False, scheduled: bool = False) -> dict[str, Any]:
    """`alert` in the result is what a person should be told, if anything."""
    registry, store, name = Registry(pipeline), Store(pipeline.data.store), pipeline.data.name
    newest, champion, alerts = registry.newest(), registry.champion(), []
    if newest and newest == champion and (original := newest.tags.get("original")):  # a copy hides no challenger
        trained = (own for own in registry.versions() if "original" not in own.tags and own.number > int(original))
        newest = next(trained, newest)
    verdicts = VerdictLog.for_pipeline(store, pipeline.data)
    if newest is None and not scheduled:
        raise RecmillError(f"{name} has no versions yet. Train one with recmill train or recmill run.")
    if newest is None:
        outcome = Outcome(False, "there are no versions yet")
        say(f"{name} has no versions yet.")
    elif newest == champion:
        outcome = Outcome(False, "it is the champion already")
        say(f"Version {newest.number} is the champion already.")
    elif newest.tags.get("gate") == ROLLED_BACK and not force:
        outcome = Outcome(False, "it has been rolled back")
        say(f"Version {newest.number} has been rolled back. recmill promote --force makes it the champion again.")
    else:
        outcome = Outcome(True, "by --force") if force else _contest(pipeline, verdicts, newest, champion)
        _record(registry, newest, champion, outcome)
        if outcome.promoted:
            champion = set_champion(pipeline, newest)
            say(f"Version {champion.number} is now the champion: {outcome.reason}.")
            for weakness in weak_tasks(outcome.figures[0]) if outcome.figures else ():
                warn(f"{weakness}.")
        else:
            alerts.append(f"Version {newest.number} of {name} was not promoted: {outcome.reason}.")
            say(f"Version {newest.number} was not promoted: {outcome.reason}. recmill promote --force overrides this.")
    if newest and not champion:
        alerts.append(f"{name} has no champion, so there is no model to serve.")
        warn(alerts[-1])
    if champion and not is_clean(champion, SuppressionList.read(store.root)):
        champion = set_champion(pipeline, champion)
        say(f"Version {champion.number} is now the champion.")
    if held := verdicts.bad_days(store.manifests())[0]:
        alerts.append(describe_hold(held))
        warn(alerts[-1])
    return {
        "version": newest and newest.number,
        "champion": champion and champion.number,
        "promoted": outcome.promoted,
        "reason": outcome.reason,
        "auc": outcome.auc(0),
        "champion_auc": outcome.auc(1),
        "rows": outcome.figures[0].rows if outcome.figures else 0,
        "held": list(map(str, held)),
        "alert": " ".join(alerts) or None,
    }


def _contest(pipeline: Pipeline, verdicts: VerdictLog, version: Version, champion: Version | None) -> Outcome:
    """Both score the challenger's holdout, less what the champion was trained on and the days that are set aside."""
    store, registry, rules = Store(pipeline.data.store), Registry(pipeline), pipeline.promote
    manifests, exports = store.manifests(), [registry.export(each) for each in (version, champion) if each]
    record = exports[0].record
    skipped, usual = verdicts.bad_days(manifests)[1], usual_auc(pipeline, verdicts, champion) if champion else None
    segments = [
        s
        for s in without_trained_rows(record.holdout, exports[1].record.trained if champion else {})
        if s.day not in skipped
    ]
    if usual is None:
        vet_in_hindsight(pipeline, manifests, verdicts, record.trained, segments)
    if learnt := [day for day, own in record.trained.items() if verdicts.rejection(day, own.content)]:
        return Outcome(False, f"it has trained on {describe_days(learnt)}, which was found broken or is excluded")
    if not segments and rules.min_rows:
        return Outcome(False, "it has no holdout rows that are new to the champion too (see train.holdout)")
    if champion and (change := changed_score(exports[0].tasks.score_descriptions, exports[1].tasks.score_descriptions)):
        return Outcome(False, change)
    for role, export in zip(("its", "the champion's"), exports, strict=False):
        if changes := missing_for_scoring(export.record, segments, manifests):
            return Outcome(
                False, f"the store's holdout no longer has {role} {', '.join(changes)}, so it cannot be judged"
            )

    data, columns = EvalData(pipeline, manifests, segments), pipeline.gate_columns(exports[0].features)
    try:
        ours, *theirs = figures = [
            evaluate(
                EvalModel.of(Scorer(export)), data, MetricRequest(columns, by_day=True, baseline=export is exports[0])
            )
            for export in exports
        ]
    except CatalogueMismatch:
        return Outcome(False, "the store's catalogue no longer has what both versions read, so it cannot be judged")
    accepted = {s.day for s in segments if "person" in verdicts.current(manifests[s.day])}
    for day in (day for day in ours.days if champion and usual is not None and day not in accepted):
        reason = why_broken(rules, usual, theirs[0].days[day], ours.days[day])
        if reason or not any(s.start or s.stop for s in segments if s.day == day):  # a part does not vouch for the rest
            verdicts.record_check(
                manifests[day], "signal", [reason] if reason else [], champion.number if champion else None
            )
    found = objections(rules, ours, theirs[0] if theirs else None, usual)
    if ours.judged_rows < rules.min_rows:
        found.append("train.holdout can hold out more")
    if broken := [day for day in verdicts.bad_days(manifests)[0] if day in ours.days]:
        found.append(f"its holdout has {describe_days(broken)}, which was found broken")
    if found or not ours.rows:
        return Outcome(
            not found, "; ".join(found) or "it has no rows to be judged on, and promote.min_rows is 0", figures
        )
    against = (
        f"against the last champion's {theirs[0].metrics[ours.main_metric]:.4f} on the same rows"
        if theirs
        else "passes, and there was no champion"
    )
    return Outcome(True, f"{spelt(ours.main_metric)} {ours.metrics[ours.main_metric]:.4f} {against}", figures)


def _record(registry: Registry, version: Version, champion: Version | None, outcome: Outcome) -> None:
    tags: dict[str, Any] = {"gate": "passed" if outcome.promoted else "refused", "gate_reason": outcome.reason[:4000]}
    if outcome.figures:
        tags |= {"gate_rows": outcome.figures[0].rows, "gate_champion": champion.number if champion else "none"}
        for prefix, figures in zip(("gate_", "gate_champion_"), outcome.figures, strict=False):
            tags |= {
                prefix + name: round(figures.metrics[name], 6)
                for name in ("auc", "logloss", "calibration", figures.main_metric)
                if name in figures.metrics
            }
        roles: dict[str, Any] = {
            role: {"metrics": own.metrics, "slices": own.slices, "days": {str(d): vars(s) for d, s in own.days.items()}}
            for role, own in zip(("challenger", "champion"), outcome.figures, strict=False)
        }
        challenger = outcome.figures[0]
        baselines = {task: asdict(constant) for task, constant in challenger.constants.items()}
        roles["baseline"] = asdict(challenger.popularity) if challenger.popularity else baselines
        registry.log_json(
            version, "gate.json", {name: tags[name] for name in ("gate", "gate_reason", "gate_champion")} | roles
        )
    registry.set_tags(version, tags)
