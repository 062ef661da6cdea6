"""Converts TorchEasyRec's `model_config` to the `model:` section, and to those that a model needs beside it."""
