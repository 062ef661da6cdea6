"""Embedding servers and tables in files: what they cost in quality, and what they give in speed and size."""
