"""A stand-in for torch_npu, which cannot be imported without CANN, held to the real package's source.

Every name that is read from it must be defined there, and every call must fit the real signature.
"""

import ast
import inspect
import re
from functools import cache
from pathlib import Path

_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)


class Source:
    """`root` is the folder that holds an unpacked torch_npu."""

    def __init__(self, root):
        self.root = Path(root)
        self.checked = set()

    def module(self, dotted):
        path = self.root.joinpath(*dotted.split("."))
        return next(
            (file for file in (path / "__init__.py", path.with_suffix(".py")) if file.is_file()), None
        )

    def member(self, owner, name):
        """A module's path, or a node of its syntax tree. None stands for something in the C++ library."""
        if owner is None:
            assert self._in_library(name), f"torch_npu's library has no {name}"
            return None
        for node in self._statements(_parsed(owner) if isinstance(owner, Path) else owner):
            if isinstance(node, _DEFINITIONS) and node.name == name:
                return node
            if isinstance(node, ast.Assign) and name in map(ast.unparse, node.targets):
                return node
            if isinstance(node, ast.ImportFrom):
                for alias in (alias for alias in node.names if (alias.asname or alias.name) == name):
                    return self._imported(owner, node, alias.name)
        assert isinstance(owner, Path), f"torch_npu's {owner.name} has no {name}"
        submodule = self.module(f"{self._package(owner, 1)}.{name}")
        assert submodule, f"{owner} has no {name}"
        return submodule

    def _statements(self, tree):
        for node in tree.body:
            yield node
            if isinstance(node, ast.If | ast.Try):
                yield from self._statements(node)

    def _package(self, path, level):
        return ".".join(path.relative_to(self.root).parts[:-level])

    def _imported(self, path, node, name):
        dotted = ".".join(filter(None, [self._package(path, node.level) if node.level else "", node.module]))
        if dotted.startswith("torch_npu._C"):
            return self.member(None, name)
        return self.module(f"{dotted}.{name}") or self.member(self.module(dotted), name)

    def _in_library(self, name):
        # A linker may store one string as the tail of another, so only its end is certain.
        return re.search(name.encode() + b"\0", _library(self.root)) is not None

    def check_call(self, node, arguments, keywords, is_method):
        if isinstance(node, ast.ClassDef):
            makers = (
                member for member in node.body if getattr(member, "name", "") in ("__new__", "__init__")
            )
            node, is_method = next(makers), True
        _signature(node.args).bind(*[None] * is_method, *arguments, **keywords)


@cache
def _parsed(path):
    return ast.parse(path.read_text(encoding="utf-8"))


@cache
def _library(root):
    return (root / "torch_npu" / "lib" / "libtorch_npu.so").read_bytes()


def _signature(arguments):
    Parameter = inspect.Parameter
    required = len(arguments.args) - len(arguments.defaults)
    positional = [
        Parameter(
            argument.arg, Parameter.POSITIONAL_OR_KEYWORD, default=Parameter.empty if at < required else None
        )
        for at, argument in enumerate(arguments.args)
    ]
    named = [
        Parameter(argument.arg, Parameter.KEYWORD_ONLY, default=Parameter.empty if default is None else None)
        for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    ]
    return inspect.Signature(positional + named)


class Checked:
    """Does what `fake` does, once the source has allowed it."""

    def __init__(self, source, node, fake, name, is_method=False):
        vars(self).update(_source=source, _node=node, _fake=fake, _name=name, _is_method=is_method)

    def __getattr__(self, name):
        if name == "__spec__":  # asked by the import system
            return None
        node, fake = self._source.member(self._node, name), getattr(self._fake, name)
        self._source.checked.add(f"{self._name}.{name}")
        if isinstance(fake, str | int):
            return fake
        return Checked(self._source, node, fake, f"{self._name}.{name}", isinstance(self._node, ast.ClassDef))

    def __call__(self, *arguments, **keywords):
        self._source.check_call(self._node, arguments, keywords, self._is_method)
        plain = {key: _unwrapped(value) for key, value in keywords.items()}
        result = self._fake(*map(_unwrapped, arguments), **plain)
        if result is None or isinstance(result, str | int | float):
            return result
        # An instance has its class's members. Whatever else a function returns is made in C++.
        return Checked(
            self._source, self._node if isinstance(self._node, ast.ClassDef) else None, result, self._name
        )

    def __enter__(self):
        return self.__getattr__("__enter__")()

    def __exit__(self, *error):
        return self.__getattr__("__exit__")(*error)


def _unwrapped(value):
    return value._fake if isinstance(value, Checked) else value
