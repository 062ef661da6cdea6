"""Items with the same codes are told apart by ordinals, or by another last code."""

from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import pairwise_distances

from tests.trainer.semantic.simulated import fit_on, items_of
from trainer.semantic.assignment import CodeAssignment
from trainer.semantic.collisions import bucket_ids, collision_ordinals, reassign_collisions


@given(st.lists(st.tuples(*[st.integers(0, 2)] * 3), min_size=1, max_size=40), st.integers(0, 10), st.integers(1, 3))
def test_collisions_are_handled_as_a_set_and_a_loop_would(rows, fixed, levels):
    rows = [row[:levels] for row in rows]
    assert collision_ordinals(np.array(rows)).tolist() == [rows[:n].count(row) for n, row in enumerate(rows)]
    distances, taken, expected = np.random.default_rng(5).random((len(rows), 5)), set(rows), list(rows)
    for n, row in enumerate(rows):
        free = [code for code in distances[n].argsort() if (*row[:-1], code) not in taken]
        if n >= fixed and row in rows[:n] and free:
            expected[n] = (*row[:-1], free[0])
            taken.add(expected[n])
    assert (
        list(map(tuple, reassign_collisions(np.array(rows), fixed, 5, lambda indices: distances[indices]))) == expected
    )


def test_buckets_stay_apart_where_the_sizes_multiply_past_64_bits():
    assert bucket_ids(np.array([[first, *[65_535] * 5] for first in (0, 1, 0)])).tolist() == [0, 1, 0]


def test_the_best_described_item_keeps_a_contested_code_and_another_takes_the_nearest_free():
    items = items_of(np.random.default_rng(6).normal(size=(60, 4)))
    quantizer = fit_on(items.vectors, codebooks=[4, 32])
    assignment = CodeAssignment.empty(quantizer).with_new_items(items, quantizer.quantize(items.vectors), reassign=True)
    rows = assignment.rows_of(items.ids)
    codes, nearest = assignment.codes[rows], assignment.nearest_codes[rows]
    residual = quantizer.scaler(items.vectors) - quantizer.codebooks[0][codes[:, 0]]
    distances, holders = (
        pairwise_distances(residual, quantizer.codebooks[1]),
        {tuple(c): n for n, c in enumerate(codes)},
    )
    moved = np.flatnonzero(codes[:, 1] != nearest[:, 1])
    assert len(holders) == 60 and len(moved) == 60 - len(Counter(map(tuple, nearest))) > 0
    for n in moved:
        assert distances[holders[tuple(nearest[n])]].min() < distances[n].min()
        assert all((codes[n, 0], code) in holders for code in np.flatnonzero(distances[n] < distances[n, codes[n, 1]]))
