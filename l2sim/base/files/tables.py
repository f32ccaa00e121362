"""Reading CSV and other delimited text, as people and spreadsheets save it.

`read_table` finds the header and the separator, and returns a Table. Iterating over the Table yields Rows,
whose cells are looked up by column.

Cells may be separated by a comma, a semicolon, a tab, a vertical bar, a full-width comma or spaces. These are
skipped: whatever is above the header, blank rows, trailing separators, comments that begin "# ", Markdown's
rules and fences, a repeated header, a row of totals, and the untitled first column that pandas writes. Any
other cell under no column is an error, and so is a last row that looks cut off.

A number may be written 1234.5, 1234,5, 1,234.5, 1.234,5 or 1 234,5, and in full-width digits. Both 1,234 and
1.234 can be read in two ways, and the first of these rules that applies decides:

1. In a comma-separated file, a point is a decimal point.
2. In a column of whole numbers, the reading that is whole counts, so 4,096 is 4096.
3. The file's other numbers show the decimal mark, as 12,5 does.
4. In a column of decimals, a point is a decimal point, unless the separator is a semicolon.
5. Otherwise it is an error.
"""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

from l2sim.base.errors import InputError
from l2sim.base.files.text import MAX_FILE_BYTES, PathLike, located, read_lines, refuse_misspelt

_MAX_LINES_TO_HEADER = 100
OWN_PREFIX = "my_"  # A column whose name begins with this is never taken for one of l2sim's.
_MAX_HEADER_CHARACTERS = 100_000
_SEPARATORS = ",;\t|\uff0c"
# A cell that starts with one of these would be taken for a formula, a comment, or a guarding apostrophe.
_SPECIAL_STARTS = tuple("=+-@#'")
_TOTALS = ("total", "totals", "grand total", "\u5408\u8ba1", "\u603b\u8ba1")
_PLAIN_DECIMAL = re.compile(r"\d+\.\d+", re.ASCII)
_MARKDOWN_RULE = re.compile(":?--+:?|```")
_MISSPELLING_SIMILARITY = 0.75
_FULL_WIDTH_TO_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)}


def _number_pattern(decimal_mark: str, grouping: str) -> re.Pattern[str]:
    whole = rf"\d*|[1-9]\d{{0,2}}(?:[{grouping} '\u2019\u00a0\u202f]\d{{3}})+"
    return re.compile(rf"([-+]?(?:{whole}))(?:[{decimal_mark}](\d+))?([eE][-+]?\d+)?", re.ASCII)


_NUMBER_PATTERNS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


def number_readings(text: str) -> dict[str, str]:
    """Return the plain number that `text` would be under each decimal mark that fits it.

    For example, "1,234" gives {".": "1234", ",": "1.234"}, and "12,5" gives only {",": "12.5"}.
    """
    readings, text = {}, text.translate(_FULL_WIDTH_TO_ASCII)
    for mark, pattern in _NUMBER_PATTERNS.items():
        if (match := pattern.fullmatch(text)) and (match[1].strip("+-") or match[2]):
            whole, fraction, exponent = match.groups("")
            digits = re.sub(r"[^-+\d]", "", whole)
            if exponent and digits != whole:
                continue  # Nobody groups the digits of 4.096E+03.
            readings[mark] = f"{digits}.{fraction}{exponent}" if fraction else digits + exponent
    return readings


def _whole_number_in(text: str) -> float:
    """Return the whole number in a cell, or 0 if the cell holds none."""
    readings = [text] if text.isascii() and text.isdigit() else number_readings(text).values()
    return max((amount for plain in readings if (amount := float(plain)).is_integer()), default=0)


def column_key(title: str) -> str:
    """Return the name by which a column is looked up: "Task Duration(us)" becomes task_duration_us."""
    text = unicodedata.normalize("NFKC", title).lower().replace("\u03bc", "u")
    return "_".join(re.findall(r"[^\W_]+", text))


@dataclass(frozen=True)
class Table:
    """The table in a file. Iterating over it yields each Row of data.

    Attributes:
        path: The file.
        line: The number of the header's line, counted from 1.
        columns: The name of each column, or "" for a column without a title.
        separator: The character between cells.
        decimals: The columns that hold numbers which may have a fraction.
        integers: The columns that hold whole numbers.
        required: The columns by which the header was recognised.
        titles: The header's cells as they were written, by which a repeated header is recognised.
        limit_bytes: The largest size that the file may have.
    """

    path: str
    line: int
    columns: tuple[str, ...]
    separator: str
    decimals: Collection[str]
    integers: Collection[str]
    required: Collection[str]
    titles: Sequence[str] = field(repr=False)
    limit_bytes: float = field(default=MAX_FILE_BYTES, repr=False)

    def __iter__(self) -> Iterator["Row"]:
        """Yield the rows of data, without blank rows, comments, repeated headers or totals.

        Each pass reads the file again, so that no more than one row is ever in memory.
        """
        sums = dict.fromkeys((column for column in self.required if column in self.integers), 0.0)
        for row in self._rows():
            filled = [text for cell in row.cells if (text := cell.strip())]
            if self._is_filler(filled) or (filled[0].lower() in _TOTALS and row.is_total(sums)):
                continue
            for column in sums:
                sums[column] += _whole_number_in(row.raw(column))
            yield row

    def _rows(self) -> Iterator["Row"]:
        """Yield every row under the header, including those that hold no data."""
        last_line, fewest_cells = "", max(self.positions.values()) + 1

        def body() -> Iterator[str]:
            nonlocal last_line
            for text in islice(read_lines(self.path, self.limit_bytes), self.line, None):
                last_line = text
                yield text

        reader = csv.reader(body(), delimiter=self.separator, skipinitialspace=True, strict=True)
        line = self.line + 1
        try:
            for cells in reader:
                if cells:
                    # People also leave out trailing cells on purpose, but then they do so in other rows too.
                    is_cut_off = len(cells) < fewest_cells and not last_line.endswith("\n")
                    yield Row(self, line, cells, is_cut_off)
                    if "".join(cells).strip() and not cells[0].startswith("#"):
                        fewest_cells = min(fewest_cells, len(cells))
                line = self.line + reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{self.path}, line {line}: a quotation mark is misplaced ({error})") from None

    def _is_filler(self, filled: list[str]) -> bool:
        """Return whether a row is blank, a Markdown rule or fence, a comment, or a repeated header.

        `filled` has the row's cells that are not empty.
        """
        if all(_MARKDOWN_RULE.fullmatch(text) for text in filled):
            return True
        is_comment = filled[0].startswith("# ") or (filled[0].startswith("#") and len(filled) == 1)
        return is_comment or filled == self.titles

    @cached_property
    def positions(self) -> dict[str, int]:
        """The index of each titled column."""
        return {column: index for index, column in enumerate(self.columns) if column}

    @cached_property
    def decimal_mark(self) -> str | None:
        """The decimal mark of the file's unambiguous numbers, or None if there are none or they disagree."""
        cells = (row.raw(column) for row in self for column in self.decimals)
        marks = {mark for cell in cells if len(found := number_readings(cell)) == 1 for mark in found}
        return marks.pop() if len(marks) == 1 else None

    def other_columns(self, known: Collection[str], also: Collection[str] = ()) -> list[str]:
        """Return the columns that are not `known`, and raise InputError if one looks like a misspelling.

        `also` has further names of known columns. They are too many to be searched for misspellings.
        """
        others = [column for column in self.positions if column not in known and column not in also]
        with located(f"{self.path}, line {self.line}"):
            for column in others:
                if not column.startswith(OWN_PREFIX):
                    refuse_misspelt("column", column, known, _MISSPELLING_SIMILARITY)
        return others


@dataclass(frozen=True)
class Row:
    """A row of a Table. Read it inside `with row.located():`, so that an InputError names file and line."""

    table: Table = field(repr=False)
    line: int
    cells: Sequence[str]
    is_cut_off: bool = False

    @property
    def where(self) -> str:
        return f"{self.table.path}, line {self.line}"

    @contextmanager
    def located(self) -> Iterator[None]:
        """Check that the row fits the header, and put its file and line before any InputError."""
        with located(self.where):
            self._check_width()
            yield

    def _check_width(self) -> None:
        if self.is_cut_off:
            raise InputError(
                "the last row is short and has no line end, so the file may be cut off; "
                "if it is whole, end the line"
            )
        columns = self.table.columns
        # An untitled first column is the index that pandas writes.
        for index, cell in enumerate(self.cells[1:], 1):
            if cell.strip() and not (index < len(columns) and columns[index]):
                raise InputError(
                    f"cell {index + 1}, {cell.strip()[:40]!r}, is under no column; "
                    f"put quotes round any cell that holds {self.table.separator!r}"
                )

    def is_total(self, sums: Mapping[str, float]) -> bool:
        """Return whether a row that begins with "Total" is a total, and not a shape that has that name.

        It is a total if it lacks a size, or if its sizes equal `sums`, the sums of the rows above it.
        """
        amounts = {column: _whole_number_in(self.raw(column)) for column in sums}
        return amounts == sums or not all(amounts.values())

    def raw(self, column: str) -> str:
        """Return the cell's text, or "" if the cell is empty or the file has no such column."""
        index = self.table.positions.get(column, len(self.cells))
        cell = self.cells[index] if index < len(self.cells) else ""
        return cell[1:] if cell.startswith("'") and needs_guard(cell[1:]) else cell.strip()

    def __getitem__(self, column: str) -> str:
        """Return the cell's text. In a numeric column, `1.234,5` is returned as `1234.5`.

        Raises InputError if the number can be read in two ways, and the rules above do not decide.
        """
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
        # A file with tabs or bars may use either mark, but a lone point in it is nearly always a decimal one.
        if "." in text and table.separator != ";" and column in table.decimals:
            return found["."]
        choices = " or ".join(f"{plain}0" if "." in plain else plain for plain in found.values())
        raise InputError(f"{column} is {text!r}, which can be read in two ways; write {choices}")

    def filled(self) -> dict[str, str]:
        """Return the text of each cell that is not empty, by column."""
        return {column: text for column in self.table.positions if (text := self[column])}


def read_table(
    path: PathLike,
    *headers: Collection[str],
    aliases: Mapping[str, str] | None = None,
    decimals: Collection[str] = (),
    integers: Collection[str] = (),
    limit_bytes: float = MAX_FILE_BYTES,
) -> Table:
    """Return the table under the first line that has all the columns of one of `headers`.

    A column's name is the `column_key` of its title, or what `aliases` maps that key to. `decimals` and
    `integers` name the numeric columns. If no line will do, the InputError names the line that came nearest.
    """
    most_found, nearest_miss = 0, ""
    for number, separator, titles, columns in _possible_headers(path, aliases or {}, limit_bytes):
        for header in headers:
            missing = [column for column in header if column not in columns]
            if not missing:
                _refuse_repeats(columns, f"{path}, line {number}")
                return Table(
                    path=str(path),
                    line=number,
                    columns=tuple(columns),
                    separator=separator,
                    decimals=decimals,
                    integers=integers,
                    required=header,
                    titles=[title.strip() for title in titles if title.strip()],
                    limit_bytes=limit_bytes,
                )
            if len(header) - len(missing) > most_found:
                most_found = len(header) - len(missing)
                has = ", ".join(filter(None, columns))[:200]
                nearest_miss = f"line {number}: the header has no column {', '.join(missing)}; it has {has}"
    if nearest_miss:
        raise InputError(f"{path}, {nearest_miss}")
    wanted = "; or ".join(", ".join(header) for header in headers)
    raise InputError(f"{path} has no header: one of its first lines must name the columns {wanted}")


def has_header(path: PathLike, *headers: Collection[str], aliases: Mapping[str, str] | None = None) -> bool:
    """Return whether `read_table` would find one of these headers."""
    candidates = _possible_headers(path, aliases or {}, MAX_FILE_BYTES)
    return any(set(header) <= set(columns) for *_, columns in candidates for header in headers)


def _possible_headers(
    path: PathLike, aliases: Mapping[str, str], limit_bytes: float
) -> Iterator[tuple[int, str, list[str], list[str]]]:
    """Yield each way to read one of the first lines as a header.

    Each is the line's number, a separator, the titles between such separators, and the columns' names.
    """
    first_lines = islice(read_lines(path, limit_bytes), _MAX_LINES_TO_HEADER + 1)
    lines = [line[:_MAX_HEADER_CHARACTERS] for line in first_lines]
    for number, line in enumerate(lines[:_MAX_LINES_TO_HEADER], 1):
        if line.lstrip().startswith("# "):
            continue
        text = line.replace("\0", "")
        # Spaces separate columns only if nothing else does. The next line must have as many words, or this
        # line is more likely a sentence.
        is_as_wide = number < len(lines) and len(text.split()) == len(lines[number].split())
        allows_spaces = is_as_wide and re.fullmatch(r"[\w ]+\n?", text)
        for separator in _SEPARATORS + " " if allows_spaces else _SEPARATORS:
            titles = next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])
            yield number, separator, titles, [aliases.get(key, key) for key in map(column_key, titles)]


def _refuse_repeats(columns: list[str], where: str) -> None:
    for column, count in Counter(filter(None, columns)).items():
        if count > 1:
            raise InputError(f"{where}: the header has the column {column} twice; keep one")


def needs_guard(text: str) -> bool:
    """Return whether text needs an apostrophe in front, to be read back from a CSV cell unchanged."""
    return text.startswith(_SPECIAL_STARTS) or text != text.strip() or text.lower() in _TOTALS
