"""Read a GEMM from the columns of a table, under whichever names people give those columns.

Shape lists, measurements and mstuner's results share these columns, which docs/reference/files.md lists. For
example, `data_type` and `precision` are both read as `dtype`, and a `trans_b` of T gives B the layout nk. A
column that is not understood is kept as a label, unless its name suggests that it changes the work.

The manual's table of columns has the first line of the docstring of each function in `_READERS`.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

from l2sim.base.errors import InputError
from l2sim.base.files.tables import OWN_PREFIX, Row, Table, read_table
from l2sim.base.files.text import PathLike
from l2sim.base.settings.values import SWITCH, choice, number
from l2sim.problems import EXTENT, Gemm, dtypes

_HEADERS = (("m", "n", "k"), ("group_rows", "n", "k"), ("m", "n", "group_depths"))
_OPERAND_TYPES = {
    "a_dtype": ("a", "x", "x1", "act", "activation"),
    "b_dtype": ("b", "w", "x2", "weight"),
    "out_dtype": ("c", "d", "y", "out", "output"),
    "dtype": ("data", "in", "input", "ab"),
}
_BATCHES = ("batch_count", "batchcount", "batches", "num_batches")
# This maps each name of a column to the setting that its cells give as they are. The settings a_dtype and
# b_dtype are later combined into one dtype. Columns whose cells need translating are in `_READERS`.
_SETTINGS = {
    **{
        name: key
        for key, operands in _OPERAND_TYPES.items()
        for operand in operands
        for word in ("type", "dtype")
        for name in (f"{operand}_{word}", f"{operand}{word}", f"{word}_{operand}")
    },
    # These come second, so that the name "dtype" means the input's type and not the type of D.
    **{key: key for key in Gemm.settings()},
    **dict.fromkeys(_BATCHES, "batch"),
    "precision": "dtype",
    "type": "dtype",
    "layout_a": "a_layout",
    "layout_b": "b_layout",
    "group_sizes": "group_rows",
    "has_bias": "bias",
    "use_bias": "bias",
}
_INTEGERS = ("format", "m", "n", "k", "lda", "ldb", "ldc", "alignment", "batch", *_BATCHES, "b", "bias")
# This maps each name of a transpose, such as trans_b, to its operand: 0 for A and 1 for B.
TRANSPOSES = {
    word + operand: index
    for index, operands in enumerate((("a", "x1", "x"), ("b", "x2", "weight")))
    for operand in operands
    for word in ("transpose_", "trans_", "transpose", "trans", "adj_")
}
_TRANSPOSED = choice("n", "t", aliases={"false": "n", "0": "n", "no": "n", "true": "t", "1": "t", "yes": "t"})
_ORDER = choice(
    "row", "column", "nz", aliases={"rowmajor": "row", "columnmajor": "column", "col": "column", "zn": "nz"}
)
_LAYOUTS = {"a": {"row": "mk", "column": "km"}, "b": {"row": "kn", "column": "nk", "nz": "nz"}}
_ROW_MAJOR_NOTE = (
    "The transpose columns are read as in CANN and torch, for row-major matrices: an untransposed A is mk, "
    "and an untransposed B is kn."
)

# A column that l2sim cannot read would change the work, if its name has one of these as whole words.
WORK_WORDS = (
    r"batch(ed|size)?|bs|trans(posed?)?|^t[ab]$|layouts?|strides?|nz|(a|b|c|x|w|input|output)_format|dtypes?"
    r"|precision|bits|quant\w*|sparsity|^[ge]$|groups|experts|(group|expert)_(count|num|list)|bias|epilogue"
    r"|^activation$"
)
# A name such as quant_run_id or bias_us has one of those words, but only describes the work.
_LABEL_NAME = re.compile(rf"^{OWN_PREFIX}|_(id|index|name|us|ms|s|bytes|[kmg]i?b|ratio|error)$")
# In a column that counts something, such as batch_size, a 1 changes nothing.
_COUNT_NAME = re.compile("batch|bs|^[ge]$|group|expert|split")
_NEUTRAL_CELLS = ("0", "false", "no", "none", "nd", "identity", "default")
# Columns with these names are read as types only if some cell in them names a type.
_OFTEN_LABELS = ("a", "c", "d", "type")
_ROWS_TO_JUDGE_BY = 10_000

_Settings = Iterator[tuple[str, Any]]


def gemm_table(
    path: PathLike,
    aliases: Mapping[str, str],
    integers: Collection[str],
    decimals: Collection[str] = (),
    other_headers: Collection[Collection[str]] = (),
) -> Table:
    """Open a table that has a GEMM in each row.

    `aliases`, `integers` and `decimals` describe the caller's further columns, as in `read_table`.
    `other_headers` are sets of columns that will do in place of a GEMM's sizes.
    """
    return read_table(
        path, *_HEADERS, *other_headers, aliases=aliases, decimals=decimals, integers={*_INTEGERS, *integers}
    )


def unused_columns(table: Table, known: Collection[str]) -> list[str]:
    """Return the columns that neither describe a GEMM nor are in `known`.

    Raises InputError if one of them looks like a misspelling of a column that is read.
    """
    unknown = table.other_columns([*Gemm.settings(), *known], {*_SETTINGS, *_READERS})
    ambiguous = table.positions.keys() & _OFTEN_LABELS
    labels = {
        column
        for column in ambiguous
        if not any(_names_a_type(row.raw(column)) for row in islice(table, _ROWS_TO_JUDGE_BY))
    }
    return [column for column in table.positions if column in unknown or column in labels]


def _names_a_type(text: str) -> bool:
    name, _, order = text.partition(":")
    is_type = dtypes.plain_name(name) in (*dtypes.DTYPES, *dtypes.OUTPUT_BITS)
    return is_type or order.startswith(("row", "col"))


def notes_on(table: Table, unused: Collection[str]) -> list[str]:
    """Return notes that name the unused columns, and say how any transposes were read."""
    notes = [f"These columns of {table.path} are not used: {', '.join(unused)}."] if unused else []
    if table.positions.keys() & {*TRANSPOSES, "layout"}:
        notes.append(_ROW_MAJOR_NOTE)
    return notes


def refuse_unread_work(row: Row, unused: Collection[str], words: str = WORK_WORDS) -> None:
    """Raise InputError if an unused column, to judge by its name, changes the work of this row."""
    for column in unused:
        if _LABEL_NAME.search(column) or not re.search(f"(?:^|_)(?:{words})(?:_|$)", column):
            continue
        text = row[column].lower()
        is_neutral = not text or text in _NEUTRAL_CELLS or (text == "1" and _COUNT_NAME.search(column))
        if not is_neutral:
            raise InputError(
                f"{column} is {row[column][:40]!r}, which would change the work, but l2sim does not read "
                f"that column; use a column that l2sim knows, or call it {OWN_PREFIX}{column} if it is "
                "only a label"
            )


def gemm_settings(row: Row, unused: Collection[str] = ()) -> dict[str, Any]:
    """Return the settings of the row's GEMM, or raise InputError if two of its columns disagree."""
    settings: dict[str, Any] = {}
    said_by: dict[str, str] = {}
    for column in (column for column in row.table.positions if column not in unused):
        for key, value in _settings_in(row, column):
            if settings.setdefault(key, value) != value:
                raise InputError(f"{said_by[key]} and {column} disagree on {key}: {settings[key]} or {value}")
            said_by.setdefault(key, column)
    if types := [settings.pop(key, None) for key in ("a_dtype", "b_dtype") if key in said_by]:
        activations = types[0] if "a_dtype" in said_by else settings.get("dtype", types[0])
        if settings.get("dtype", activations) != activations:
            raise InputError(f"{said_by['dtype']} and {said_by['a_dtype']} disagree on the type of A")
        settings["dtype"] = dtypes.of_operands(activations, types[-1])
        if activations == "bf16" and settings["dtype"] != "bf16":
            settings.setdefault("out_dtype", "bf16")
    # An output type that is only the usual one is dropped. But a column that is really called out_dtype is
    # kept as it is, so that the files that l2sim writes come back unchanged.
    usual = dtypes.DTYPES[settings.get("dtype", Gemm.dtype)].usual_output
    if said_by.get("out_dtype", "out_dtype") != "out_dtype" and settings["out_dtype"] == usual:
        del settings["out_dtype"]
    return settings


def _settings_in(row: Row, column: str) -> _Settings:
    """Yield each setting that one cell gives, as a key and a value."""
    if not (column in _SETTINGS or column in _READERS) or not (text := row[column]):
        return
    key = _SETTINGS.get(column, column)
    if key in _READERS:
        yield from _READERS[key](row, column)
    elif key == "m":
        yield key, text  # It stays text, because in a shape list it may be a range.
    else:
        kind = Gemm.lookup(key).kind if key in Gemm.settings() else dtypes.INPUT_TYPE
        yield key, kind.parse(column, text)


def _bias(row: Row, column: str) -> _Settings:
    """Read true, false, or the length of the bias."""
    text = row[column]
    if text.replace(".", "").isdecimal() and text not in ("0", "1"):
        if EXTENT.parse(column, text) != EXTENT.parse("n", row["n"]):
            raise InputError(f"{column} is {text}; it must be true, false, or its length, which is n")
        yield "bias", True
    else:
        yield "bias", text.lower() != "none" and SWITCH.parse(column, text)


def _beta(row: Row, column: str) -> _Settings:
    """Read BLAS's factor on the old C. Any value but 0 means that the product is added to C."""
    yield "accumulate", number(-1e30, 1e30).parse(column, row[column]) != 0


def _layout(operand: str, column: str, text: str) -> tuple[str, str]:
    order = _ORDER.parse(f"the layout in {column}", text)
    if order not in _LAYOUTS[operand]:
        raise InputError(f"{column} is {text}; l2sim has {operand.upper()} only as row or column")
    return f"{operand}_layout", _LAYOUTS[operand][order]


def _transposed(operand: str, column: str, text: str) -> tuple[str, str]:
    return _layout(operand, column, "row" if _TRANSPOSED.parse(column, text) == "n" else "column")


def _transpose(row: Row, column: str) -> _Settings:
    """Read N, T, true or false, which says whether one operand is transposed."""
    yield _transposed("ab"[TRANSPOSES[column]], column, row[column])


def _both_transposes(row: Row, column: str) -> _Settings:
    """Read two letters, such as NT, which say whether A and B are transposed."""
    letters = choice("nn", "nt", "tn", "tt").parse(column, row[column])
    return (_transposed(operand, column, letter) for operand, letter in zip("ab", letters, strict=True))


def _operand(type_key: str, row: Row, column: str) -> _Settings:
    """Read an operand's type and layout, such as fp16:row. A number in the column B is the batch."""
    text = row[column]
    if column == "b" and text[0].isdecimal():
        yield "batch", Gemm.lookup("batch").kind.parse("B", text)
        return
    name, colon, order = text.partition(":")
    if name.lower() == "void":
        return
    kind = dtypes.OUTPUT_TYPE if type_key == "out_dtype" else dtypes.INPUT_TYPE
    yield type_key, kind.parse(f"{column.upper()}'s type", name)
    if colon and column in _LAYOUTS:
        yield _layout(column, column.upper(), order)
    elif colon and _ORDER.parse(f"the layout in {column.upper()}", order) != "row":
        raise InputError(f"{column.upper()} is {text}; l2sim has it only as row")


def _b_format(row: Row, column: str) -> _Settings:
    """Read ND or NZ, which is the format of B."""
    if choice("nd", "nz", aliases={"fractal-nz": "nz"}).parse(column, row[column]) == "nz":
        yield "b_layout", "nz"


_READERS: dict[str, Callable[[Row, str], _Settings]] = {
    **dict.fromkeys(TRANSPOSES, _transpose),
    **dict.fromkeys(("b_format", "weight_format"), _b_format),
    "a": partial(_operand, "a_dtype"),
    "b": partial(_operand, "b_dtype"),
    **dict.fromkeys("cd", partial(_operand, "out_dtype")),
    "layout": _both_transposes,
    "bias": _bias,
    "beta": _beta,
}
