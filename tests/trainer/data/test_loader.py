import itertools
import threading

import pytest

from trainer.data.loader import ITEMS_AHEAD, Loader


def test_a_consumer_that_stops_has_always_asked_for_the_same_items():
    made, closed_on = [], []

    def numbers():
        try:
            for number in itertools.count():
                made.append(number)
                yield number
        finally:
            closed_on.append(threading.current_thread().name)

    with Loader(numbers()) as loader:
        assert list(itertools.islice(loader, 3)) == [0, 1, 2]
    assert (len(made), closed_on) == (3 + ITEMS_AHEAD, ["loader"])


def test_an_error_comes_after_the_items_before_it():
    with Loader(1 // number for number in (1, 0, 1)) as loader:
        assert next(loader) == 1
        with pytest.raises(ZeroDivisionError):
            next(loader)
        assert list(loader) == []
