"""Which deltas a server applies to reach the newest model."""

import pytest

from trainer.serving.stored.deltas import DeltaFile, plan_catch_up


def delta_files(text):
    """Each word is a delta's number, followed by `w` if it is whole and by `b` if it is of another lineage."""
    return [DeltaFile(int(word[0]), "b" if "b" in word else "a", "w" in word, 0) for word in text.split()]


@pytest.mark.parametrize(
    ("present", "applied", "reload", "to_apply", "missing"),
    [
        ("", "", False, "", None),
        ("", "2", True, "", None),
        ("1w 2 3", "", False, "1w 2 3", None),
        ("1w 2 3", "1w", False, "2 3", None),
        ("1w 2 3", "3", False, "", None),
        ("1w 2 3w 4", "1w", False, "3w 4", None),
        ("1w 2 4", "1w", False, "2", 3),
        ("1w 3w 4", "1w", True, "3w 4", None),
        ("2 3", "", False, "", 1),
        ("1w 2 3wb 4b", "2", True, "3wb 4b", None),
        ("1wb", "1w", True, "1wb", None),
    ],
)
def test_catching_up_skips_to_the_last_whole_delta_and_stops_at_a_gap(present, applied, reload, to_apply, missing):
    plan = plan_catch_up(delta_files(present), delta_files(applied)[0] if applied else None)
    assert (plan.reload, plan.files, plan.missing) == (reload, delta_files(to_apply), missing)
