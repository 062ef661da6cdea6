"""What the gates, and people, have found of each day. Training goes by this."""

import re
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import date
from typing import Literal

from features.config.pipeline import DataPipeline
from features.runtime.sections import fingerprint
from features.store.manifest import Manifest, Versioned
from features.store.store import Store

Judge = Literal["quality", "signal", "person"]
Finding = Literal["passed", "broken", "accepted", "excluded"]


class DayVerdict(Versioned):
    """It holds while the day has the same rows, or is built from the same input. An exclusion holds for any rows."""

    day: date
    by: Judge
    finding: Finding
    reasons: list[str] = []  # noqa: RUF012  (pydantic copies it)
    content: str
    basis: str
    champion: int | None = None
    """The version that judged its signal."""


def build_fingerprint(manifest: Manifest) -> str:
    """A day that is rebuilt only because it was stale keeps this."""
    own = manifest.own_input[0] if manifest.own_input else manifest.input_fingerprint
    return fingerprint([own, manifest.spec_fingerprint, [side.fingerprint for side in manifest.sides]])


class VerdictLog:
    """Those of one pipeline's name. They are only ever added to."""

    def __init__(self, store: Store, name: str, gaps: Collection[date] = (), lender: str | None = None) -> None:
        """The verdicts of a `lender` count too, as if given before."""
        self.folder, self.gaps, self.given = store.root / "verdicts" / name, gaps, dict[date, list[DayVerdict]]()
        folders = [store.root / "verdicts" / own for own in (lender, name) if own]
        files = [
            f / info.base_name
            for f in folders
            for info in f.all_children()
            if re.fullmatch(r"[\d-]+\.\d+\.json", info.base_name)
        ]
        with ThreadPoolExecutor(16 if self.folder.scheme else 1) as pool:
            for verdict in pool.map(DayVerdict.read, files):
                self.given.setdefault(verdict.day, []).append(verdict)

    @classmethod
    def on(cls, store: Store, pipeline: DataPipeline) -> "VerdictLog":
        return cls(store, pipeline.name, pipeline.source.gaps, pipeline.built_by)

    def standing(self, day: date, content: str, basis: str | None = None) -> dict[Judge, DayVerdict]:
        """Each judge's latest word on these rows."""
        found: dict[Judge, DayVerdict] = {}
        bases = {basis, *(each.basis for each in self.given.get(day, ()) if each.content == content)}
        for verdict in self.given.get(day, ()):
            if verdict.by == "person":
                found.pop("person", None)
            if verdict.finding == "excluded" or verdict.content == content or verdict.basis in bases:
                found[verdict.by] = verdict
        return found

    def of(self, manifest: Manifest) -> dict[Judge, DayVerdict]:
        return self.standing(manifest.day, manifest.content_fingerprint, build_fingerprint(manifest))

    def against(self, day: date, content: str, basis: str | None = None) -> DayVerdict | None:
        """Why these rows must not be learnt, if so."""
        found = self.standing(day, content, basis)
        if own := found.get("person"):
            return own if own.finding == "excluded" else None
        # A gap that was once broken stays so, though a rebuild gives it other rows.
        relevant = self.given.get(day, ()) if day in self.gaps else found.values()
        return next((each for each in relevant if each.finding == "broken"), None)

    def bad_days(self, manifests: Mapping[date, Manifest]) -> tuple[dict[date, DayVerdict], dict[date, DayVerdict]]:
        """Those that hold training, and those that it passes over, as they are excluded or declared gaps."""
        stored = (manifests[day] for day in sorted(self.given.keys() & manifests.keys()))
        bad = {m.day: own for m in stored if (own := self.against(m.day, m.content_fingerprint, build_fingerprint(m)))}
        skipped = {day: own for day, own in bad.items() if own.finding == "excluded" or day in self.gaps}
        return {day: own for day, own in bad.items() if day not in skipped}, skipped

    def judge(self, manifest: Manifest, by: Judge, faults: Sequence[str], champion: int | None = None) -> None:
        """Quality follows the rules of the moment. No model clears rows that another has found without signal."""
        if by == "signal" and (own := self.of(manifest).get(by)) and own.finding == "broken":
            return
        self.add(manifest, by, "broken" if faults else "passed", faults, champion)

    def add(
        self, manifest: Manifest, by: Judge, finding: Finding, reasons: Sequence[str] = (), champion: int | None = None
    ) -> None:
        """Saying the same again writes nothing."""
        day, content, basis = manifest.day, manifest.content_fingerprint, build_fingerprint(manifest)
        own = self.of(manifest).get(by)
        if own and (own.finding, own.content) == (finding, content):
            return
        verdict = DayVerdict(
            day=day, by=by, finding=finding, reasons=list(reasons), content=content, basis=basis, champion=champion
        )
        self.folder.make_folder()
        number = len(self.given.setdefault(day, []))
        while True:
            with suppress(FileExistsError):  # another job has just added one
                (self.folder / f"{day}.{(number := number + 1):04d}.json").publish(verdict.encode())
                break
        self.given[day].append(verdict)


def describe_remedies(day: date) -> str:
    return (
        f"Mend its files and build it again (recmill fg --date {day} --mend), "
        f"accept it (recmill accept --date {day}), or list it in source.gaps."
    )


def describe_hold(held: Mapping[date, DayVerdict]) -> str:
    day = min(held)
    return f"{day} was found broken: {'; '.join(held[day].reasons)}. Training holds before it. {describe_remedies(day)}"
