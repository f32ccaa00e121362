"""The manual's examples run, its pictures of orders are true, and its links and paths lead somewhere.

Each page runs in an empty folder. A block whose info string ends in a file name is written to that file,
each `l2sim` line of an `sh` block is run, and the `python` blocks share one namespace.
"""

import re
import shlex
from itertools import zip_longest
from pathlib import Path

import numpy as np
import pytest

import l2sim
from l2sim.workloads.gemm import GemmCase

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OTHER_PAGES = [
    ROOT / "CHANGELOG.md",
    ROOT / "validation" / "README.md",
    ROOT / "tests" / "vectors" / "README.md",
]
BLOCK = re.compile(r"^```(\w+) ?(.*)\n((?:.*\n)*?)```$", flags=re.MULTILINE)


def name_of(path):
    return path.relative_to(ROOT).as_posix()


def blocks_of(page):
    return BLOCK.findall(page.read_text(encoding="utf-8"))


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


def files_in(folders, suffixes):
    return [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in suffixes]


def exists(path, anchor):
    """Whether the file is there and, if an anchor is given, has a heading of that name."""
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
    assert pictured == set(l2sim.schedules.families.FAMILIES)
