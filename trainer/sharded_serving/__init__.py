"""Serves a model whose tables are sharded over devices (`--memory`, `--devices`). Unlike `serving`, it needs torchrec.

placement  which rows of which table each device holds
shard      one device's rows, in torchrec's quantized modules
tables     routes ids to the shards, and adds up their sums
devices    parses the two options into the `TableSharder` that a `Scorer` takes
"""
