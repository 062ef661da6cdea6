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

FIRST_L2, FADING_ROWS, FEW_FIELDS = 0.2, 100_000, 6


def default_l2(trained_rows: int, fields: int) -> float:
    """For each id of a batch, after this many rows. A row sums it over its fields, so with many it is less."""
    return FIRST_L2 / math.sqrt((1 + trained_rows / FADING_ROWS) * max(1, fields / FEW_FIELDS))


def penalty_shares(batch: PackedBatch) -> np.ndarray:
    """[rows, fields]: 1 over the number of times that the field has the id in this batch, as a mean over each bag."""
    shares = np.zeros((len(batch.keys), len(batch)), np.float32)
    for field, of_field in enumerate(shares):
        offsets = batch.offsets[field * len(batch) : (field + 1) * len(batch) + 1]
        distinct, places = unique_with_inverse(batch.ids[offsets[0] : offsets[-1]])
        _mean_inverse_counts(places, len(distinct), offsets - offsets[0], of_field)
    return shares.T


@compiled
def _mean_inverse_counts(places: np.ndarray, distinct: int, offsets: np.ndarray, means: np.ndarray) -> None:
    counts = np.zeros(distinct, np.int64)
    for place in places:
        counts[place] += 1
    for bag in range(len(means)):
        for at in range(offsets[bag], offsets[bag + 1]):
            means[bag] += 1 / (counts[places[at]] * (offsets[bag + 1] - offsets[bag]))
