"""Converts TorchEasyRec's `model_config` to the `model:` section, and the other sections that a model needs."""
