"""Turns a checkpoint into the files that `trainer.serving` scores with, a piece at a time."""
