"""Spark SQL expressions over the columns of a row.

`expression` parses one, `type_inference` decides how its text columns are read, and `evaluation` computes it without
Spark, from the Arrow implementations in `functions`.
"""
