"""Types of feature that are computed from a key's earlier events."""
