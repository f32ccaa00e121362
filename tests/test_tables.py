"""Delimited text and JSON are read as people save them, and written CSV reads back unchanged."""

import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st
from internals import (
    check_writable,
    column_key,
    has_header,
    json_lines,
    parse_json,
    read_json,
    read_table,
    write_table,
)

from l2sim import InputError

CLEAN = "name,m,time_us\n投影层,4096,12.5\nup,128,1234.567\n"
ROWS = [{"name": "投影层", "m": "4096", "time_us": "12.5"}, {"name": "up", "m": "128", "time_us": "1234.567"}]


def rows_in(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "t.csv"
    path.write_bytes(text.encode(encoding))
    table = read_table(path, ["m", "time_us"], decimals=["time_us"], integers=["m"])
    table.other_columns(["name", "m", "time_us"])
    found = []
    for row in table:
        with row.located():
            found.append(row.filled())
    return found


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "gbk"])
def test_each_encoding_gives_the_same_rows(tmp_path, encoding):
    assert rows_in(tmp_path, CLEAN, encoding) == ROWS


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " | "),
        CLEAN.replace(",", "   "),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("\n", "\n\n,,\n"),
        CLEAN.replace("name,m,time_us", "Name,M,Time (µs)"),
        CLEAN.replace("4096", '"4,096"').replace("1234", '"1,234').replace("567", '567"'),
        CLEAN.replace("up,", "# next, the MLP\nname,m,time_us\nup,"),
        'sep=,\n"Run 3, on a 5" board\nm and time_us of each layer\n\n' + CLEAN,
        "name;m;time_us\n投影层;4.096;12,5\nup;128;1.234,567",
        "name;m;time_us\n投影层;4\u202f096;12,5\nup;128;1 234,567",
        ",name,m,time_us\n0,投影层,4096,12.5\n1,up,128,1234.567",
        "| name | m | time_us |\n|---|--:|---|\n| 投影层 | 4096 | 12.5 |\n| up | 128 | 1234.567 |",
    ],
)
def test_other_spellings_give_the_same_rows(tmp_path, text):
    assert rows_in(tmp_path, text) == ROWS


@pytest.mark.parametrize("text", ["m,time_us\n4.096E+03,1", "m;time_us\n4,096E+03;1"])
def test_a_number_with_an_exponent_has_no_grouping(tmp_path, text):
    assert float(rows_in(tmp_path, text)[0]["m"]) == 4096


@pytest.mark.parametrize(("other", "expected"), [("0,5", "1.234"), ("0.5", "1234")])
def test_the_other_numbers_decide_an_ambiguous_one(tmp_path, other, expected):
    assert rows_in(tmp_path, f"m;time_us\n1;1,234\n1;{other}")[0]["time_us"] == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("m;time_us\n\n1;1,234", r"t.csv, line 3: time_us is '1,234'.*write 1234 or 1.2340"),
        ("m;time_us\n1;1.234", "line 2: time_us is '1.234', which can be read in two ways"),
        ("m;time_us\n4.000;1", "line 2: m is '4.000'"),
        ("m,time_us\n1,12,5", "line 2: cell 3, '5', is under no column"),
        ('name,m,time_us\n"two\nlines",1,2\n"open,1,2\nb,1,2', "line 4: a quotation mark"),
        ("title\nm,time_us,nmae\n", "line 2: unknown column 'nmae'; did you mean name"),
        ("m,time_us,M\n", "line 1: the header has the column m twice"),
        ("m,tme_us\n1,2", "line 1: the header has no column time_us; it has m, tme_us"),
        ("1,2\n", "has no header"),
        ("", "has no header"),
    ],
)
def test_an_ambiguous_file_names_the_line_and_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        rows_in(tmp_path, text)


def test_column_keys_and_aliases(tmp_path):
    assert column_key(" aic_read_hit_rate(%)") == "aic_read_hit_rate"
    (path := tmp_path / "t.csv").write_text("Op Name,Task Duration(us)\n")
    assert has_header(path, ["x"], ["name", "task_duration_us"], aliases={"op_name": "name"})
    assert not has_header(path, ["name"])


_NAMES = st.text(st.sampled_from("=+-@#' \t\n\",;|a1é层"), max_size=8)


@given(st.lists(_NAMES, min_size=1, max_size=4))
def test_written_names_are_no_formulas_and_read_back_unchanged(tmp_path_factory, names):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    write_table(path, [{"name": name, "gain": -0.5} for name in names])
    assert [(row["name"], row["gain"]) for row in read_table(path, ["name"])] == [(n, "-0.5") for n in names]
    with path.open(encoding="utf-8-sig", newline="") as file:
        assert not any(name.lstrip().startswith(tuple("=+-@")) for name, _ in csv.reader(file))


def test_an_unwritable_path_is_found_and_nothing_is_left(tmp_path):
    for path in (tmp_path, tmp_path / "absent" / "t.csv"):
        with pytest.raises(InputError, match="cannot write"):
            check_writable(path)
        with pytest.raises(InputError, match="cannot write"):
            write_table(path, [{"m": 1}])
    check_writable(tmp_path / "t.csv")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"a": 1\n"b": 2}', "c.json, line 3: not valid JSON"),
        ('{"a": 1, "a": 2}', "'a' has two values"),
        ("[1]", "must be an object"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=["comma", "repeat", "list", "deep"],
)
def test_bad_json_is_refused_with_its_cause(tmp_path, text, message):
    (path := tmp_path / "c.json").write_text(text)
    with pytest.raises(InputError, match=message):
        read_json(path)


def test_json_lines_keep_their_numbers(tmp_path):
    (path := tmp_path / "c.jsonl").write_bytes('{"a": 1},\r\n\r\n{"a": 2}'.encode("utf-16"))
    assert [(n, parse_json(text, "c", n)) for n, text in json_lines(path)] == [(1, {"a": 1}), (3, {"a": 2})]
