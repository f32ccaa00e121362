"""A C++ source as tree-sitter parses it, with the way back from each node to its place in the files."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate, chain

import tree_sitter_cpp
from tree_sitter import Language, Node, Parser

from l2sim.readers.kernel_sources.preprocessor import Token
from l2sim.readers.kernel_sources.values import Spot, Step

HERE = "__here"  # This stands for the present scope, where the syntax needs a scope before `template`.
_NAMES = ("identifier", "type_identifier", "field_identifier")


@cache
def _parser() -> Parser:
    return Parser(Language(tree_sitter_cpp.language()))


def text_of(node: Node | None) -> str:
    return (node.text or b"").decode() if node else ""


def parts_of(node: Node | None) -> list[Node]:
    return node.named_children if node else []


def descendants(node: Node) -> Iterator[Node]:
    """Yield the node and all that is below it, in the order of the source."""
    pending = [node]
    while pending:
        yield (node := pending.pop())
        pending += reversed(node.children)


def declared_name(declarator: Node | None) -> Node | None:
    """Return the name in a declarator such as `*tiles[2] = {}`."""
    while declarator and declarator.type not in (*_NAMES, "qualified_identifier", "template_function"):
        inner = declarator.child_by_field_name("declarator")
        declarator = inner or next(iter(declarator.named_children[-1:]), None)
    return declarator


class Unit:
    """The syntax tree of some preprocessed tokens. `macro_uses` has the places where each macro is used."""

    def __init__(self, tokens: Sequence[Token], macro_uses: Mapping[str, set[Spot]]) -> None:
        self._macros = {
            spot: (name, frozenset(spots)) for name, spots in macro_uses.items() for spot in spots
        }
        self._parse(tokens)
        # The parser does not know which names are templates, and can take `F<A, B>(x)` for two comparisons.
        # If it has, the words that C++ itself uses to tell it are put in, and it parses again.
        if next(self._mistaken(), None):
            self._parse(list(self._with_templates_marked()))

    def _mistaken(self) -> Iterator[Node]:
        """Yield each comparison whose left side is a template."""
        for node in descendants(self.root):
            parent = node.parent if node.type == "<" else None
            is_comparison = parent and parent.type == "binary_expression"
            if parent and is_comparison and self._tokens[self._span(node).start - 1].text in self._templates:
                yield parent

    def _with_templates_marked(self) -> Iterator[Token]:
        texts, marks = [token.text for token in self._tokens], {}
        for comparison in self._mistaken():
            while comparison.parent and not comparison.type.endswith(("statement", "declaration")):
                comparison = comparison.parent
            for index in (span := self._span(comparison)):
                if texts[index] not in self._templates or texts[index + 1 : index + 2] != ["<"]:
                    continue
                start, depths = (
                    index,
                    accumulate((text == "<") - (text == ">") for text in texts[index + 1 : span.stop]),
                )
                after = texts[index + 2 + next((i for i, depth in enumerate(depths) if not depth), 0) :][:1]
                while texts[start - 2 : start] == [":", ":"] and texts[start - 3].isidentifier():
                    start -= 3
                if after in ([","], [">"]) and texts[start - 1] in ("<", ","):
                    marks[start] = "typename"
                elif after == ["("] and texts[index - 1] not in ("template", ".", ">"):
                    marks[index] = "template" if start < index else f"{HERE} :: template"
        for index, token in enumerate(self._tokens):
            yield from map(Token, marks.get(index, "").split())
            yield token._replace(has_gap=token.has_gap or index in marks)

    def _parse(self, tokens: Sequence[Token]) -> None:
        self._tokens = tokens
        self._starts: list[int] = []
        self._occurrences: defaultdict[str, list[int]] = defaultdict(list)
        text = bytearray()
        for index, token in enumerate(tokens):
            text += b" " * token.has_gap
            self._starts.append(len(text))
            self._occurrences[token.text].append(index)
            text += token.text.encode()
        self.root = _parser().parse(bytes(text)).root_node
        self._templates = {"Int", "Shape", "GemmShape"}
        for node in descendants(self.root):
            if node.type == "template_declaration":
                self._templates.add(
                    text_of(declared_name(node.named_children[-1].child_by_field_name("declarator")))
                )
            elif node.type == "template_type":
                self._templates.add(text_of(node.child_by_field_name("name")))

    def _span(self, node: Node) -> range:
        return range(bisect_left(self._starts, node.start_byte), bisect_left(self._starts, node.end_byte))

    def steps(self, node: Node) -> tuple[Step, ...]:
        """Return where the node is written: at each macro that stands for just this node, and in its text."""
        span = self._span(node)
        if not span:
            return ()
        first, last = self._tokens[span[0]].places, self._tokens[span[-1]].places
        outside = [self._tokens[i].places for i in (span[0] - 1, span[-1] + 1) if 0 <= i < len(self._tokens)]
        steps: list[Step] = []
        for depth, (begin, end) in enumerate(zip(first, last, strict=False), 1):
            if begin != end or begin not in self._macros:
                is_whole = begin.file == end.file and begin.start <= end.start
                return (*steps, Step(begin._replace(end=end.end))) if is_whole else tuple(steps)
            if all(places[:depth] != first[:depth] for places in outside):
                steps.append(Step(begin, *self._macros[begin], is_followed=True))
        return tuple(steps)

    def spot(self, node: Node) -> Spot:
        """Return the place of the node's first token, for a message."""
        tokens = self._tokens[min(self._span(node).start, len(self._tokens) - 1) :: -1]
        return next((token.places[0] for token in tokens if token.places), Spot("", 0, 0, 1))

    def references(self, name: Node, within: Node) -> frozenset[Spot]:
        """Return the places in `within`, after the declaration of `name`, at which that name is written."""
        after, end = self._span(name).stop, self._span(within).stop
        tokens = (self._tokens[i] for i in self._occurrences[text_of(name)] if after <= i < end)
        return frozenset(place for token in tokens for place in token.places[-1:])

    def may_change(self, name: Node, within: Node, if_passed: bool) -> bool:
        """Return whether `within` assigns to the variable, or with `if_passed` passes it to a function."""
        after, end = self._span(name).stop, self._span(within).stop
        for index in self._occurrences[text_of(name)]:
            if not after <= index < end:
                continue
            start = self._starts[index]
            use = self.root.descendant_for_byte_range(start, start + 1)
            if not (use and use.type == "identifier" and (parent := use.parent)):
                continue
            while (
                parent.type in ("field_expression", "call_expression")
                and parent.children[0] == use
                and parent.parent
            ):
                use, parent = parent, parent.parent  # As in `shape.m() = 1`.
            is_target = parent.type == "assignment_expression" and parent.children[0] == use
            is_input = text_of(parent.child_by_field_name("operator")) == ">>" and parent.children[-1] == use
            if is_target or parent.type in ("update_expression", "pointer_expression"):
                return True
            if if_passed and (is_input or parent.type == "argument_list"):
                return True
        return False

    @property
    def is_balanced(self) -> bool:
        """Whether every brace is closed, which is not so in a file that was cut short."""
        return len(self._occurrences["{"]) == len(self._occurrences["}"])

    def first_error(self, node: Node) -> Spot | None:
        """Return the place of the first thing in the node that is not C++."""
        return next(map(self.spot, _errors(node)), None)

    def first_gap(self) -> Spot | None:
        """Return the first place at which the parser may have missed a declaration or a call.

        An unknown macro before a function's name, or a stray semicolon, hides nothing.
        """
        grave = (each for each in _errors(self.root) if re.search(r"[{}]|.;|\busing\b", text_of(each)))
        return next(map(self.spot, chain(grave, self._mistaken())), None)


def _errors(node: Node) -> Iterator[Node]:
    if node.has_error:
        yield from (each for each in descendants(node) if each.is_error or each.is_missing)
