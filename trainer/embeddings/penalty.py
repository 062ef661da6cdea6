"""The default L2 penalty on embeddings: strong for ids with few events, and next to nothing for those with many.

A fixed penalty for each event never fades beside the evidence, and wipes out interactions that the data would show. So
an id is penalised once in a batch, however many rows have it, and less as the model trains on more rows. Both follow
from the global batch and the step, so there is no state to store, and sharding makes no difference.
"""

import math

import numpy as np

from features.runtime.compiled import compiled
from trainer.batch.packed_batch import PackedBatch
from trainer.kernels.embedding_bags import unique_with_inverse

INITIAL_L2 = 0.2
"""The default L2 penalty on embeddings at the start of training. It decays with the rows trained on."""
DECAY_ROWS = 100_000
"""After about this many rows, the penalty falls with the square root of the rows trained on."""
FULL_PENALTY_FIELDS = 6
"""A row's penalty is a sum over its fields, so with more fields than this each gets less."""


def default_l2(trained_rows: int, fields: int) -> float:
    """Returns the L2 coefficient for each distinct id of a batch, once the model has trained on this many rows."""
    return INITIAL_L2 / math.sqrt((1 + trained_rows / DECAY_ROWS) * max(1, fields / FULL_PENALTY_FIELDS))


def penalty_shares(batch: PackedBatch) -> np.ndarray:
    """Returns [rows, fields]: for each bag, the mean over its ids of 1 / the id's count in that field of the batch."""
    shares = np.zeros((len(batch.keys), len(batch)), np.float32)
    for field in range(len(shares)):
        offsets = batch.offsets[field * len(batch) : (field + 1) * len(batch) + 1]
        _, distinct_of_id = unique_with_inverse(batch.ids[offsets[0] : offsets[-1]])
        shares[field] = mean_inverse_counts(distinct_of_id, np.bincount(distinct_of_id), offsets - offsets[0])
    return shares.T


@compiled
def mean_inverse_counts(distinct_of_id: np.ndarray, counts: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Returns each bag's mean of 1 / count, given which distinct id each id is, and the counts of those."""
    means = np.zeros(len(offsets) - 1, np.float32)
    for bag in range(len(means)):
        for position in range(offsets[bag], offsets[bag + 1]):
            means[bag] += 1 / (counts[distinct_of_id[position]] * (offsets[bag + 1] - offsets[bag]))
    return means
