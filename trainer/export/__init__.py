"""Turns a checkpoint into the files that `trainer.serving` scores with, holding only a piece of a table at a time.

- `source`: what an export is made from.
- `tables`, `dense_program`, `state_files`, `items`: its embedding tables, its compiled dense model, its side tables and
  point-in-time state, and a retrieval model's items and index.
- `writing`: writes all of those. `check`: compares the result with the checkpoint.
- `refresh`: gives an existing export newer side tables and state.
"""
