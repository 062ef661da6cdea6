"""Checks on data: whether a day has arrived, whether it looks sound, and whether a feature leaks the label.

- `readiness`, `pending_days`: whether a day can be built yet.
- `histograms`, `day_statistics`: a day's statistics, and their drift from other days'.
- `gate`: the `quality:` section, which finds a day broken by those statistics.
- `auc`, `leakage`: features that predict the label suspiciously well.
"""
