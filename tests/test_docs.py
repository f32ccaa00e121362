"""The manual's examples run, its pictures of orders are true, and its links lead somewhere.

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
from l2sim.cases.gemm import GemmCase

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), ROOT / "validation" / "README.md"]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks_of(page):
    return re.findall(r"^```(\w+) ?(.*)\n((?:.*\n)*?)```$", page.read_text(), flags=re.MULTILINE)


@each_page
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


@each_page
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", path.read_text(), flags=re.MULTILINE)
            assert heading in [re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles]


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
    for language, names, text in blocks_of(ROOT / "docs" / "schedules.md"):
        if language == "text":
            assert text == order_pictures(names.split())
            pictured |= {name.partition(":")[0] for name in names.split()}
    assert pictured == set(l2sim.schedules.families.FAMILIES)
