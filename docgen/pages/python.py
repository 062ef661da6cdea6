"""The page of the Python interface: the signature and docstring of each name in `recmill.__all__`."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import recmill
from docgen.pages.markdown import blocks


def python_page() -> str:
    members = {name: getattr(recmill, name) for name in recmill.__all__}
    functions_first = sorted(members, key=lambda name: inspect.isclass(members[name]))
    entries = [block for name in functions_first for block in _entry(name, members[name])]
    return blocks("# Python API", inspect.getdoc(recmill) or "", *entries)


def _entry(name: str, member: Any) -> Iterator[str]:
    yield f"## recmill.{name}"
    if not inspect.isclass(member):
        yield _function(f"recmill.{name}", member)
        return
    yield inspect.getdoc(member) or ""
    for method_name, method in vars(member).items():
        if inspect.isfunction(method) and not method_name.startswith("_"):
            yield f"### {name}.{method_name}"
            yield _function(f"{name.lower()}.{method_name}", method)


def _function(name: str, function: Callable[..., Any]) -> str:
    """The docstring gives the types, so the signature leaves them out."""
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return blocks(f"`{name}{inspect.Signature(parameters)}`", inspect.getdoc(function) or "")
