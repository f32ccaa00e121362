"""The pages that --help prints."""

import json
import re
from pathlib import Path

import pytest
from internals import COMMANDS

RELEASED_FLAGS = json.loads((Path(__file__).parent / "released" / "interface.json").read_text())["flags"]


@pytest.fixture(autouse=True)
def _narrow_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


def flags_in(text):
    """Return the flags that a help page lists, without those that its sentences only mention."""
    usages = re.findall(r"^  (-.*?)(?:  |$)", text, flags=re.MULTILINE)
    return [flag for usage in usages for flag in re.findall(r"(?<!\S)--?[a-z][\w-]*", usage)]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_begins_with_a_few_common_options(cli, command):
    groups = re.findall(r"^(\w[^\n]*):\n((?:  .*\n)+)", cli.text(f"{command} --help"), flags=re.MULTILINE)
    title, common = next(group for group in groups if group[0] != "Arguments")
    assert title == "Common options"
    assert 4 <= len(re.findall(r"^  -", common, flags=re.MULTILINE)) <= 9


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_fits_the_terminal_and_ends_with_whole_examples(cli, command):
    body, examples = cli.text(f"{command} --help").rstrip().rsplit("\n\n", 1)
    assert all(line.startswith("Example: l2sim ") for line in examples.splitlines())
    assert max(map(len, body.splitlines())) < 80
    assert not re.search("Example:|<bool>|None", body)


@pytest.mark.parametrize("command", RELEASED_FLAGS)
def test_help_lists_every_flag_once(cli, command):
    listed = flags_in(cli.text(f"{command} --help"))
    released = set(re.findall(r"(?<!\S)--?[a-z][a-z0-9-]*", RELEASED_FLAGS[command]))
    assert len(listed) == len(set(listed))
    assert released - {"-h", "--help"} <= set(listed)


def test_help_gives_the_defaults_and_explains_each_start(cli):
    text = " ".join(cli.text("simulate --help").split())
    assert "The default is Ascend910B2." in text
    for start in ("cold", "warm", "rotating", "dirty", "cold-weights", "weights:N"):
        assert f"- {start} means" in text
