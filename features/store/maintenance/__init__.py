"""Who may write to a store, and what may be deleted from it.

- `writer_lease`, `ownership`: one writer at a time, and one source to a store.
- `retention`: which days' rows and state have expired.
- `orphan_files`: finds and removes the files that no manifest names.
- `row_deletion`: removes rows from a parquet file in place.
"""
