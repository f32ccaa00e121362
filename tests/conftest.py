import gc
import json
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from l2sim.cli.main import main

settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("brief", settings.get_profile("quick"), max_examples=15)
settings.register_profile("thorough", settings.get_profile("quick"), derandomize=False, max_examples=3000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


class Cli:
    """Runs `l2sim` in this process. A command is text, split at spaces; further arguments are kept whole."""

    def __init__(self, capsys):
        self._capsys = capsys

    def run(self, command, *arguments):
        with pytest.raises(SystemExit) as ended:
            main([*command.split(), *map(str, arguments)])
        return ended.value.code, *self._capsys.readouterr()

    def text(self, command, *arguments):
        code, out, err = self.run(command, *arguments)
        assert code == 0, err
        return out

    def json(self, command, *arguments):
        return json.loads(self.text(command, *arguments, "--json"))

    def error(self, command, *arguments):
        """The one line that bad input prints."""
        code, out, err = self.run(command, *arguments)
        assert (code, out) == (2, "")
        (line,) = err.splitlines()
        return line


@pytest.fixture
def cli(capsys):
    return Cli(capsys)


@pytest.fixture(autouse=True)
def _no_installed_cann(monkeypatch, tmp_path):
    monkeypatch.delenv("ASCEND_HOME_PATH", raising=False)
    monkeypatch.delenv("ASCEND_TOOLKIT_HOME", raising=False)
    monkeypatch.setattr("l2sim.hardware.cann._DEFAULT_ROOT", str(tmp_path / "no-cann"))


@pytest.fixture
def released_files(monkeypatch, tmp_path):
    """Run the test in a copy of the files that release 0.1.0 stored, with a stand-in device installed."""
    released = Path(__file__).parent / "released"
    monkeypatch.chdir(shutil.copytree(released / "files", tmp_path / "files"))
    monkeypatch.syspath_prepend(released / "plugin")
    # These tests call the installed command, which takes the process over. Later tests must not inherit that.
    monkeypatch.setattr("l2sim.cli.main._watch_for_signals", list)
    thresholds = gc.get_threshold()
    yield
    gc.set_threshold(*thresholds)
