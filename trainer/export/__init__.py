"""Turns a checkpoint into the files that `trainer.serving` scores with, holding only a piece of a table at a time.

source          what an export is made from
tables          cuts and quantizes the embedding tables
table_files     divides the tables' files among workers, and writes a share
table_check     compares a share of those files with the checkpoint
workers         lets rank 0 hand tasks to the other ranks
dense_program   compiles the dense model
state_files     the side tables and point-in-time state
exporter        the interface for the files that a model family adds
items           the retrieval families' items and index
writing         writes all of an export's files
check           compares an export with its checkpoint
refresh         gives an existing export newer side tables and state
"""
