"""Running the examples on a page of the manual, so that their printed output can be checked or renewed.

A page runs from top to bottom in a folder of its own. The first line of a fenced block says what to do:

- ```sh holds commands, which must succeed.
- ```console holds one command after "$ ", and then what that command prints.
- ```python is executed. The Python blocks of a page share their variables.
- ```text title="Output" holds what the Python block or the command before it prints.
- Any other block with a title, such as ```csv title="times.csv", is written to the file of that name.

In printed output, a line of three dots stands for any number of lines.
"""

import io
import linecache
import re
import shlex
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

from stand_ins import reader_with_a_board, with_stand_ins

from l2sim.cli.app import run

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("README*.md")), ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(
    r'^```(?P<language>\w*)(?: title="(?P<title>.*)")?\n(?P<text>(?:.*\n)*?)```$', re.MULTILINE
)
_COMMAND = re.compile(r"\$ ((?:.*\\\n)*.*)\n")


class Output(NamedTuple):
    """What an example printed, and the positions in the page between which its output is shown."""

    start: int
    end: int
    shown: str
    printed: str

    @property
    def is_current(self):
        parts = re.split(r"(?m)^\.\.\.\n", self.shown)
        return bool(re.fullmatch(r"(?:.*\n)*".join(map(re.escape, parts)), self.printed))


def commands_in(script):
    """Return the commands of an `sh` block, each as a list of its words."""
    lines = re.split(r"\n| && ", script.replace("\\\n", " "))
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def is_example(words):
    """Return whether a command uses l2sim. The others install or check the project, and .ci/run runs them."""
    return words[0] == "l2sim" or (words[0] == "python" and "/" not in words[1])


def run_page(page):
    """Run a page's examples, and return an Output for each one whose output the page shows."""
    outputs, variables, printed = [], {"__name__": "__main__"}, ""
    with reader_with_a_board():
        for block in BLOCK.finditer(page.read_text(encoding="utf-8")):
            language, title, text = block.groups()
            start, end = block.span("text")
            if title == "Output":
                outputs.append(Output(start, end, text, printed))
            elif title:
                Path(title).write_text(text, encoding="utf-8")
            elif language == "python":
                # Triton reads a kernel's source, which it finds in linecache as it does for a
                # notebook's cell.
                name = f"{page.name}, at character {start}"
                linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
                printed = _printed_by(exec, compile(text, name, "exec"), variables)
            elif language == "sh":
                for words in filter(is_example, commands_in(text)):
                    printed = _printed_by(_run_command, words)
            elif language == "console":
                command = _COMMAND.match(text)
                printed = _printed_by(_run_command, *commands_in(command[1]))
                outputs.append(Output(start + command.end(), end, text[command.end() :], printed))
    return outputs


def _printed_by(function, *arguments):
    with redirect_stdout(io.StringIO()) as output:
        function(*arguments)
    return "".join(f"{line.rstrip()}\n" for line in output.getvalue().rstrip().splitlines())


def _run_command(words):
    with with_stand_ins(words) as (program, *arguments):
        if program == "l2sim":
            status = run(arguments)
        else:
            status = subprocess.run([sys.executable, *arguments], check=False).returncode
    if status:
        raise RuntimeError(f"`{shlex.join(words)}` ended with status {status}")
