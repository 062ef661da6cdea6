"""Layers that models of every family use.

- `mlp`: stacks of linear layers.
- `sequence_encoders`, `number_embeddings`, `feature_selection`: optional parts between the tables and a model.
- `input_encoder`: assembles those parts as the `model:` section says.
"""
