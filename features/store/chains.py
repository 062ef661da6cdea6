"""State that is carried from day to day is stored as a chain: an occasional snapshot, then each day's changes.

A chain is a list of names, called links. A link is named for its day and for the job that wrote it.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date

import pyarrow as pa
import pyarrow.parquet as pq

from features.io.locations import Location
from features.runtime.errors import RecmillError
from features.store.versioned import require_known_version

FORMAT_VERSION = 1
VERSION_KEY = b"recmill.format_version"
MAX_CHAIN_LENGTH = 14
"""By default, the most links in a chain: a snapshot and the daily changes after it. Then a new snapshot is written."""
REPAIR_HINT = "Restore it from a copy, or make it again with: recmill fg --rebuild"


def extend_chain(chain: Sequence[str], day: date, job_id: str, longest: int | None = None) -> list[str]:
    """Returns a new day's chain, given the previous day's. A chain of `longest` links starts again with a snapshot."""
    return [*(chain if len(chain) < (longest or MAX_CHAIN_LENGTH) else []), f"{day}-{job_id}"]


@dataclass(frozen=True)
class ChainStep:
    """One new day of a chain."""

    day: date
    before: list[str]
    """The chain that holds the state of the day before."""
    after: list[str]
    """The day's own chain. Its last link is to be written, and is a snapshot if it is the only one."""


def plan_chain_steps(
    days: Sequence[date], stored: Mapping[date, list[str]], job_id: str, longest: int | None = None
) -> list[ChainStep]:
    """Returns a step for each of `days`. Each step continues the previous day's chain, whether new or `stored`."""
    steps = []
    chain: list[str] = []
    for day in sorted({*days, *stored}):
        if day in days:
            steps.append(ChainStep(day, chain, extend_chain(chain, day, job_id, longest)))
            chain = steps[-1].after
        else:
            chain = stored[day]
    return steps


class ChainFiles:
    """A folder with a parquet file for each link and part. A part is the share of the keys that one task handles."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder

    def write_link(self, link: str, part: int, table: pa.Table) -> None:
        """Writes one part of a link, unless its file exists already."""
        table = table.replace_schema_metadata({VERSION_KEY: str(FORMAT_VERSION)})
        content = pa.BufferOutputStream()
        pq.write_table(table, content, use_dictionary=False, write_page_checksum=True, use_compliant_nested_type=False)
        # Every attempt of a task writes the same bytes, and a late attempt must not replace a file that is being read.
        with suppress(FileExistsError):
            self.file(link, part).publish(content.getvalue())

    def read_link(self, link: str, part: int, columns: list[str] | None = None) -> pa.Table:
        """Reads one part of a link, and verifies its checksums."""
        location = self.file(link, part)

        def read() -> pa.Table:
            with location.open() as file:
                parquet = pq.ParquetFile(file, page_checksum_verification=True)
                version = int((parquet.schema_arrow.metadata or {}).get(VERSION_KEY, FORMAT_VERSION))
                require_known_version(location, version, FORMAT_VERSION)
                return parquet.read(columns, use_threads=False)

        try:
            return location.retrying(read)
        except (OSError, pa.ArrowException) as error:
            raise RecmillError(f"Cannot read {location}: {error}. {REPAIR_HINT}") from None

    def read_chain(self, chain: Sequence[str], part: int) -> list[pa.Table]:
        """Reads one part of each link."""
        return [self.read_link(link, part) for link in chain]

    def file(self, link: str, part: int) -> Location:
        """Returns where one part of a link is stored."""
        return self.folder / f"{link}-{part:05d}.parquet"
