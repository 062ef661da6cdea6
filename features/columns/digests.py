"""A digest of a table's values, by which a job tells whether a recomputed table has changed."""

import hashlib

import numpy as np
import pyarrow as pa

from features.columns.hashing import hash_texts
from features.columns.ragged import Ragged


def table_digest(rows: pa.Table) -> str:
    """Returns the SHA-256 of the values in hex. It depends neither on the columns' order nor on their chunking."""
    digest = hashlib.sha256()
    for name in sorted(rows.column_names):
        cells = Ragged.leaves(rows[name])
        values = hash_texts(cells.values) if cells.values.type == pa.string() else cells.values.to_numpy()
        digest.update(name.encode())
        if (cells.lengths != 1).any():
            digest.update(cells.lengths.data)
        digest.update(values.view(np.uint8).data)
    return digest.hexdigest()
