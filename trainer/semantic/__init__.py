"""Semantic ids: a few short codes for each item, the first of which like items share."""
