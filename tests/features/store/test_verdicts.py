from datetime import date
from types import SimpleNamespace

from features.store.store import Store
from features.store.verdicts import VerdictLog

DAY = date(2025, 3, 1)


def built(content, files):
    return SimpleNamespace(day=DAY, content_fingerprint=content, own_input=(files, 1), spec_fingerprint="", sides=[])


def test_a_verdict_outlasts_a_rebuild_from_the_same_files_and_not_a_mending(tmp_path):
    first, restated, mended = built("a", "bad"), built("b", "bad"), built("c", "good")

    def verdicts():
        return VerdictLog(Store(str(tmp_path)), "test")

    def held():
        return [bool(verdicts().bad_days({DAY: each})[0]) for each in (first, restated, mended)]

    verdicts().record_check(first, "signal", ["shuffled"])
    verdicts().record_check(first, "signal", []), verdicts().record_check(first, "quality", [])
    assert held() == [True, True, False]
    verdicts().add(first, "person", "accepted")
    verdicts().record_check(restated, "quality", ["halved"])
    assert held() == [False] * 3 and verdicts().rejection(DAY, "b") is None

    verdicts().add(first, "person", "excluded")
    assert verdicts().bad_days({DAY: mended})[1]
    verdicts().add(first, "person", "accepted")
    assert verdicts().bad_days({DAY: mended}) == ({}, {})
