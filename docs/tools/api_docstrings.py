"""Reading l2sim's docstrings and annotations, for the pages on the Python interface and on JSON."""

import inspect
import re
import textwrap
from functools import cached_property
from typing import NamedTuple, get_args, get_origin, get_type_hints

_SECTION = re.compile(r"^(Args|Attributes|Returns|Raises):\n((?:    .*\n?|\n(?=    ))+)", re.MULTILINE)
_ENTRY = re.compile(r"^([\w*, ]+): (.*(?:\n    .*)*)", re.MULTILINE)
# A list or a dictionary of strings, or a string that is no sentence, is shown as code.
_LITERAL = re.compile(r'\["[^]]+\]|\{"[^}]+\}|(?<![^\s(])"(?:[^"\s]+|[\w ]{1,20})"')


class Docstring(NamedTuple):
    """A docstring in Google's style: its paragraphs, and the text of each section, such as "Args"."""

    paragraphs: list
    sections: dict

    @classmethod
    def of(cls, text):
        text = inspect.cleandoc(text or "")
        sections = {name: textwrap.dedent(body) for name, body in _SECTION.findall(text)}
        return cls(
            [part.strip("\n") for part in _SECTION.sub("", text).split("\n\n") if part.strip()], sections
        )

    def entries(self, section):
        """Return the text of each `name: text` entry of a section, by name. Names may share an entry."""
        found = _ENTRY.findall(self.sections.get(section, ""))
        return {name.strip(): one_line(text) for names, text in found for name in names.split(",")}


def one_line(text):
    return " ".join(text.split())


def getter_of(record, name):
    """Return the function behind a property, or None if the attribute is not a property."""
    member = inspect.getattr_static(record, name, None)
    if isinstance(member, cached_property):
        return member.func
    return member.fget if isinstance(member, property) else None


def meaning_of(record, name):
    """Return what a class, or the nearest of its bases, says of a field or a property. It may be None."""
    for owner in record.__mro__:
        if meaning := Docstring.of(owner.__doc__).entries("Attributes").get(name):
            return meaning
        if name in vars(owner) and (getter := getter_of(owner, name)) and getter.__doc__:
            meaning = one_line(getter.__doc__).removeprefix("Return ")
            return meaning[0].upper() + meaning[1:]
    return None


def type_of(record, name):
    """Return the annotation of a field or a property, or None if the class has no such attribute."""
    if getter := getter_of(record, name):
        return get_type_hints(getter).get("return")
    return get_type_hints(record).get(name)


def classes_in(annotation):
    """Yield each of l2sim's classes that an annotation names."""
    if (
        not get_origin(annotation)
        and inspect.isclass(annotation)
        and annotation.__module__.startswith("l2sim")
    ):
        yield annotation
    for argument in get_args(annotation):
        yield from classes_in(argument)


def as_markdown(text):
    """Return a docstring's text for a page in docs/reference/, with a link for each page that it names."""

    def link(match):
        folder, page, anchor = match[1], match[2], match[3] or ""
        return f"[{page}]({'' if folder == 'reference/' else '../' + folder}{page}{anchor})"

    # The odd parts are between backticks, where Markdown changes nothing.
    parts = one_line(text).split("`")
    for at in range(0, len(parts), 2):
        escaped = _LITERAL.sub(r"`\g<0>`", parts[at].replace("<", "&lt;").replace("*", r"\*"))
        parts[at] = re.sub(r"\bdocs/((?:\w+/)?)([\w-]+\.md)(#[\w-]+)?", link, escaped)
    return "`".join(parts)


def anchor_of(heading):
    """Return the anchor that both GitHub and MkDocs give a heading."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
