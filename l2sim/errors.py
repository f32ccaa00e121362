"""The one error that bad input raises, and help with wording it."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Input that l2sim cannot use. The message names the field, its value and what is allowed."""


def unknown(what: str, name: str, known: Iterable[str], otherwise: str = "") -> InputError:
    """The error for a name that is not in `known`, with the nearest one that is."""
    names = {candidate.lower(): candidate for candidate in known}
    nearest = get_close_matches(name.lower(), names, n=3)
    guess = f"did you mean {' or '.join(names[near] for near in nearest)}? " if nearest else ""
    choices = otherwise or f"Allowed: {', '.join(names.values()) or 'none'}"
    return InputError(f"unknown {what} {name!r}; {guess}{choices if guess else _lower_first(choices)}")


def _lower_first(text: str) -> str:
    return text[:1].lower() + text[1:]
