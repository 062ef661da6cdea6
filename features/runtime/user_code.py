"""Classes of a user's own, from the text of their file."""

import sys
from functools import lru_cache
from types import ModuleType

from features.runtime.sections import fingerprint


@lru_cache(32)
def load_user_module(code: str) -> ModuleType:
    name = user_module_name(code)
    module = sys.modules[name] = ModuleType(name)
    exec(compile(code, name, "exec"), module.__dict__)
    return module


def user_module_name(code: str) -> str:
    """Also what tracebacks call its file."""
    return f"recmill_user_{fingerprint(code)}"
