"""What a feature job is asked to build."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from typing import Literal

from features.columns.days import Days
from features.config.pipeline import DataPipeline
from features.runtime.sections import fingerprint
from features.store.manifest import Manifest

StoredDays = Mapping[date, Manifest]
"""The manifest of each day in the store, in date order."""


@dataclass(frozen=True)
class BuildRequest:
    """The days to build, and how. A command makes one, and the job may add more to mend stored days."""

    days: Days
    """The days named on the command line, if any."""
    rebuild: Literal["", "rebuild", "refit"] = ""
    """The option, if any, that asks for stored days to be built again."""
    stored_only: bool = False
    """If set, no new day is built, and of the stored `days` only those that have gained rows or are stale."""
    known_grown: frozenset[date] = frozenset()
    """Stored days that an earlier job found to have gained rows."""

    @property
    def automatic(self) -> bool:
        """Whether the job itself chooses the stored days to build again. It then never replaces rows by fewer."""
        return self.stored_only or not (self.days or self.rebuild)

    def digest(self, pipeline: DataPipeline) -> str:
        """Returns the request's fingerprint, by which a later job can tell that it repeats or resumes this one."""
        return fingerprint(
            [str(self.days), pipeline.data_spec(), sorted(pipeline.source.gaps), pipeline.fit.definition()]
        )
