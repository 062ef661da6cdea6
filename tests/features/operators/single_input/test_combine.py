"""`combine` on worked examples."""

from tests.features.operators.computing import compute_feature


def test_a_mean_leaves_out_missing_numbers():
    assert compute_feature({"type": "combine", "combiner": "mean", "default": -1}, x=[[1, 2, None], []]) == [1.5, -1]


def test_words_count_by_the_value_map_and_a_sum_is_truncated_to_an_id():
    feature = {"type": "combine", "value_map": {"a": 1.4}, "num_buckets": 9}
    assert compute_feature(feature, x=[["a", "z", "a"], ["z"]]) == [2, None]
