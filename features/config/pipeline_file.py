"""Reads a pipeline file into plain values. It imports little, so that a mistake in the file is reported at once."""

import re
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from features.runtime.errors import RecmillError, did_you_mean

DATA_SECTIONS = (
    *("name", "store", "source", "ready", "unique", "labels", "outcomes", "features"),
    *("catalogue", "fit", "job", "retention"),
)
MODEL_SECTIONS = (
    *("model", "retrieval", "train", "metrics", "export", "serve"),
    *("tracking", "promote", "quality", "semantic_ids", "stream"),
)
# DAGs read `airflow:` themselves.
SECTIONS = (*DATA_SECTIONS, *MODEL_SECTIONS, "features_from", "airflow")
MAX_REPEATED_CHARACTERS = 2_000_000
"""How many characters aliases may add to a short file. Nested aliases multiply, so ten lines can expand to gigabytes.
"""
MAX_DEPTH = 50


class _Loader(yaml.SafeLoader):
    """YAML 1.2's plain values: `no` and `007` stay text, `1e-3` is a number. A repeated key is an error."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def construct_document(self, node: yaml.Node) -> Any:
        _check_aliases(node)
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f'"{key.value}" is given twice', problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _TooLarge(yaml.MarkedYAMLError):
    """The document would be too long or too deep with its aliases written out."""


def _check_aliases(root: yaml.Node) -> None:
    """Raises _TooLarge if expanding the aliases would make the document too long or too deep. It expands nothing."""
    measured: dict[yaml.Node, tuple[int, int]] = {}
    repeated = 0
    max_repeated = max(MAX_REPEATED_CHARACTERS, 20 * root.end_mark.index)

    def measure(node: yaml.Node, level: int) -> tuple[int, int]:
        """Returns the node's length in characters and its depth. An alias is the same node object as its anchor."""
        nonlocal repeated
        size, levels = measured.get(node, (0, 0))
        repeated += size
        if level + levels > MAX_DEPTH:
            problem = f"values are nested over {MAX_DEPTH} deep, or an alias is inside its own anchor"
            raise _TooLarge(problem=problem, problem_mark=node.start_mark)
        if repeated > max_repeated:
            problem = f"aliases repeat over {max_repeated:,} characters"
            raise _TooLarge(problem=problem, problem_mark=node.start_mark)
        if isinstance(node, yaml.ScalarNode):
            measured[node] = len(node.value) + 1, 1
        elif node not in measured:
            children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
            parts = [measure(child, level + 1) for child in children]
            measured[node] = 1 + sum(size for size, _ in parts), 1 + max((levels for _, levels in parts), default=0)
        return measured[node]

    measure(root, 0)


for _tag, _pattern in {
    "null": r"~|null|",
    "bool": r"true|false|True|False|TRUE|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*(_[0-9]{3})*)",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^(?:{_pattern})$"), None)


@dataclass(frozen=True)
class PipelineFile:
    """A pipeline file's absolute path, and its keys and values before validation."""

    path: Path
    content: dict[str, Any]

    @classmethod
    def read(cls, path: str | Path, overrides: Sequence[str] = ()) -> "PipelineFile":
        """Parses the file and applies `a.b=value` overrides."""
        try:
            raw = Path(path).read_bytes()
        except OSError as error:
            raise RecmillError(f"Cannot read the pipeline file {path}: {error.strerror}.") from None
        content = _parse(raw, str(path))
        if not isinstance(content, dict):
            raise RecmillError(
                f"{path} is not a pipeline file: expected the keys name, source, labels, features, model."
            )
        for override in overrides:
            _apply_override(content, override)
        for key in content:
            if key not in SECTIONS:
                raise RecmillError(f'{path}: unknown key "{key}". {did_you_mean(str(key), SECTIONS, "keys")}')
        return cls(Path(path).absolute(), content)

    def sections(self, names: Sequence[str]) -> dict[str, Any]:
        """Returns the content of each named section that the file has."""
        return {name: self.content[name] for name in names if self.content.get(name) is not None}


def _parse(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except RecursionError:
        raise RecmillError(f"{origin}: values are nested over {MAX_DEPTH} deep. Check its brackets.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        if isinstance(error, _TooLarge):
            raise RecmillError(f"{origin}{line}: {error.problem}. Use fewer aliases within anchors.") from None
        message = f"{origin}{line}: not valid YAML: {error.problem}."
        if "got '{'" in str(error.problem):
            message += " Inside braces, put quotes around a value that holds {dt} or {hour}."
        raise RecmillError(message) from None
    except yaml.YAMLError:
        raise RecmillError(f"{origin} is not UTF-8 text. Save it as UTF-8.") from None


def _apply_override(content: dict[str, Any], override: str) -> None:
    dotted, equals, text = override.partition("=")
    if not equals or not dotted:
        raise RecmillError(f"--set {override}: expected KEY=VALUE, such as train.batch_size=512.")
    # Only a list, a mapping, a quoted value or one word is read as YAML, so `::`, `|` and `{dt}/x` need no quotes.
    is_structured = text.startswith(("[", "{", "'", '"')) and not text.startswith("{dt}")
    is_word = re.fullmatch(r"[-+]?[\w.][-+\w.]*", text)
    value = _parse(text, f"--set {dotted}") if is_structured or is_word else text
    *parents, last = dotted.split(".")
    node: Any = content
    for step in parents:
        key = _key_or_index(node, step, dotted)
        child = node[key] if isinstance(node, list) else node.get(key)
        node[key] = {} if child is None else copy(child)  # YAML anchors let several keys share one mapping
        node = node[key]
    node[_key_or_index(node, last, dotted)] = value


def _key_or_index(node: Any, step: str, dotted: str) -> Any:
    if isinstance(node, dict):
        return step
    if isinstance(node, list) and step.isdigit() and int(step) < len(node):
        return int(step)
    raise RecmillError(f'--set {dotted}: there is no "{step}" to set there. Items of a list are numbered from 0.')
