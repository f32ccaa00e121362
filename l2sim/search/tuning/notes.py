"""Folds the notes on many shapes into a short list.

For example, "K is too short (1 panel)" on the shape `up` and "K is too short (3 panels)" on `down` become
"up, down: K is too short (1 to 3 panels)". Notes fold together if they have the same code, and their values
differ only in numbers. A plain sentence folds only with the same sentence.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

from l2sim.base.notes import Note, Span, worded

_MAX_NAMED_SHAPES = 3

_ByShape = list[tuple[str, Any]]
"""Notes, or the values of one field in several notes, each with the name of the shape that it is about."""


def folded(notes_of: Sequence[tuple[str, Iterable[str]]]) -> list[str]:
    """Return one sentence for each kind of note, given each shape's name and notes.

    A sentence opens with the names of the shapes that it concerns, unless it concerns them all.
    """
    notes = [(shape, note) for shape, shape_notes in notes_of for note in shape_notes]
    all_shapes = {shape for shape, _ in notes_of}
    return [f"{shapes}: {text}" if shapes else text for text, shapes in _fold(notes, all_shapes)]


def _fold(notes: _ByShape, all_shapes: set[str]) -> Iterator[tuple[str, str]]:
    """Yield the merged text of each kind of note, and the shapes that it concerns unless that is all."""
    by_kind: dict[Hashable, _ByShape] = {}
    for shape, note in notes:
        by_kind.setdefault(_kind_of(note), []).append((shape, note))
    for alike in by_kind.values():
        shapes = list(dict.fromkeys(shape for shape, _ in alike))
        yield _merged(alike), "" if set(shapes) == all_shapes else _first_few(shapes)


def _kind_of(value: Any) -> Hashable:
    """Return a key that is equal for the notes, or the values, that can be merged."""
    if isinstance(value, Note):
        return value.code, tuple((name, _kind_of(inner)) for name, inner in value.values.items())
    # Any two numbers make a span, and any two lists make a longer list.
    return value if isinstance(value, str) else isinstance(value, list)


def _merged(alike: _ByShape) -> Any:
    """Return the one text, list or Span that stands for these notes or values, which are of one kind."""
    values = [value for _, value in alike]
    first = values[0]
    if isinstance(first, Note):
        # Templates with one code differ only in their plurals, and a span needs the plural.
        template = max((note.template for note in values), key=len)
        fields = {name: [(shape, note.values[name]) for shape, note in alike] for name in first.values}
        return worded(template, {name: _merged(field) for name, field in fields.items()})
    if isinstance(first, list):
        # The items fold in their turn. One that only some of the lists have names the shapes of those lists.
        items = [(shape, item) for shape, listed in alike for item in listed]
        parts = _fold(items, {shape for shape, _ in alike})
        return [f"{text} ({shapes})" if shapes else text for text, shapes in parts]
    return first if isinstance(first, str) else Span(min(values), max(values))


def _first_few(shapes: list[str]) -> str:
    unnamed = len(shapes) - _MAX_NAMED_SHAPES
    return ", ".join(shapes[:_MAX_NAMED_SHAPES]) + (f" and {unnamed} more" if unnamed > 0 else "")
