"""Compiled code is kept in the user's cache folder, and is never used once what went into it has changed."""

import ast
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest
import tomli
from internals import code_cache
from l2sim_kernels import host_gemm

import l2sim

SOURCES = {
    "__init__.py": "",
    "entry.py": (
        "from l2sim.engines.compiling import compiled\n"
        "from l2sim_toy.steps import (\n    scaling,\n)\n"
        "@compiled\ndef answer(x):\n    return scaling.scaled(x)\n"
    ),
    "steps/__init__.py": "",
    "steps/scaling.py": (
        "from l2sim.engines.compiling import inlined\n"
        "from ..constants import FACTOR\n"
        "@inlined\ndef scaled(x):\n    return FACTOR * x\n"
    ),
    "constants.py": "FACTOR = 2\n",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty cache folder."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "l2sim"


class Toy:
    """A package whose compiled function takes a step from a second file, and a constant from a third."""

    def __init__(self, site):
        self.site, self.root = site, site / "l2sim_toy"
        for name, text in SOURCES.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(text)

    def edit(self, name, old, new):
        path = self.root / name
        path.write_text(path.read_text().replace(old, new))

    def run(self, x=10):
        """Import the package as a new process would. Return its answer, and "compiled" or "loaded"."""
        code_cache._digest_of_sources.cache_clear()
        code_cache._say_once.cache_clear()
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(self.site)
            patch.setattr(sys, "dont_write_bytecode", True)
            try:
                from l2sim_toy.entry import answer

                return answer(x), "loaded" if answer.stats.cache_hits else "compiled"
            finally:
                for name in [name for name in sys.modules if name.startswith("l2sim_toy")]:
                    del sys.modules[name]


@pytest.fixture
def toy(tmp_path, folder):
    return Toy(tmp_path / "site")


def test_code_is_compiled_once_for_each_signature_and_announced(toy, caplog):
    assert [toy.run(10), toy.run(0.25)] == [(20, "compiled"), (0.5, "compiled")]
    assert "Compiling" in caplog.text
    caplog.clear()
    assert [toy.run(10), toy.run(0.25)] == [(20, "loaded"), (0.5, "loaded")]
    assert caplog.text == ""


@pytest.mark.parametrize(
    ("name", "old", "new", "outcome"),
    [
        ("entry.py", "scaled(x)", "scaled(x + 1)", (22, "compiled")),
        ("steps/scaling.py", "FACTOR * x", "FACTOR + x", (12, "compiled")),
        ("constants.py", "2", "3", (30, "compiled")),
        ("../unrelated.py", "1", "2", (20, "loaded")),
    ],
)
def test_only_an_edit_to_the_codes_package_compiles_it_again(toy, name, old, new, outcome):
    (toy.site / "unrelated.py").write_text("x = 1")
    toy.run()
    toy.edit(name, old, new)
    assert toy.run() == outcome


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (numba.config, "BOUNDSCHECK", 1),
        (numba, "__version__", "9"),
        (np, "__version__", "9"),
        (sys, "version", "9"),
    ],
)
def test_other_tools_or_settings_compile_their_own_code(toy, monkeypatch, owner, name, value):
    monkeypatch.setattr(numba.config, "BOUNDSCHECK", None)
    toy.run()
    monkeypatch.setattr(owner, name, value)
    assert toy.run() == (20, "compiled")


def test_installs_share_equal_code_and_leave_other_code_alone(toy, tmp_path):
    same, other = Toy(tmp_path / "same"), Toy(tmp_path / "other")
    other.edit("constants.py", "2", "3")
    assert [toy.run(), other.run()] == [(20, "compiled"), (30, "compiled")]
    assert [toy.run(), other.run(), same.run()] == [(20, "loaded"), (30, "loaded"), (20, "loaded")]


@pytest.mark.parametrize("kept_bytes", [0, 1000])
def test_a_file_that_was_cut_short_is_replaced(toy, folder, kept_bytes):
    toy.run()
    (path,) = folder.iterdir()
    os.truncate(path, kept_bytes)
    assert [toy.run(), toy.run()] == [(20, "compiled"), (20, "loaded")]


def test_an_unwritable_folder_is_named_and_stops_nothing(toy, folder, caplog):
    folder.parent.touch()  # a file in the way stops even root, whom permissions would not
    assert toy.run() == (20, "compiled")
    assert f"Cannot keep compiled code in {folder}. Set NUMBA_CACHE_DIR" in caplog.text
    assert {path.suffix for path in toy.root.rglob("*") if path.is_file()} == {".py"}


def test_the_files_that_were_used_longest_ago_are_dropped(toy, folder, monkeypatch):
    monkeypatch.setattr(code_cache, "KEPT_FILES", 2)
    toy.run(1)
    toy.run(1.0)
    (folder / "notes.txt").touch()
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    toy.run(1)
    toy.run(1j)
    assert len(list(folder.glob("*.nbc"))) == 2
    assert (folder / "notes.txt").exists()
    assert [toy.run(1)[1], toy.run(1j)[1], toy.run(1.0)[1]] == ["loaded", "loaded", "compiled"]


def test_a_users_own_function_is_cached_where_numba_puts_it(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "mine.py").write_text("import numba\n@numba.njit(cache=True)\ndef one():\n    return 1\n")
    toy.run()
    assert runpy.run_path(tmp_path / "mine.py")["one"].stats.cache_path == str(tmp_path / "__pycache__")


def test_the_host_kernel_uses_the_same_cache():
    assert isinstance(host_gemm.run_program._cache.store, code_cache.CodeCache)


def test_the_digest_covers_every_folder_that_the_engines_may_import():
    project = tomli.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
    layers = project["tool"]["importlinter"]["contracts"][0]["layers"]
    assert list(code_cache.SOURCE_FOLDERS) == layers[layers.index("engines") :]


def private_parts_of_numba(source):
    """Return the names in this source that are not part of the documented interface of Numba or llvmlite."""
    public = re.compile(
        r"numba(\.(__version__|boolean|cfunc|config(\.[A-Z_]+)?|njit|typeof|u?int64|void))?"
        r"|numba\.(extending|experimental)\.[a-z]\w*|llvmlite(\.__version__|\.ir)?"
    )
    # These belong to objects that Numba hands out, so no import shows them.
    private_members = {
        "_cache",
        "_nrt",
        "class_type",
        "get_value_type",
        "instance_class",
        "make_array",
        "nrt",
    }
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Attribute):
            names |= {ast.unparse(node), node.attr}
        elif isinstance(node, ast.keyword):
            names.add(node.arg or "")
        elif isinstance(node, ast.Constant) and node.value in private_members:
            names.add(node.value)
    from_numba = {name for name in names if name.partition(".")[0] in ("numba", "llvmlite")}
    members = names & private_members if from_numba else set()
    return {name for name in from_numba if not public.fullmatch(name)} | members


@pytest.mark.parametrize(
    "source",
    [
        "import numba.core.cgutils",
        "from numba import core",
        "from numba.cpython.unsafe.numbers import trailing_zeros",
        "import numba; numba.core.types",
        "import numba; numba.njit(_nrt=False)",
        "import numba; numba.njit(abs)._cache",
    ],
)
def test_a_private_part_of_numba_is_recognised(source):
    assert private_parts_of_numba(source)


def test_only_one_module_uses_the_private_parts_of_numba():
    sources = {path: path.read_text(encoding="utf-8") for path in Path(l2sim.__file__).parent.rglob("*.py")}
    users = [path.name for path, text in sources.items() if "numba" in text and private_parts_of_numba(text)]
    assert users == ["numba_internals.py"]


@pytest.mark.slow
def test_the_command_compiles_once_and_writes_only_to_the_users_cache_folder(tmp_path):
    package = shutil.copytree(
        Path(l2sim.__file__).parent, tmp_path / "l2sim", ignore=shutil.ignore_patterns("__pycache__")
    )
    installed = set(package.rglob("*"))
    environment = {key: value for key, value in os.environ.items() if key != "NUMBA_CACHE_DIR"}
    environment |= {"XDG_CACHE_HOME": str(tmp_path / "home" / "cache"), "HOME": str(tmp_path / "home")}

    def simulate():
        command = [sys.executable, "-B", "-m", "l2sim", "simulate", "-m512", "-n512", "-k512", "--json"]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True
        )

    first = simulate()
    assert first.stderr.count("Compiling") == 1
    assert list((tmp_path / "home").glob("**/l2sim/*.nbc"))
    assert set(package.rglob("*")) == installed

    with (package / "cli" / "main.py").open("a") as unrelated:
        unrelated.write("# edited\n")
    second = simulate()
    assert (second.stderr, json.loads(second.stdout)) == ("", json.loads(first.stdout))

    # The event engine takes constants from this file, which lies in another folder.
    with (package / "hardware" / "soc.py").open("a") as related:
        related.write("# edited\n")
    assert simulate().stderr.count("Compiling") == 1
