"""Notes: the sentences that come with a result, and say what a user should know before trusting it."""

from collections.abc import Mapping
from string import Formatter
from typing import Any, NamedTuple

from l2sim.base.settings.units import format_bytes


class Note(str):
    """A sentence that also keeps what it says as data, so that no code has to parse its English.

    For example, `Note("few-tiles", "Only {tiles:,} tiles cover C.", tiles=3)` reads "Only 3 tiles cover C."
    Its `code` names what it is about, and its `values` are the numbers and names that fill its `template`.
    `{size:bytes}` writes a size such as "96 MiB". A Note is a string, so it prints, compares and goes into
    JSON as its sentence.

    - A value is a plain int, float or str, another Note, or a list of Notes, which are joined by semicolons.
      It is never a NumPy scalar, because a checkpoint stores the values as JSON.
    - Text that comes from a user, such as a chip's name, is always a value. In the template, its braces would
      be read as fields.
    - The notes on many shapes are folded into one if they have the same code and differ only in numbers. So
      one code stands for one sentence, apart from its plurals.

    A sentence that has no numbers, and that no code looks for, may stay a plain string.
    """

    code: str
    template: str
    values: dict[str, Any]

    def __new__(cls, code: str, template: str, /, **values: Any) -> "Note":
        note = super().__new__(cls, worded(template, values))
        note.code, note.template, note.values = code, template, values
        return note

    def __getnewargs_ex__(self) -> tuple[tuple[str, str], dict[str, Any]]:
        """Tell pickle and copy how to make the note again."""
        return (self.code, self.template), self.values


class Span(NamedTuple):
    """The least and the greatest value that one number has in several notes."""

    low: float
    high: float


def worded(template: str, values: Mapping[str, Any]) -> str:
    """Return the template with its fields filled as a Note's are. A value may also be a Span."""
    return _Wording().vformat(template, (), values)


class _Wording(Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        if isinstance(value, list):
            return "; ".join(value)
        if isinstance(value, Span):
            return self._span(value, format_spec)
        return format_bytes(value) if format_spec == "bytes" else format(value, format_spec)

    def _span(self, span: Span, format_spec: str) -> str:
        """Write a span such as "8 to 16 MiB" or "512 KiB to 16 MiB". Ends that read alike appear once."""
        low, high = (self.format_field(end, format_spec) for end in span)
        _, space, unit = high.partition(" ")
        return low if low == high else f"{low.removesuffix(space + unit)} to {high}"


def code_of(note: str) -> str:
    """Return what a note is about, or an empty string if it is a plain sentence."""
    return note.code if isinstance(note, Note) else ""


def note_as_data(value: Any) -> Any:
    """Return a note, or one of its values, as JSON data from which `note_from_data` makes it again."""
    if isinstance(value, Note):
        values = {name: note_as_data(inner) for name, inner in value.values.items()}
        return {"code": value.code, "template": value.template, "values": values}
    return list(map(note_as_data, value)) if isinstance(value, list) else value


def note_from_data(data: Any) -> Any:
    """Return the note or the value that `note_as_data` was given."""
    if isinstance(data, dict):
        values = {name: note_from_data(inner) for name, inner in data["values"].items()}
        return Note(data["code"], data["template"], **values)
    return list(map(note_from_data, data)) if isinstance(data, list) else data
