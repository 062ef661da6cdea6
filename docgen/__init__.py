"""Generates the manual's reference pages and the pipeline file's JSON Schema. Run it with `make docs`.

- `keys`: reads the keys of a pydantic model, each described by the docstring under its field.
- `inventory`: lists the top-level keys, the feature types and the model types.
- `schema`: makes `recmill/pipeline.schema.json`.
- `pages`: makes the generated pages of `docs/reference/`.
- `root_pages`: a hook for MkDocs.

The results are committed. Making them needs torch and `airflow_dags`, which an installed recmill may lack.
"""
