"""Zero-collision hashing (ZCH): the map from an id's key, which is its hash, to a row of an embedding table.

- `layout`: a table's buckets and parts, and how a key is looked up in a map.
- `counts`: how often and when each key occurred.
- `policy`: the `zch:` settings, and their rules of admission and eviction.
- `placement`: the compiled loops that put keys into rows.
- `update`: one day's change to a map, and the move to a table of another size.
"""
