"""Types of feature that are computed from one row alone."""
