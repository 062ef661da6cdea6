"""The tags that identify a run's holdout, which must stay as released versions wrote them."""

from datetime import date
from types import SimpleNamespace

import pytest

from features.runtime.sections import fingerprint
from trainer.config.segments import Segment, Split
from trainer.tracking.holdout_tags import holdout_tags

DAY = date(2025, 3, 4)


@pytest.mark.parametrize(
    ("segment", "released_texts"),
    [
        (Segment(DAY, (5, 7)), ["Segment(day=datetime.date(2025, 3, 4), start=(5, 7), stop=None)", "content"]),
        (
            Segment(DAY, split=Split(0.1, 0.0, 3, "user", (DAY, DAY)), part="test"),
            [
                "Segment(day=datetime.date(2025, 3, 4), start=None, stop=None)",
                "content",
                "Split(test=0.1, validation=0.0, seed=3, by='user', "
                "days=(datetime.date(2025, 3, 4), datetime.date(2025, 3, 4)))",
            ],
        ),
    ],
)
def test_a_holdout_keeps_its_released_fingerprint(segment, released_texts):
    tags = holdout_tags([segment], {DAY: SimpleNamespace(content_fingerprint="content")})
    assert tags == {"holdout": fingerprint([released_texts]), "holdout_to": "2025-03-04"}


def test_a_fingerprint_refuses_to_depend_on_a_repr():
    with pytest.raises(TypeError, match="repr of Segment"):
        fingerprint([Segment(DAY)])
