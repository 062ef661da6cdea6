"""The script in an export of recmill 0.1.0 imports the error from here. Nothing else may."""

from features.runtime.errors import RecmillError

__all__ = ["RecmillError"]
