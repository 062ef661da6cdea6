"""A digest of a table's values, however its buffers happen to be cut."""

import hashlib

import numpy as np
import pyarrow as pa

from features.columns.hashing import hash_texts
from features.columns.ragged import Ragged


def table_digest(rows: pa.Table) -> str:
    digest = hashlib.sha256()
    for name in sorted(rows.column_names):
        cells = Ragged.leaves(rows[name])
        values = hash_texts(cells.values) if cells.values.type == pa.string() else cells.values.to_numpy()
        digest.update(name.encode())
        digest.update(b"" if (cells.lengths == 1).all() else cells.lengths.data)
        digest.update(values.view(np.uint8).data)
    return digest.hexdigest()
