"""`bool_mask` on worked examples."""

from tests.features.operators.computing import compute_feature


def test_bool_mask_keeps_the_ids_at_which_the_mask_is_true():
    feature = {"type": "bool_mask", "num_buckets": 9}
    assert compute_feature(feature, x=[[1, None, 3], [4], None], mask=[[1, 1, 1], [0], [1]]) == [[1, 3], [], []]


def test_the_numbers_that_it_keeps_can_be_bucketized():
    feature = {"type": "bool_mask", "boundaries": [2], "default": None}
    assert compute_feature(feature, x=[[1.5, 2.5]], mask=[[False, True]]) == [[1]]
