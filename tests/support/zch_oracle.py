"""Checks the store's ZCH maps against torchrec's own hash module."""

import numpy as np
import torch
from torchrec import JaggedTensor
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule


def torchrec_rows(row_keys, bucket_count, keys):
    """Returns the row that torchrec finds for each of `keys`, or -1. `row_keys` is the map: the key of each row."""
    module = HashZchManagedCollisionModule(
        len(row_keys), torch.device("cpu"), bucket_count, is_inference=True, disable_fallback=True
    ).eval()
    module._hash_zch_identities.data.copy_(torch.tensor(row_keys)[:, None])
    features = {"f": JaggedTensor(torch.tensor(keys), lengths=torch.ones(len(keys), dtype=torch.int64))}
    remapped = module.remap(features)["f"]
    rows = np.full(len(keys), -1)
    rows[remapped.lengths().numpy() == 1] = remapped.values().numpy()
    return rows


def assert_torchrec_agrees(project, table, since=""):
    """Checks each stored day from `since` on. Returns how many values had a row, and how many had none."""
    with_row = without_row = 0
    for day, manifest in project.store.manifests().items():
        if str(day) < since:
            continue
        record = manifest.maps[table]
        stored = project.stored_columns(str(day))
        keys = np.array(stored[f"{table}__key"])
        expected = torchrec_rows(project.zch_row_keys(str(day), table), record.buckets, keys)
        oov_rows = (keys % record.buckets + 1) * record.bucket_rows - 1  # the last row of each key's bucket
        np.testing.assert_array_equal(stored[table], np.where(expected >= 0, expected, oov_rows))
        with_row += (expected >= 0).sum()
        without_row += (expected < 0).sum()
    return with_row, without_row
