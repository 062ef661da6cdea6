"""Measures embedding servers and tables in files: what they cost in quality, and what they give in speed and size.

staleness  AUC and speed when a trainer reads stale rows from embedding servers
large      one model whose tables are far larger than memory
__main__   the command line
"""
