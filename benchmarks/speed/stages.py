"""Each stage's contenders, and the ratios that it aims at."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from benchmarks.speed.race import Contender, Figures
from benchmarks.speed.reading import copy_for_petastorm
from benchmarks.speed.simulated import Form, Simulated

OURS = "recmill"
BACKFILL_DAYS, WARM_UP_ROWS = 180, 100_000
PACKAGES = {
    "rivals": [
        *("fuxictr==2.3.10", "torch-rechub==0.9.0"),
        *("polars==2.2.0", "polars-runtime-32==2.2.0", "h5py==3.16.0", "ray==2.61.0", "msgpack==1.2.4"),
    ],
    "old-arrow": ["pyarrow==14.0.2", "numpy==1.26.4"],
}
"""What baselines need beside recmill's own environment, or in the place of its versions."""


@dataclass(frozen=True)
class Aim:
    what: str
    value: Callable[[dict[str, Figures]], float]
    bound: float
    at_least: bool


@dataclass(frozen=True)
class Heat:
    """One race. Where the same title is run on several sizes, recmill's memory is compared between them."""

    title: str
    rows: int
    contenders: list[Contender]
    aims: list[Aim] = field(default_factory=list)
    rounds: int | None = None
    """For a race that is over in moments, more than were asked for."""


def as_fast(times: float, *others: str) -> Aim:
    def value(found: dict[str, Figures]) -> float:
        return min(found[name]["seconds"] for name in others) / found[OURS]["seconds"]

    return Aim(f"speed against {'the faster of ' * (len(others) > 1)}{' and '.join(others)}", value, times, True)


def within(times: float, other: str) -> Aim:
    return Aim(f"time against {other}", lambda found: found[OURS]["seconds"] / found[other]["seconds"], times, False)


@dataclass(frozen=True)
class Stages:
    data: Simulated
    small: int
    large: int
    device: str

    def features(self) -> Iterator[Heat]:
        names = {"StringIndexer": "string_indexer", "vocabulary join": "vocabulary_join", "xxhash64 % n": "native"}
        for rows in (self.small, self.large):
            given, warm_up = {"events": self.data.events(rows)}, self._warm_up()
            ways = [Contender(n, f"on_spark:{way}", given, warm_up) for n, way in (names | {OURS: "recmill"}).items()]
            aims = [as_fast(2.5, "StringIndexer", "vocabulary join"), within(1.3, "xxhash64 % n")]
            yield Heat("Features and ZCH", rows, ways, aims)

    def backfill(self) -> Iterator[Heat]:
        for rows in (self.small, self.large):
            days, some = self.data.spread(rows, BACKFILL_DAYS), self.data.spread(min(self.small, WARM_UP_ROWS), 3)
            ways = [
                Contender("one day", "on_spark:recmill", {"events": self.data.events(rows)}, self._warm_up()),
                Contender(OURS, "on_spark:recmill", {"events": days, "day": None}, {"events": some}),
            ]
            yield Heat(f"A {BACKFILL_DAYS}-day backfill", rows, ways, [within(2, "one day")])

    def reading(self) -> Iterator[Heat]:
        sizes: list[tuple[Form, int]] = [("parquet", self.small), ("parquet", self.large)]
        sizes += [("ragged", self.small), ("ragged", self.large)]
        for form, rows in sizes:
            pipeline = self.data.built(rows, True, form)
            copy, first = (self._padded(each, form) for each in (rows, self.small))
            ways = [
                Contender("read_row_group", "reading:bare", {"pipeline": pipeline}, {}),
                Contender(
                    "petastorm", "reading:stock_petastorm", {"copy": copy}, {"copy": first}, self._with("old-arrow")
                ),
                Contender(OURS, "reading:recmill", {"pipeline": pipeline}, {}),
                Contender("recmill, keys looked up", "reading:recmill_by_keys", {"pipeline": pipeline}, {}),
            ]
            title = f"Parquet to shuffled batches, {'ragged' if form == 'ragged' else 'flat'}"
            yield Heat(title, rows, ways, [as_fast(0.5, "read_row_group"), as_fast(5, "petastorm")], 3)

    def dlrm(self) -> Iterator[Heat]:
        return self._dlrm("DLRM training", False, 1.5)

    def zch(self) -> Iterator[Heat]:
        return self._dlrm("DLRM training with ZCH", True, 2)

    def deepfm(self) -> Iterator[Heat]:
        rivals = {"FuxiCTR": "with_fuxictr", "torch-rechub": "with_rechub"}

        def memory(found: dict[str, Figures]) -> float:
            return found[OURS]["memory"] / found[min(rivals, key=lambda name: found[name]["seconds"])]["memory"]

        for rows in (self.small, self.large):
            given = {"events": self.data.events(rows, "csv"), "device": self.device}
            # What a first run compiles is kept on disk, so the large size needs no warm-up.
            warm_up = {"events": self.data.events(min(rows, WARM_UP_ROWS), "csv")} if rows == self.small else None
            ways = [
                Contender(name, "commands:rival", given | {"module": module, "packages": self._with("rivals")}, warm_up)
                for name, module in rivals.items()
            ]
            ways.append(Contender(OURS, "commands:whole_path", given, warm_up))
            aims = [as_fast(2, *rivals), Aim("memory against the faster", memory, 1, False)]
            yield Heat("DeepFM, CSV files to a trained model", rows, ways, aims if rows == self.large else [])

    def startup(self) -> Iterator[Heat]:
        ways = [Contender("--help", "commands:show_help", {}, {}), Contender("a slip", "commands:misspelt_key", {}, {})]
        slower = Aim("seconds for the slower", lambda found: max(own["seconds"] for own in found.values()), 0.5, False)
        yield Heat("Start-up", 0, ways, [slower], 9)

    def _dlrm(self, title: str, zch: bool, times: float) -> Iterator[Heat]:
        """The large size is for recmill's memory alone."""
        waiting = Aim("share of time waiting for data", lambda found: found[OURS]["waiting"], 0.05, False)
        behind = Aim("AUC lost", lambda found: found["torchrec"]["auc"] - found[OURS]["auc"], 0.002, False)
        for rows in (self.small, self.large):
            given = {"pipeline": self.data.built(rows, zch), "device": self.device}
            warm_up = {"pipeline": self.data.built(min(rows, WARM_UP_ROWS), zch)} if rows == self.small else None
            ours = Contender(OURS, "commands:train", given, warm_up)
            if rows == self.small:
                stock = Contender("torchrec", "stock_torchrec:train", given | {"zch": zch}, warm_up)
                yield Heat(title, rows, [stock, ours], [as_fast(times, "torchrec"), behind, waiting])
            else:
                yield Heat(title, rows, [ours], [waiting])

    def _warm_up(self) -> dict[str, Path]:
        return {"events": self.data.events(min(self.small, 5 * WARM_UP_ROWS))}

    def _padded(self, rows: int, form: Form) -> Path:
        return self.data.once(f"padded-{form}-{rows}", partial(copy_for_petastorm, self.data.built(rows, True, form)))

    def _with(self, packages: str) -> Path:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-deps"]
        return self.data.once(
            packages, lambda folder: subprocess.run([*pip, "--target", folder, *PACKAGES[packages]], check=True)
        )
