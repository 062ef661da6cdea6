"""Items with the same codes are told apart by ordinals, or by another last code."""

from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import pairwise_distances

from tests.trainer.semantic.simulated import as_item_vectors, fit_on
from trainer.semantic.assignment import CodeAssignment
from trainer.semantic.collisions import bucket_ids, collision_ordinals, reassign_collisions


@given(st.lists(st.tuples(*[st.integers(0, 2)] * 3), min_size=1, max_size=40), st.integers(0, 10), st.integers(1, 3))
def test_ordinals_and_reassignment_match_a_naive_loop(item_codes, fixed_count, level_count):
    item_codes = [codes[:level_count] for codes in item_codes]
    earlier_duplicates = [item_codes[:item].count(codes) for item, codes in enumerate(item_codes)]
    assert collision_ordinals(np.array(item_codes)).tolist() == earlier_duplicates

    distances = np.random.default_rng(5).random((len(item_codes), 5))
    taken = set(item_codes)
    expected = list(item_codes)
    for item, codes in enumerate(item_codes):
        free_last_codes = [code for code in distances[item].argsort() if (*codes[:-1], code) not in taken]
        if item >= fixed_count and codes in item_codes[:item] and free_last_codes:
            expected[item] = (*codes[:-1], free_last_codes[0])
            taken.add(expected[item])
    reassigned = reassign_collisions(np.array(item_codes), fixed_count, 5, lambda indices: distances[indices])
    assert list(map(tuple, reassigned)) == expected


def test_buckets_stay_apart_where_the_sizes_multiply_past_64_bits():
    assert bucket_ids(np.array([[first, *[65_535] * 5] for first in (0, 1, 0)])).tolist() == [0, 1, 0]


def test_the_best_described_item_keeps_a_contested_code_and_another_takes_the_nearest_free():
    items = as_item_vectors(np.random.default_rng(6).normal(size=(60, 4)))
    quantizer = fit_on(items.vectors, codebooks=[4, 32])
    assignment = CodeAssignment.empty(quantizer).with_new_items(items, quantizer.quantize(items.vectors), reassign=True)
    rows = assignment.rows_of(items.ids)
    codes = assignment.codes[rows]
    nearest = assignment.nearest_codes[rows]
    residual = quantizer.scaler(items.vectors) - quantizer.codebooks[0][codes[:, 0]]
    distances = pairwise_distances(residual, quantizer.codebooks[1])
    item_by_codes = {tuple(c): n for n, c in enumerate(codes)}
    moved = np.flatnonzero(codes[:, 1] != nearest[:, 1])
    assert len(item_by_codes) == 60 and len(moved) == 60 - len(Counter(map(tuple, nearest))) > 0
    for n in moved:
        assert distances[item_by_codes[tuple(nearest[n])]].min() < distances[n].min()
        assert all(
            (codes[n, 0], code) in item_by_codes for code in np.flatnonzero(distances[n] < distances[n, codes[n, 1]])
        )
