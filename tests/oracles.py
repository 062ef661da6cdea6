import numpy as np
import torch
from torchrec import JaggedTensor
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule


def torchrec_rows(owners, buckets, keys):
    """The row that torchrec's own module finds for each key in our map, or -1."""
    module = HashZchManagedCollisionModule(
        len(owners), torch.device("cpu"), buckets, is_inference=True, disable_fallback=True
    ).eval()
    module._hash_zch_identities.data.copy_(torch.tensor(owners)[:, None])
    features = {"f": JaggedTensor(torch.tensor(keys), lengths=torch.ones(len(keys), dtype=torch.int64))}
    found = module.remap(features)["f"]
    rows = np.full(len(keys), -1)
    rows[found.lengths().numpy() == 1] = found.values().numpy()
    return rows


def assert_torchrec_agrees(project, table, since=""):
    """For every day, and gives how many stored values had a row of their own and how many did not."""
    own = unknown = 0
    for day, manifest in project.store.manifests().items():
        if str(day) < since:
            continue
        record, stored = manifest.maps[table], project.rows(str(day))
        keys, rows = np.array(stored[f"{table}__key"]), np.array(stored[table])
        found = torchrec_rows(project.owners(str(day), table), record.buckets, keys)
        last_of_bucket = (keys % record.buckets + 1) * record.bucket_rows - 1
        np.testing.assert_array_equal(rows, np.where(found >= 0, found, last_of_bucket))
        own, unknown = own + (found >= 0).sum(), unknown + (found < 0).sum()
    return own, unknown
