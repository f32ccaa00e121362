"""The manual's examples run, its pictures of orders are true, and its links and paths lead somewhere.

Each page runs in an empty folder. A block whose info string ends in a file name is written to that file, each
`l2sim` line of an `sh` block is run, and the `python` blocks share one namespace.

The `console` blocks hold commands that take longer, or that need something which a test lacks. Each of their
`l2sim` commands runs in an empty folder of its own, unless `NEEDS` gives a reason why it cannot. The flags of
all of them are checked.
"""

import re
import shlex
from itertools import zip_longest
from pathlib import Path

import numpy as np
import pytest
from internals import FAMILIES, GemmCase

import l2sim

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OTHER_PAGES = [
    ROOT / "CHANGELOG.md",
    ROOT / "validation" / "README.md",
    ROOT / "tests" / "vectors" / "README.md",
]
BLOCK = re.compile(r"^```(\w+) ?(.*)\n((?:.*\n)*?)```$", flags=re.MULTILINE)
# A command of a `console` block is not run if it contains one of these, because it then needs what is named.
NEEDS = {
    "--device npu": "an NPU",
    "--cluster": "a Dask cluster",
    "--shapes ./": "the user's checkpoint",
    "confirm --times": "times from the user's board",
    "calibrate runs.csv": "times from the user's board",
    "--soc board.toml": "a fit to the user's board",
}


def name_of(path):
    return path.relative_to(ROOT).as_posix()


def blocks_of(page):
    return BLOCK.findall(page.read_text(encoding="utf-8"))


def console_commands():
    """Return the lines that the manual shows as each command's output, by command.

    A line of a `console` block that starts no known program is output of the command above it.
    """
    blocks = (text for page in MANUAL for language, _, text in blocks_of(page) if language == "console")
    commands = {}
    for text in blocks:
        shown = None
        for line in text.replace("\\\n", " ").splitlines():
            if line.startswith(("l2sim ", "python ", "dask ")):
                shown = commands.setdefault(shlex.join(shlex.split(line, comments=True)), [])
            elif line.strip() and not line.startswith("#"):
                assert shown is not None, f"{line!r} is neither a known command nor the output of one"
                shown.append(line)
    return commands


CONSOLE = console_commands()
L2SIM_COMMANDS = [command for command in CONSOLE if command.startswith("l2sim ")]


@pytest.mark.slow
@pytest.mark.parametrize("page", MANUAL, ids=name_of)
def test_examples_run(page, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    namespace = {"__name__": "__main__"}
    for language, name, text in blocks_of(page):
        if name and language != "text":
            Path(name).write_text(text)
        elif language == "python":
            exec(compile(text, page.name, "exec"), namespace)
        elif language == "sh":
            for command in re.findall(r"(?:^|&& )l2sim (.*)", text.replace("\\\n", " "), flags=re.MULTILINE):
                cli.text("", *shlex.split(command, comments=True))


@pytest.mark.slow
@pytest.mark.parametrize("command", L2SIM_COMMANDS)
def test_console_examples_run(command, cli, tmp_path, monkeypatch):
    for words, needed in NEEDS.items():
        if words in command:
            pytest.skip(f"needs {needed}, so only its flags are checked")
    monkeypatch.chdir(tmp_path)
    printed = " ".join(cli.text("", *shlex.split(command)[1:]).split())
    assert not [line for line in CONSOLE[command] if " ".join(line.split()) not in printed]


@pytest.mark.parametrize("command", L2SIM_COMMANDS)
def test_the_flags_of_a_console_example_parse(command, cli):
    # An unknown flag is refused before --help is acted on, and a flag that lacks its value swallows --help.
    assert "Usage:" in cli.text("", *shlex.split(command)[1:], "--help")


@pytest.mark.parametrize("command", [command for command in CONSOLE if command.startswith("python ")])
def test_a_script_in_a_console_example_exists_and_has_its_flags(command):
    _, script, *arguments = shlex.split(command)
    if any(f"--script {script}" in page.read_text(encoding="utf-8") for page in MANUAL):
        return  # `confirm` writes this script, and test_runners.py runs it.
    source = (ROOT / script).read_text(encoding="utf-8")
    assert not [flag for flag in arguments if flag.startswith("--") and flag not in source]


def files_in(folders, suffixes):
    return [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in suffixes]


def exists(path, anchor):
    """Return whether the file is there and, if an anchor is given, has a heading of that name."""
    if not (anchor and path.exists()):
        return path.exists()
    prose = BLOCK.sub("", path.read_text(encoding="utf-8"))
    titles = re.findall(r"^#+ (.*)", prose, flags=re.MULTILINE)
    return anchor in [re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", [*MANUAL, *OTHER_PAGES], ids=name_of)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    broken = [(path, anchor) for path, anchor in links if not exists(page.parent / (path or page), anchor)]
    assert not broken


def test_the_readme_lists_every_page():
    manual = (ROOT / "README.md").read_text(encoding="utf-8").partition("## Manual")[2]
    assert set(re.findall(r"\(docs/(\S+)\)", manual)) == {page.name for page in (ROOT / "docs").glob("*.md")}


def test_pages_that_the_source_names_exist():
    folders = ["l2sim", "kernels", "models", "benchmarks", "notebooks"]
    named = {
        (name_of(source), page, anchor)
        for source in files_in(folders, {".py", ".toml", ".ipynb"})
        for page, anchor in re.findall(r"\b(docs/[\w-]+\.md)#?([\w-]*)", source.read_text(encoding="utf-8"))
    }
    assert named
    assert not [(source, page, anchor) for source, page, anchor in named if not exists(ROOT / page, anchor)]


def test_code_that_the_manual_names_exists():
    """A path may leave out the folders above it, which the text around it gives."""
    folders = ["l2sim", "kernels", "models", "validation", "benchmarks", "notebooks", "tests", "docs"]
    files = files_in(folders, {".py", ".toml", ".csv"})
    known = [*(path.as_posix() for path in files), *(f"{path.parent.as_posix()}/" for path in files)]
    named = {
        (name_of(page), path)
        for page in MANUAL
        for path in re.findall(
            r"`(?:python )?([a-z][a-z_/]*(?:\w\.py|/))[` ]", page.read_text(encoding="utf-8")
        )
    }
    assert named
    assert not [(page, path) for page, path in named if not any(full.endswith(f"/{path}") for full in known)]


def order_pictures(schedules):
    """Return the text that shows these orders side by side, each on a grid of 6 x 8 tiles and 4 cores."""
    columns = []
    for schedule in schedules:
        items = GemmCase.of(
            l2sim.Gemm(m=768, n=2048, k=256), l2sim.load_soc(cores=4), schedule, "pto"
        ).plan.items
        grid = np.zeros((6, 8), int)
        grid[items.m, items.n] = items.core if schedule.startswith("spmd") else range(grid.size)
        columns.append([schedule, *(" ".join(f"{number:2}" for number in row) for row in grid)])
    return "".join("".join(f"{part:32}" for part in line).rstrip() + "\n" for line in zip_longest(*columns))


def test_every_order_is_pictured_as_it_runs():
    pictured = set()
    for language, names, text in blocks_of(ROOT / "docs" / "inputs.md"):
        if language == "text":
            assert text == order_pictures(names.split())
            pictured |= {name.partition(":")[0] for name in names.split()}
    assert pictured == set(FAMILIES)
