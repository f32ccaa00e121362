"""Every benchmark runs at a tiny size, and the tables that benchmarks store reach the manual intact."""

import shutil
from argparse import Namespace
from importlib import import_module
from pathlib import Path

import pytest

import l2sim

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
SCRIPTS = sorted(
    path.stem for path in (ROOT / "benchmarks").glob("*.py") if "__main__" in path.read_text(encoding="utf-8")
)
# The first needs torch and transformers, so .ci/devices runs it. The second installs Huawei's TileSim.
ONLY_PARSED = ("llm_weights", "tilesim")
KEPT_FOLDERS = ("benchmarks/results", "validation", "models", "docs/images")
STORE = Namespace(store=True)


@pytest.fixture(autouse=True)
def _benchmarks_can_be_imported(monkeypatch):
    for folder in ("benchmarks", "docs/tools"):
        monkeypatch.syspath_prepend(ROOT / folder)


@pytest.fixture
def harness(_benchmarks_can_be_imported, monkeypatch, tmp_path):
    """Return the benchmarks' shared module, which stores its tables in an empty folder."""
    module = import_module("harness")
    monkeypatch.setattr(module, "RESULTS", tmp_path)
    return module


def kept_files():
    paths = (path for folder in KEPT_FOLDERS for path in (ROOT / folder).rglob("*.*"))
    return {path: path.stat().st_mtime_ns for path in paths if "__pycache__" not in path.parts}


@pytest.mark.parametrize("name", [name for name in SCRIPTS if name not in ONLY_PARSED])
def test_a_small_run_prints_and_stores_nothing(name, capsys):
    before = kept_files()
    assert not import_module(name).main(["--small"])
    assert capsys.readouterr().out
    assert kept_files() == before


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_small_run_cannot_be_stored(name, capsys):
    with pytest.raises(SystemExit):
        import_module(name).main(["--small", "--store"])
    assert "not allowed with argument --small" in capsys.readouterr().err


def test_a_stored_table_is_shown_with_its_command_and_machine(harness, capsys):
    harness.report(STORE, "times", "sweeps.py", ("Engine", "Points"), [("event", "1,000")], timed=True)
    capsys.readouterr()
    import_module("stored_tables").show("times")
    shown = capsys.readouterr().out
    assert "| Engine | Points |\n| --- | --- |\n| event | 1,000 |\n" in shown
    assert "`python benchmarks/sweeps.py`" in shown
    assert harness.describe_machine() in shown
    assert "revision" not in shown


def test_a_table_of_an_older_model_says_so(harness, monkeypatch, capsys):
    monkeypatch.setattr(harness, "MODEL_REVISION", 1)
    harness.report(STORE, "losses", "screening.py", ("Loss",), [("1%",)])
    import_module("stored_tables").show("losses")
    shown = capsys.readouterr().out
    assert "from revision 1 of the model" in shown
    assert "machine" not in shown


def test_storing_replaces_a_file_that_came_from_git(harness, tmp_path):
    path = Path(shutil.copy(ROOT / "validation" / "cross_validation" / "coverage.csv", tmp_path))
    harness.report_records(STORE, path, [{"kind": "all", "rows": 1}])
    assert path.read_text() == "kind,rows\nall,1\n"


def test_a_failed_write_keeps_the_stored_file(harness, tmp_path):
    (path := tmp_path / "kept.csv").write_text("kept")
    with pytest.raises(l2sim.InputError), harness.overwriting(path) as scratch:
        l2sim.load_soc(scratch)
    assert path.read_text() == "kept"


@pytest.mark.parametrize("language", ["en", "zh"])
def test_the_headline_of_a_readme_needs_no_simulation(language, monkeypatch, capsys):
    monkeypatch.setattr(l2sim, "validate", None)
    import_module("accuracy_page").readme(language)
    assert len(capsys.readouterr().out.strip().splitlines()) == 2 + 4
