"""Turns a checkpoint into the files that `trainer.serving` scores with, holding only a piece of a table at a time.

- `source`: what an export is made from.
- `tables`, `dense_program`, `state_files`: its embedding tables, its compiled dense model, and its side tables and
  point-in-time state.
- `exporter`: what a model family adds to those. `items`: the retrieval families' items and index.
- `writing`: writes all of those. `check`: compares the result with the checkpoint.
- `refresh`: gives an existing export newer side tables and state.
"""
