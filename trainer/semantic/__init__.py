"""Semantic ids: a few short codes for each item. Similar items share their first codes. `job` runs the command.

- `inputs` reads the items' vectors, and `quantizer` turns vectors into codes.
- `fitting` fits a quantizer, by `kmeans` or by `vae` and `vae_training`.
- `assignment` holds every item's codes, and `collisions` tells apart items that have the same codes.
- `fit_file` stores a quantizer with its assignment, and `drift` checks that a stored fit suits new vectors.
- `code_table` writes the parquet table that users join, and `report` measures the codebooks.
"""
