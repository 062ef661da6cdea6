"""The types of feature, and the encoding that turns their values into ids and numbers."""
