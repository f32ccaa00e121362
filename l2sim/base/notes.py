"""Notes: the sentences that come with a result and say what a user should know before trusting it."""

from typing import Any


class Note(str):
    """A sentence that also keeps what it says as data, so that no code has to parse its English.

    For example, `Note("few-tiles", "Only {tiles:,} tiles cover C.", tiles=3)` reads "Only 3 tiles cover C."
    Its `code` names what it is about, and its `values` are the figures and names that fill its `template`.
    A Note is a string, so it prints, compares and goes into JSON as its sentence.
    """

    code: str
    template: str
    values: dict[str, Any]

    def __new__(cls, code: str, template: str, /, **values: Any) -> "Note":
        note = super().__new__(cls, template.format(**values))
        note.code, note.template, note.values = code, template, values
        return note

    def __getnewargs_ex__(self) -> tuple[tuple[str, str], dict[str, Any]]:
        """Tell pickle and copy how to make the note again."""
        return (self.code, self.template), self.values
