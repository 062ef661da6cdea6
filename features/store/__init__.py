"""The store: daily partitions, ZCH maps, side tables and checkpoints under one folder or URI."""
