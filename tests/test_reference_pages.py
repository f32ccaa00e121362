"""The generators of the Python and JSON references refuse to leave anything undescribed."""

import re
from dataclasses import dataclass
from pathlib import Path

import api_docstrings
import json_page
import pytest
import python_page

import l2sim

REFERENCE = Path(__file__).parents[1] / "docs" / "reference"
SKIPPED = {"name": "up", "reason": "m is 0"}


@dataclass
class Record:
    """A record.

    Attributes:
        low, high: The ends of
            a range.
    """

    low: int
    high: int
    undescribed: int

    @property
    def width(self) -> int:
        """Return the distance between the ends."""
        return self.high - self.low


def test_a_meaning_comes_from_the_attributes_or_from_the_property():
    meanings = [api_docstrings.meaning_of(Record, name) for name in ("high", "width", "undescribed")]
    assert meanings == ["The ends of a range.", "The distance between the ends.", None]


def test_a_docstring_becomes_markdown():
    text = '"all", ["a", "b"] or `x<y*2`, n < 3. docs/guides/sweep.md or docs/reference/json.md#size.'
    assert api_docstrings.as_markdown(text) == (
        '`"all"`, `["a", "b"]` or `x<y*2`, n &lt; 3. '
        "[sweep.md](../guides/sweep.md) or [json.md](json.md#size)."
    )


def test_an_export_needs_a_topic(monkeypatch):
    monkeypatch.setattr(l2sim, "__all__", [*l2sim.__all__, "zoom"])
    with pytest.raises(LookupError, match="zoom"):
        python_page._topics.__wrapped__()


def test_an_attribute_needs_a_meaning():
    with pytest.raises(LookupError, match="do not describe undescribed"):
        python_page._print_class(Record)


@pytest.mark.parametrize(
    ("name", "sample", "message"),
    [
        ("skipped", SKIPPED | {"line": 3}, "line of skipped has no meaning"),
        ("skipped", SKIPPED | {"reason": {"line": 3}}, "reason of skipped holds an object"),
        ("sound", {"check": "bias"}, "no output has message"),
        ("sound", {"check": "bias", "message": None}, "message of sound is always null"),
    ],
)
def test_the_json_and_its_description_must_agree(name, sample, message):
    with pytest.raises(LookupError, match=message):
        json_page._print_object(name, {name: [sample]})


@pytest.mark.parametrize("page", ["python.md", "json.md"])
def test_each_link_within_a_page_has_exactly_one_heading(page):
    text = (REFERENCE / page).read_text(encoding="utf-8")
    anchors = [api_docstrings.anchor_of(heading) for heading in re.findall(r"^#+ (.+)", text, re.MULTILINE)]
    assert [link for link in set(re.findall(r"\]\(#(.+?)\)", text)) if anchors.count(link) != 1] == []
