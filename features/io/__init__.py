"""Finds and reads users' files, on a local disk or in remote storage."""
