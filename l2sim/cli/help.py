"""The pages that `--help` prints. The manual's reference for the commands is made from the same parts.

A page has the command's description, its common options, the other options in groups, and its examples. The
description and the examples come from the command's docstring, in which each paragraph that begins with
"Example: " is one example. Typer's own layout is not used, because it differs from release to release, and
leaves little room for the text in a narrow terminal.
"""

import shutil
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

import typer
from typer.core import TyperCommand, TyperGroup

COMMON = "Common options"
# These are the options that most users of each command need, in the order in which its help lists them.
COMMON_OPTIONS = {
    "tune": "-m -n -k --soc --from --kernel --schedule --tiles --shapes",
    "simulate": "-m -n -k --soc --from --kernel --schedule --shapes --tokens",
    "advise": "-m -n -k --dtype --soc --from --kernel --tile --schedule",
    "recipe": "-m -n -k --soc --tile --width",
    "order": "-m -n --schedule --tile --soc --set --plot",
    "socs": "--soc --set --plausible --json",
    "sweep": "--vary -m -n -k --shapes --tokens --soc --retune --out",
    "size": "--shapes --tokens --tensor-parallel -m -n -k --soc --within --find",
    "confirm": "--device --write-candidates --script --times --runs -m -n -k --soc",
    "profile": "--soc --name -m -n -k --kernel --schedule",
    "validate": "--soc --kernel --start --plot --json",
    "calibrate": "--output --soc --kernel --start",
}
# This gives the title of each group that a flag can name, in the order of the help. A group that is not
# listed belongs to one command. It keeps its name as its title, and comes straight after the common options.
GROUP_TITLES = {
    "Problem": "The problem",
    "Chip": "The chip",
    "Kernel": "The kernel",
    "Order": "The tile order",
    "Tile search": "Searching for a tile",
    "Many shapes": "Language models and lists of shapes",
    "Output": "Output",
    "Model": "How it is simulated",
    "Running": "Long runs",
    "Details": "Less common kinds of GEMM",
}
_EXAMPLE = "Example: "
_TEXT_COLUMN = 24
_NARROWEST, _WIDEST = 60, 100


class Entry(NamedTuple):
    """One option or argument: what is typed, such as "--soc NAME|FILE", and the lines that explain it.

    The lines after the first each explain one of the values that the option takes.
    """

    usage: str
    lines: tuple[str, ...]


class Page(NamedTuple):
    """The parts of one command's help. `groups` has the options under their titles, in the order to show."""

    usage: str
    paragraphs: list[str]
    arguments: list[Entry]
    groups: dict[str, list[Entry]]
    examples: list[str]


def page_of(command: Any, common_first: bool = True) -> Page:
    """Return the help of a Typer command. Without `common_first`, every option stays in its usual group."""
    paragraphs = [" ".join(paragraph.split()) for paragraph in (command.help or "").split("\n\n")]
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    options = [parameter for parameter in command.params if parameter not in arguments]
    names = COMMON_OPTIONS.get(command.name, "").split() if common_first else []
    common = [option for name in names for option in options if name in option.opts]
    others = [option for option in options if option not in common]
    unlisted = [option.rich_help_panel for option in others if option.rich_help_panel not in GROUP_TITLES]
    groups = {COMMON: common}
    for group in (*unlisted, *GROUP_TITLES):
        title = GROUP_TITLES.get(group, group or "Options")
        groups[title] = [option for option in others if option.rich_help_panel == group]
    typed = [each.name.upper() if each.required else f"[{each.name.upper()}]" for each in arguments]
    return Page(
        usage=" ".join(["l2sim", command.name or "COMMAND", *typed, "[OPTIONS]"]),
        paragraphs=[text for text in paragraphs if not text.startswith(_EXAMPLE)],
        arguments=[Entry(argument.name.upper(), (argument.help or "",)) for argument in arguments],
        groups={title: list(map(_entry_of, members)) for title, members in groups.items() if members},
        examples=[text.removeprefix(_EXAMPLE) for text in paragraphs if text.startswith(_EXAMPLE)],
    )


def _entry_of(option: Any) -> Entry:
    usage = " / ".join(filter(None, map(", ".join, (option.opts, option.secondary_opts))))
    text = option.help or ""
    if not option.is_flag:
        usage += f" {option.metavar}"
        if option.default not in (None, "default") and "default" not in text.lower():
            text += f" The default is {option.default}."
    return Entry(usage, tuple(text.splitlines()))


def _lines_of(page: Page) -> Iterator[str]:
    width = min(max(shutil.get_terminal_size().columns, _NARROWEST), _WIDEST) - 1

    def wrapped(text: str, first: str = "", indent: int = 0) -> list[str]:
        # Flags and names such as safe-capacity stay whole, to be copied.
        return textwrap.TextWrapper(
            width, first, " " * indent, break_long_words=False, break_on_hyphens=False
        ).wrap(text)

    yield f"Usage: {page.usage}"
    for paragraph in page.paragraphs:
        yield from ("", *wrapped(paragraph))
    for title, entries in ({"Arguments": page.arguments} | page.groups).items():
        if entries:
            yield from ("", typer.style(f"{title}:", bold=True))
        column = min(_TEXT_COLUMN, max((len(f"  {entry.usage}  ") for entry in entries), default=0))
        for usage, (text, *values) in entries:
            lead = f"  {usage}  "
            if len(lead) > column:
                yield lead.rstrip()
                lead = ""
            yield from wrapped(text, lead.ljust(column), column)
            for value in values:
                yield from wrapped(value, "- ".rjust(column + 2), column + 2)
    yield ""
    yield from (_EXAMPLE + example for example in page.examples)


class CommandWithHelp(TyperCommand):
    """A command whose help is laid out by this module."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        formatter.write("\n".join(_lines_of(page_of(self))))


class GroupWithHelp(TyperGroup):
    """The `l2sim` command itself, whose help lists each command with the first paragraph of its docstring."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        page = page_of(self)
        commands = [Entry(name, (page_of(each).paragraphs[0],)) for name, each in self.commands.items()]
        page = page._replace(usage="l2sim COMMAND [OPTIONS]", groups={"Commands": commands} | page.groups)
        formatter.write("\n".join(_lines_of(page)))
