"""Each notebook opens with its question and its finding, and ends with a cell that asserts the finding.

`python notebooks/run.py` executes the notebooks. These tests only read them.
"""

import json
import re
from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
PERCENTAGE = re.compile(r"[\d.]+%")

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def cell_sources(path):
    return ["".join(cell["source"]) for cell in json.loads(path.read_text(encoding="utf-8"))["cells"]]


@each_notebook
def test_a_notebook_opens_with_a_question_and_a_finding(path):
    title, finding, *_ = cell_sources(path)[0].split("\n\n")
    assert re.fullmatch(r"# .+\?", title)
    assert finding.startswith("**Finding.** ")
    assert "simulated" in finding


@each_notebook
def test_the_last_cell_asserts_each_percentage_of_the_finding(path):
    opening, *_, last_cell = cell_sources(path)
    assertions = "\n".join(line for line in last_cell.splitlines() if line.startswith("assert "))
    assert assertions
    assert set(PERCENTAGE.findall(opening)) <= set(PERCENTAGE.findall(assertions))
