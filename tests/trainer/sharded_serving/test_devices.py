"""Values of --memory and --devices that cannot be used are refused."""

import pytest

import recmill
from recmill import RecmillError


def test_unusable_memory_and_devices_are_refused(exports):
    for options, message in [
        ({"memory": ["150KiB", "1KiB"]}, "does not fit"),
        ({"memory": ["1KiB"]}, "dense part alone"),
        ({"memory": [1, 1], "devices": ["cpu"]}, "2 sizes and --devices has 1"),
        ({"devices": ["cpu", "cuda:99"]}, "no cuda:99"),
        ({"devices": ["tpu"]}, '"tpu" is not a device'),
        ({"memory": [1, -1]}, '"-1" is not a size'),
        ({"memory": [0, 0]}, "At least one device"),
    ]:
        with pytest.raises(RecmillError, match=message):
            recmill.load_model(exports["fp32"], **options)
