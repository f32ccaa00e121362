"""The one reader of delimited text, as people and spreadsheets save it, and the one writer."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

from l2sim.errors import InputError
from l2sim.files.text import PathLike, located, read_text, refuse_misspelt, write_text

MAX_TITLE_LINES = 100
_MAX_HEADER_CHARACTERS = 100_000
_SEPARATORS = ",;\t|\uff0c "
_ACTIVE_STARTS = tuple("=+-@#'")  # a formula, a comment, or the guard itself
_TOTALS = ("total", "totals", "grand total", "\u5408\u8ba1", "\u603b\u8ba1")
_PLAIN_DECIMAL = re.compile(r"\d+\.\d+", re.ASCII)
_MISSPELT = 0.75
_FULL_WIDTH_TO_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)}


def _number_pattern(decimal_mark: str, grouping: str) -> re.Pattern[str]:
    whole = rf"\d*|[1-9]\d{{0,2}}(?:[{grouping} '\u2019\u00a0\u202f]\d{{3}})+"
    return re.compile(rf"([-+]?(?:{whole}))(?:[{decimal_mark}](\d+))?([eE][-+]?\d+)?", re.ASCII)


_NUMBER_PATTERNS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


def number_readings(text: str) -> dict[str, str]:
    """`text` as a plain number under each decimal mark that fits: {".": "1234", ",": "1.234"} for 1,234."""
    readings, text = {}, text.translate(_FULL_WIDTH_TO_ASCII)
    for mark, pattern in _NUMBER_PATTERNS.items():
        if (match := pattern.fullmatch(text)) and (match[1].strip("+-") or match[2]):
            whole, fraction, exponent = match.groups("")
            digits = re.sub(r"[^-+\d]", "", whole)
            if exponent and digits != whole:
                continue  # Nobody groups the digits of 4.096E+03.
            readings[mark] = f"{digits}.{fraction}{exponent}" if fraction else digits + exponent
    return readings


def column_key(title: str) -> str:
    """Lower case, with underscores between the words: task_duration_us for "Task Duration(us)"."""
    text = unicodedata.normalize("NFKC", title).lower().replace("\u03bc", "u")
    return "_".join(re.findall(r"[^\W_]+", text))


@dataclass(frozen=True)
class Table:
    """A file's table, which yields Rows. `line` is the header's number. An untitled column is named ""."""

    path: str
    line: int
    columns: tuple[str, ...]
    separator: str
    decimals: Collection[str]
    integers: Collection[str]
    body: Sequence[str] = field(repr=False)
    titles: Sequence[str] = field(repr=False)

    def __iter__(self) -> Iterator["Row"]:
        reader = csv.reader(self.body, delimiter=self.separator, skipinitialspace=True, strict=True)
        line = self.line + 1
        try:
            for cells in reader:
                if not self._is_filler(cells):
                    yield Row(self, line, cells)
                line = self.line + reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{self.path}, line {line}: a quotation mark is misplaced ({error})") from None

    def _is_filler(self, cells: list[str]) -> bool:
        """Whether this is a blank row, a rule, a comment, a total, or the header of a joined file."""
        filled = [text for cell in cells if (text := cell.strip())]
        if all(re.fullmatch(":?--+:?|```", text) for text in filled):
            return True
        is_comment = filled[0].startswith("# ") or (filled[0].startswith("#") and len(filled) == 1)
        return is_comment or filled[0].lower() in _TOTALS or filled == self.titles

    @cached_property
    def positions(self) -> dict[str, int]:
        return {column: index for index, column in enumerate(self.columns) if column}

    @cached_property
    def decimal_mark(self) -> str | None:
        """The decimal mark that the file's unambiguous numbers show, if they agree."""
        cells = (row.raw(column) for row in self for column in self.decimals)
        marks = {mark for cell in cells if len(found := number_readings(cell)) == 1 for mark in found}
        return marks.pop() if len(marks) == 1 else None

    def other_columns(self, known: Collection[str]) -> list[str]:
        """The user's own columns. One that is nearly in `known` is refused as misspelt."""
        with located(f"{self.path}, line {self.line}"):
            for column in self.positions:
                refuse_misspelt("column", column, known, _MISSPELT)
        return [column for column in self.positions if column not in known]


@dataclass(frozen=True)
class Row:
    """A row of a Table. Read it inside `with row.located():`, so that an InputError names file and line."""

    table: Table = field(repr=False)
    line: int
    cells: Sequence[str]

    @property
    def where(self) -> str:
        return f"{self.table.path}, line {self.line}"

    @contextmanager
    def located(self) -> Iterator[None]:
        with located(self.where):
            self._check_width()
            yield

    def _check_width(self) -> None:
        columns = self.table.columns
        # An untitled first column is the index that pandas writes.
        for index, cell in enumerate(self.cells[1:], 1):
            if cell.strip() and not (index < len(columns) and columns[index]):
                raise InputError(
                    f"cell {index + 1}, {cell.strip()[:40]!r}, is under no column; "
                    f"put quotes round any cell that holds {self.table.separator!r}"
                )

    def raw(self, column: str) -> str:
        """The cell's text; "" if it is empty or the file has no such column."""
        index = self.table.positions.get(column, len(self.cells))
        cell = self.cells[index] if index < len(self.cells) else ""
        return cell[1:] if cell.startswith("'") and _needs_guard(cell[1:]) else cell.strip()

    def __getitem__(self, column: str) -> str:
        """As `raw`, but a number in a numeric column has a decimal point and no grouping."""
        text, table = self.raw(column), self.table
        if (text.isascii() and text.isdigit()) or not (column in table.decimals or column in table.integers):
            return text
        if table.separator == "," and _PLAIN_DECIMAL.fullmatch(text):
            return text
        found = number_readings(text)
        if column in table.integers:
            found = {mark: plain for mark, plain in found.items() if float(plain).is_integer()}
        if len(set(found.values())) < 2:
            return next(iter(found.values()), text)
        if table.decimal_mark:
            return found[table.decimal_mark]
        # Tabs and bars go with either mark, but a lone point is then far more often the decimal one.
        if "." in text and table.separator != ";" and column in table.decimals:
            return found["."]
        choices = " or ".join(f"{plain}0" if "." in plain else plain for plain in found.values())
        raise InputError(f"{column} is {text!r}, which can be read in two ways; write {choices}")

    def filled(self) -> dict[str, str]:
        """The cells that are not empty, by column."""
        return {column: text for column in self.table.positions if (text := self[column])}


def read_table(
    path: PathLike,
    *headers: Collection[str],
    aliases: Mapping[str, str] | None = None,
    decimals: Collection[str] = (),
    integers: Collection[str] = (),
) -> Table:
    """The table under the first line that has all the columns of one of `headers`.

    Columns go by `column_key`, then through `aliases`. `decimals` and `integers` are the numeric ones.
    """
    lines = [f"{line}\n" for line in read_text(path).split("\n")]
    most_found, nearest_miss = 0, ""
    for number, separator, titles, columns in _possible_headers(lines, aliases or {}):
        for header in headers:
            missing = [column for column in header if column not in columns]
            if not missing:
                _refuse_repeats(columns, f"{path}, line {number}")
                named = [title.strip() for title in titles if title.strip()]
                body = lines[number:]
                return Table(str(path), number, tuple(columns), separator, decimals, integers, body, named)
            if len(header) - len(missing) > most_found:
                most_found = len(header) - len(missing)
                has = ", ".join(filter(None, columns))[:200]
                nearest_miss = f"line {number}: the header has no column {', '.join(missing)}; it has {has}"
    if nearest_miss:
        raise InputError(f"{path}, {nearest_miss}")
    wanted = "; or ".join(", ".join(header) for header in headers)
    raise InputError(f"{path} has no header: one of its first lines must name the columns {wanted}")


def has_header(path: PathLike, *headers: Collection[str], aliases: Mapping[str, str] | None = None) -> bool:
    """Whether `read_table` would find one of these headers."""
    lines = read_text(path).split("\n", MAX_TITLE_LINES)
    candidates = _possible_headers(lines, aliases or {})
    return any(set(header) <= set(columns) for *_, columns in candidates for header in headers)


def _possible_headers(
    lines: Sequence[str], aliases: Mapping[str, str]
) -> Iterator[tuple[int, str, list[str], list[str]]]:
    """Each early line, split at each separator: its number, the separator, its titles and their keys."""
    for number, line in enumerate(lines[:MAX_TITLE_LINES], 1):
        if line.lstrip().startswith("# "):
            continue
        text = line[:_MAX_HEADER_CHARACTERS].replace("\0", "")
        # Spaces separate columns only where nothing else does, and never in a sentence.
        spaces_may = re.fullmatch(r"[\w ]+\n?", text) and _is_as_wide(text, lines[number : number + 1])
        for separator in _SEPARATORS if spaces_may else _SEPARATORS[:-1]:
            titles = next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])
            yield number, separator, titles, [aliases.get(key, key) for key in map(column_key, titles)]


def _is_as_wide(line: str, following: Sequence[str]) -> bool:
    return any(len(line.split()) == len(other.split()) for other in following)


def _refuse_repeats(columns: list[str], where: str) -> None:
    for column, count in Counter(filter(None, columns)).items():
        if count > 1:
            raise InputError(f"{where}: the header has the column {column} twice; keep one")


def _needs_guard(text: str) -> bool:
    return text.startswith(_ACTIVE_STARTS) or text != text.strip() or text.lower() in _TOTALS


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    return f"'{value}" if isinstance(value, str) and _needs_guard(value) else value


def write_table(path: PathLike, rows: Iterable[Mapping[str, object]], columns: Sequence[str] = ()) -> None:
    """Write a CSV, whole or not at all. `columns` defaults to every key, in order of appearance.

    Text that a spreadsheet would take for a formula gets an apostrophe, which `Row` drops, so pass numbers
    as numbers. None is an empty cell.
    """
    rows = list(rows)
    columns = columns or list(dict.fromkeys(key for row in rows for key in row))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    quoting_all = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_ALL)
    writer.writerow(map(_cell, columns))
    for cells in ([_cell(row.get(column)) for column in columns] for row in rows):
        # A spreadsheet may split at these too, and so start a cell in the middle of a name.
        risky = any(isinstance(cell, str) and re.search("\r|[;\t]\\s*[-=+@]", cell) for cell in cells)
        (quoting_all if risky else writer).writerow(cells)
    content = text.getvalue()
    # Excel reads UTF-8 only after a byte-order mark.
    write_text(path, content if content.isascii() else f"\ufeff{content}")
