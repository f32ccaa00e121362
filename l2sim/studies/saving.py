"""A sweep's results in files, each with the inputs that repeat it."""

import json
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from l2sim.errors import InputError
from l2sim.files.documents import parse_json, read_json
from l2sim.files.tables import write_table
from l2sim.files.text import PathLike, as_path, check_writable, replacing, suffix_of, write_text
from l2sim.studies.checkpoints import read_header

_SUFFIXES = (".csv", ".json", ".parquet")
_PARQUET_KEY = "l2sim"

Rows = Sequence[Mapping[str, Any]]


def inputs_path(csv_path: PathLike) -> Path:
    """CSV has no place for them that every reader skips."""
    return Path(f"{csv_path}.inputs.json")


def check_results_file(path: PathLike) -> str:
    """Its suffix, if `save_results` can write it."""
    suffix = suffix_of("out", path, _SUFFIXES)
    if suffix == ".parquet":
        _check_pyarrow(path)
    check_writable(path)
    return suffix


def _check_pyarrow(path: PathLike) -> None:
    if not find_spec("pyarrow"):
        raise InputError(f"{path} needs PyArrow; install it with: pip install 'l2sim[parquet]'")


def save_results(path: PathLike, rows: Rows, document: Mapping[str, Any]) -> None:
    suffix, inputs = check_results_file(path), {"inputs": document["inputs"]}
    if suffix == ".json":
        write_text(path, json.dumps(document) + "\n")
    elif suffix == ".csv":
        write_text(inputs_path(path), json.dumps(inputs, indent=1) + "\n")
        write_table(path, rows)
    else:
        import pyarrow
        from pyarrow import parquet

        columns = {key: _of_one_type([row.get(key) for row in rows]) for key in _keys(rows)}
        with replacing(path) as scratch:
            parquet.write_table(pyarrow.table(columns, metadata={_PARQUET_KEY: json.dumps(inputs)}), scratch)


def _keys(rows: Rows) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row))


def _of_one_type(values: list[Any]) -> list[Any]:
    """A setting such as split_k may be a number or a word, but a Parquet column has one type."""
    has_text = any(isinstance(value, str) for value in values)
    return [value if value is None else str(value) for value in values] if has_text else values


def read_inputs(path: PathLike) -> dict[str, Any]:
    """From a result or a checkpoint."""
    suffix, source = Path(path).suffix.lower(), as_path(path)
    try:
        with source.open("rb") as file:
            if (inputs := read_header(file)) is not None:
                return inputs
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if suffix == ".parquet":
        _check_pyarrow(path)
        from pyarrow import parquet

        try:
            text = (parquet.read_schema(source).metadata or {}).get(_PARQUET_KEY.encode(), b"{}").decode()
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read {path}: {error}") from None
        document = parse_json(text, str(path))
    else:
        document = read_json(inputs_path(path) if suffix == ".csv" else path)
    if not isinstance(document.get("inputs"), dict):
        raise InputError(f"{path} records no inputs; it must be a result or a checkpoint of a sweep")
    return dict(document["inputs"])
