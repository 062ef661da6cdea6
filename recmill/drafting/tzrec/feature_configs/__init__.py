"""Converts TorchEasyRec's `feature_configs` to the `features:` section."""
