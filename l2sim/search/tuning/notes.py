"""The notes on many shapes, with those that differ only in their figures folded into one."""

import re
from collections.abc import Iterable, Sequence

_NAMED_SHAPES = 3
_FIGURE = re.compile(r"(?<![\w.])(\d[\d,]*(?<!,)(?:\.\d+)?)(?![\w.]\w|[A-Za-z])")
_LISTS_FAULTS = re.compile(r"(.*?would not build): (.*?)\.?")

_Sayings = list[tuple[str, str]]  # a shape's name, and what was said of it


def folded(notes_of: Sequence[tuple[str, Iterable[str]]]) -> list[str]:
    """From each shape's name and notes. A note names the shapes that it concerns, unless that is all."""
    everyone = {name for name, _ in notes_of}
    kinds: dict[str, _Sayings] = {}
    for name, notes in notes_of:
        for note in notes:
            faults = _LISTS_FAULTS.fullmatch(note)
            kinds.setdefault(faults[1] if faults else _kind(note), []).append((name, note))
    return [_one_note(sayings, everyone) for sayings in kinds.values()]


def _one_note(sayings: _Sayings, everyone: set[str]) -> str:
    names = _named(sayings, everyone)
    lead = f"{names}: " if names else ""
    lists = [(name, match) for name, note in sayings if (match := _LISTS_FAULTS.fullmatch(note))]
    if not lists:
        return lead + _spanned(sayings)
    faults: dict[str, _Sayings] = {}
    for name, match in lists:
        for fault in match[2].split("; "):
            faults.setdefault(_kind(fault), []).append((name, fault))
    concerned = {name for name, _ in sayings}
    parts = (
        _spanned(own) + (f" ({some})" if (some := _named(own, concerned)) else "") for own in faults.values()
    )
    return f"{lead}{lists[0][1][1]}: {'; '.join(parts)}."


def _kind(text: str) -> str:
    """Equal for texts that differ only in their figures, and so in their plurals."""
    return re.sub(r"(# \w+?)s\b", r"\1", _FIGURE.sub("#", text))


def _spanned(sayings: _Sayings) -> str:
    """One of the texts, with the span of each figure that varies."""
    texts = [_FIGURE.split(text) for _, text in sayings]
    parts = max(texts, key=lambda parts: len("".join(parts[::2]))).copy()
    for place in range(1, len(parts), 2):
        low, *_, high = sorted(
            [text[place] for text in texts] * 2, key=lambda own: float(own.replace(",", ""))
        )
        parts[place] = low if low == high else f"{low} to {high}"
    return "".join(parts)


def _named(sayings: _Sayings, everyone: set[str]) -> str:
    names = list(dict.fromkeys(name for name, _ in sayings))
    more = f" and {len(names) - _NAMED_SHAPES} more" if len(names) > _NAMED_SHAPES else ""
    return "" if set(names) == everyone else ", ".join(names[:_NAMED_SHAPES]) + more
