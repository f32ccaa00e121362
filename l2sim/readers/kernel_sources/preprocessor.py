"""The C++ preprocessor: it follows #if, #define and the #include of a header beside the source.

Its output remembers where each token was written, so that a number in a macro or a header can be patched.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from l2sim.base.errors import InputError
from l2sim.readers.kernel_sources.values import Budget, Files, Spot

MAX_HEADERS = 64
_TOKEN = re.compile(
    rb"""(?P<gap>(?:[ \t\f\v]|\xc2\xa0|\xe3\x80\x80|\xef\xbb\xbf|\\\r?\n
        |//(?:\\\r?\n|[^\r\n])*|/\*.*?(?:\*/|\Z))+)
    |(?P<end>\r\n?|\n)
    |R"(?P<mark>\w*)\(.*?\)(?P=mark)"|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'
    |\d[\w.']*|[\w\x80-\xff]+|<<<|\#\#|.""",
    re.VERBOSE | re.DOTALL,
)
# The readers know these libraries, so their headers are not followed.
_LIBRARIES = ("catlass/", "tla/", "pto/")
# These words of Ascend's compiler and libraries say where code runs or data lie. They are not C++.
_QUALIFIERS = (
    *("__global__", "__aicore__", "__gm__", "__ubuf__", "__cbuf__", "__ca__", "__cb__", "__cc__", "__tf__"),
    *("__cube__", "__vector__", "__forceinline__", "__inline__", "AICORE", "PTO_INLINE", "PTO_INTERNAL"),
    *("CATLASS_GLOBAL", "CATLASS_DEVICE", "CATLASS_HOST_DEVICE"),
)


class Token(NamedTuple):
    """A token. `places` has each use of a macro that it came through, and last the place of its own text."""

    text: str
    places: tuple[Spot, ...] = ()
    has_gap: bool = True


class _Macro(NamedTuple):
    parameters: list[str] | None
    body: list[Token]


class Preprocessor:
    """The tokens that the compiler would see.

    Attributes:
        tokens: The output. A launch `f<<<a>>>(b)` has become `f(a)(b)`.
        uses: The places at which each macro is used.
        undefined: The macros that a condition tested and that nothing had defined.
    """

    def __init__(
        self, files: Files, path: str, defined: Mapping[str, int], holds: Callable[[list[Token]], bool | None]
    ) -> None:
        """`defined` has the macros that the compiler is given, and `holds` evaluates a condition."""
        self._files, self._holds, self._budget = files, holds, Budget()
        self._macros = {name: _Macro(None, []) for name in _QUALIFIERS}
        self._macros |= {name: _Macro(None, [Token(str(value))]) for name, value in defined.items()}
        unknown = [Token(text) for text in ("(", "kind_of_core", ")")]
        self._macros |= dict.fromkeys(("ASCEND_IS_AIC", "ASCEND_IS_AIV"), _Macro(None, unknown))
        self._included: set[str] = set()
        self.uses: defaultdict[str, set[Spot]] = defaultdict(set)
        self.undefined: list[str] = []
        self.tokens: list[Token] = []
        self._include(path)
        self.tokens = list(_with_plain_launches(self.tokens))

    def _include(self, path: str) -> None:
        if os.path.realpath(path) in self._included:
            return
        if len(self._included) > MAX_HEADERS:
            raise InputError(f"it includes more than the limit of {MAX_HEADERS} headers of its own")
        self._included.add(os.path.realpath(path))
        # Each open #if has whether its present branch is taken, and whether any of its branches has been.
        branches: list[tuple[bool, bool]] = []
        code: list[Token] = []
        for line in self._lines(path):
            is_taken = not branches or branches[-1][0]
            if line[0].text != "#":
                code += line if is_taken else ()
                continue
            self.tokens += self._expanded(code)
            code, word, rest = [], "".join(token.text for token in line[1:2]), line[2:]
            if word in ("if", "ifdef", "ifndef"):
                holds = is_taken and self._condition(word, line)
                branches.append((holds, holds or not is_taken))
            elif word in ("elif", "else", "endif"):
                if not branches:
                    raise InputError(f"the #{word} on {line[0].places[0]} has no #if")
                _, is_over = branches.pop()
                if word != "endif":
                    holds = not is_over and (word == "else" or self._condition(word, line))
                    branches.append((holds, holds or is_over))
            elif is_taken and rest:
                self._obey(word, rest, path)
        if branches:
            raise InputError(f"an #if in {os.path.basename(path)} has no #endif")
        self.tokens += self._expanded(code)

    def _lines(self, path: str) -> Iterator[list[Token]]:
        line: list[Token] = []
        number, has_gap = 1, True
        for match in _TOKEN.finditer(self._files.text_of(path) + b"\n"):
            if match["end"] and line:
                yield line
                line = []
            elif not (match["gap"] or match["end"]):
                line.append(Token(match[0].decode(), (Spot(path, *match.span(), number),), has_gap))
            has_gap = bool(match["gap"] or match["end"])
            number += match[0].count(b"\n") or match[0] == b"\r"

    def _obey(self, word: str, rest: list[Token], path: str) -> None:
        name, texts = rest[0].text, [token.text for token in rest]
        if word == "define" and name not in _QUALIFIERS:
            end = texts.index(")") if texts[1:2] == ["("] and not rest[1].has_gap and ")" in texts else 0
            parameters = "".join(texts[2:end]).replace("...", "__VA_ARGS__").split(",") if end else None
            self._macros[name] = _Macro(parameters, rest[end + 1 :])
        elif word == "undef":
            self._macros.pop(name, None)
        elif word == "include" and name.startswith('"') and not name[1:].startswith(_LIBRARIES):
            header = os.path.join(os.path.dirname(path), name[1:-1])
            if os.path.isfile(header):
                self._include(header)

    def _condition(self, word: str, line: list[Token]) -> bool:
        tokens, is_tested = [], word in ("ifdef", "ifndef")
        for token in line[2:]:
            if token.text == "defined":
                is_tested = True
            elif is_tested and token.text.isidentifier():
                self._note_use(token)
                tokens.append(Token(str(int(token.text in self._macros))))
                is_tested = False
            else:
                tokens.append(token)
        tokens = [Token("!")] * (word == "ifndef") + self._expanded(tokens)
        for index, token in enumerate(tokens):
            if token.text.isidentifier() and token.text not in ("true", "false"):
                self._note_use(token)
                tokens[index] = Token("0")
        if any(token.text == "__has_include" for token in line):
            return True
        if (holds := self._holds(tokens)) is None:
            raise InputError(f"the condition of the #{word} on {line[0].places[0]} cannot be worked out")
        return holds

    def _note_use(self, token: Token) -> None:
        if token.text not in self._macros:
            self.undefined.append(token.text)

    def _expanded(self, tokens: list[Token], hidden: frozenset[str] = frozenset()) -> list[Token]:
        """Return the tokens with their macros expanded. `hidden` has the macros that are being expanded."""
        output: list[Token] = []
        index = 0
        while index < len(tokens):
            token, index = tokens[index], index + 1
            self._budget.spend()
            macro = None if token.text in hidden else self._macros.get(token.text)
            is_called = index < len(tokens) and tokens[index].text == "("
            if macro is None or (macro.parameters is not None and not is_called):
                output.append(token)
                continue
            self.uses[token.text].update(token.places[-1:])
            arguments: dict[str, list[Token]] = {}
            if macro.parameters is not None:
                given, index = _arguments(tokens, index, len(macro.parameters))
                arguments = dict(zip(macro.parameters, map(self._expanded, given), strict=False))
            body = _substituted(macro.body, token, arguments)
            output += self._expanded(body, hidden | {token.text})
        return output


def _arguments(tokens: list[Token], start: int, count: int) -> tuple[list[list[Token]], int]:
    """Return the `count` arguments of a macro, whose bracket opens at `start`, and the index after them."""
    arguments: list[list[Token]] = [[]]
    depth = 0
    for index in range(start + 1, len(tokens)):
        text = tokens[index].text
        depth += (text == "(") - (text == ")")
        if depth < 0:
            return arguments, index + 1
        if text == "," and not depth and len(arguments) < count:
            arguments.append([])
        else:
            arguments[-1].append(tokens[index])
    return arguments, len(tokens)


def _substituted(body: list[Token], use: Token, arguments: Mapping[str, list[Token]]) -> list[Token]:
    output: list[Token] = []
    for index, token in enumerate(body):
        before = body[index - 1].text if index else ""
        parts = arguments.get(token.text, [token._replace(places=use.places + token.places)])
        parts = [part._replace(has_gap=token.has_gap or not index) for part in parts[:1]] + parts[1:]
        if before == "#":
            output.append(Token('""'))
        elif before == "##" and output and parts:
            output[-1:] = [Token(output[-1].text + parts[0].text, use.places), *parts[1:]]
        elif token.text not in ("#", "##"):
            output += parts
    return output


def _with_plain_launches(tokens: list[Token]) -> Iterator[Token]:
    is_open, skipped = False, 0
    for index, token in enumerate(tokens):
        if skipped:
            skipped -= 1
        elif token.text == "<<<":
            is_open = True
            yield token._replace(text="(")
        elif is_open and [each.text for each in tokens[index : index + 4]] == [">", ">", ">", "("]:
            is_open, skipped = False, 2
            yield token._replace(text=")")
        else:
            yield token
