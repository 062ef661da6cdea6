"""The data sections of the pipeline file."""
