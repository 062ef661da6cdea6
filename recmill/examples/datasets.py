"""`recmill data get`: public data sets, from their publishers, laid out as the example pipelines expect."""

import http.client
import shlex
import shutil
import tarfile
import tempfile
import urllib.request
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import csv
from rich import progress

from features.runtime.console import console, say
from features.runtime.errors import RecmillError, did_you_mean
from recmill.examples import yambda
from recmill.examples.pipeline_files import copy_example_pipeline

KUAIRAND_LOG = "log_standard_4_22_to_5_08_pure.csv"
KUAIRAND_TABLES = ("user_features_pure.csv", "video_features_basic_pure.csv")
KUAIRAND_FIRST_DAY = 20220425
MOVIELENS_FILES = ("ratings.dat", "users.dat", "movies.dat", "README")
TEN_CORE = "ten_core.parquet"
"""The file with the 10-core of the ratings: the users and items that have at least ten."""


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
    """Writes MovieLens' 10-core: the ratings of 3 or more, among users and films that each have ten of those.

    The rows are shuffled, as the published protocol ignores time. So a row's history is a sample of its user's films.
    """
    with pa.input_stream(ratings) as file:
        rows = np.array(file.read().replace(b"::", b" ").split(), np.int64).reshape(-1, 4)
    rows = rows[rows[:, 2] >= 3]  # the columns are user, item, rating and time
    while not (in_core := np.all([np.bincount(ids)[ids] >= 10 for ids in rows.T[:2]], 0)).all():
        rows = rows[in_core]
    rows = np.random.default_rng(0).permutation(rows)
    pq.write_table(pa.table(dict(zip(("user", "item", "rating", "ts"), rows.T, strict=True))), target)


def _check_movietweetings(folder: Path) -> None:
    for name in ("ratings.dat", "movies.dat"):
        with (folder / name).open("rb") as file:
            if b"::" not in file.readline():
                raise ValueError(f"{name} does not hold MovieTweetings' records")


class Example(NamedTuple):
    """A pipeline file in this folder, without its suffix, and the options that `recmill run` needs with it."""

    name: str
    run_options: str = ""
    purpose: str = ""


@dataclass(frozen=True)
class PublicDataset:
    """Where a data set comes from, and how its download becomes the files that its example pipelines read."""

    credit: str
    url: str
    """Empty for simulated data."""
    files: tuple[str, ...]
    """The files that the folder holds once the data set is prepared."""
    examples: list[Example]
    downloads: tuple[str, ...] = ()
    """Paths under `url`. Empty if users must accept the publisher's terms and download it themselves."""
    prepare: Callable[[Path], None] = lambda folder: None
    """Turns the downloads in a folder into `files`."""


YAMBDA_URL = "https://huggingface.co/datasets/yandex/yambda/resolve/main"


DATASETS = {
    "movietweetings": PublicDataset(
        credit="MovieTweetings 100K, by Dooms, De Pessemier and Martens. MIT licence.",
        url="https://raw.githubusercontent.com/sidooms/MovieTweetings/master/snapshots/100K",
        downloads=("ratings.dat", "movies.dat"),
        prepare=_check_movietweetings,
        files=("ratings.dat", "movies.dat"),
        examples=[Example("movietweetings"), Example("movietweetings_rates", purpose="with point-in-time features")],
    ),
    "movielens": PublicDataset(
        credit="MovieLens-1M, by Harper and Konstan of GroupLens. For research only: see its README.",
        url="https://files.grouplens.org/datasets/movielens",
        downloads=("ml-1m.zip",),
        prepare=_unpack_movielens,
        files=(*MOVIELENS_FILES, TEN_CORE),
        examples=[
            Example("movielens", " --date 2003-02-28"),
            Example("movielens_retrieval", " --date 2003-02-28", purpose="to retrieve"),
            Example("movielens_next_item", purpose="to predict the next film"),
        ],
    ),
    "kuairand": PublicDataset(
        credit="KuaiRand-Pure, by Gao et al. of Kuaishou. CC BY-SA 4.0.",
        url="https://zenodo.org/records/10439422/files",
        downloads=("KuaiRand-Pure.tar.gz",),
        prepare=_unpack_kuairand,
        files=(*KUAIRAND_TABLES, "log"),
        examples=[Example("kuairand"), Example("kuairand_tasks", purpose="with point-in-time features")],
    ),
    "yambda": PublicDataset(
        credit="Yambda-50M, by Yandex. Apache 2.0.",
        url=YAMBDA_URL,
        downloads=yambda.downloads("50m"),
        prepare=yambda.prepare,
        files=yambda.FILES,
        examples=[Example("yambda")],
    ),
    "yambda-5b": PublicDataset(
        credit="Yambda-5B, by Yandex. Apache 2.0.",
        url=YAMBDA_URL,
        downloads=yambda.downloads("5b"),
        prepare=yambda.prepare,
        files=yambda.FILES,
        examples=[Example("yambda_full", " --end 1970-10-27")],
    ),
    "yambda-simulated": PublicDataset(
        credit="Simulated events in the schema of Yandex's Yambda.",
        url="",
        prepare=yambda.simulate,
        files=yambda.FILES,
        examples=[Example("yambda")],
    ),
    "criteo": PublicDataset(
        credit="The Display Advertising Challenge data, by Criteo, under Criteo's own terms.",
        url="https://ailab.criteo.com/ressources/",
        files=("train.txt",),
        examples=[Example("criteo", " --date 2014-06-01")],
    ),
}


def get_dataset(name: str, folder: Path, mirror: str | None = None) -> dict[str, Any]:
    """Downloads what `folder` lacks of a data set, and puts its example pipelines there."""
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
    pipelines = [copy_example_pipeline(example.name, folder) for example in dataset.examples]
    for example, pipeline in zip(dataset.examples, pipelines, strict=True):
        opening = f"Or, {example.purpose}" if example.purpose else "Next"
        say(f"{opening}: recmill run {shlex.quote(str(pipeline))}{example.run_options}")
    return {"pipeline": str(pipelines[0]), "ready": not missing or obtainable}


def _fetch(dataset: PublicDataset, url: str, folder: Path, missing: list[str]) -> None:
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
        with urllib.request.urlopen(url, timeout=60) as response, target.open("wb") as file:
            size = int(response.headers.get("Content-Length", 0))
            with progress.Progress(*columns, console=console) as bar:
                task = bar.add_task("", total=size or None)
                while block := response.read(2**20):
                    bar.advance(task, file.write(block))
            if file.tell() < size:
                raise OSError(f"it ended after {file.tell():,} of {size:,} bytes")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise RecmillError(f"Cannot download {url}: {error}. Try again, or give another place with --mirror.") from None
