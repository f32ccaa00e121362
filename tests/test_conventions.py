"""Every module says what it is for, every export is documented, and tests do not name internal paths."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import l2sim

PACKAGE = Path(l2sim.__file__).parent
FUNCTIONS = [name for name in l2sim.__all__ if inspect.isfunction(getattr(l2sim, name))]
CLASSES = [name for name in l2sim.__all__ if name not in FUNCTIONS]


def test_every_module_opens_with_a_sentence():
    def opening(path):
        return (ast.get_docstring(ast.parse(path.read_text(encoding="utf-8"))) or "").partition("\n\n")[0]

    assert not [path.name for path in PACKAGE.rglob("*.py") if not opening(path).endswith(".")]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_exported_function_documents_every_argument(name):
    function = getattr(l2sim, name)
    text = inspect.getdoc(function)
    assert {"Args", "Returns", "Raises"} <= set(re.findall(r"^(\w+):$", text, re.MULTILINE))
    arguments = text.partition("Args:")[2].partition("Returns:")[0]
    labels = " ".join(re.findall(r"^    (\S[^:]*):", arguments, re.MULTILINE))
    assert set(re.findall(r"\w+", labels)) == set(inspect.signature(function).parameters)


@pytest.mark.parametrize("name", CLASSES)
def test_an_exported_class_documents_what_it_holds_or_raises(name):
    exported = getattr(l2sim, name)
    assert issubclass(exported, Exception) or re.search(
        r"^(Args|Attributes|Raises):$", inspect.getdoc(exported), re.M
    )


def test_only_one_file_of_the_tests_imports_internal_modules():
    """The toy kind is an example of the package's own code, and `l2sim.devices` is public."""
    importing = {
        path.name
        for path in Path(__file__).parent.glob("*.py")
        if re.search(r"^ *(from|import) l2sim\.(?!devices)\w", path.read_text(encoding="utf-8"), re.MULTILINE)
    }
    assert importing == {"internals.py", "toy_kind.py"}
