"""The trainer's part of the pipeline file, checked as a whole. It needs no torch."""
