"""`recmill data get`: public data sets, from their publishers, laid out as the example pipelines expect."""

import http.client
import shlex
import shutil
import tarfile
import tempfile
import urllib.request
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import csv
from rich import progress

from features.runtime.console import console, say
from features.runtime.errors import RecmillError, did_you_mean
from recmill.examples import place_pipeline, yambda

KUAIRAND_LOG = "log_standard_4_22_to_5_08_pure.csv"
KUAIRAND_TABLES = ("user_features_pure.csv", "video_features_basic_pure.csv")
KUAIRAND_FIRST_DAY = 20220425
MOVIELENS_FILES = ("ratings.dat", "users.dat", "movies.dat", "README")
TEN_CORE = "ten_core.parquet"


def _unpack_kuairand(folder: Path) -> None:
    """Keeps the side tables, and cuts the last two weeks of the standard log into a folder a day."""
    with tarfile.open(folder / "KuaiRand-Pure.tar.gz") as archive:
        for member in archive:
            name = PurePosixPath(member.name).name  # only names that we expect are written, never the archive's paths
            if (
                name in (KUAIRAND_LOG, *KUAIRAND_TABLES)
                and member.isfile()
                and (content := archive.extractfile(member))
            ):
                with (folder / name).open("wb") as file:
                    shutil.copyfileobj(content, file)
    log = csv.read_csv(folder / KUAIRAND_LOG)
    for day in pc.unique(log["date"]).to_pylist():
        if day >= KUAIRAND_FIRST_DAY:
            partition = folder / "log" / f"dt={date.fromisoformat(str(day))}"
            partition.mkdir(parents=True)
            pq.write_table(log.filter(pc.equal(log["date"], day)), partition / "part-0.parquet")


def _unpack_movielens(folder: Path) -> None:
    with zipfile.ZipFile(folder / "ml-1m.zip") as archive:
        for name in MOVIELENS_FILES:
            (folder / name).write_bytes(archive.read(f"ml-1m/{name}"))
    write_ten_core(folder / "ratings.dat", folder / TEN_CORE)


def write_ten_core(ratings: Path, target: Path) -> None:
    """The ratings of 3 or more, of those users and films that are left with ten such each.

    They are shuffled, as the protocol has no use for time. So a row's history is a sample of its user's films.
    """
    with pa.input_stream(ratings) as file:
        rows = np.array(file.read().replace(b"::", b" ").split(), np.int64).reshape(-1, 4)
    rows = rows[rows[:, 2] >= 3]
    while not (kept := np.all([np.bincount(ids)[ids] >= 10 for ids in rows.T[:2]], 0)).all():
        rows = rows[kept]
    rows = np.random.default_rng(0).permutation(rows)
    pq.write_table(pa.table(dict(zip(("user", "item", "rating", "ts"), rows.T, strict=True))), target)


def _check_movietweetings(folder: Path) -> None:
    for name in ("ratings.dat", "movies.dat"):
        with (folder / name).open("rb") as file:
            if b"::" not in file.readline():
                raise ValueError(f"{name} does not hold MovieTweetings' records")


@dataclass(frozen=True)
class Dataset:
    credit: str
    url: str
    downloads: tuple[str, ...] = ()
    """Names under `url`. With none, the publisher wants a visit first; with no `url`, the data is simulated."""
    prepare: Callable[[Path], None] = lambda folder: None
    files: tuple[str, ...] = ()
    """What the folder holds in the end."""
    arguments: str = ""
    examples: dict[str, tuple[str, str]] = field(default_factory=dict)
    """Those beside its first, each with what sets it apart, and its arguments."""
    first: str | None = None
    """Its first example, if that has not its own name."""


YAMBDA = "https://huggingface.co/datasets/yandex/yambda/resolve/main"


DATASETS = {
    "movietweetings": Dataset(
        "MovieTweetings 100K, by Dooms, De Pessemier and Martens. MIT licence.",
        "https://raw.githubusercontent.com/sidooms/MovieTweetings/master/snapshots/100K",
        ("ratings.dat", "movies.dat"),
        _check_movietweetings,
        ("ratings.dat", "movies.dat"),
        examples={"movietweetings_rates": ("with point-in-time features", "")},
    ),
    "movielens": Dataset(
        "MovieLens-1M, by Harper and Konstan of GroupLens. For research only: see its README.",
        "https://files.grouplens.org/datasets/movielens",
        ("ml-1m.zip",),
        _unpack_movielens,
        (*MOVIELENS_FILES, TEN_CORE),
        " --date 2003-02-28",
        {
            "movielens_retrieval": ("to retrieve", " --date 2003-02-28"),
            "movielens_next_item": ("to predict the next film", ""),
        },
    ),
    "kuairand": Dataset(
        "KuaiRand-Pure, by Gao et al. of Kuaishou. CC BY-SA 4.0.",
        "https://zenodo.org/records/10439422/files",
        ("KuaiRand-Pure.tar.gz",),
        _unpack_kuairand,
        (*KUAIRAND_TABLES, "log"),
        examples={"kuairand_tasks": ("with point-in-time features", "")},
    ),
    "yambda": Dataset(
        "Yambda-50M, by Yandex. Apache 2.0.", YAMBDA, yambda.downloads("50m"), yambda.prepare, yambda.FILES
    ),
    "yambda-5b": Dataset(
        "Yambda-5B, by Yandex. Apache 2.0.",
        YAMBDA,
        yambda.downloads("5b"),
        yambda.prepare,
        yambda.FILES,
        " --end 1970-10-27",
        first="yambda_full",
    ),
    "yambda-simulated": Dataset(
        "Simulated events in the schema of Yandex's Yambda.", "", (), yambda.simulate, yambda.FILES, first="yambda"
    ),
    "criteo": Dataset(
        "The Display Advertising Challenge data, by Criteo, under Criteo's own terms.",
        "https://ailab.criteo.com/ressources/",
        files=("train.txt",),
        arguments=" --date 2014-06-01",
    ),
}


def get_dataset(name: str, folder: Path, mirror: str | None = None) -> dict[str, Any]:
    if name not in DATASETS:
        raise RecmillError(f'There is no data set "{name}". {did_you_mean(name, DATASETS, "data sets")}')
    dataset = DATASETS[name]
    say(dataset.credit)
    missing = [file for file in dataset.files if not (folder / file).exists()]
    obtainable = bool(dataset.downloads or not dataset.url)
    if missing and obtainable:
        _fetch(dataset, (mirror or dataset.url).rstrip("/"), folder, missing)
    elif missing:
        say(f"Read its terms and download it at {dataset.url}, then put {', '.join(missing)} in {folder}.")
    pipeline = place_pipeline(dataset.first or name, folder)
    say(f"Next: recmill run {shlex.quote(str(pipeline))}{dataset.arguments}")
    for example, (how, arguments) in dataset.examples.items():
        say(f"Or, {how}: recmill run {shlex.quote(str(place_pipeline(example, folder)))}{arguments}")
    return {"pipeline": str(pipeline), "ready": not missing or obtainable}


def _fetch(dataset: Dataset, url: str, folder: Path, missing: list[str]) -> None:
    """Works in a scratch folder, so that a broken download leaves nothing that looks like data."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".download-", dir=folder) as name:
        scratch = Path(name)
        for file in dataset.downloads:
            _download(f"{url}/{file}", scratch / PurePosixPath(file).name)
        try:
            dataset.prepare(scratch)
            if absent := [file for file in missing if not (scratch / file).exists()]:
                raise ValueError(f"it has no {absent[0]}")
        except (
            tarfile.TarError,
            zipfile.BadZipFile,
            pa.ArrowException,
            OSError,
            EOFError,
            ValueError,
            KeyError,
        ) as error:
            raise RecmillError(f"What came from {url} is not the data set: {str(error).splitlines()[0]}") from None
        for file in missing:
            (scratch / file).rename(folder / file)


def _download(url: str, target: Path) -> None:
    columns = (progress.TextColumn(target.name), progress.BarColumn(), progress.DownloadColumn())
    try:
        with urllib.request.urlopen(url, timeout=60) as answer, target.open("wb") as file:
            size = int(answer.headers.get("Content-Length", 0))
            with progress.Progress(*columns, console=console) as bar:
                task = bar.add_task("", total=size or None)
                while block := answer.read(2**20):
                    bar.advance(task, file.write(block))
            if file.tell() < size:
                raise OSError(f"it ended after {file.tell():,} of {size:,} bytes")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise RecmillError(f"Cannot download {url}: {error}. Try again, or give another place with --mirror.") from None
