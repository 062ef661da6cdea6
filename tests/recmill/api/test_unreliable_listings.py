"""Nothing is deleted, and no forgotten id comes back, because a listing failed or left something out.

The oracle is the same operation with correct listings. With a faulty listing it may keep more files, never fewer.
"""

import os
import shutil
from contextlib import suppress
from datetime import date
from pathlib import Path

import numpy as np
import pytest
from mlflow import MlflowClient
from mlflow.store.entities import PagedList

from features.io import locations
from features.io.locations import Location
from features.runtime.errors import RecmillError
from features.store.maintenance.orphan_files import clean_up_after_job
from features.store.maintenance.writer_lease import hold_writer_lease
from features.store.store import Store
from features.store.suppression import SuppressionList, last_finished_request
from recmill import environment
from recmill.api import commands
from recmill.api.gc import collect_garbage
from tests.support.faults.unreliable_listings import WRONG_ANSWERS, ListingFault, UnreliableListings
from tests.support.project import DAY1, DAY2, DAY3, DAY4, Project
from trainer.checkpoint.records import CheckpointRecords
from trainer.tracking.logged_model import saved_model
from trainer.tracking.registry import Registry

LEFTOVER = f"features/dt={DAY1}/part-00000-0123456789ab0-abcdef.parquet"


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(locations, "RETRY_PAUSES", (0,))
    monkeypatch.setattr("features.store.maintenance.writer_lease.random.random", lambda: 0)
    monkeypatch.setattr(UnreliableListings, "fault", ListingFault())


@pytest.fixture(scope="module")
def used_project(shared_shop, build_once):
    """Two champions and a third checkpoint, a model that lags behind, and a day at its third manifest."""

    def build(folder):
        project = shared_shop.copy_to(folder)
        for end in (DAY2, DAY3):
            project.train(end=end)
            commands.promote(project.load(), force=True)
        project.train()
        lagging = folder / "store/checkpoints/lagging"
        shutil.copytree(folder / "store/checkpoints/test", lagging)
        (lagging / "_checkpoint-000003.json").unlink()
        for _ in range(2):
            manifest = project.manifest(DAY4)
            project.store.commit(manifest.model_copy(update={"number": manifest.number + 1}))
        project.gc()
        project.write(f"store/{LEFTOVER}", "x")

    return Project.from_folder(build_once("shop_with_three_versions", build))


def relative_files(root):
    return {str(path.relative_to(root)) for path in root.rglob("*") if path.is_file() and "_writers" not in path.parts}


def assert_faults_remove_no_more(original, root, operation):
    """Asserts that no listing fault makes `operation` remove more files than it does with correct listings.

    Each run starts from a new copy of `original` at `root`. Returns the files removed with correct listings.
    """

    def surviving_files(fault):
        shutil.rmtree(root, ignore_errors=True)
        shutil.copytree(original, root, copy_function=os.link)
        UnreliableListings.fault = fault
        with suppress(RecmillError, OSError):
            operation()
        return relative_files(root) & before

    before = relative_files(original)
    no_fault = ListingFault()
    needed_files = surviving_files(no_fault)
    answers = list(WRONG_ANSWERS)
    faults = [
        ListingFault(answer, at)
        for at in range(len(no_fault.listed))
        for answer in {"empty", answers[at % len(answers)]}
    ]
    faults += [
        ListingFault(answer, folder=folder) for folder in set(no_fault.listed) for answer in ("empty", "no records")
    ]
    faults += [
        ListingFault(hidden=(str(root / name),)) for name in before if name.endswith(".json") or "_pinned" in name
    ]
    for fault in faults:
        assert needed_files - surviving_files(fault) == set(), (
            f"{fault.answer}, {fault.at}, {fault.folder}, {fault.hidden}"
        )
    return before - needed_files


@pytest.mark.slow
def test_gc_removes_no_more_under_any_faulty_listing(used_project, tmp_path, monkeypatch):
    monkeypatch.setattr(environment, "can_score", lambda: False)  # so that the store's pins decide
    pipeline = used_project.load(f"store=unreliable://{tmp_path}/store", "retention={days: 1, checkpoints: 1}")
    removed = assert_faults_remove_no_more(
        used_project.folder / "store", tmp_path / "store", lambda: collect_garbage(pipeline)
    )
    assert LEFTOVER in removed
    assert {name[9:22] for name in removed if name.startswith("features/")} == {f"dt={DAY1}"}


@pytest.mark.slow
def test_cleaning_up_after_a_dead_job_removes_no_more_under_any_faulty_listing(used_project, tmp_path):
    def operation():
        store = Store(f"unreliable://{tmp_path}/store")
        with hold_writer_lease(store.root, "fg") as lease:
            # The first of the two dead jobs had committed all four days.
            lease.replaces = [used_project.manifest(DAY1).job.id, "0123456789ab"]
            clean_up_after_job(store, lease)

    assert assert_faults_remove_no_more(used_project.folder / "store", tmp_path / "store", operation) == {LEFTOVER}


def test_pruning_checkpoints_removes_no_more_under_any_faulty_listing(used_project, tmp_path):
    shutil.copytree(used_project.folder / "store/checkpoints/test", original := tmp_path / "original")
    max(original.glob("_pinned/*")).unlink()
    settings = used_project.load().train

    def operation():
        for entry in CheckpointRecords(Location.of(f"unreliable://{tmp_path}/test")).removable(settings, keep_last=1):
            entry.remove()

    assert {name[:6] for name in assert_faults_remove_no_more(original, tmp_path / "test", operation)} == {
        "_check",
        "000002",
    }


def test_the_suppression_list_is_read_whole(tmp_path):
    root = Location.of(f"unreliable://{tmp_path}")
    suppression = SuppressionList()
    for key in (1, 2, 3):
        suppression = suppression.store_request(root, {("id", "user"): np.array([key])})
        suppression.finish(root)
    for answer in WRONG_ANSWERS.keys() - {"error"}:
        UnreliableListings.fault = ListingFault(answer, folder=f"{tmp_path}/suppressed")
        stored = SuppressionList.read(root)
        assert (list(stored.keys_of("id", "user")), stored.finished, last_finished_request(root)) == (
            [1, 2, 3],
            True,
            3,
        )
    with pytest.raises(RecmillError, match="has a request 000001 that this job had not seen"):
        SuppressionList().store_request(root, {("id", "user"): np.array([4])})
    UnreliableListings.fault = ListingFault()
    (tmp_path / "suppressed/000002-00000.parquet").unlink()
    with pytest.raises(RecmillError, match="000002-00000.parquet is missing"):
        SuppressionList.read(root)


def test_no_lease_is_taken_while_other_leases_cannot_be_seen(tmp_path):
    root = Location.of(f"unreliable://{tmp_path}")
    with hold_writer_lease(root, "fg"):
        UnreliableListings.fault = ListingFault(folder=f"{tmp_path}/_writers")
        with pytest.raises(RecmillError, match="listings leave out new files"), hold_writer_lease(root, "gc"):
            pass


def test_committing_over_a_day_whose_manifest_is_unlisted_removes_no_files(used_project, tmp_path):
    shutil.copytree(used_project.folder / "store", tmp_path / "store")
    store = Store(f"unreliable://{tmp_path}/store")
    before = relative_files(tmp_path / "store")
    stored = store.manifests()[date.fromisoformat(DAY4)]
    job = stored.job.model_copy(update={"id": "ba9876543210"})
    first_revision = stored.model_copy(update={"number": 1, "files": [], "job": job})
    with pytest.raises(RecmillError, match="Another job committed"):
        store.commit(first_revision)
    UnreliableListings.fault = ListingFault(hidden=(str(tmp_path / f"store/features/dt={DAY4}/{stored.file_name}"),))
    store.commit(first_revision)
    store.remove_replaced_files(first_revision)
    assert relative_files(tmp_path / "store") > before


def test_gc_says_why_it_removes_nothing_and_accepts_a_day_deleted_by_hand(shop):
    (shop.folder / f"store/features/dt={DAY4}/_manifest-000001.json").unlink()
    before = shop.store_snapshot()
    with pytest.raises(RecmillError, match=f"dt={DAY4} shows no manifest.*recmill fg --date {DAY4}"):
        shop.gc()
    assert shop.store_snapshot() == before
    shutil.rmtree(shop.folder / f"store/features/dt={DAY4}")
    assert shop.gc()["files"] == 2  # its maps


def test_gc_leaves_the_store_of_a_pipeline_with_another_source(shop):
    before = shop.store_snapshot()
    with pytest.raises(RecmillError, match="has the days of the pipeline test"):
        shop.gc("name=other", "source.path=other/{dt}", "retention.days=1")
    assert shop.store_snapshot() == before


def test_a_failed_export_leaves_a_folder_that_only_seemed_empty(tmp_path):
    (tmp_path / "mine.txt").write_text("x")
    UnreliableListings.fault = ListingFault(folder=str(tmp_path))
    with pytest.raises(RecmillError), saved_model(Location.of(f"unreliable://{tmp_path}")):
        raise RecmillError("The export failed its check.")
    assert relative_files(tmp_path) == {"mine.txt"}


@pytest.mark.slow
def test_versions_and_their_checkpoints_outlast_an_empty_search(used_project, tmp_path, monkeypatch):
    project = used_project.copy_to(tmp_path)
    searches = []
    retention = "retention={versions: 1, checkpoints: 1}"

    def search(client, *arguments, real_search=MlflowClient.search_model_versions, **options):
        searches.append(arguments)
        if len(searches) - 1 in empty_searches:
            return PagedList([], None)
        return real_search(client, *arguments, **options)

    monkeypatch.setattr(MlflowClient, "search_model_versions", search)
    empty_searches = ()
    project.gc(retention)
    needed_files = relative_files(tmp_path)
    for empty_searches in (*([at] for at in range(len(searches))), range(1000)):
        searches.clear()
        assert project.gc(retention)["expired_versions"] == [], empty_searches
        assert relative_files(tmp_path) == needed_files, empty_searches
    empty_searches = ()
    assert len(Registry(project.load()).versions()) == 3


def test_checkpoints_stay_pinned_when_mlflows_database_is_missing(used_project, tmp_path):
    project = used_project.copy_to(tmp_path)
    Path(project.folder, "mlflow.db").unlink()
    project.gc("retention.checkpoints=1")
    assert len(list(project.folder.glob("store/checkpoints/test/0*"))) == 3
