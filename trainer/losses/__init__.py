"""The losses that a ranker's task can have. `registry.py` has their base class, and every other file a loss.

Every file here is imported when a pipeline file is checked, so a new loss needs only its own file. That check loads no
torch, so these files import it inside their functions.
"""
