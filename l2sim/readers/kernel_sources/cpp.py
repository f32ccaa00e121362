"""Follows a C++ source from its entry points, through aliases, constants, templates and calls.

Nothing is run. A branch is taken if its condition is known, and otherwise both ways are followed. A loop is
followed once. A variable that the source may change is not known, so no value here depends on an order of
execution. The result is a list of events: the types that are named, the variables that are declared, and the
calls to libraries.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from tree_sitter import Node

from l2sim.readers.kernel_sources import cpp_values as library
from l2sim.readers.kernel_sources.cpp_syntax import HERE, Unit, declared_name, descendants, parts_of, text_of
from l2sim.readers.kernel_sources.cpp_values import Binding, Instance, Scope, Template, Type, Value, as_number
from l2sim.readers.kernel_sources.preprocessor import Preprocessor, Token
from l2sim.readers.kernel_sources.values import GIVEN, RUN_TIME, Budget, Files, Number, Spot, Step, calculate

ALIAS, VARIABLE, CONSTANT, CALL, LAUNCH, REMAINDER = "alias", "variable", "constant", "call", "launch", "%"
_MAX_CALL_DEPTH = 24
_CLASSES = ("struct_specifier", "class_specifier")
_NAMES = ("identifier", "type_identifier", "namespace_identifier", "field_identifier")
_TEMPLATES = ("template_type", "template_function", "template_method")
_WRAPPERS = ("type_descriptor", "dependent_type", "dependent_name", "parenthesized_expression")
_LOOPS = ("for_statement", "for_range_loop", "while_statement", "do_statement")
_NUMERIC = re.compile(r"(u?int\d*(_t)?|size_t|bool|auto|(unsigned|long|short).*)")


class Event(NamedTuple):
    """Something that the source does.

    Attributes:
        kind: One of the constants above.
        name: The name that is declared or called.
        value: The type, the variable or the function.
        arguments: The arguments of a call.
        spot: Its place.
        guards: The conditions that lead to it and that are not known.
        loops: The bounds of the loops round it, from the outermost.
        entry: The function from which it was reached.
    """

    kind: str
    name: str
    value: Value
    arguments: tuple[Value, ...]
    spot: Spot
    guards: tuple[str, ...]
    loops: tuple[Number, ...]
    entry: str


class Follower:
    """One pass through a source.

    Attributes:
        events: What the source does.
        exits: The known conditions under which a function returned before its end.
    """

    def __init__(self, unit: Unit, known: Mapping[str, int], overrides: Mapping[Spot, int]) -> None:
        """`known` has values for names that are set at run time. `overrides` replace what is written."""
        self.unit, self._known, self._overrides = unit, known, overrides
        self.events: list[Event] = []
        self.exits: list[str] = []
        self._budget, self._entry = Budget(), ""
        self._guards: list[str] = []
        self._loops: list[Number] = []
        self._calls: list[Instance] = []
        self._stack: list[Node] = []
        self._returned: list[Value] = []
        self._functions: list[tuple[str, Template]] = []
        self._followed: set[Node] = set()

    def follow(self) -> None:
        """Follow `main`, and then each function that nothing has called, from the last in the source."""
        self._block(self.unit.root, Scope())
        called = {
            text_of(callee).partition("<")[0].rpartition("::")[2].removeprefix(" template ").strip()
            for node in descendants(self.unit.root)
            if node.type == "call_expression" and (callee := node.child_by_field_name("function"))
        }
        for name, function in sorted(self._functions, key=lambda each: each[0] != "main"):
            for form in function.forms:
                if name not in called and form[1] not in self._followed:
                    self._entry = name
                    self._call(Template(function.scope, [form]), (), None)

    def _record(
        self, kind: str, name: str, value: Value, node: Node, arguments: Sequence[Value] = ()
    ) -> None:
        context = self.unit.spot(node), tuple(self._guards), tuple(self._loops), self._entry
        self.events.append(Event(kind, name, value, tuple(arguments), *context))

    def _describe(self, condition: Node | None) -> str:
        return f"`{text_of(condition).strip()}` on {self.unit.spot(condition)}" if condition else "a loop"

    @contextmanager
    def _under(self, condition: Node | None) -> Iterator[None]:
        self._guards.append(self._describe(condition))
        yield
        self._guards.pop()

    def _block(self, node: Node | None, scope: Scope) -> bool:
        """Follow the statements of a block, and return whether it certainly ends before its last."""
        return any(self._statement(part, scope) for part in parts_of(node))

    def _statement(self, node: Node | None, scope: Scope) -> bool:
        if node is None:
            return False
        self._budget.spend()
        kind, part = node.type, node.child_by_field_name
        if kind in ("alias_declaration", "type_definition"):
            name = part("name") or part("declarator")
            value = self._checked(node, self.value(part("type"), scope))
            self._bind(name, value, scope, node)
            self._record(ALIAS, text_of(name), value, node)
        elif kind in ("declaration", "field_declaration"):
            self._declare(node, scope)
        elif kind in ("function_definition", "template_declaration"):
            self._define(node, scope)
        elif kind in (*_CLASSES, "enum_specifier"):
            self.value(node, scope)
        elif kind in ("namespace_definition", "namespace_alias_definition", "using_declaration"):
            self._namespace(node, scope)
        elif kind == "template_instantiation":
            function = declared_name(part("declarator")) or part("type")
            self._entry = text_of(function)
            self._apply(function, scope, None, node)
        elif kind == "if_statement":
            return self._branch(node, Scope(scope))
        elif kind == "switch_statement":
            return self._switch(node, Scope(scope))
        elif kind in _LOOPS:
            self._loop(node, Scope(scope))
        elif kind == "return_statement":
            self._returned.append(self.value(next(iter(node.named_children), None), scope))
            return True
        elif kind == "expression_statement":
            self.value(next(iter(node.named_children), None), scope)
        elif kind in ("linkage_specification", "declaration_list", "init_statement", "ERROR"):
            return self._block(node, scope)
        else:
            return self._block(node, Scope(scope)) and kind != "try_statement"
        return False

    def _checked(self, node: Node, value: Value) -> Value:
        """Return the value of a declaration, or an unknown if the declaration is not valid C++."""
        error = self.unit.first_error(node)
        return Number(trail=(Step(error, "text that is not valid C++"),)) if error else value

    def _bind(self, name: Node | None, value: Value, scope: Scope, declaration: Node) -> None:
        if name:
            within = declaration.parent or declaration
            while within.parent and within.type in ("field_declaration_list", "declaration_list"):
                within = self.unit.root  # The members of a class or a namespace can be named anywhere.
            scope.names[text_of(name)] = Binding(value, self.unit.references(name, within))
            if isinstance(value, Number):
                self._record(CONSTANT, text_of(name), value, name)

    def _declare(self, node: Node, scope: Scope) -> None:
        for declarator in node.children_by_field_name("declarator"):
            name = declared_name(declarator)
            if name and declarator.type == "function_declarator" and not self._stack:
                continue
            if name:
                value = self._checked(node, self._initial(node, declarator, name, scope))
                self._bind(name, value, scope, node)
                if isinstance(value, Instance):
                    self._record(VARIABLE, text_of(name), value, node)
        if not node.child_by_field_name("declarator"):
            self.value(node.child_by_field_name("type"), scope)

    def _initial(self, node: Node, declarator: Node, name: Node, scope: Scope) -> Value:
        """Return what a declaration gives its variable, if the variable keeps that value."""
        declared = self.value(node.child_by_field_name("type"), scope)
        written = declarator.child_by_field_name("value") or node.child_by_field_name("default_value")
        if declarator.type == "function_declarator":  # `Layout a(m, k);` parses as a function.
            written = declarator.child_by_field_name("parameters")
        is_list = bool(written and written.type.endswith("_list"))
        given = [self.value(each, scope) for each in (parts_of(written) if is_list else [written]) if each]
        if not is_list and given and isinstance(given[0], Instance):
            return given[0]
        qualifiers = {text_of(each) for each in node.children}
        is_constant = "constexpr" in qualifiers or ("const" in qualifiers and given)

        def may_change(if_passed: bool) -> bool:
            is_shared = node.type == "field_declaration"
            return not is_constant and (
                is_shared or self.unit.may_change(name, node.parent or node, if_passed)
            )

        if isinstance(declared, Type) and not _NUMERIC.fullmatch(declared.name):
            if is_constant and len(given) == 1 and isinstance(given[0], Type):
                return given[0]  # This is a value of an enumeration.
            array = next((each for each in descendants(declarator) if each.type == "array_declarator"), None)
            count = as_number(self.value(array.child_by_field_name("size"), scope)) if array else None
            return Instance(
                declared, () if may_change(if_passed=False) else tuple(given), count, tuple(self._calls)
            )
        value = given[0] if len(given) == 1 else Number()
        if isinstance(value, Type) and text_of(node.child_by_field_name("type")) == "auto":
            return value
        number = as_number(value)
        # A variable that starts from digits, and that a function is given, may be that function's output.
        if may_change(if_passed=not number.names):
            number = Number(names=number.names)
        trail = tuple(step._replace(is_followed=False) for step in number.trail[:1]) + number.trail[1:]
        return self._or_known(text_of(name), replace(number, trail=trail))

    def _or_known(self, name: str, number: Number) -> Number:
        """Return the number, or the problem's own if this is one of its sizes and is set at run time."""
        if number.value is None and name in self._known:
            return Number(self._known[name], names=frozenset([name, RUN_TIME]))
        return number

    def _define(self, node: Node, scope: Scope) -> None:
        parameters, definition = None, node
        if node.type == "template_declaration":
            parameters, definition = node.child_by_field_name("parameters"), node.named_children[-1]
        name = definition.child_by_field_name("name") or declared_name(
            definition.child_by_field_name("declarator")
        )
        is_prototype = definition.type == "declaration" and "=" not in text_of(definition)
        if not name or is_prototype or (definition.type in _CLASSES and "{" not in text_of(definition)):
            return
        key = text_of(name.child_by_field_name("name") if name.type in _TEMPLATES else name)
        if not ((found := scope.names.get(key)) and isinstance(template := found.value, Template)):
            scope.names[key] = Binding(template := Template(scope, []))
            if definition.type == "function_definition" and not self._stack:
                self._functions.append((key, template))
        template.forms.append((parameters, definition))

    def _namespace(self, node: Node, scope: Scope) -> None:
        name = node.child_by_field_name("name")
        if node.type == "namespace_definition":
            for key in text_of(name).replace("::", " ").split():
                inner = scope.names.setdefault(key, Binding(Scope(scope))).value
                scope = inner if isinstance(inner, Scope) else Scope(scope)
            self._block(node.child_by_field_name("body"), scope)
            return
        target = node.named_children[-1]
        value = self.value(target, scope)
        if isinstance(value, Scope) and not name:
            scope.imports.append(value)
        elif not (isinstance(value, Type) and value.members is None and not value.arguments):
            scope.names[text_of(name or target).rpartition("::")[2].strip()] = Binding(value)

    def _branch(self, node: Node, scope: Scope) -> bool:
        part = node.child_by_field_name
        clause = part("condition") or node
        self._statement(clause.child_by_field_name("initializer"), scope)
        condition = clause.child_by_field_name("value")
        holds = as_number(self.value(condition, scope)).value
        ways = [part("consequence"), part("alternative")]
        if holds is None:
            with self._under(condition):
                return all([self._statement(way, Scope(scope)) for way in ways])  # noqa: C419
        if has_ended := self._statement(ways[not holds], Scope(scope)):
            self.exits.append(self._describe(condition))
        return has_ended

    def _switch(self, node: Node, scope: Scope) -> bool:
        condition = (node.child_by_field_name("condition") or node).child_by_field_name("value")
        chosen, cases = self.value(condition, scope), parts_of(node.child_by_field_name("body"))
        labels = [case.child_by_field_name("value") for case in cases]
        values = [label and self.value(label, scope) for label in labels]
        if not all(
            isinstance(each, Number) and each.value is not None for each in filter(None, [chosen, *values])
        ):
            with self._under(condition):
                for case in cases:
                    self._block(case, Scope(scope))
            return False
        first = next((values.index(each) for each in (chosen, None) if each in values), len(cases))
        for case in cases[first:]:
            if self._block(case, scope):
                return True
            if any(each.type == "break_statement" for each in descendants(case)):
                break
        return False

    def _loop(self, node: Node, scope: Scope) -> None:
        part = node.child_by_field_name
        self._statement(part("initializer"), scope)
        self._bind(declared_name(part("declarator")), Number(), scope, node)
        self._loops.append(as_number(self.value(part("condition"), scope)))
        self._statement(part("body"), scope)
        self._loops.pop()

    def value(self, node: Node | None, scope: Scope) -> Value:
        """Return the value of an expression or a type. The parser cannot always tell which it has."""
        if node is None:
            return Number()
        self._budget.spend()
        value = self._evaluate(node, scope)
        if not isinstance(value, Number):
            return value
        if not value.trail:
            value = replace(value, trail=self.unit.steps(node))
        if self._overrides and value.trail and value.trail[0].spot in self._overrides:
            return replace(value, value=self._overrides[value.trail[0].spot], names=value.names | {GIVEN})
        return value

    def _evaluate(self, node: Node, scope: Scope) -> Value:
        kind, part, parts = node.type, node.child_by_field_name, node.named_children
        if kind == "number_literal":
            return Number(_integer(text_of(node)))
        if kind in ("true", "false"):
            return Number(kind == "true")
        if kind in (*_NAMES, *_TEMPLATES, "qualified_identifier", "nested_namespace_specifier"):
            return self._named(node, scope)
        if kind in (*_WRAPPERS, "parameter_declaration") and parts:
            return self.value(part("type") or parts[-1], scope)
        if kind in ("primitive_type", "sized_type_specifier", "placeholder_type_specifier"):
            return Type(text_of(node).strip())
        if kind == "decltype":
            inner = self.value(parts[-1], scope)
            return inner.type if isinstance(inner, Instance) else Type("decltype")
        if kind in _CLASSES and part("body"):
            value = self._class(node, Scope(scope), ())
            self._bind(part("name"), value, scope, node)
            return value
        if kind == "enum_specifier":
            return self._enumeration(node, scope)
        if kind == "call_expression":
            arguments = [self.value(each, scope) for each in parts_of(part("arguments"))]
            return self._apply(part("function"), scope, arguments, node)
        if kind == "compound_literal_expression" and isinstance(
            made := self.value(part("type"), scope), Type
        ):
            instance = Instance(made, tuple(self.value(each, scope) for each in parts_of(part("value"))))
            self._record(VARIABLE, "", instance, node)
            return instance
        if kind == "lambda_expression":
            return Template(scope, [(None, node)])
        if kind == "conditional_expression":
            return self._choice(node, scope)
        return self._operation(node, [self.value(each, scope) for each in parts])

    def _operation(self, node: Node, operands: list[Value]) -> Value:
        kind, symbol = node.type, text_of(node.child_by_field_name("operator"))
        numbers = list(map(as_number, operands))
        if kind == "binary_expression" and len(operands) == 2:
            if symbol == "%":
                self._record(REMAINDER, symbol, numbers[0], node, numbers)
            if symbol in ("==", "!=") and all(isinstance(each, Type) and each.owner for each in operands):
                return Number((operands[0] == operands[1]) == (symbol == "=="))
            return _binary(symbol, *numbers)
        if kind == "unary_expression" and symbol in ("!", "not", "-", "+"):
            return calculate(symbol if symbol in "+-" else "==", Number(0), numbers[0])
        if kind == "sizeof_expression":
            return library.size_of(operands[0])
        if kind == "cast_expression":
            return library.library_call(Type("c_cast", (operands[0],)), operands[1:])
        if kind in ("subscript_expression", "pointer_expression") and isinstance(operands[0], Instance):
            return operands[0]
        if kind == "field_expression":
            return self._field(operands[0], text_of(node.child_by_field_name("field")))
        return Number(names=frozenset().union(*(each.names for each in numbers)))

    def _field(self, owner: Value, name: str) -> Value:
        if isinstance(owner, Instance):
            if owner.type.members and (found := owner.type.members.member(name)):
                return Number(found.value.value) if isinstance(found.value, Number) else found.value
            if owner.type.name == "GemmCoord" and len(owner.arguments) == 3 and name in ("m", "n", "k"):
                return self._or_known(name, Number(as_number(owner.arguments["mnk".index(name)]).value))
        return self._or_known(name, Number())

    def _choice(self, node: Node, scope: Scope) -> Value:
        part = node.child_by_field_name
        ways, holds = (
            (part("consequence"), part("alternative")),
            as_number(self.value(part("condition"), scope)),
        )
        if holds.value is not None:
            return self.value(ways[not holds.value], scope)
        with self._under(part("condition")):
            return Number(names=holds.names.union(*(as_number(self.value(way, scope)).names for way in ways)))

    def _enumeration(self, node: Node, scope: Scope) -> Type:
        members, name, last = Scope(scope), node.child_by_field_name("name"), Number(-1)
        for each in parts_of(node.child_by_field_name("body")):
            written = each.child_by_field_name("value")
            last = as_number(self.value(written, members)) if written else calculate("+", last, Number(1))
            self._bind(each.child_by_field_name("name"), last, members, self.unit.root)
        if not {"class", "struct"} & {each.type for each in node.children}:
            scope.imports.append(members)
        self._bind(name, enumeration := Type("int", members=members), scope, node)
        return enumeration

    def _resolve(self, node: Node, scope: Scope) -> tuple[Value, Node, tuple[Value, ...] | None]:
        """Return what a name stands for, its last part, and its template arguments if it has any."""
        owner: Value | None = None
        parts = _name_parts(node)
        for part in parts:
            is_template = part.type in _TEMPLATES
            name = (part.child_by_field_name("name") or part) if is_template else part
            written = parts_of(part.child_by_field_name("arguments"))
            arguments = tuple(self.value(each, scope) for each in written) if is_template else None
            found = self.value(part, scope) if part.type == "decltype" else self._look_up(name, owner, scope)
            if part == parts[-1]:
                break
            owner = self._instantiate(found, part, arguments)
        return found, part, arguments

    def _look_up(self, name: Node, owner: Value | None, scope: Scope) -> Value:
        key = text_of(name)
        members = owner.members if isinstance(owner, Type) else owner if isinstance(owner, Scope) else None
        found = scope.find(key) if owner is None else members.member(key) if members else None
        steps = self.unit.steps(name)
        if found and isinstance(number := found.value, Number):
            whole = self.unit.steps(_qualified(name)) if owner else steps
            named = [
                step._replace(name=key, references=found.references, is_followed=True) for step in whole[-1:]
            ]
            for step in reversed([*whole[:-1], *named]):
                number = number.through(step)
            return number
        if found:
            return found.value
        if isinstance(owner, Type):
            return library.library_member(owner, key)
        return Number() if isinstance(owner, Number) else library.library_name(key, steps)

    def _named(self, node: Node, scope: Scope) -> Value:
        return self._instantiate(*self._resolve(node, scope))

    def _instantiate(self, named: Value, node: Node, arguments: tuple[Value, ...] | None) -> Value:
        if arguments is None:
            return named
        if isinstance(named, Type) and named.members is None:
            closing = self.unit.steps((node.child_by_field_name("arguments") or node).children[-1])
            end = closing[-1].spot._replace(end=closing[-1].spot.start) if closing else None
            return library.library_template(Type(named.name, arguments, named.owner, end=end))
        if not isinstance(named, Template) or len(self._stack) > _MAX_CALL_DEPTH:
            return Number()
        if not (form := self._form(named, arguments)):
            return Number()
        parameters, definition = form
        scope = self._with_parameters(parameters, arguments, named.scope, definition)
        if definition.type == "function_definition":
            return named
        self._stack.append(definition)
        if definition.type in _CLASSES:
            value: Value = self._class(definition, scope, arguments)
        else:
            self._statement(definition, scope)
            value = list(scope.names.values())[-1].value if scope.names else Number()
        self._stack.pop()
        return value

    def _form(self, template: Template, arguments: Sequence[Value]) -> tuple[Node | None, Node] | None:
        """Return the specialisation that these arguments select, or else the template's first form.

        Return None if that cannot be told, because a specialisation is partial or an argument is not known.
        """
        for parameters, definition in template.forms:
            name = definition.child_by_field_name("name") or declared_name(
                definition.child_by_field_name("declarator")
            )
            if not (name and name.type in _TEMPLATES):
                continue
            if parts_of(parameters) or not all(map(library.is_known, arguments)):
                return None
            written = parts_of(name.child_by_field_name("arguments"))
            if [self.value(each, template.scope) for each in written] == list(arguments):
                return parameters, definition
        return template.forms[0]

    def _with_parameters(
        self, parameters: Node | None, given: Sequence[Value], outer: Scope, body: Node
    ) -> Scope:
        """Return a scope in which each parameter of a template or a function has its argument."""
        scope = Scope(outer)
        for index, parameter in enumerate(parts_of(parameters)):
            part = parameter.child_by_field_name
            is_type = "type_parameter" in parameter.type
            name = (part("name") or next(iter(parts_of(parameter)), None)) if is_type else None
            if not (name := name or declared_name(part("declarator"))):
                continue
            default = part("default_type") or part("default_value")
            value = given[index] if index < len(given) else self.value(default, scope)
            if isinstance(value, Number) and not is_type:
                if self.unit.may_change(name, body, if_passed=False):
                    value = Number(names=value.names)
                value = self._or_known(text_of(name), value)
                self._record(CONSTANT, text_of(name), value, name)
            if isinstance(value, Instance) and (kind := text_of(part("type"))) and _is_open(outer, kind):
                scope.names[kind] = Binding(value.type)  # The argument decides this template parameter.
            scope.names[text_of(name)] = Binding(value, self.unit.references(name, body))
        return scope

    def _class(self, node: Node, scope: Scope, arguments: tuple[Value, ...]) -> Type:
        members = Scope(scope)
        for clause in (each for each in node.children if each.type == "base_class_clause"):
            bases = [self.value(each, scope) for each in clause.named_children]
            members.imports += [base.members for base in bases if isinstance(base, Type) and base.members]
        self._block(node.child_by_field_name("body"), members)
        return Type(text_of(node.child_by_field_name("name")).partition("<")[0], arguments, members=members)

    def _apply(self, function: Node | None, scope: Scope, arguments: list[Value] | None, node: Node) -> Value:
        """Follow a call. Without `arguments`, it is an explicit instantiation."""
        if function is None:
            return Number()
        if function.type == "call_expression":  # This was `kernel<<<blockDim, ...>>>(...)`.
            launch = [self.value(each, scope) for each in parts_of(function.child_by_field_name("arguments"))]
            self._record(LAUNCH, "", Number(), node, launch)
            return self._apply(function.child_by_field_name("function"), scope, arguments, node)
        if function.type == "field_expression":
            return self._method(function, scope, arguments or [], node)
        callee, last, given = self._resolve(function, scope)
        if isinstance(callee, Template) and callee.forms[0][1].type not in (*_CLASSES, "alias_declaration"):
            return self._call(callee, given or (), arguments)
        callee = self._instantiate(callee, last, given)
        self._record(CALL, callee.name if isinstance(callee, Type) else "", callee, node, arguments or ())
        if not isinstance(callee, Type):
            return Number()
        result = library.library_call(callee, arguments or ())
        return self._or_known(callee.name, result) if isinstance(result, Number) else result

    def _method(self, function: Node, scope: Scope, arguments: list[Value], node: Node) -> Value:
        owner = self.value(function.child_by_field_name("argument"), scope)
        name = re.sub(r"^template\b|<.*", "", text_of(function.child_by_field_name("field"))).strip()
        self._record(CALL, name, owner, node, arguments)
        if bodies := [each for each in arguments if isinstance(each, Template)]:
            self._calls.append(owner if isinstance(owner, Instance) else Instance(Type(name)))
            for body in bodies:
                self._call(body, (), None)
            self._calls.pop()
        elif isinstance(member := self._field(owner, name), Template):
            self._call(member, (), arguments)
        elif isinstance(member, Number):
            return member
        return Number()

    def _call(self, function: Template, given: Sequence[Value], arguments: list[Value] | None) -> Value:
        forms = [form for form in function.forms if len(_parameters(form[1])) >= len(arguments or ())]
        counts = {len(_parameters(definition)) for _, definition in forms}
        forms = [form for form in forms if len(_parameters(form[1])) == min(counts)]
        form = self._form(Template(function.scope, forms), given) if forms else None
        if not form or form[1] in self._stack or len(self._stack) > _MAX_CALL_DEPTH:
            return Number()
        parameters, definition = form
        self._followed.add(definition)
        self._stack.append(definition)
        outer = self._with_parameters(parameters, given, function.scope, definition)
        listed = next(iter(_parameters(definition)), None)
        scope = self._with_parameters(listed and listed.parent, arguments or (), outer, definition)
        earlier, self._returned = self._returned, []
        self._block(definition.child_by_field_name("body"), scope)
        returned, self._returned = self._returned, earlier
        self._stack.pop()
        is_sure = len(forms) == 1 and returned and all(each == returned[0] for each in returned)
        return returned[0] if is_sure else Number()


def _is_open(scope: Scope, name: str) -> bool:
    """Return whether this is a template parameter that has no argument yet."""
    return name in scope.names and scope.names[name].value == Number()


def _parameters(definition: Node) -> list[Node]:
    declarator = definition.child_by_field_name("declarator")
    lists = (each for each in descendants(declarator) if each.type == "parameter_list") if declarator else ()
    return parts_of(next(iter(lists), None))


def _name_parts(node: Node) -> list[Node]:
    """Return the parts of a name such as `Gemm::Block::Swizzle<3, 0>`."""
    if node.type in ("qualified_identifier", "nested_namespace_specifier", "dependent_name"):
        return [
            part for child in node.named_children for part in _name_parts(child) if text_of(part) != HERE
        ] or [node]
    return [node]


def _qualified(name: Node) -> Node:
    while name.parent and name.parent.type == "qualified_identifier":
        name = name.parent
    return name


def _integer(text: str) -> int | None:
    digits = text.strip().replace("'", "").rstrip("uUlLzZ")
    try:
        return int(digits, 8 if re.fullmatch(r"0\d+", digits) else 0)
    except ValueError:
        return None


def _binary(symbol: str, a: Number, b: Number) -> Number:
    if symbol in ("&&", "and", "||", "or"):
        decisive = symbol in ("||", "or")
        truths = {None if each.value is None else bool(each.value) for each in (a, b)}
        value = decisive if decisive in truths else None if None in truths else not decisive
        return Number(value, names=a.names | b.names)
    if symbol in ("/", "%") and min(a.value or 0, b.value or 0) < 0:
        return Number()  # C++ rounds these towards zero, and Python does not.
    return calculate("//" if symbol == "/" else symbol, a, b)


def _holds(condition: list[Token]) -> bool | None:
    unit = Unit([Token("bool holds = ("), *condition, Token(");")], {})
    written = next((each for each in descendants(unit.root) if each.type == "parenthesized_expression"), None)
    value = as_number(Follower(unit, {}, {}).value(written, Scope())).value
    return None if value is None or unit.root.has_error else bool(value)


def preprocessed(files: Files, path: str, macros: Mapping[str, int]) -> tuple[Unit, list[str]]:
    """Return the parsed source, and the macros that it tests and that nothing defines."""
    preprocessor = Preprocessor(files, path, macros, _holds)
    return Unit(preprocessor.tokens, preprocessor.uses), list(dict.fromkeys(preprocessor.undefined))
