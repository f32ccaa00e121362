"""Notes: the sentences that come with a result, and say what a user should know before trusting it."""

from string import Formatter
from typing import Any

from l2sim.base.settings.units import format_bytes


class Note(str):
    """A sentence that also keeps what it says as data, so that no code has to parse its English.

    For example, `Note("few-tiles", "Only {tiles:,} tiles cover C.", tiles=3)` reads "Only 3 tiles cover C."
    Its `code` names what it is about, and its `values` are the numbers and names that fill its `template`.
    A value may also be a list of Notes, which are joined by semicolons. `{size:bytes}` writes a size such
    as "96 MiB". A Note is a string, so it prints, compares and goes into JSON as its sentence.

    A sentence that has no values, and that no code looks for, may stay a plain string.
    """

    code: str
    template: str
    values: dict[str, Any]

    def __new__(cls, code: str, template: str, /, **values: Any) -> "Note":
        note = super().__new__(cls, _Wording().format(template, **values))
        note.code, note.template, note.values = code, template, values
        return note

    def __getnewargs_ex__(self) -> tuple[tuple[str, str], dict[str, Any]]:
        """Tell pickle and copy how to make the note again."""
        return (self.code, self.template), self.values


class _Wording(Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        if isinstance(value, list):
            return "; ".join(value)
        return format_bytes(value) if format_spec == "bytes" else format(value, format_spec)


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
