"""Prints the generated parts of docs/reference/commands.md, from the same text that `--help` shows."""

import re
from collections import Counter

import typer
from markdown_tables import print_table

from l2sim.cli.app import application
from l2sim.cli.help import COMMON_OPTIONS, GROUP_TITLES, page_of

PAGES = {
    name: page_of(command, common_first=False)
    for name, command in typer.main.get_command(application()).commands.items()
}
_USES = Counter(
    (title, entry) for page in PAGES.values() for title, entries in page.groups.items() for entry in entries
)
# `tune` and `simulate` take every shared option between them. A command that gives such an option another
# meaning has another help text for it, and so lists it as its own.
_OF_MAIN_COMMANDS = {
    title: dict.fromkeys(
        entry for name in ("simulate", "tune") for entry in PAGES[name].groups.get(title, ())
    )
    for title in GROUP_TITLES.values()
}
SHARED = {
    title: shared
    for title, entries in _OF_MAIN_COMMANDS.items()
    if (shared := [entry for entry in entries if _USES[title, entry] > 1])
}


def overview():
    """Print a table of the commands."""
    rows = [(f"[`{name}`](#l2sim-{name})", _markdown(page.paragraphs[0])) for name, page in PAGES.items()]
    print_table(("Command", "What it does"), rows)


def commands():
    """Print a section for each command, with its own options and links to those that it shares."""
    for name, page in PAGES.items():
        print(f"\n## l2sim {name}\n")
        for paragraph in page.paragraphs:
            print(_markdown(paragraph), end="\n\n")
        print("```sh", *page.examples, "```\n", sep="\n")
        print(f"Most users need only {_listed(f'`{flag}`' for flag in COMMON_OPTIONS[name].split())}.\n")
        own = [
            entry
            for title, entries in page.groups.items()
            for entry in entries
            if entry not in SHARED.get(title, ())
        ]
        if page.arguments or own:
            print(f"The following are particular to `{name}`:\n")
            _print_entries([*page.arguments, *own])
            print()
        print(f"`{name}` takes these shared options:\n")
        for title, shared in SHARED.items():
            if taken := [entry for entry in shared if entry in page.groups.get(title, ())]:
                print(f"- [{title}](#{title.lower().replace(' ', '-')}){_which(taken, shared)}")
    print()


def shared_options():
    """Print each group of options that several commands take."""
    for title, entries in SHARED.items():
        print(f"\n### {title}\n")
        _print_entries(entries)
    print()


def _which(taken, shared):
    """Say which options of a group a command takes, in the shorter of the two ways."""
    others = [entry for entry in shared if entry not in taken]
    if not others:
        return ""
    words, entries = ("only", taken) if len(taken) <= len(others) else ("except", others)
    return f", {words} " + _listed(f"`{re.split('[ ,]', entry.usage)[0]}`" for entry in entries)


def _listed(words):
    *first, last = words
    return f"{', '.join(first)} and {last}" if first else last


def _print_entries(entries):
    for usage, (text, *values) in entries:
        print(f"- **`{usage}`** {_markdown(text)}")
        for value in values:
            name, _, meaning = value.partition(" ")
            print(f"    - `{name.rstrip(',')}`{',' * name.endswith(',')} {_markdown(meaning)}")


def _markdown(text):
    """Return the text with flags and settings marked as code, and Markdown's special characters escaped."""

    def marked(match):
        if match["word"]:
            return f"`{match['word']}`"
        return match["code"] or "\\" + match[0]

    word = r"(?<![\w-])--?[a-z][\w-]*(?: \d[\w:%]*)?|[\w.:-]+=[\w.,:=/+-]*[\w%]"
    return re.sub(rf"(?P<code>`[^`]*`)|(?P<word>{word})|[*<\[]", marked, text)
