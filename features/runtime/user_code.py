"""Loads a user's own operator or model from its source code, which stored definitions and exports carry as text."""

import sys
from functools import lru_cache
from types import ModuleType

from features.runtime.sections import fingerprint


@lru_cache(32)
def load_user_module(code: str) -> ModuleType:
    """Runs the source code as a module, and registers that in `sys.modules`."""
    name = user_module_name(code)
    module = ModuleType(name)
    sys.modules[name] = module
    exec(compile(code, name, "exec"), module.__dict__)
    return module


def user_module_name(code: str) -> str:
    """The module's name, which is also its file name in tracebacks."""
    return f"recmill_user_{fingerprint(code)}"
