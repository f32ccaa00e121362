"""Follows a Python source through its constants, calls and defaults, without running or importing it.

A branch is taken if its condition is known, and otherwise both ways are followed. The result is the list of
the calls that the source makes to libraries, with their arguments.
"""

import ast
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from typing import Any

from l2sim.base.errors import InputError
from l2sim.readers.kernel_sources.python_values import Call, Formula, Function, Name, Region, Scope, combined
from l2sim.readers.kernel_sources.values import GIVEN, Budget, Files, Number, Spot, Step, calculate

ELEMENTWISE = (
    "an assignment to elements"  # A statement such as `c[i, j] = x` is listed as a call of this name.
)
_MAX_CALL_DEPTH, _MAX_UNROLLED = 16, 64
_BOM = b"\xef\xbb\xbf"
_SYMBOLS: dict[type, str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Pow: "**",
    ast.LShift: "<<",
    ast.RShift: ">>",
    ast.BitAnd: "&",
    ast.BitOr: "|",
    ast.BitXor: "^",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Is: "==",
    ast.IsNot: "!=",
}
_FUNCTIONS = {"ceildiv": "ceildiv", "cdiv": "ceildiv", "min": "min", "max": "max", "floordiv": "//"}
_KERNEL_DECORATORS = ("prim_func", "to_ir_module")
_CHANGING_METHODS = ("append", "extend", "update", "pop", "insert", "remove", "clear", "sort", "reverse")


class Follower:
    """One pass through a source. Afterwards, it has the `calls` to libraries, and the `scopes` of names."""

    def __init__(self, files: Files, path: str, overrides: Mapping[Spot, int]) -> None:
        """`overrides` replace what is written at their spots."""
        self.files, self._path, self._overrides = files, path, overrides
        text = files.text_of(path)
        self._line_starts = [
            len(_BOM) * text.startswith(_BOM),
            *(m.end() for m in re.finditer(rb"\r\n?|\n", text)),
        ]
        try:
            with warnings.catch_warnings():  # Parsing warns of such things as a backslash in a string.
                warnings.simplefilter("ignore")
                self.module = ast.parse(text.removeprefix(_BOM).decode())
        except (SyntaxError, ValueError) as error:
            raise InputError(f"it is not valid Python: {error}".replace("<unknown>, ", "")) from None
        self.calls: list[Call] = []
        self.scopes: list[Scope] = []
        self._budget = Budget()
        self._references: defaultdict[tuple[ast.AST, str], set[Spot]] = defaultdict(set)
        self._index(self.module, [])
        self._within: list[Call] = []
        self._guards: list[str] = []
        self._stack: list[ast.AST] = []
        self._followed: set[ast.AST] = set()
        self._returned: list[Any] = []
        self._options: dict[str, Any] = {}

    def follow(self, has_kernel: Callable[["Follower"], object]) -> None:
        """Follow the module. Until `has_kernel(self)`, go on to the functions that nothing has called."""
        scope = Scope(self.module, names={"__name__": "__main__"})
        self.scopes.append(scope)
        self._block(self.module.body, scope)
        for function in reversed(list(scope.names.values())):
            if (
                isinstance(function, Function)
                and function.node not in self._followed
                and not has_kernel(self)
            ):
                self._call(function, (), {})

    def spot(self, node: Any) -> Spot:
        start = self._line_starts[node.lineno - 1] + node.col_offset
        return Spot(
            self._path, start, self._line_starts[node.end_lineno - 1] + node.end_col_offset, node.lineno
        )

    def _index(self, node: ast.AST, functions: list[tuple[ast.AST, set[str]]]) -> None:
        """List each use of a name under the function that binds the name, or else under the module."""
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            owner = next((each for each, names in reversed(functions) if node.id in names), self.module)
            self._references[owner, node.id].add(self.spot(node))
        elif isinstance(node, ast.FunctionDef | ast.Lambda):
            functions = [*functions, (node, _stored(node) | {each.arg for each in _parameters(node)})]
        for child in ast.iter_child_nodes(node):
            self._index(child, functions)

    @contextmanager
    def _inside(self, makers: Sequence[Any]) -> Iterator[None]:
        outer, self._within = (
            self._within,
            [*self._within, *(each for each in makers if isinstance(each, Call))],
        )
        yield
        self._within = outer

    def _block(self, statements: Sequence[ast.stmt], scope: Scope) -> bool:
        """Follow the statements, and return whether they certainly return."""
        return any(self._statement(each, scope) for each in statements)

    def _statement(self, node: ast.stmt, scope: Scope) -> bool:
        self._budget.spend()
        match node:
            case ast.Assign(targets, value):
                result = self.value(value, scope)
                for target in targets:
                    self._assign(target, result, scope)
            case ast.AnnAssign(target, annotation, value):
                self._assign(target, self.value(value or annotation, scope), scope)
            case ast.AugAssign(target, operator, value):
                result = _operate(
                    _SYMBOLS.get(type(operator), ""), self.value(target, scope), self.value(value, scope)
                )
                self._assign(target, result, scope)
            case ast.Import(names) | ast.ImportFrom(_, names):
                module = getattr(node, "module", None) or ""
                for each in names:
                    name = Name(each.name.rpartition(".")[2], f"{module}.{each.name}")
                    scope.names[each.asname or each.name.partition(".")[0]] = name
            case ast.FunctionDef():
                self._define(node, scope)
            case ast.If():
                return self._branch(node, scope)
            case ast.For() | ast.While():
                self._loop(node, scope)
            case ast.With(items, body):
                makers = [self.value(each.context_expr, scope) for each in items]
                for item, maker in zip(items, makers, strict=True):
                    self._assign_indices(item.optional_vars, maker, scope)
                with self._inside(makers):
                    return self._block(body, scope)
            case ast.Try(body, _, orelse, finalbody):
                return self._block([*body, *orelse, *finalbody], scope)
            case ast.Return(value):
                self._returned.append(value and self.value(value, scope))
                return True
            case ast.Expr(value):
                self.value(value, scope)
            case _:
                scope.names |= dict.fromkeys(_stored(node), Number())
        return False

    def _assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        match target:
            case ast.Name(name):
                scope.names[name] = value
            case ast.Tuple(parts) | ast.List(parts):
                is_matched = isinstance(value, tuple) and len(value) == len(parts)
                for index, part in enumerate(parts):
                    self._assign(part, value[index] if is_matched else self._unknown(part), scope)
            case ast.Subscript(ast.Name(name) as whole) | ast.Attribute(ast.Name(name) as whole):
                held = self.value(whole, scope)
                if isinstance(held, Call):
                    self._record(ELEMENTWISE, held, (), {}, target, scope)
                elif isinstance(held, dict | tuple) and (owner := scope.owner_of(name)):
                    key = (
                        target.attr if isinstance(target, ast.Attribute) else self.value(target.slice, scope)
                    )
                    is_keyed = isinstance(held, dict) and isinstance(key, str)
                    owner.names[name] = {**held, key: value} if is_keyed else Number()  # type: ignore[dict-item]

    def _assign_indices(self, target: ast.expr | None, maker: Any, scope: Scope) -> None:
        """Bind the indices that a launch or a loop makes, as in `with T.Kernel(...) as (cid, vid)`."""
        for place, part in enumerate(getattr(target, "elts", [target] if target else [])):
            self._assign(part, Formula.of(maker, place) if isinstance(maker, Call) else Number(), scope)

    def _unknown(self, node: ast.AST) -> Number:
        """Return an unknown number, unless the caller has given one for this place."""
        spot = self.spot(node)
        return Number(
            self._overrides.get(spot), (Step(spot),), frozenset([GIVEN] * (spot in self._overrides))
        )

    def _define(self, node: ast.FunctionDef, scope: Scope) -> None:
        decorators = [self.value(each, scope) for each in node.decorator_list]
        named = {getattr(each, "name", getattr(each, "last", "")): each for each in decorators}
        configs = named["autotune"].argument(0, "configs") if isinstance(named.get("autotune"), Call) else ()
        scope.names[node.name] = function = Function(
            node, scope, configs if isinstance(configs, tuple) else ()
        )
        for decorator in filter(None, map(named.get, _KERNEL_DECORATORS)):
            # pto-isa's decorator makes the names that `meta_data` returns visible in the kernel.
            meta_data = decorator.keywords.get("meta_data") if isinstance(decorator, Call) else None
            names = self._call(meta_data, (), {}) if isinstance(meta_data, Function) else {}
            visible = Scope(node, scope, names if isinstance(names, dict) else {})
            self._call(replace(function, scope=visible), (), {})

    def _branch(self, node: ast.If, scope: Scope) -> bool:
        holds = _truth(self.value(node.test, scope))
        if holds is not None:
            return self._block(node.body if holds else node.orelse, scope)
        self._guards.append(f"`{self.files.at(self.spot(node.test))}` on {self.spot(node)}")
        before, outcomes = dict(scope.names), []
        for way in (node.body, node.orelse):
            scope.names = dict(before)
            if not self._block(way, scope):
                outcomes.append(scope.names)
        self._guards.pop()
        scope.names = {}
        for names in outcomes:
            for name, value in names.items():
                scope.names[name] = value if scope.names.get(name, value) == value else Number()
        return not outcomes

    def _loop(self, node: ast.For | ast.While, scope: Scope) -> None:
        over = self.value(node.iter if isinstance(node, ast.For) else node.test, scope)
        if isinstance(node, ast.For) and isinstance(over, tuple):
            for each in over[:_MAX_UNROLLED]:
                self._assign(node.target, each, scope)
                self._block(node.body, scope)
            return
        # A loop of the host's changes its variables. A kernel's loop, such as T.serial, only binds names.
        is_host = not self._within
        changed = dict.fromkeys(_stored(node) if is_host else (), Number())
        scope.names |= changed
        if isinstance(node, ast.For):
            self._assign_indices(node.target, Number() if is_host else over, scope)
        with self._inside([] if is_host else [over]):
            self._block(node.body, scope)
        scope.names |= changed

    def value(self, node: ast.expr, scope: Scope) -> Any:
        self._budget.spend()
        value = self._evaluate(node, scope)
        if not isinstance(value, Number):
            return value
        spot = self.spot(node)
        if not value.trail:
            value = replace(value, trail=(Step(spot),))
        if spot in self._overrides:
            return replace(value, value=self._overrides[spot], names=value.names | {GIVEN})
        return value

    def _evaluate(self, node: ast.expr, scope: Scope) -> Any:
        match node:
            case ast.Constant(value):
                return (
                    value
                    if value is None or isinstance(value, str)
                    else Number(value if isinstance(value, int) else None)
                )
            case ast.Name(name):
                return self._look_up(name, node, scope)
            case ast.Attribute(whole, name):
                owner = self.value(whole, scope)
                return (
                    self._item(owner[name], node)
                    if isinstance(owner, dict) and name in owner
                    else Name(name, owner)
                )
            case ast.Tuple(parts) | ast.List(parts):
                return self._spread(parts, scope)
            case ast.Dict(keys, values):
                pairs = [
                    (key and self.value(key, scope), self.value(each, scope))
                    for key, each in zip(keys, values, strict=True)
                ]
                return dict(pairs) if all(isinstance(key, str) for key, _ in pairs) else Number()
            case ast.Subscript(whole, index):
                return self._subscript(self.value(whole, scope), self.value(index, scope), node, scope)
            case ast.Slice(lower):
                return Region(None, (self.value(lower, scope) if lower else Number(0),))
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                return _operate(
                    _SYMBOLS.get(type(operator), ""), self.value(left, scope), self.value(right, scope)
                )
            case ast.UnaryOp(ast.USub(), operand):
                return _operate("-", Number(0), self.value(operand, scope))
            case ast.UnaryOp(ast.Not(), operand):
                truth = _truth(self.value(operand, scope))
                return Number(None if truth is None else not truth)
            case ast.BoolOp(operator, parts):
                for each in (values := [self.value(part, scope) for part in parts]):
                    if (truth := _truth(each)) is None or truth == isinstance(operator, ast.Or):
                        return Number() if truth is None else each
                return values[-1]
            case ast.IfExp(test, body, orelse):
                truth = _truth(self.value(test, scope))
                return Number() if truth is None else self.value(body if truth else orelse, scope)
            case ast.Lambda():
                return Function(node, scope)
            case ast.Call():
                return self._apply(node, scope)
        return Number()

    def _look_up(self, name: str, node: ast.expr, scope: Scope) -> Any:
        if not (owner := scope.owner_of(name)):
            return Name(name)
        value = owner.names[name]
        if not isinstance(value, Number):
            return value
        references = frozenset(self._references[owner.node, name])
        return value.through(
            Step(self.spot(node), name, references, is_followed=owner.node is not self.module)
        )

    def _item(self, value: Any, node: ast.expr) -> Any:
        """Return an item of a list or a mapping, as it is seen from the expression that selects it."""
        spot = self.spot(node)
        return (
            value.through(Step(spot, self.files.at(spot), is_followed=True))
            if isinstance(value, Number)
            else value
        )

    def _spread(self, nodes: Sequence[ast.expr], scope: Scope) -> tuple[Any, ...]:
        values: list[Any] = []
        for node in nodes:
            value = self.value(node.value if isinstance(node, ast.Starred) else node, scope)
            if isinstance(node, ast.Starred) and not isinstance(value, tuple):
                return (*values, *[self._unknown(node)] * _MAX_UNROLLED)
            values += value if isinstance(node, ast.Starred) else [value]
        self._budget.spend(len(values))
        return tuple(values)

    def _subscript(self, whole: Any, index: Any, node: ast.expr, scope: Scope) -> Any:
        if isinstance(whole, dict):
            return self._item(whole.get(index, Number()), node) if isinstance(index, str) else Number()
        if isinstance(whole, tuple):
            is_inside = isinstance(index, Number) and index.value in range(-len(whole), len(whole))
            return self._item(whole[index.value], node) if is_inside else Number()
        indices = index if isinstance(index, tuple) else (index,)
        if isinstance(whole, Name) and whole.last == "Tensor":
            return self._record("Tensor", whole.owner, indices, {}, node, scope)
        if isinstance(whole, Name) and isinstance(whole.owner, Call) and whole.last in ("m_idx", "n_idx"):
            return Formula.of(whole.owner, int(whole.last == "n_idx"))
        return Region(
            whole,
            tuple(
                each.starts[0] if isinstance(each, Region) and each.whole is None else each
                for each in indices
            ),
        )

    def _apply(self, node: ast.Call, scope: Scope) -> Any:
        function, arguments = self.value(node.func, scope), self._spread(node.args, scope)
        keywords: dict[str, Any] = {}
        for each in node.keywords:
            value = self.value(each.value, scope)
            keywords |= {each.arg: value} if each.arg else value if isinstance(value, dict) else {"**": value}
        if isinstance(function, Function):
            results = [self._call(function, arguments, config | keywords) for config in _configs(function)]
            return results[0]
        if not isinstance(function, Name):
            return Number()
        if function.last in _CHANGING_METHODS and isinstance(node.func, ast.Attribute):
            self._assign(node.func.value, Number(), scope)
        if (result := self._built_in(function, arguments, keywords)) is not None:
            return result
        call = self._record(function.last, function.owner, arguments, keywords, node, scope)
        for each in arguments:
            if isinstance(each, Function) and isinstance(each.node, ast.Lambda) and self._within:
                self._call(each, (), {})
        return Formula.of(call) if call.name.endswith("use_swizzle") else call

    def _built_in(self, function: Name, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Return the result of a function that only computes, or None for any other function."""
        name, first = function.last, next(iter(arguments), None)
        if name in _FUNCTIONS and len(arguments) > 1:
            return reduce(lambda a, b: _operate(_FUNCTIONS[name], a, b), arguments)
        if name in ("if_then_else", "Select") and len(arguments) == 3:
            return combined("select", list(arguments))
        if name in ("int", "tuple", "list", "const") and isinstance(first, Number | tuple):
            return first
        if name in ("dynamic", "symbolic", "const"):
            return Number()
        if name == "dict" and not arguments and "**" not in keywords:
            return keywords
        if name in ("len", "sum") and isinstance(first, tuple):
            return (
                Number(len(first))
                if name == "len"
                else reduce(lambda a, b: _operate("+", a, b), first, Number(0))
            )
        if name == "enumerate" and isinstance(first, tuple):
            start = arguments[1] if len(arguments) > 1 else keywords.get("start", Number(0))
            return tuple((_operate("+", start, Number(index)), each) for index, each in enumerate(first))
        if name == "add_argument":
            flag = max((each for each in arguments if isinstance(each, str)), key=len, default="")
            default = (
                Number(False) if keywords.get("action") == "store_true" else keywords.get("default", Number())
            )
            self._options[keywords.get("dest", flag.lstrip("-").replace("-", "_"))] = default
        if name in ("parse_args", "parse_known_args"):
            return dict(self._options) if name == "parse_args" else (dict(self._options), ())
        if name == "coord" and isinstance(function.owner, Call):
            return Formula.of(function.owner, 0), Formula.of(function.owner, 1)
        return None

    def _record(
        self,
        name: str,
        owner: Any,
        arguments: tuple[Any, ...],
        keywords: dict[str, Any],
        node: ast.AST,
        scope: Scope,
    ) -> Call:
        context = self.spot(node), tuple(self._within), tuple(self._guards)
        self.calls.append(Call(name, owner, arguments, keywords, node, *context, scope))
        return self.calls[-1]

    def _call(self, function: Function, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        node = function.node
        if node in self._stack or len(self._stack) > _MAX_CALL_DEPTH:
            return Number()
        self._followed.add(node)
        scope, parameters = Scope(node, function.scope), _parameters(node)
        ordinary = parameters[: len(parameters) - len(node.args.kwonlyargs)]
        defaults = dict(zip(reversed(ordinary), reversed(node.args.defaults), strict=False))
        defaults |= {
            each: default
            for each, default in zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)
            if default
        }
        given = dict(zip((each.arg for each in ordinary), arguments, strict=False)) | dict(keywords)
        for parameter in parameters:
            if isinstance(parameter.annotation, ast.Call | ast.Subscript) and isinstance(
                declared := self.value(parameter.annotation, function.scope), Call
            ):
                scope.names[parameter.arg] = declared
            elif parameter.arg in given:
                scope.names[parameter.arg] = given[parameter.arg]
            elif parameter in defaults and "**" not in keywords:
                scope.names[parameter.arg] = self.value(defaults[parameter], function.scope)
            else:
                scope.names[parameter.arg] = self._unknown(parameter)
        self.scopes.append(scope)
        self._stack.append(node)
        earlier, self._returned = self._returned, []
        if isinstance(node, ast.Lambda):
            self._returned.append(self.value(node.body, scope))
        else:
            self._block(node.body, scope)
        returned, self._returned = self._returned, earlier
        self._stack.pop()
        is_compiled = returned and isinstance(returned[0], Function) and returned[0].node in self._followed
        return (
            returned[0]
            if returned and not is_compiled and returned.count(returned[0]) == len(returned)
            else Number()
        )


def _configs(function: Function) -> list[dict[str, Any]]:
    return [each for each in function.configs[:_MAX_UNROLLED] if isinstance(each, dict)] or [{}]


def _parameters(node: ast.FunctionDef | ast.Lambda) -> list[ast.arg]:
    return [*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs]


def _stored(node: ast.AST) -> set[str]:
    return {
        each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)
    }


def _truth(value: Any) -> bool | None:
    if isinstance(value, Number):
        return None if value.value is None else bool(value.value)
    return bool(value) if value is None or isinstance(value, str | tuple | dict) else None


def number_at(value: Any, call: Call) -> Number:
    """Return an argument of the call as a number, which is not known unless it is one."""
    if isinstance(value, Number):
        return value
    if isinstance(value, Call):
        return Number(trail=(Step(value.spot, f"the result of {value.name}"),))
    return Number(trail=(Step(call.spot, value.last if isinstance(value, Name) else ""),))


def type_name(value: Any, what: str) -> str:
    """Return the name of a type that is written as "float16" or as `T.float16`."""
    if isinstance(value, Name | str):
        return value.last if isinstance(value, Name) else value
    raise InputError(f"the type of {what} cannot be known without running the source")


def _operate(symbol: str, a: Any, b: Any) -> Any:
    if isinstance(a, Formula) or isinstance(b, Formula):
        return combined(symbol, [a, b])
    if isinstance(a, Number) and isinstance(b, Number):
        return calculate(symbol, a, b)
    if symbol in ("==", "!=") and all(_truth(each) is not None for each in (a, b)):
        return Number((a == b) == (symbol == "=="))
    return Number()
