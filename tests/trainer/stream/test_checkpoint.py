"""The stream's checkpoints, and the progress that they record."""

import numpy as np
import pytest

from features.runtime.errors import RecmillError
from tests.support.project import DAY4
from trainer.stream.checkpoint import StreamProgress


def test_the_error_names_the_damaged_file(streaming_shop):
    streaming_shop.send(streaming_shop.events(DAY4)[:100])
    streaming_shop.stream()
    for name in ("stream.json", "stream-user.safetensors", "dense.safetensors"):
        path = streaming_shop.newest_checkpoint / name
        intact = path.read_bytes()
        # In the JSON, the last digit of `time` changes, so that the file still parses.
        position = intact.index(b",", intact.index(b'"time"')) - 1 if name == "stream.json" else -1
        damaged = bytearray(intact)
        damaged[position] ^= 1
        path.write_bytes(damaged)
        with pytest.raises(RecmillError, match=f"{name}: it is damaged.*--restart"):
            streaming_shop.stream()
        path.write_bytes(intact)


def test_one_event_from_the_future_does_not_move_the_event_time():
    progress = StreamProgress(topic="events", offsets={}, time=0)
    for time in (5, 10**6, 6, 7, 8, 9, 10):
        progress.advance_time([np.array([time])])
    assert 5 <= progress.time <= 10
