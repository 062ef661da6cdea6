"""The trainer's sections of the pipeline file, each checked by itself. docs/ describes every key for users."""
