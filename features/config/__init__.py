"""The data sections of the pipeline file, as validated pydantic models.

- `pipeline_file`: reads the YAML and applies `--set`.
- `source`, `outcomes`, `catalogue`: one section each.
- `feature_parsing`, `feature_graph`, `feature_checks`, `feature_set`: the `features:` section, from single entries up
  to `FeatureSet`.
- `id_columns`: checks and normalizes the raw columns that hold ids.
- `features_from`: a pipeline that trains on another's store.
- `spec_diff`: compares the settings that two days, or a day and a model, were built with.
- `pipeline`: `DataPipeline`, which is all of the sections together.
"""
