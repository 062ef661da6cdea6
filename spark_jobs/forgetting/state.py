"""Takes forgotten keys out of the stored maps and point-in-time state.

A chain's files get new names, so that each day is whole under its old manifest until its next is committed.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import date
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from features.io.locations import Location, last_file_number
from features.runtime.sections import fingerprint
from features.store.chains import ChainFiles
from features.store.manifest import Manifest, MapRecord
from features.store.suppression import SuppressionList
from features.store.zch_maps import WAITING_ROW, MapFiles, part_digest
from features.zch.layout import EMPTY, Layout

Area = tuple[str, str]
"""`zch` and a table, or `past` and a feature."""
Link = tuple[Area, str, int]


@dataclass(frozen=True)
class StateCleaner:
    root: Location
    suppression: SuppressionList
    tables: Mapping[str, str]
    """Of each point-in-time feature."""

    def links(self, manifests: Mapping[date, Manifest]) -> Iterator[Link]:
        """The files that days need, and that could have such keys."""
        needed = dict[Area, set[str]]()
        for manifest in manifests.values():
            for kind, records in (("zch", manifest.maps), ("past", manifest.past)):
                for name, record in records.items():
                    needed.setdefault((kind, name), set()).update(record.chain)
        for area, names in needed.items():
            files, listed = self._files(area), dict[str, list[int]]()
            for info in files.folder.all_children():
                if match := re.fullmatch(r"(.+)-(\d{5})\.parquet", info.base_name):
                    listed.setdefault(match[1], []).append(int(match[2]))
            # A part that the listing left out would not be written anew, and would go with the old chain.
            for name in sorted(names):
                last = last_file_number(listed.get(name, ()), partial(files.file, name), first=0)
                yield from ((area, name, part) for part in range(max(last, 0) + 1))

    def may_have_any(self, area: Area) -> bool:
        kind, name = area
        table = self.suppression.of("table", name if kind == "zch" else self.tables.get(name, ""))
        return bool(len(table) or (kind == "past" and len(self.suppression.of("past", name))))

    def find(self, link: Link) -> tuple[np.ndarray, bool]:
        """The forgotten keys that have records in it, and whether it must change."""
        area, name, part = link
        before = self._files(area).read_link(name, part)
        keys = np.intersect1d(
            before["key"].to_numpy(), self.suppression.of("table" if area[0] == "zch" else "past", area[1])
        )
        return keys, not self._cleaned(area, before).equals(before)

    def rewrite(self, link: Link, names: Mapping[str, str]) -> None:
        area, name, part = link
        files = self._files(area)
        files.write_link(names[name], part, self._cleaned(area, files.read_link(name, part)))

    def _cleaned(self, area: Area, rows: pa.Table) -> pa.Table:
        kind, name = area
        if kind == "past":
            return self.suppression.in_state(name, self.tables.get(name, ""), rows)
        theirs = np.isin(rows["key"].to_numpy(), self.suppression.of("table", name))
        # The row is emptied, or the owner that it had before would come back.
        emptied = {n: pc.if_else(theirs, EMPTY if n == "key" else 0, rows[n]) for n in rows.column_names if n != "row"}
        return pa.table({"row": rows["row"]} | emptied).filter(~(theirs & (rows["row"].to_numpy() == WAITING_ROW)))

    def _files(self, area: Area) -> ChainFiles:
        return ChainFiles(self.root / area[0] / area[1])


def renamed(manifest: Manifest, areas: set[Area], names: Mapping[str, str]) -> Manifest:
    changes = {
        field: {
            name: own.model_copy(update={"chain": [names[link] for link in own.chain]})
            if (kind, name) in areas
            else own
            for name, own in getattr(manifest, field).items()
        }
        for kind, field in (("zch", "maps"), ("past", "past"))
    }
    return manifest.model_copy(update=changes)


def part_figures(
    root: Location, table: str, part: int, records: Mapping[date, MapRecord]
) -> dict[date, tuple[str, int]]:
    """Each day's digest of one part of a map, and how many ids that has. The records are of one layout."""
    files, known, found = MapFiles(root, table), None, {}
    for day, record in records.items():
        known = record.chain, files.part_owners(record, part, known)
        found[day] = part_digest(known[1]), int((known[1] >= 0).sum())
    return found


def by_layout(manifests: Mapping[date, Manifest], table: str) -> dict[Layout, dict[date, MapRecord]]:
    found = dict[Layout, dict[date, MapRecord]]()
    for day, manifest in manifests.items():
        if (record := manifest.maps.get(table)) and record.chain:
            found.setdefault(record.layout, {})[day] = record
    return found


def recounted(record: MapRecord, parts: list[tuple[str, int]]) -> MapRecord:
    figures = {"fingerprint": fingerprint([own for own, _ in parts]), "occupied": sum(own for _, own in parts)}
    return record.model_copy(update=figures)
