"""From TorchEasyRec's C-like formulas, in which everything is a number, to Spark SQL."""

import math
import re
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

from features.runtime.errors import excerpt
from features.sql.expression import quote_identifier
from recmill.drafting.tzrec.message import NotCarried

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_TOKEN = re.compile(rf"{_NUMBER}|\w+|&&|\|\||[<>=!]=|\S")
_LEVELS = (("||",), ("&&",), ("<=", ">=", "!=", "==", "<", ">"), ("+", "-"), ("*", "/", "%"))
_SPELLINGS = {"||": "or", "&&": "and", "==": "="}
_CONSTANTS = {"_pi": repr(math.pi), "_e": repr(math.e)}
_SAME = ("sin", "cos", "tanh", "log2", "log10", "ln", "exp", "sqrt", "sign", "abs", "floor", "ceil", "round")
_FUNCTIONS = {(name, 1): name + "({0})" for name in _SAME} | {
    ("log", 1): "ln({0})",
    ("tan", 1): "(sin({0}) / cos({0}))",
    ("sinh", 1): "((exp({0}) - exp(0 - {0})) / 2)",
    ("cosh", 1): "((exp({0}) + exp(0 - {0})) / 2)",
    ("sigmoid", 1): "(1 / (1 + exp(0 - {0})))",
    ("trunc", 1): "(sign({0}) * floor(abs({0})))",
    ("roundp", 2): "round({0}, {1})",
    ("len", 1): "size({0})",
    ("dot", 2): "dot({0}, {1})",
}


@dataclass(frozen=True)
class _Term:
    sql: str
    is_flag: bool = False
    compound: bool = False

    @property
    def number(self) -> str:
        return f"if({self.sql}, 1, 0)" if self.is_flag else self.sql

    @property
    def operand(self) -> str:
        return f"({self.sql})" if self.compound and not self.is_flag else self.number

    @property
    def flag(self) -> str:
        return self.sql if self.is_flag else f"{self.operand} != 0"


def as_sql(formula: str, variables: Mapping[str, str]) -> str:
    """`variables` has the column or feature that each name stands for."""
    translation = _Translation(formula, variables)
    try:
        term = translation.choice()
    except RecursionError:
        raise NotCarried("its formula is nested too deeply.") from None
    translation.expect("")
    return term.number


class _Translation:
    def __init__(self, formula: str, variables: Mapping[str, str]) -> None:
        self.tokens, self.variables = deque([*_TOKEN.findall(formula), ""]), variables

    def choice(self) -> _Term:
        condition = self._binary(0)
        if not self._skip("?"):
            return condition
        first = self.choice()
        self.expect(":")
        return _Term(f"if({condition.flag}, {first.number}, {self.choice().number})")

    def expect(self, token: str) -> None:
        if not self._skip(token):
            raise self._stuck()

    def _binary(self, level: int) -> _Term:
        if level == len(_LEVELS):
            return self._signed()
        left, chained = self._binary(level + 1), False
        while self.tokens[0] in _LEVELS[level]:
            mark = self.tokens.popleft()
            right, word = self._binary(level + 1), _SPELLINGS.get(mark, mark)
            if mark in ("||", "&&"):
                left = _Term(f"({left.flag}) {word} ({right.flag})", is_flag=True)
            elif mark in _LEVELS[2]:
                # Two text columns would be compared as text, in which 1 is not 1.0.
                cast = " + 0" if mark in ("==", "!=") and not re.fullmatch(_NUMBER, right.sql) else ""
                left = _Term(f"{left.number}{cast} {word} {right.number}", is_flag=True)
            else:
                left = _Term(f"{left.sql if chained else left.operand} {word} {right.operand}", compound=True)
            chained = True
        return left

    def _signed(self) -> _Term:
        if self._skip("-"):
            return _Term(f"-{self._signed().operand}", compound=True)
        if self._skip("+"):
            return self._signed()
        base = self._atom()
        return _Term(f"pow({base.number}, {self._signed().number})") if self._skip("^") else base

    def _atom(self) -> _Term:
        if self._skip("("):
            inner = self.choice()
            self.expect(")")
            return inner
        token = self.tokens[0]
        if token.isidentifier() and self.tokens[1] == "(":
            return self._call(self.tokens.popleft())
        if token in self.variables:
            return _Term(quote_identifier(self.variables[self.tokens.popleft()]))
        if token in _CONSTANTS or re.fullmatch(_NUMBER, token):
            return _Term(_CONSTANTS.get(token, self.tokens.popleft()))
        if token.isidentifier():
            raise NotCarried(f"its formula names {token}, which is not among its variables.")
        raise self._stuck()

    def _call(self, name: str) -> _Term:
        self.expect("(")
        terms = [] if self.tokens[0] == ")" else [self.choice()]
        while self._skip(","):
            terms.append(self.choice())
        self.expect(")")
        if terms[1:] and name in ("min", "max"):
            return _Term(f"{'least' if name == 'min' else 'greatest'}({', '.join(term.number for term in terms)})")
        if terms[1:] and name in ("sum", "avg"):
            total = " + ".join(term.operand for term in terms)
            return _Term(total if name == "sum" else f"({total}) / {len(terms)}", compound=True)
        if (name, len(terms)) not in _FUNCTIONS:
            raise NotCarried(f"expressions have nothing for its {name}(). Write it with `type: python`.")
        return _Term(_FUNCTIONS[name, len(terms)].format(*(t.number if name in _SAME else t.operand for t in terms)))

    def _skip(self, token: str) -> bool:
        found = self.tokens[0] == token
        if found:
            self.tokens.popleft()
        return found

    def _stuck(self) -> NotCarried:
        near = excerpt(self.tokens[0]) if self.tokens[0] else "its end"
        return NotCarried(f"its formula cannot be put into Spark SQL at {near}.")
