"""Training and judging retrieval models: the catalogue, negatives, and evaluation against every item."""
