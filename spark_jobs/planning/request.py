"""What a feature job is asked to build."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from typing import Literal

from features.columns.days import Days
from features.config.pipeline import DataPipeline
from features.runtime.sections import fingerprint
from features.store.manifest import Manifest

ManifestsByDay = Mapping[date, Manifest]
"""The manifest of each day in the store, in date order."""


@dataclass(frozen=True)
class BuildRequest:
    """The days to build, and how. A command makes one, and the job may add more requests to mend stored days."""

    days: Days
    """The days named on the command line, if any."""
    rebuild_mode: Literal["", "rebuild", "refit"] = ""
    """The option, if any, that asks for stored days to be built again."""
    mend_only: bool = False
    """If set, no new day is built, and a stored day is rebuilt only if it has gained rows or is stale."""
    days_with_new_rows: frozenset[date] = frozenset()
    """Stored days that an earlier job found to have gained rows."""

    @property
    def job_chooses_days(self) -> bool:
        """Whether the job itself chooses the days to rebuild. It then never rebuilds a day whose input has shrunk."""
        return self.mend_only or not (self.days or self.rebuild_mode)

    def fingerprint(self, pipeline: DataPipeline) -> str:
        """Returns the request's fingerprint, by which a later job can tell that it repeats or resumes this one."""
        return fingerprint(
            [str(self.days), pipeline.data_spec(), sorted(pipeline.source.gaps), pipeline.fit.definition()]
        )
