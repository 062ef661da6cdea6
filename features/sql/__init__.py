"""Spark SQL expressions, parsed by sqlglot and evaluated with Arrow."""
