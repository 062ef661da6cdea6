"""The trainer's sections of the pipeline file, each checked on its own."""
