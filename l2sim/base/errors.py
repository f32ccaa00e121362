"""The one error that bad input raises, and help with wording it."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Input that l2sim cannot use. The message names the field, its value and what is allowed."""


def unknown(what: str, name: str, known: Iterable[str], otherwise: str = "") -> InputError:
    """The error for a name that is not in `known`, with the nearest names that are."""
    names = {candidate.lower(): candidate for candidate in known}
    nearest = get_close_matches(name.lower(), names, n=3)
    choices = otherwise or f"Allowed: {', '.join(names.values()) or 'none'}"
    if not nearest:
        return InputError(f"unknown {what} {name!r}; {choices[0].lower()}{choices[1:]}")
    guesses = " or ".join(names[near] for near in nearest)
    return InputError(f"unknown {what} {name!r}; did you mean {guesses}? {choices}")
