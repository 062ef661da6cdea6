import pytest

from recmill import RecmillError
from tests.support.checkpoints import checkpoint_records
from tests.support.project import DAY4


def test_a_damaged_file_of_a_streams_checkpoint_is_named(live):
    live.send(live.events(DAY4)[:100])
    live.stream()
    folder = live.checkpoints / checkpoint_records(live, live.checkpoints)[-1]["folder"]
    for name in ("stream.json", "stream-user.safetensors", "dense.safetensors"):
        sound = (folder / name).read_bytes()
        last_digit = sound.index(b",", sound.index(b'"time"')) - 1 if name == "stream.json" else len(sound) - 1
        (folder / name).write_bytes(sound[:last_digit] + bytes([sound[last_digit] ^ 1]) + sound[last_digit + 1 :])
        with pytest.raises(RecmillError, match=f"{name}: it is damaged.*--restart"):
            live.stream()
        (folder / name).write_bytes(sound)
