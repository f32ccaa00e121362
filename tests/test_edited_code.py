"""A checkpoint resumes a user's unchanged policy or schedule function, and never an edited one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from internals import defined_in, digest_of

SWEEP = "sweep -m 256 -n 1024 -k 512 --set l2_sets=64 --set l2_ways=16 --vary cores=1,2 --workers 1"
POLICY = """
import my_constants


class Policy:
    def __init__(self, sets, ways):
        self.lines = {index: [0 for _ in range(ways)] for index in range(sets)}

    def hit(self, set_index, way, line):
        pass

    def fill(self, set_index, way, line):
        self.lines[set_index][way] = line

    def victim(self, set_index):
        lines = self.lines[set_index]
        return lines.index(sorted(lines)[my_constants.STEP])


def order(rows, columns):
    tiles = [(m, n) for m in range(rows) for n in range(columns)]
    return sorted(tiles, key=lambda at: at[:: my_constants.STEP])
"""
HELPERS = """
import functools

import numba
import numpy as np

STEP = {step}
TABLE = np.full(2000, 7)
TABLE[1000] = STEP
NAMES = {{"x", "y", "z"}}


class Base:
    offset = STEP


def plain():
    return [STEP for name in NAMES if name in {{"a", "b", "c"}}] or plain()


compiled = numba.njit(lambda: STEP)
cached = functools.cache(plain)
bound = functools.partial(max, STEP)
"""
# Each of these files uses the constant STEP in another way.
USES = {
    "attribute": "import my_constants\ndef Policy(): return my_constants.STEP",
    "by name": "import my_constants\ndef Policy(): return getattr(my_constants, 'STEP')",
    "inner import": "def Policy():\n    from my_constants import STEP\n    return STEP",
    "comprehension": "from my_constants import STEP\ndef Policy(): return [STEP for _ in 'ab']",
    "default": "from my_constants import STEP\ndef Policy(*, step=STEP): return step",
    "base class": "from my_constants import Base\nclass Policy(Base): pass",
    "instance": "from my_constants import Base\nclass Policy:\n    base = Base()",
    "static": "from my_constants import STEP\nclass Policy:\n    step = staticmethod(lambda: STEP)",
    "property": "from my_constants import STEP\nclass Policy:\n    step = property(lambda self: STEP)",
    **{
        name: f"from my_constants import {name}\nclass Policy:\n    def victim(self): return {name}"
        for name in ("TABLE", "plain", "compiled", "cached", "bound")
    },
}


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Return a function that rewrites the imported module, for the next import to find."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def rewrite(step):
        Path("my_constants.py").write_text(HELPERS.format(step=step))
        sys.modules.pop("my_constants", None)

    yield rewrite
    sys.modules.pop("my_constants", None)


@pytest.mark.parametrize("use", USES)
def test_a_digest_follows_a_constant_in_another_module(edit, use):
    def digest_with(step):
        edit(step)
        return digest_of(defined_in("mine.py", "Policy", "class"))

    Path("mine.py").write_text(USES[use])
    assert digest_with(1) == digest_with(1) != digest_with(2)


def test_a_digest_is_the_same_in_another_process(edit):
    edit(1)
    Path("mine.py").write_text(POLICY)
    code = "import l2sim, mine; print(l2sim.load_soc(l2_replacement=mine.Policy).l2_replacement)"
    first, second = (
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first == second
    assert first.startswith(b"Policy@")


@pytest.mark.parametrize("flag", ["--set l2_replacement=mine.py:Policy", "--schedule mine.py:order"])
def test_a_sweep_resumes_until_the_code_is_edited(edit, cli, caplog, flag):
    def swept(step, checkpoint="--checkpoint saved"):
        edit(step)
        found = cli.json(f"{SWEEP} {flag} {checkpoint}")
        return found["rows"], "2 of 2 runs came from the checkpoint." in found["notes"]

    Path("mine.py").write_text(POLICY)
    before, _ = swept(1)
    assert swept(1) == (before, True)
    kept, (after, _) = Path("saved").read_bytes(), swept(-1, "")
    assert after != before
    assert swept(-1) == (after, False)
    assert swept(-1) == (after, True)
    assert caplog.text.count("an earlier version of your") == 1
    assert Path("saved").read_bytes().startswith(kept)
