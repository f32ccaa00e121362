"""`InputError`, which all bad input raises, and the wording of the error for an unknown name."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """l2sim cannot use an argument, a flag or a file that it was given.

    The message names the field, its value and what is allowed, as in "m is 0; it must be a whole number from
    1 to 16,777,216". If the value came from a file, the message begins with the file and the line. The
    command line prints the message and exits with status 2.

    Args:
        *args: The message, as for any ValueError.
    """


def unknown(what: str, name: str, known: Iterable[str], otherwise: str = "") -> InputError:
    """Return the error for a `name` that is not in `known`, suggesting the nearest names that are.

    `what` says what was being named, such as "kernel". The message ends by listing `known`, unless
    `otherwise` gives a sentence to end with instead.
    """
    names = {candidate.lower(): candidate for candidate in known}
    nearest = get_close_matches(name.lower(), names, n=3)
    choices = otherwise or f"Allowed: {', '.join(names.values()) or 'none'}"
    if not nearest:
        return InputError(f"unknown {what} {name!r}; {choices[0].lower()}{choices[1:]}")
    guesses = " or ".join(names[near] for near in nearest)
    return InputError(f"unknown {what} {name!r}; did you mean {guesses}? {choices}")
