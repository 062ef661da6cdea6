"""Which verdicts still apply once a day has been built again."""

from datetime import date
from types import SimpleNamespace

import pytest

from features.store.store import Store
from features.store.verdicts import VerdictLog

DAY = date(2025, 3, 1)


def manifest(rows, files):
    return SimpleNamespace(day=DAY, content_fingerprint=rows, own_input=(files, 1), spec_fingerprint="", sides=[])


ORIGINAL = manifest(rows="a", files="bad")
REBUILT = manifest(rows="b", files="bad")
REPAIRED = manifest(rows="c", files="good")


@pytest.fixture
def read_log(tmp_path):
    """A function that rereads the verdict log, in which ORIGINAL was found broken and then passed both checks."""

    def read():
        return VerdictLog(Store(str(tmp_path)), "test")

    read().record_check(ORIGINAL, "signal", ["shuffled"])
    read().record_check(ORIGINAL, "signal", [])
    read().record_check(ORIGINAL, "quality", [])
    return read


def blocks_training(log):
    return [bool(log.bad_days({DAY: build}).blocking) for build in (ORIGINAL, REBUILT, REPAIRED)]


def test_a_broken_day_stays_so_until_it_is_built_from_other_files(read_log):
    assert blocks_training(read_log()) == [True, True, False]


def test_accepting_a_day_overrules_the_gates_even_after_a_rebuild(read_log):
    read_log().add(ORIGINAL, "person", "accepted")
    read_log().record_check(REBUILT, "quality", ["halved"])
    assert blocks_training(read_log()) == [False] * 3
    assert read_log().rejection(DAY, "b") is None


def test_an_exclusion_applies_to_any_rows_until_the_day_is_accepted(read_log):
    read_log().add(ORIGINAL, "person", "accepted")
    read_log().add(ORIGINAL, "person", "excluded")
    assert read_log().bad_days({DAY: REPAIRED}).skipped
    read_log().add(ORIGINAL, "person", "accepted")
    assert read_log().bad_days({DAY: REPAIRED}) == ({}, {})
