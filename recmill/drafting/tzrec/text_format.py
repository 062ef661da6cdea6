"""Reads protobuf's text format. protobuf's own reader needs a schema, which changes with each TorchEasyRec release."""

import re
from collections import deque
from dataclasses import dataclass
from pathlib import Path

from features.runtime.errors import RecmillError, excerpt
from recmill.drafting.tzrec.message import Message, Scalar

MAX_DEPTH = 50
_TOKEN = re.compile(
    r"""(?P<gap>\s+|\#.*)|(?P<text>"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*')|(?P<word>[-+.\w]+)|(?P<mark>.)"""
)
_ESCAPE = re.compile(rb"\\(?:([0-3]?[0-7]{1,2})|x([0-9a-fA-F]{1,2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|(.))")
_ESCAPED_LETTERS = dict(zip(b"abfnrtv\\'\"?", b"\a\b\f\n\r\t\v\\'\"?", strict=True))
_CLOSING_BRACKETS = {"{": "}", "<": ">"}


@dataclass(frozen=True)
class _Token:
    kind: str
    text: str
    line: int


def read_config(path: Path) -> Message:
    """Reads a TorchEasyRec pipeline.config into its root block."""
    try:
        return parse(path.read_text(encoding="utf-8-sig"), str(path))
    except OSError as error:
        raise RecmillError(f"Cannot read the configuration {path}: {error.strerror}.") from None
    except UnicodeError:
        raise RecmillError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def parse(text: str, file: str) -> Message:
    """Parses protobuf text into its root block. `file` is the name that errors show."""
    if text.lstrip().startswith("{"):
        raise RecmillError(f"{file}, line 1: this looks like JSON. Give the text form, pipeline.config in model_dir.")
    root = Message("", 1, file)
    _Parser(text, file).fill(root, closing="", depth=0)
    return root


def _unescape(match: re.Match[bytes]) -> bytes:
    octal, byte, short, long, letter = match.groups()
    if letter:
        return bytes([_ESCAPED_LETTERS[letter[0]]]) if letter[0] in _ESCAPED_LETTERS else match[0]
    if short or long:
        return chr(int(short or long, 16)).encode()
    return bytes([int(octal, 8) if octal else int(byte, 16)])


class _Parser:
    """A recursive descent over the tokens, which it consumes from the left."""

    def __init__(self, text: str, file: str) -> None:
        self.file = file
        self.tokens = deque[_Token]()
        line = 1
        for match in _TOKEN.finditer(text):
            if match.lastgroup != "gap":
                self.tokens.append(_Token(match.lastgroup or "", match[0], line))
            line += match[0].count("\n")
        self.tokens.append(_Token("end", "", self.tokens[-1].line if self.tokens else 1))

    def fill(self, message: Message, closing: str, depth: int) -> None:
        """Parses fields into `message` up to the `closing` bracket, or to the end if that is empty."""
        while not self._skip(closing):
            if self.tokens[0].kind == "end":
                raise message.error(f'the block that opens here has no "{closing}".')
            if not self.tokens[0].text.isidentifier():
                raise self._unexpected("the name of a field")
            name = self.tokens.popleft()
            has_colon = self._skip(":")
            if not has_colon and self.tokens[0].text not in ("[", *_CLOSING_BRACKETS):
                raise self._unexpected(f'":" or "{{" after {name.text}')
            if not self._skip("["):
                self._value(message, name, depth)
            elif not self._skip("]"):
                self._value(message, name, depth)
                while not self._skip("]"):
                    if not self._skip(","):
                        raise self._unexpected(f'"," or "]" in the list of {name.text}')
                    self._value(message, name, depth)
            if not self._skip(","):
                self._skip(";")

    def _value(self, message: Message, name: _Token, depth: int) -> None:
        token = self.tokens[0]
        if token.text in _CLOSING_BRACKETS:
            if depth == MAX_DEPTH:
                raise RecmillError(f"{self.file}, line {token.line}: blocks are nested over {MAX_DEPTH} deep.")
            child = Message(name.text, name.line, self.file, message)
            message.fields.append(child)
            self.fill(child, _CLOSING_BRACKETS[self.tokens.popleft().text], depth + 1)
        elif token.kind == "word" and self.tokens[1].text not in (":", "{"):
            message.fields.append(Scalar(name.text, name.line, self.tokens.popleft().text, is_quoted=False))
        elif token.kind == "text":
            message.fields.append(Scalar(name.text, name.line, self._joined_text(), is_quoted=True))
        else:
            raise self._unexpected(f"a value for {name.text}")

    def _joined_text(self) -> str:
        """Joins adjacent quoted strings. Escapes stand for bytes: protobuf writes a Chinese character as three."""
        line = self.tokens[0].line
        raw = b""
        try:
            while self.tokens[0].kind == "text":
                raw += _ESCAPE.sub(_unescape, self.tokens.popleft().text[1:-1].encode())
            return raw.decode()
        except ValueError:
            raise RecmillError(f"{self.file}, line {line}: the escapes in this text do not make UTF-8.") from None

    def _skip(self, mark: str) -> bool:
        """Consumes the next token if it is `mark`, and says whether it was."""
        is_next = self.tokens[0].text == mark
        if is_next:
            self.tokens.popleft()
        return is_next

    def _unexpected(self, expected: str) -> RecmillError:
        token = self.tokens[0]
        actual = {"": "the end of the file", **dict.fromkeys("'\"", "a quote that is not closed")}.get(token.text)
        actual = actual or excerpt(token.text[1:-1] if token.kind == "text" else token.text)
        return RecmillError(f"{self.file}, line {token.line}: expected {expected}, not {actual}.")
