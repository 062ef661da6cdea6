"""The tags that say which rows a registered version was evaluated on.

Training compares them with those of earlier versions to tell that it has nothing new to do. So the texts that go into
the fingerprint are a stored format: they look like reprs, but must stay as they are when a class or field is renamed.
"""

from collections.abc import Mapping, Sequence
from datetime import date

from features.runtime.sections import fingerprint
from features.store.manifest import Manifest
from trainer.config.segments import Segment, Split


def holdout_tags(holdout: Sequence[Segment], manifests: Mapping[date, Manifest]) -> dict[str, str]:
    """Returns a fingerprint of the holdout's rows as `holdout`, and its last day as `holdout_to`."""
    entries = []
    for segment in holdout:
        entry = [_segment_text(segment), manifests[segment.day].content_fingerprint]
        if segment.split:
            entry.append(_split_text(segment.split))
        entries.append(entry)
    return {"holdout": fingerprint(entries), "holdout_to": str(holdout[-1].day) if holdout else ""}


def _segment_text(segment: Segment) -> str:
    return f"Segment(day={_day_text(segment.day)}, start={segment.start}, stop={segment.stop})"


def _split_text(split: Split) -> str:
    days = f"({', '.join(map(_day_text, split.days))})" if split.days else None
    return f"Split(test={split.test}, validation={split.validation}, seed={split.seed}, by={split.by!r}, days={days})"


def _day_text(day: date) -> str:
    return f"datetime.date({day.year}, {day.month}, {day.day})"
