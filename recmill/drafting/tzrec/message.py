"""A configuration as a tree that remembers which of its fields were read, so that none is lost unnoticed."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from features.runtime.errors import RecmillError, did_you_mean, excerpt

_NAMING = ("feature_name", "sequence_name", "group_name", "tower_name", "network_name")
_FLAGS = dict.fromkeys(("true", "True", "t", "1"), True) | dict.fromkeys(("false", "False", "f", "0"), False)


class NotCarried(Exception):
    """A part is right for TorchEasyRec, and recmill has nothing like it. The text is the reason."""


@dataclass(frozen=True)
class Note:
    place: str
    line: int
    reason: str


@dataclass(eq=False)
class Scalar:
    name: str
    line: int
    text: str
    is_quoted: bool
    read: bool = False


@dataclass(eq=False)
class Message:
    name: str
    line: int
    file: str
    parent: "Message | None" = field(default=None, repr=False)
    fields: "list[Scalar | Message]" = field(default_factory=list)
    read: bool = False
    notes: list[Note] = field(default_factory=list)

    def place(self, name: str = "") -> str:
        """Such as `feature_configs.id_feature[user].init_fn`."""
        titles = [each.text for each in self.fields if isinstance(each, Scalar) and each.name in _NAMING]
        own = self.name + (f"[{excerpt(titles[0])[1:-1]}]" if titles else "")
        return ".".join(filter(None, (self.parent.place() if self.parent else "", own, name)))

    def has(self, *names: str) -> bool:
        return any(each.name in names for each in self.fields)

    def peek(self, name: str) -> list[str]:
        """The values of this name at any depth, without counting them as read."""
        return [
            text
            for each in self.fields
            for text in (each.peek(name) if isinstance(each, Message) else [each.text] * (each.name == name))
        ]

    def children(self, name: str) -> "list[Message]":
        found = []
        for each in self._named(name):
            if not isinstance(each, Message):
                raise self._wrong(each, "fields in braces")
            each.read = True
            found.append(each)
        return found

    def child(self, name: str) -> "Message":
        """An empty one if there is none. Several are merged, as protobuf merges them."""
        if not self.has(name):
            self.fields.append(Message(name, self.line, self.file, self))
        first, *others = self.children(name)
        for other in others:
            first.fields += other.fields
            self.fields.remove(other)
        return first

    def one_of(self, names: Collection[str] | None = None) -> "Message | None":
        """The last block that has one of these names, or any name."""
        found = [
            each.name for each in self.fields if (isinstance(each, Message) if names is None else each.name in names)
        ]
        return self.child(found[-1]) if found else None

    def texts(self, name: str) -> list[str]:
        return [self._text(each) for each in self._take(name)]

    def text(self, name: str, default: str | None = None) -> str:
        """Without a default, the field is required. That holds for numbers too."""
        last = self._last(name, required=default is None)
        return self._text(last) if last else default or ""

    def word(self, name: str, known: Collection[str], default: str) -> str:
        if (last := self._last(name)) and last.text not in known:
            raise self.error(f"{excerpt(last.text)} is unknown. {did_you_mean(last.text, known, 'values')}", name)
        return last.text if last else default

    def flag(self, name: str, default: bool = False) -> bool:
        if (last := self._last(name)) and (last.is_quoted or last.text not in _FLAGS):
            raise self._wrong(last, "true or false")
        return _FLAGS[last.text] if last else default

    def numbers(self, name: str) -> list[float]:
        return [self._number(each) for each in self._take(name)]

    def number(self, name: str, default: float | None = None) -> float:
        last = self._last(name, required=default is None)
        return self._number(last) if last else default or 0

    def counts(self, name: str) -> list[int]:
        return [self._count(each) for each in self._take(name)]

    def count(self, name: str, default: int | None = None) -> int:
        last = self._last(name, required=default is None)
        return self._count(last) if last else default or 0

    def usual(self, **values: float) -> None:
        """Counts fields as read if they say what recmill does anyway."""
        for name, value in values.items():
            same = self.flag(name, value) == value if isinstance(value, bool) else self.number(name, value) == value
            for each in self._named(name):
                each.read &= same

    def settle(self, *names: str) -> None:
        """Counts fields as read, with all that is in them: they have no effect, or a note covers them."""
        for each in self.fields:
            if each.name in names:
                each.read = True
                if isinstance(each, Message):
                    each.notes.clear()
                    each.settle(*(inner.name for inner in each.fields))

    def note(self, reason: str, name: str = "") -> None:
        """Says that a field, or with no name this block, is not carried over exactly."""
        self.notes.append(Note(self.place(name), self._line(name), reason))
        self.settle(name)

    def drop(self, reason: str) -> None:
        """One note stands for the whole block."""
        self.notes.clear()
        self.settle(*(each.name for each in self.fields))
        self.note(reason)

    def error(self, problem: str, name: str = "") -> RecmillError:
        return RecmillError(f"{self.file}, line {self._line(name)}: {self.place(name)}: {problem}")

    def account(self, reasons: Mapping[str, str], otherwise: str) -> Iterator[Note]:
        """The notes, and one for each field that nothing has read."""
        yield from self.notes
        for each in self.fields:
            if not each.read:
                repeated = isinstance(each, Scalar) and any(other.read for other in self._named(each.name))
                reason = "A later line sets it again." if repeated else reasons.get(each.name, otherwise)
                yield Note(self.place(each.name), each.line, reason)
            elif isinstance(each, Message):
                yield from each.account(reasons, otherwise)

    def _named(self, name: str) -> "list[Scalar | Message]":
        return [each for each in self.fields if each.name == name]

    def _line(self, name: str) -> int:
        return next((each.line for each in self._named(name)), self.line)

    def _take(self, name: str, only_last: bool = False) -> list[Scalar]:
        found = []
        for each in self._named(name)[-1 if only_last else 0 :]:
            if not isinstance(each, Scalar):
                raise self._wrong(each, "a value")
            each.read = True
            found.append(each)
        return found

    def _last(self, name: str, required: bool = False) -> Scalar | None:
        if required and not self.has(name):
            raise self.error(f"{name} is missing.")
        return next(iter(self._take(name, only_last=True)), None)

    def _wrong(self, found: "Scalar | Message", wanted: str) -> RecmillError:
        given = "a block" if isinstance(found, Message) else excerpt(found.text) if found.is_quoted else found.text
        return RecmillError(
            f"{self.file}, line {found.line}: {self.place(found.name)}: expected {wanted}, not {given}."
        )

    def _text(self, scalar: Scalar) -> str:
        if not scalar.is_quoted:
            raise self._wrong(scalar, "text in quotes")
        return scalar.text

    def _number(self, scalar: Scalar) -> float:
        try:
            value = float(scalar.text if scalar.text.lower().endswith("inf") else scalar.text.rstrip("fF"))
        except ValueError:
            value = math.nan
        if scalar.is_quoted or math.isnan(value):
            raise self._wrong(scalar, "a number")
        return int(value) if value.is_integer() and abs(value) < 1e15 else value

    def _count(self, scalar: Scalar) -> int:
        text = scalar.text.lower()
        try:
            value = int(text, 16 if text.startswith("0x") else 8 if text.startswith("0") else 10)
        except ValueError:
            value = -1
        if scalar.is_quoted or value < 0:
            raise self._wrong(scalar, "a whole number")
        return value
